"""From a file to a `Config`, or to a report of everything that is wrong with it."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gateway.config.checks import cross_check, find, named_files, settle_defaults
from gateway.config.document import Document, read_document
from gateway.config.faults import ConfigError, Fault, KeyPath, explain
from gateway.config.reading import Reader
from gateway.config.schema import Config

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
