"""Settings of the keys that clients present."""

from pydantic import SecretStr

from gateway.config.values import Count, RelativePath, Section


class KeyConfig(Section):
    name: str
    """Stands for the key in logs and metrics."""
    key: SecretStr | None = None
    """The secret, usually `${A_VARIABLE}`."""
    key_file: RelativePath | None = None
    """A file that holds the secret, in place of `key`."""
    models: list[str] | None = None
    """The models that it may use. Default: all."""
    requests_per_minute: Count | None = None
    """Default: unlimited."""
    tokens_per_minute: Count | None = None
    """Prompt and completion tokens together. Default: unlimited."""
    tokens_per_day: Count | None = None
    """The same, over the last 24 hours. Default: unlimited."""
    admin: bool = False
    """Whether it may use `/admin`."""
