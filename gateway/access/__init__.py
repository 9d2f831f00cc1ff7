"""Who is calling, what they may use, and how much."""

import hashlib
import secrets
from collections.abc import Mapping

from gateway.access.limits import Meter, Reservation
from gateway.access.local import require_local
from gateway.config.document import decode
from gateway.config.keys import KeyConfig
from gateway.core.errors import Forbidden, Unauthorized
from gateway.shared.redis import RedisLink

__all__ = ["Access", "Caller", "Reservation"]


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
        self.limited = meter is not None
        self._models = None if key is None or key.models is None else frozenset(key.models)
        self._key = key
        self._meter = meter
        self._redis = redis

    def may_use(self, model: str) -> bool:
        return self._models is None or model in self._models

    async def admit(self, estimate: int = 0) -> Reservation:
        """Count one request and reserve `estimate` tokens, or raise `RateLimited`.

        The reservation must be settled, however the request ends.
        """
        if self._key is None or self._meter is None:
            return Reservation()
        return await self._meter.admit(self._key, self._redis, estimate)

    def spend(self, tokens: int) -> None:
        Reservation(self._meter).settle(tokens)


class Access:
    def __init__(
        self, keys: list[KeyConfig], redis: RedisLink | None, previous: "Access | None" = None
    ) -> None:
        """Raises `ValueError` for a secret that cannot be read, is empty, or is given twice."""
        self._anonymous = None if keys else Caller()
        self._salt = secrets.token_bytes(16)
        self._callers: dict[bytes, Caller] = {}
        self._meters: dict[str, Meter] = {}
        earlier = previous._meters if previous else {}
        for key in keys:
            meter = None
            if key.requests_per_minute or key.tokens_per_minute or key.tokens_per_day:
                meter = self._meters[key.name] = earlier.get(key.name) or Meter(key.name)
            digest = self._digest(_secret(key))
            if twin := self._callers.get(digest):
                raise ValueError(f"The keys {twin.name!r} and {key.name!r} have the same secret.")
            self._callers[digest] = Caller(key, meter, redis)

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        """Header names are in lower case. Raises `Unauthorized`."""
        if self._anonymous:
            return self._anonymous
        scheme, _, token = headers.get(b"authorization", b"").strip().partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        api_key = headers.get(b"x-api-key", b"").strip()
        # Some clients send both, with a placeholder in one.
        for secret in (bearer, api_key):
            if secret and (caller := self._callers.get(self._digest(secret))):
                return caller
        if bearer or api_key:
            raise Unauthorized("The API key is not valid.")
        raise Unauthorized(
            "An API key is needed: send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )

    def require_admin(self, headers: Mapping[bytes, bytes], client_host: str | None) -> None:
        """Raises `Unauthorized` or `Forbidden`."""
        if self._anonymous:
            require_local(headers, client_host)
        elif not (caller := self.identify(headers)).admin:
            raise Forbidden(f"The key {caller.name!r} is not an admin key.")

    def _digest(self, secret: bytes) -> bytes:
        # Only keyed digests are compared, so the time taken tells nothing of how near a guess was.
        return hashlib.blake2s(secret, key=self._salt).digest()


def _secret(key: KeyConfig) -> bytes:
    text = key.key.get_secret_value() if key.key else ""
    if key.key_file is not None:
        try:
            text = decode(key.key_file.read_bytes())
        except (OSError, UnicodeError):
            # Without the path, which may be the secret itself, given by mistake.
            raise ValueError(f"The key_file of {key.name!r} cannot be read.") from None
    if not text.strip():
        raise ValueError(f"The secret of {key.name!r} is empty.")
    return text.strip().encode()
