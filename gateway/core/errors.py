"""Every way a request can fail. Each front writes these in its own API's shape."""

import enum


class GatewayError(Exception):
    """A failure whose message is fit for the client. `type` and `code` are OpenAI's names."""

    status = 500
    type = "server_error"
    code: str | None = None

    def __init__(
        self, message: str, *, param: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.retry_after = retry_after


class InvalidRequest(GatewayError):
    """The client's mistake: no other replica would do better."""

    status = 400
    type = "invalid_request_error"


class Unsupported(InvalidRequest):
    """One replica cannot honour the request. The client hears of it if none of the pool can."""

    code = "unsupported_parameter"


class UnreadableAttachment(Unsupported):
    """The model cannot take an image, a recording or a file. A note may stand in for it."""


class HistoryRefused(InvalidRequest):
    """A replica's own chat template refused the order of the messages. Another order may do."""


class ContextOverflow(InvalidRequest):
    """The prompt, with its token limit, does not fit the model's context."""

    code = "context_length_exceeded"


class Unauthorized(InvalidRequest):
    """The key is missing, unknown or expired."""

    status = 401
    code = "invalid_api_key"


class Forbidden(InvalidRequest):
    """The key may not use this model or route."""

    status = 403
    code = "permission_denied"


class NotFound(InvalidRequest):
    """No such route, or no such thing at it."""

    status = 404
    code = "not_found"


class ModelNotFound(NotFound):
    """No model, alias or adapter has this name."""

    code = "model_not_found"


class WrongMethod(InvalidRequest):
    """The route exists, but takes other HTTP methods."""

    status = 405
    code = "method_not_allowed"

    def __init__(self, method: str, allowed: tuple[str, ...]) -> None:
        super().__init__(f"This route takes {allowed[0]}, not {method}.")
        self.allowed = allowed


class SlowRequest(InvalidRequest):
    """The client took too long to send its request."""

    status = 408
    code = "request_timeout"


class TooLarge(InvalidRequest):
    """The request passes a limit on its size."""

    status = 413
    code = "request_too_large"


class RateLimited(GatewayError):
    """A key is over its limit, or a pool's queue is full."""

    status = 429
    type = "rate_limit_error"
    code = "rate_limit_exceeded"


class Unavailable(GatewayError):
    """No replica can take the request now."""

    status = 503
    code = "no_replica_available"


class Outcome(enum.Enum):
    """What an attempt showed of its replica."""

    ANSWERED = "answered"
    NEUTRAL = "neutral"  # The client left or made a mistake.
    BUSY = "busy"
    UNREACHABLE = "unreachable"  # No connection, so the request cost the replica nothing.
    FAILED = "failed"
    TIMED_OUT = "timed_out"


class ReplicaError(GatewayError):
    """One replica failed, and another may not."""

    status = 502
    code = "replica_failed"
    outcome = Outcome.FAILED
    # It closed a kept connection that the request was sent on, and then took no new one.
    died_on_it = False

    def __init__(
        self, message: str, *, quoting: str = "", retry_after: float | None = None
    ) -> None:
        """The replica's own words go in `quoting`. They may hold the prompt, so `summary`, which
        is for the log and for other clients, leaves them out.
        """
        super().__init__(f"{message}: {quoting}" if quoting else message, retry_after=retry_after)
        self.summary = f"{message}." if quoting else message


class ReplicaUnreachable(ReplicaError):
    """No connection to the replica could be opened."""

    status = 503
    code = "no_replica_available"
    outcome = Outcome.UNREACHABLE


class ReplicaBusy(ReplicaError):
    """The replica refused the request for lack of room."""

    status = 429
    type = "rate_limit_error"
    code = "replica_busy"
    outcome = Outcome.BUSY


class ReplicaTimeout(ReplicaError):
    """The replica passed one of the timeouts."""

    status = 504
    code = "replica_timeout"
    outcome = Outcome.TIMED_OUT


class ReplicaLoading(ReplicaBusy):
    """The replica is up, but its model is not ready yet."""

    status = 503
    type = "server_error"


class ReplicaNotReady(ReplicaLoading):
    """Its health route asks for no more requests: it is starting, or shutting down."""


class KeyRefused(ReplicaError):
    """The replica does not accept the gateway's credentials."""


class WrongModel(ReplicaError):
    """A probe has found that the replica does not hold the model. It must get no request at all."""


class AdapterGone(ReplicaError):
    """The replica has unloaded a LoRA adapter since its last probe, and is otherwise well."""

    status = 404
    type = "invalid_request_error"
    code = "model_not_found"
    outcome = Outcome.NEUTRAL


class BrokenAnswer(ReplicaError):
    """An answer that cannot be passed on. The model may be to blame, so the replica is not."""

    outcome = Outcome.NEUTRAL


class NoChatTemplate(InvalidRequest):
    """A replica's chat route turned out to be unusable. Its completions route may do."""


class DamagedStream(ReplicaError):
    """Streaming broke the text of an answer that can still be asked for whole."""

    outcome = Outcome.NEUTRAL

    def __init__(self, fields: dict[str, object]) -> None:
        """`fields` ask for the same answer again: they include any seed that was drawn."""
        super().__init__("Streaming broke the replica's text.")
        self.fields = fields
