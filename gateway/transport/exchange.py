"""One request to a replica, and the ways it can fail. They are the same for both transports.

Clients read the errors, so they quote no URL or header.
"""

import asyncio
import os
import re
import socket
import ssl
from collections.abc import Callable, Generator
from typing import Any

from gateway.core.errors import ReplicaError, ReplicaUnreachable
from gateway.core.events import Backpressure
from gateway.core.http import Receiver

Head = tuple[int, dict[bytes, bytes]]  # A status and headers.

_WANTS_CERTIFICATE = "it wants a client certificate that it trusts (tls.cert_file)"


class ReplicaExchange:
    """One request under way: it implements `Exchange`. It lasts as long as it has a receiver."""

    __slots__ = ("_error", "_waiter", "hang_up", "receiver", "resent")

    def __init__(self, receiver: Receiver) -> None:
        self.receiver: Receiver | None = receiver
        # Stops whatever works on the exchange at the moment: a connection, or the task opening one.
        self.hang_up: Callable[[], object] | None = None
        self.resent = False  # Whether its first connection was taken for stale.
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None

    def __await__(self) -> Generator[Any, None, None]:
        if self.receiver is not None:
            self._waiter = asyncio.Future()
            try:
                yield from self._waiter
            except BaseException:
                self.abort()
                raise
        if self._error is not None:
            raise self._error

    def deliver(self, head: Head | None, body: bytes) -> Backpressure:
        """Pass what one read brought to the receiver. If that raises, the exchange is aborted."""
        try:
            if head is not None and self.receiver is not None:
                self.receiver.on_head(*head)
            if body and self.receiver is not None:
                return self.receiver.on_body(body)
        except Exception as error:
            self.abort(error)
        return None

    def abort(self, error: BaseException | None = None) -> None:
        """Hang up, and wake the waiter with `error` if there is one."""
        if self.receiver is None:
            return
        self.receiver = None
        self._error = error
        hang_up, self.hang_up = self.hang_up, None
        if hang_up is not None:
            hang_up()
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def finish(self, error: BaseException | None = None) -> None:
        """End the exchange from the transport's side, which sees to the connection itself."""
        self.hang_up = None
        if isinstance(error, ReplicaUnreachable):
            error.died_on_it = self.resent
        self.abort(error)


def unreachable(error: BaseException, connect_timeout: float) -> ReplicaUnreachable:
    """The error for a connection that could not be opened, with its cause in plain words."""
    return ReplicaUnreachable(
        f"Could not connect to the replica: {_reason(error, connect_timeout)}."
    )


def _reason(error: BaseException, connect_timeout: float) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        problem = error.verify_message.rstrip(".")
        return f"its TLS certificate was refused ({problem}); a private CA goes in tls.ca_file"
    if _refuses_certificate(error):
        return _WANTS_CERTIFICATE
    if isinstance(error, ssl.SSLError):
        return f"the TLS handshake failed ({error.reason}); check that it serves https"
    if isinstance(error, socket.gaierror):
        return "its host name was not found"
    if isinstance(error, TimeoutError):
        return f"no connection within {connect_timeout:g} s (timeouts.connect)"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    # Libraries wrap the error that tells, and have one for each address that they tried.
    if isinstance(error, BaseExceptionGroup):
        return _reason(error.exceptions[0], connect_timeout)
    if cause := error.__cause__ or error.__context__:
        return _reason(cause, connect_timeout)
    return "the connection was refused or closed"


def _refuses_certificate(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return bool(re.search("ALERT.*(CERTIFICATE|UNKNOWN_CA)", str(error)))


def closed_early(answer_began: bool, cause: BaseException | None) -> ReplicaError:
    """The error for a connection that ended before the answer did."""
    # Under TLS 1.3, a server judges the client's certificate after the handshake has ended.
    if not answer_began and _refuses_certificate(cause):
        return ReplicaUnreachable(f"Could not connect to the replica: {_WANTS_CERTIFICATE}.")
    when = "before the end of its answer" if answer_began else "without answering"
    return ReplicaError(f"The replica closed the connection {when}.")


def not_http() -> ReplicaError:
    """The error for an answer that cannot be parsed."""
    return ReplicaError("The replica's answer is not valid HTTP/1.1.")


def headers_too_large(limit: int) -> ReplicaError:
    """The error for an answer whose headers pass `limit`."""
    return ReplicaError(
        f"The replica sent more than {limit} bytes of headers (limits.max_headers)."
    )


def compressed() -> ReplicaError:
    """The error for an answer in an encoding that was not asked for."""
    return ReplicaError(
        "The replica compressed its answer (Content-Encoding or Transfer-Encoding), though the "
        "gateway asked it not to. Turn compression off there, or in the proxy in front of it."
    )
