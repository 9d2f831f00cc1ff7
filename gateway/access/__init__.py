"""Who is calling, what they may use, and how much."""

import logging
from collections.abc import Mapping

from gateway.access.keys import Secret, digest_of, require_local, revocations, secrets_of
from gateway.access.limits import Meter, Reservation
from gateway.config.schema import KeyConfig
from gateway.core.errors import Forbidden, Unauthorized
from gateway.shared.redis import RedisLink

__all__ = ["Access", "Caller", "Meter", "Reservation"]

logger = logging.getLogger(__name__)


class Caller:
    """The holder of one key; or anybody, where there are no keys."""

    def __init__(
        self,
        key: KeyConfig | None = None,
        meter: Meter | None = None,
        redis: RedisLink | None = None,
    ) -> None:
        self.name = key.name if key else ""
        self.admin = key is not None and key.admin
        self.priority: str = key.priority if key else "normal"
        self.max_concurrency = key.max_concurrency if key else None
        self.limited = meter is not None
        self._models = None if key is None or key.models is None else frozenset(key.models)
        self.restricted = self._models is not None  # Whether it has a list of models.
        self._key = key
        self._meter = meter
        self._redis = redis

    def may_use(self, model: str) -> bool:
        """Whether the key's `models` allow this model."""
        return self._models is None or model in self._models

    def may_fall_back_to(self, model: str) -> bool:
        """Whether this model may answer in place of one that the key asked for."""
        return self._key is None or self._key.fallback == "any" or self.may_use(model)

    async def check(self, ask_all: bool) -> None:
        """Raise `RateLimited` if the key has no room. `ask_all` includes other workers' use."""
        if self._key and self._meter:
            await self._meter.check(self._key, self._redis, ask_all)

    async def admit(self, estimate: int = 0) -> Reservation:
        """Count one request and reserve `estimate` tokens, or raise `RateLimited`.

        The reservation must be settled, however the request ends.
        """
        if self._key is None or self._meter is None:
            return Reservation()
        return await self._meter.admit(self._key, self._redis, estimate)


class Access:
    """The configured keys. It tells who a request comes from.

    `meters` holds what each key has used, by its name, and is brought up to date with `keys`.
    """

    def __init__(
        self, keys: list[KeyConfig], redis: RedisLink | None, meters: dict[str, Meter] | None = None
    ) -> None:
        self._anonymous = None if keys else Caller()
        self._callers: dict[bytes, tuple[Secret, Caller]] = {}
        meters = {} if meters is None else meters
        for name in meters.keys() - {key.name for key in keys}:
            del meters[name]
        for key in keys:
            meter = None
            if key.requests_per_minute or key.tokens_per_minute or key.tokens_per_day:
                meter = meters.setdefault(key.name, Meter(key.name))
            caller = Caller(key, meter, redis)
            self._callers |= {secret.digest: (secret, caller) for secret in secrets_of(key)}
        for revocation in revocations(keys):
            logger.warning("%s", revocation)

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        """The caller whose key is in the headers (with names in lower case), or `Unauthorized`."""
        if self._anonymous:
            return self._anonymous
        scheme, _, token = headers.get(b"authorization", b"").strip().partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        api_key = headers.get(b"x-api-key", b"").strip()
        # Some clients send both, with a placeholder in one.
        refusal = None
        for given in (bearer, api_key):
            if given and (found := self._callers.get(digest_of(given))):
                secret, caller = found
                if not (refusal := secret.refusal()):
                    return caller
        if bearer or api_key:
            raise refusal or Unauthorized("The API key is not valid.")
        raise Unauthorized(
            "An API key is needed: send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )

    def require_admin(self, headers: Mapping[bytes, bytes], client_host: str | None) -> None:
        """Raise `Unauthorized` or `Forbidden` unless the request may use `/admin`."""
        if self._anonymous:
            require_local(headers, client_host)
        elif not (caller := self.identify(headers)).admin:
            raise Forbidden(f"The key {caller.name!r} is not an admin key.")
