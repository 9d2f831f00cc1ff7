"""Settings of the keys that clients present."""

import codecs
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from gateway.config.values import Count, RelativePath, Section


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the key_file {path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", "replace")


class KeyConfig(Section):
    name: Annotated[str, Field(min_length=1)]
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
    admin: bool = False
    """Whether it may use `/admin`."""

    @model_validator(mode="after")
    def _has_a_secret(self) -> Self:
        self.read_secret()
        return self

    def read_secret(self) -> str:
        """Raises `ValueError` unless there is one, and a client could send it in a header."""
        if self.key is not None and self.key_file is None:
            secret = self.key.get_secret_value().strip()
        elif self.key is None and self.key_file is not None:
            secret = _read(self.key_file).strip()
        else:
            raise ValueError(f"expected either key or key_file for {self.name!r}")
        if not secret:
            raise ValueError(f"the secret of {self.name!r} is empty")
        if not re.fullmatch(r"[ -~]+", secret):
            raise ValueError(f"expected one line of printable ASCII as the secret of {self.name!r}")
        return secret


def distinct_keys(keys: list[KeyConfig]) -> list[KeyConfig]:
    """Raises `ValueError` if two keys have one name or one secret."""
    owners: dict[str, str] = {}
    names = set()
    for key in keys:
        if key.name in names:
            raise ValueError(f"two keys are named {key.name!r}")
        names.add(key.name)
        owner = owners.setdefault(key.read_secret(), key.name)
        if owner != key.name:
            raise ValueError(f"the keys {owner!r} and {key.name!r} have the same secret")
    return keys
