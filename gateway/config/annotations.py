"""Questions about the schema's type annotations."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel


def alternatives(annotation: Any) -> list[Any]:
    """The types that a value may have, without their constraints."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [annotation]


def section_of(annotation: Any) -> type[BaseModel] | None:
    for kind in alternatives(annotation):
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind
    return None


def item_of(annotation: Any, *containers: type) -> Any:
    """The type of a container's items or values; None if it is no such container."""
    for kind in alternatives(annotation):
        if get_origin(kind) in containers:
            return get_args(kind)[1 if get_origin(kind) is dict else 0]
    return None


def choices_of(annotation: Any) -> list[Any]:
    literals = (kind for kind in alternatives(annotation) if get_origin(kind) is Literal)
    return [choice for literal in literals for choice in get_args(literal)]


def sections(section: type[BaseModel], place: str = "") -> Iterator[tuple[str, type[BaseModel]]]:
    """This section and all within it, each with its place, such as `models.NAME.timeouts`."""
    yield place, section
    for name, field in section.model_fields.items():
        for suffix, annotation in (
            ("", field.annotation),
            ("[]", item_of(field.annotation, list, tuple)),
            (".NAME", item_of(field.annotation, dict)),
        ):
            if inner := section_of(annotation):
                yield from sections(inner, f"{place}.{name}{suffix}".removeprefix("."))
