"""Kinds of value that settings share, read as people write them."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
)

_QUANTITY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MAX_DAYS = 36500  # Redis refuses expiry times that overflow.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmg", start=1)
    for suffix in ("", "b", "ib")
}


class Section(BaseModel):
    """A group of settings. A field's docstring is its entry in the reference and the schema."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        validate_default=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )


def _quantity(value: object, units: dict[str, Any], expected: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    found = _QUANTITY.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if not found or found[2] not in units:
        raise ValueError(f"expected {expected}")
    return float(float(found[1]) * units[found[2]])


def _seconds(value: object) -> float:
    seconds = _quantity(value, _SECONDS, "a duration such as 500ms, 30s, 5m, 1h or 30")
    if seconds > _MAX_DAYS * _SECONDS["d"]:
        raise ValueError(f"expected at most {_MAX_DAYS}d")
    return seconds


def _bytes(value: object) -> float:
    return _quantity(value, _BYTES, "a size such as 512kB, 32MB or 1GB") // 1


def config_folder(info: ValidationInfo) -> Path:
    """Relative paths start at the config file, which the loader gives as `folder`."""
    return Path((info.context or {}).get("folder", "."))


def beside(folder: Path, path: Path) -> Path:
    try:
        return folder / path.expanduser()
    except (RuntimeError, ValueError):  # `~name`, where there is no such user.
        return folder / path


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return beside(config_folder(info), path)


def _described_as(kind: str) -> WithJsonSchema:
    return WithJsonSchema({"type": ["number", "string"], "x-kind": kind})


Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds), _described_as("duration")]
Size = Annotated[int, Field(gt=0), BeforeValidator(_bytes), _described_as("size")]
Count = Annotated[int, Field(ge=1)]
RelativePath = Annotated[Path, AfterValidator(_beside_config)]
