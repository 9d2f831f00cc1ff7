"""From a file to a `Config`, or to a report of everything that is wrong with it.

Values may name environment variables: `${NAME}`, `${NAME:-default}`, and `$$` for a dollar.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic.fields import FieldInfo

from gateway.config.checks import cross_check, find, named_files, settle_defaults
from gateway.config.document import AMBIGUOUS_WORDS, Document, Unquoted, read_document
from gateway.config.faults import ConfigError, Fault, KeyPath, closest, did_you_mean, explain
from gateway.config.schema import Config, KeyConfig

_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_BOOLEANS = {"true": True, "false": False}

_REFERENCE = re.compile(
    r"\$\$|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>(?:(?!\$\{)[^}])*))?\})?", re.ASCII
)
_WITHOUT_BRACES = re.compile(r"\$[A-Z_][A-Z0-9_]+")


class Reader:
    """Substitutes variables, gives scalars their types, and drops empty and unknown settings."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self.faults: list[Fault] = []
        # Settings whose fault is known, so that what follows from it need not be reported.
        self.explained: set[KeyPath] = set()
        # Keys that may be a misplaced secret, and what to show in their place.
        self.masks: dict[KeyPath, str] = {}

    def read(self, value: object, annotation: Any, path: KeyPath = ()) -> Any:
        """The value at `path`, made ready to be validated as `annotation`. Collects its faults."""
        if section := section_of(annotation):
            if isinstance(value, Mapping):
                return self._section(value, section, path)
            if value is None:
                return {}
        if isinstance(value, Mapping):
            return self._mapping(
                value, Any if annotation is Any else item_of(annotation, dict), path
            )
        if isinstance(value, list | tuple):
            kind = item_of(annotation, list, tuple) or Any
            return [self.read(item, kind, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            return self._scalar(value, annotation, path)
        if isinstance(value, SecretStr):
            return value.get_secret_value()
        return str(value) if isinstance(value, Path) else value

    def _mapping(self, given: Mapping[Any, object], kind: Any, path: KeyPath) -> dict[str, Any]:
        mapping = {}
        for key, value in given.items():
            name = str(key)
            if kind is None or SecretStr in alternatives(kind):
                self.masks[*path, name] = _first_word(name) if kind else "…"
            # In braces, `a:1` is a key without a value, and so is the 7 of `a: 0,7`.
            if kind is Any and value is None and (":" in name or name.isdigit()):
                advice = "put a space after a colon, and a point in a decimal number"
                self._report((*path, name), f"a name without a value; {advice}")
            mapping[name] = self.read(value, kind or Any, (*path, name))
        return mapping

    def _section(
        self, given: Mapping[Any, object], section: type[BaseModel], path: KeyPath
    ) -> dict[str, Any]:
        settings = {}
        for name, value in given.items():
            field = section.model_fields.get(name)
            if field is None:
                if path or not str(name).startswith("x-"):
                    self._unknown(str(name), section, path)
            elif value is not None:
                value = self.read(value, field.annotation, (*path, name))
                is_secret = section is KeyConfig and str(name).startswith("key")
                if value != "" or not (is_secret or _empty_means_default(field)):
                    settings[name] = value
            elif section is KeyConfig and name == "models":
                # Deleting the last item of the list must not allow every model.
                self._report((*path, name), "expected a list: [] for none; leave it out for all")
        return settings

    def _scalar(self, written: str, annotation: Any, path: KeyPath) -> object:
        text, problems = substitute(written, self._environment)
        for problem in problems:
            self._report(path, problem)
        text = str(text)
        kinds = alternatives(annotation)
        if SecretStr in kinds:
            return text.strip()
        if str in kinds or Path in kinds:
            return text
        if text.lower() in choices_of(annotation):
            return text.lower()
        if not isinstance(written, Unquoted):
            return text
        if annotation is Any and text.lower() in AMBIGUOUS_WORDS:
            self._report(path, f"write true or false for a switch, or quote `{text}` for text")
        if _INTEGER.fullmatch(text):
            return int(text)
        if _DECIMAL.fullmatch(text):
            return float(text)
        # Validation would take `port: true` for 1.
        return text if int in kinds or float in kinds else _BOOLEANS.get(text.lower(), text)

    def _report(self, path: KeyPath, message: str) -> None:
        self.faults.append(Fault(path, message))
        self.explained.add(path)

    def _unknown(self, name: str, section: type[BaseModel], path: KeyPath) -> None:
        known = section.model_fields
        word = _first_word(name).removesuffix("…")
        meant = closest(word, known)
        homes = [
            place or "the top level" for place, s in sections(Config) if word in s.model_fields
        ]
        if word in known:
            advice = f"write `{word}: value`, with a space after the colon"
        elif meant and (not homes or closest(word, known, cutoff=0.85)):
            advice = f"did you mean `{meant}`?"
        elif homes:
            advice = f"check the indentation: it belongs in {' or '.join(homes)}"
        else:
            advice = f"expected one of {', '.join(known)}"
        self.faults.append(Fault((*path, name), f"unknown setting; {advice}"))
        if meant:
            self.explained.add((*path, meant))
        holds_secrets = any(SecretStr in alternatives(f.annotation) for f in known.values())
        is_a_name = meant or not holds_secrets or re.fullmatch(r"[a-z_]{1,24}", word)
        self.masks[*path, name] = _first_word(name) if is_a_name else "…"


def _first_word(key: str) -> str:
    """Without its space, `key:secret` is all one key."""
    return re.sub(r"(?s)[:=\s].+", "…", key)


def _empty_means_default(field: FieldInfo) -> bool:
    """So that `${NAME:-}` makes a setting optional. Never a list: `keys` must not vanish."""
    if section_of(field.annotation) or item_of(field.annotation, list, tuple, dict):
        return False
    return field.default is None or str not in alternatives(field.annotation)


def substitute(text: str, environment: Mapping[str, str]) -> tuple[str, list[str]]:
    """The text with its variables replaced, and a message for each that could not be."""
    if _WITHOUT_BRACES.fullmatch(text):
        # Taken as it stands, `key: $TEAM_KEY` would be a secret that anyone can guess.
        return text, ["a variable needs braces, as in ${NAME}; write $$ for a dollar sign"]
    problems = []

    def replace(reference: re.Match[str]) -> str:
        name, default = reference["name"], reference["default"]
        if reference[0] == "$$":
            return "$"
        if name is None:
            problems.append("expected ${NAME} or ${NAME:-default}; write $$ for a dollar sign")
        elif default is not None:
            return environment.get(name) or default
        elif name in environment:
            return environment[name]
        else:
            advice = did_you_mean(name, environment, cutoff=0.8)
            advice = advice or f"; set it, or give a default as in ${{{name}:-default}}"
            problems.append(f"the environment variable {name} is not set{advice}")
        return reference[0]

    return _REFERENCE.sub(replace, text), problems


def alternatives(annotation: Any) -> list[Any]:
    """The types that a value may have, without their constraints."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [annotation]


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The section that a setting of this type holds, if it holds one."""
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
    """The literal values that a setting of this type may have."""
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


__all__ = ["ConfigError", "ExtraChecks", "Fault", "load_config", "parse_config"]

ExtraChecks = Callable[[Config], Iterable[tuple[KeyPath, str]]]

_MAX_FILE_SIZE = 4 * 2**20


def load_config(
    path: str | os.PathLike[str], extra_checks: ExtraChecks | None = None, *, revoking: bool = False
) -> Config:
    """Read a YAML file. Raises `ConfigError` with all its faults.

    `extra_checks` gets the config if it fits the schema, and yields key paths with messages.
    If `revoking`, a key's file that is gone or empty is no fault: that secret is revoked.
    """
    source = Path(path)
    try:
        document = read_document(_content(source))
    except ConfigError as error:
        raise ConfigError(error.faults, source) from None
    # A save that is half written looks like this, and must not take every model away.
    if document.data is None:
        raise ConfigError([Fault((), "the file is empty; expected at least `models`")], source)
    # Links are not resolved: a mounted ConfigMap's real folder changes with every update.
    return _validate(document, source.absolute().parent, source, extra_checks, revoking)


def parse_config(data: Mapping[str, Any], folder: Path = Path()) -> Config:
    """Like `load_config`, for data that comes from no file. It may have no models."""
    return _validate(Document(data), folder.absolute(), None, None, False)


def _content(source: Path) -> bytes:
    try:
        with source.open("rb") as file:
            content = file.read(_MAX_FILE_SIZE + 1)
    except OSError as error:
        raise ConfigError([Fault((), f"cannot read the file: {error.strerror}")]) from None
    if len(content) > _MAX_FILE_SIZE:
        raise ConfigError([Fault((), f"the file is over {_MAX_FILE_SIZE // 2**20} MB")])
    return content


def _validate(
    document: Document,
    folder: Path,
    source: Path | None,
    extra_checks: ExtraChecks | None,
    revoking: bool,
) -> Config:
    reader = Reader(os.environ)
    data = reader.read(document.data, Config)
    files = named_files(data, folder)
    faults = list(cross_check(data, files, revoking))
    for path, defaults in find(data, "models.*.defaults", dict):
        faults += settle_defaults(defaults, path)
    if (
        source
        and isinstance(data, dict)
        and data.get("models", {}) == {}
        and not data.get("discover")
    ):
        faults.append(Fault(("models",), "expected at least one model"))

    config = None
    try:
        config = Config.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        faults += explain(error, data)

    found = document.faults + reader.faults + _first_of_each(faults, reader.explained)
    if config and extra_checks:
        explained = {fault.path for fault in found}
        extra = _run(extra_checks, config, is_faulty=bool(found))
        found += (fault for fault in extra if fault.path not in explained)
    if config and not found:
        return config
    found += document.suspects
    raise ConfigError(_locate(found, document, reader.masks), source, files.values())


def _first_of_each(faults: list[Fault], explained: set[KeyPath]) -> list[Fault]:
    first: dict[KeyPath, Fault] = {}
    for fault in faults:
        if fault.path not in explained:
            first.setdefault(fault.path, fault)
    return list(first.values())


def _run(extra_checks: ExtraChecks, config: Config, is_faulty: bool) -> list[Fault]:
    faults = []
    try:
        for path, message in extra_checks(config):
            faults.append(Fault(path, message))
    except Exception:
        # A check may trip over a fault that is already known, such as a missing file.
        if not is_faulty:
            raise
    return faults


def _locate(faults: list[Fault], document: Document, masks: dict[KeyPath, str]) -> list[Fault]:
    located = (
        Fault(
            tuple(masks.get(fault.path[: end + 1], step) for end, step in enumerate(fault.path)),
            fault.message,
            fault.line or document.line_of(fault.path),
        )
        for fault in faults
    )
    return sorted(dict.fromkeys(located), key=lambda fault: fault.line or 0)
