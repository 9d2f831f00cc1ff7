"""Settings of the keys that clients present."""

import contextlib
import re
from datetime import UTC, date, datetime, time
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, SecretStr

from gateway.config.values import Count, RelativePath, Section


def _sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise ValueError("expected the 64 hex digits of a SHA-256 hash")
    return text.strip().lower()


def _moment(value: object) -> datetime:
    """A date stands for the end of that day. Without a time zone, it is UTC."""
    if isinstance(value, str | date):
        text = str(value).strip()
        with contextlib.suppress(ValueError):
            return datetime.combine(date.fromisoformat(text), time.max, UTC)
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise ValueError("expected a date such as 2027-06-30, or a time such as 2027-06-30T18:00Z")


Sha256 = Annotated[str, AfterValidator(_sha256)]


class KeyConfig(Section):
    """One client's key: its secrets, its rights and its limits."""

    name: str
    """Stands for the key in logs and metrics."""
    key: SecretStr | list[SecretStr] | None = None
    """The secret, usually `${A_VARIABLE}`. In a list, every secret is valid."""
    key_file: RelativePath | list[RelativePath] | None = None
    """A file that holds the secret, in place of `key`. Deleting it revokes the secret."""
    key_sha256: Sha256 | list[Sha256] | None = None
    """The secret's SHA-256 hash in hex, in place of `key`."""
    expires: Annotated[datetime, BeforeValidator(_moment)] | None = None
    """The last day, in UTC, or the last moment at which it is valid. Default: never."""
    models: list[str] | None = None
    """The models and aliases that it may use. Default: all."""
    fallback: Literal["any", "listed"] = "any"
    """`listed` keeps its prompts from fallback models that are not in `models`."""
    requests_per_minute: Count | None = None
    """Default: unlimited."""
    tokens_per_minute: Count | None = None
    """Prompt and completion tokens together. Default: unlimited."""
    tokens_per_day: Count | None = None
    """The same, over the last 24 hours. Default: unlimited."""
    priority: Literal["high", "normal", "low"] = "normal"
    """Its rank in a model's queue. Under `adaptive`, `low` takes only the capacity that is left."""
    max_concurrency: Count | None = None
    """Requests that it may have on replicas at a time. More wait. Default: unlimited."""
    admin: bool = False
    """Whether it may use `/admin`."""
