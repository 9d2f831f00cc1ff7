"""Keys: equal for two requests only if the answer to one will do for the other."""

import hashlib
import json
import time
from pathlib import Path

from gateway.config.cache import CacheMode
from gateway.config.models import ModelConfig
from gateway.core.large_json import digest
from gateway.core.parameters import DELIVERY, KNOWN, Json
from gateway.core.requests import TextRequest

TAG_LENGTH = 12

# Every other setting counts, so a new one can cost a miss but never give a wrong answer.
_NOT_SHAPING = {
    "balance",
    "cache",
    "fallback",
    "health",
    "max_concurrency",
    "max_total_concurrency",
    "queue",
    "retry",
    "timeouts",
}
# Counted in another form: as the kinds of replica, or by the content of the file.
_COUNTED_APART = {"api", "backends", "chat_template", "engine", "model"}
# vLLM and llama.cpp draw a seed of their own for these.
_NO_SEED = (None, -1, 2**32 - 1)


def model_tag(name: str) -> str:
    """Starts all of one model's keys, so that they can be cleared together."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:TAG_LENGTH]


class Keys:
    """Makes the keys of one model."""

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        files_digest: str,
        prints_date: bool,
        mode: CacheMode,
        shared: bool,
    ) -> None:
        self._tag = model_tag(name)
        self._prints_date = prints_date
        self._mode = mode
        self._shared = shared
        settings = json.dumps([name, files_digest, _shaping_settings(config)], sort_keys=True)
        self._settings = hashlib.sha256(settings.encode()).digest()

    def covers(self, request: TextRequest) -> bool:
        """Whether the mode caches such a request."""
        fields = request.fields
        is_deterministic = fields.get("temperature") == 0 or fields.get("seed") not in _NO_SEED
        return self._mode == "always" or (is_deterministic and self._mode != "off")

    def for_text(self, request: TextRequest, scope: str, served: str, by_api: bool) -> str:
        """The key of a request that it `covers`. `served` is the model's name on the replicas.

        With `by_api`, clients of other APIs get other keys.
        """
        fields = request.fields
        if "max_completion_tokens" in fields and "max_tokens" not in fields:
            fields = dict(fields)
            fields["max_tokens"] = fields.pop("max_completion_tokens")
        canonical = sorted(fields.items())
        if float in map(type, fields.values()) or not DELIVERY.isdisjoint(fields):
            canonical = [
                (name, _whole(value) if type(value) is float else value)
                for name, value in canonical
                if name not in DELIVERY
            ]
        if request.options.withheld_tools:
            canonical.append(("withheld tools", request.options.withheld_tools))
        api = request.api if by_api or not KNOWN.issuperset(fields) else None
        date = time.strftime("%Y-%m-%d") if self._prints_date and request.kind == "chat" else None
        return self._key(scope, served, request.kind, (request.model, api, date, canonical))

    def for_input(self, scope: str, served: str, parts: tuple[object, ...]) -> str | None:
        return None if self._mode == "off" else self._key(scope, served, "input", parts)

    def _key(self, scope: str, served: str, kind: str, parts: tuple[object, ...]) -> str:
        identity = (None if self._shared else scope, served, kind, parts)
        try:
            hashed = digest(identity, self._settings)
        except TypeError:  # Bytes, a lone surrogate or an integer beyond 64 bits.
            hashed = hashlib.sha256(self._settings + ascii(identity).encode()).digest()
        return f"{self._tag}:{hashed.hex()}"


def _whole(number: float) -> float:
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _shaping_settings(config: ModelConfig) -> Json:
    # Without the defaults, so that keys outlive a release that adds a setting.
    settings = config.model_dump(
        mode="json", exclude=_NOT_SHAPING | _COUNTED_APART, exclude_defaults=True
    )
    if config.tokenizer and Path(config.tokenizer).is_absolute():
        del settings["tokenizer"]
    # A replica with weight 0 gives no answers, so what it gave before is not heard again.
    replicas = [each for each in config.backends if each.weight] or config.backends
    kinds = {
        (each.api or config.api, each.engine or config.engine, each.model or config.model or "")
        for each in replicas
    }
    return settings | {"backends": sorted(kinds)}
