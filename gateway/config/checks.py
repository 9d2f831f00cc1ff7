"""Checks that span several settings, or look at other files.

They read the data before validation and pass over what has the wrong shape, so that their faults
are reported together with the schema's.
"""

import hashlib
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import orjson
from pydantic import ConfigDict, TypeAdapter, ValidationError

from gateway.config.document import decode
from gateway.config.faults import Fault, KeyPath, did_you_mean, dotted, explain
from gateway.config.models import ReplicaConfig
from gateway.config.tool_formats import FORMATS
from gateway.config.values import HEADER_NAME, HEADER_VALUE, RESERVED_HEADERS, beside
from gateway.core.parameters import DELIVERY, KNOWN, ChatFields, CompletionFields, Json

T = TypeVar("T")

_SECRET_SETTINGS = ("key", "key_file", "key_sha256")
_NO_SECRET = "the secret is missing or empty; give it in `key`, `key_file` or `key_sha256`"
_NOT_FOR_A_HEADER = "expected one line of printable ASCII, as it travels in an HTTP header"

_CLIENTS_OWN = DELIVERY | {"messages", "prompt"}


def find(data: Any, pattern: str, kind: type[T], path: KeyPath = ()) -> Iterator[tuple[KeyPath, T]]:
    """The values of this kind at a dotted path, where `*` is any key and `#` any index."""
    if not pattern:
        if isinstance(data, kind):
            yield path, data
        return
    step, _, rest = pattern.partition(".")
    keys: list[Any] = []
    if isinstance(data, dict):
        keys = [key for key in data if step in (key, "*")]
    elif isinstance(data, list) and step == "#":
        keys = list(range(len(data)))
    for key in keys:
        yield from find(data[key], rest, kind, (*path, key))


def named_files(data: object, folder: Path) -> dict[KeyPath, Path]:
    """The files that the config names, by the setting that names each."""
    patterns = (
        "tls.*",
        "redis.ca_file",
        "keys.#.key_file",
        "keys.#.key_file.#",
        "models.*.chat_template",
    )
    return {
        path: beside(folder, Path(name))
        for pattern in patterns
        for path, name in find(data, pattern, str)
    }


def cross_check(data: object, files: dict[KeyPath, Path], revoking: bool) -> Iterator[Fault]:
    """The faults that the schema cannot see. If `revoking`, a key's file may be gone or empty."""
    texts: dict[KeyPath, str] = {}
    for path, file in files.items():
        revocable = revoking and path[0] == "keys"
        try:
            text = _read(file, path)
        except ValueError as error:
            if not revocable:
                yield Fault(path, str(error))
        else:
            if text.strip() or not revocable:
                texts[path] = text
    yield from _client_certificate(files, texts)
    yield from _model_names(data)
    yield from _keys(data, texts)
    yield from _replicas(data)
    yield from _headers(data)
    yield from _tool_formats(data)
    yield from _dropped_fields(data)


def _tool_formats(data: object) -> Iterator[Fault]:
    known = ["auto", "prompt", *FORMATS]
    for path, name in find(data, "models.*.tool_format", str):
        if name not in known:
            yield Fault(path, f"expected one of {', '.join(known)}{did_you_mean(name, known)}")


def _dropped_fields(data: object) -> Iterator[Fault]:
    for path, name in find(data, "models.*.drop_params.#", str):
        if name in ("messages", "prompt", "input", "model"):
            yield Fault(path, f"`{name}` cannot be dropped: no request works without it")
        elif name not in KNOWN and (advice := near_miss(name)):
            yield Fault(path, f"unknown request field{advice}")


def _read(file: Path, path: KeyPath) -> str:
    # What was given as a key's file may be the key itself.
    shown = "the file" if "key_file" in path else repr(str(file))
    try:
        if not file.is_file():
            reason = "it is not a file" if file.exists() else "it does not exist"
            raise ValueError(f"cannot read {shown}: {reason}")
        if path[-1] == "ca_file":
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
            return ""
        return decode(file.read_bytes())
    except ssl.SSLError:
        raise ValueError(f"expected certificates in PEM format in {shown}") from None
    except OSError as error:
        raise ValueError(f"cannot read {shown}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"expected UTF-8 text in {shown}") from None


def _client_certificate(files: dict[KeyPath, Path], texts: dict[KeyPath, str]) -> Iterator[Fault]:
    certificate, key = ("tls", "cert_file"), ("tls", "key_file")
    if key in files and certificate not in files:
        yield Fault(key, "expected `cert_file` too")
    elif certificate in texts and (key in texts or key not in files):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            # Given no password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(files[certificate], files.get(key), password="")
        except OSError:
            expected = "a certificate in PEM format, and its own private key without a passphrase"
            yield Fault(certificate, f"expected {expected}, here or in `key_file`")


def _model_names(data: object) -> Iterator[Fault]:
    models = [str(path[1]) for path, _ in find(data, "models.*", object)]
    aliases = [str(path[1]) for path, _ in find(data, "aliases.*", object)]
    for section, names in (("models", models), ("aliases", aliases)):
        for name in names:
            if not name.strip() or not name.isprintable():
                yield Fault((section, name), "expected a model name of printable characters")
    for path, _ in find(data, "discover.#.model", str):
        yield Fault(path, "each model keeps its own name here; to serve only one, use `models`")
    discovers = any(find(data, "discover", str)) or any(find(data, "discover.#", object))
    for path, name in _model_references(data):
        known = models + aliases if path[0] == "keys" else models
        if name not in known and not discovers:
            advice = did_you_mean(name, known) or "; expected a name from `models`"
            yield Fault(path, f"no model is called {name!r}{advice}")
        elif path[:2] == ("models", name):
            yield Fault(path, "a model cannot fall back to itself")


def _model_references(data: object) -> Iterator[tuple[KeyPath, str]]:
    for pattern in ("models.*.fallback.#", "keys.#.models.#", "aliases.*"):
        for path, value in find(data, pattern, object):
            if isinstance(value, str | int | float):
                yield path, str(value)
    for path, _ in find(data, "aliases.*.*", object):
        yield path, str(path[-1])


def _keys(data: object, texts: dict[KeyPath, str]) -> Iterator[Fault]:
    names: dict[str, KeyPath] = {}
    for path, name in find(data, "keys.#.name", str):
        if not name.strip():
            yield Fault(path, "expected a name that is not empty")
        elif names.setdefault(name, path) != path:
            yield Fault(path, f"{dotted(names[name][:2])} has the same name")
    owners: dict[str, KeyPath] = {}  # By the hash of a secret.
    for path, key in find(data, "keys.#", dict):
        kind, *others = [kind for kind in _SECRET_SETTINGS if kind in key] or ["key"]
        if others:
            yield Fault(path, f"expected either `{kind}` or `{others[0]}`, not both")
        elif not key.get(kind):
            yield Fault((*path, kind), _NO_SECRET)
        for here, given in (*find(key, kind, str, path), *find(key, f"{kind}.#", str, path)):
            secret = texts.get(here) if kind == "key_file" else given
            if secret is None or others:
                continue
            secret = secret.strip()
            digest = secret.lower() if kind == "key_sha256" else _sha256(secret)
            if not secret or digest == _sha256(""):
                yield Fault(here, _NO_SECRET)
            elif not _fits_header(secret):
                yield Fault(here, _NOT_FOR_A_HEADER)
            elif owners.setdefault(digest, path) != path:
                yield Fault(here, f"{dotted(owners[digest])} has the same secret")


def _sha256(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _replicas(data: object) -> Iterator[Fault]:
    for model_path, model in find(data, "models.*", dict):
        seen: dict[tuple[str, ...], KeyPath] = {}
        for path, given in find(model, "backends.#", object, model_path):
            try:
                replica = ReplicaConfig.model_validate(given)
            except ValidationError:
                continue
            # One server may hold several copies of a model, or be told apart by a header.
            identity = (
                replica.url.lower(),
                str(replica.model or model.get("model") or model_path[1]),
                str(replica.api or model.get("api", "auto")),
                replica.api_key.get_secret_value() if replica.api_key else "",
                *sorted(f"{k}: {v.get_secret_value()}" for k, v in replica.headers.items()),
            )
            if seen.setdefault(identity, path) != path:
                first = dotted(seen[identity][2:])
                yield Fault(path, f"the same replica as {first}; use `weight` to send it more")


def _headers(data: object) -> Iterator[Fault]:
    replicas = (*find(data, "models.*.backends.#", dict), *find(data, "discover.#", dict))
    for replica_path, replica in replicas:
        for pattern in ("api_key", "headers.*"):
            for path, value in find(replica, pattern, str, replica_path):
                if not _fits_header(value):
                    yield Fault(path, _NOT_FOR_A_HEADER)
        seen = set()
        for path, _ in find(replica, "headers.*", object, replica_path):
            name = str(path[-1]).lower()
            if not HEADER_NAME.fullmatch(name):
                yield Fault(path, "expected a header name such as X-Team, then `: ` and its value")
            elif name in RESERVED_HEADERS:
                yield Fault(path, "the gateway sets this header itself")
            elif name == "authorization" and "api_key" in replica:
                yield Fault(path, "`api_key` sets this header too; keep one of them")
            elif name in seen:
                yield Fault(path, "duplicate header; names are the same in any case")
            seen.add(name)


def _fits_header(value: str) -> bool:
    return value.isascii() and HEADER_VALUE.fullmatch(value) is not None


def settle_defaults(defaults: Json, path: KeyPath) -> list[Fault]:
    """Hold a model's `defaults` to the rules of the request fields that they stand in for.

    Reports what no request could carry, and turns quoted numbers into numbers, in place.
    """
    faults = []
    for name in defaults:
        here = (*path, name)
        if name in _CLIENTS_OWN:
            faults.append(Fault(here, "only the client can give this field"))
        elif name in KNOWN:
            faults += _settle(defaults, name, here)
        elif advice := near_miss(name):
            faults.append(Fault(here, f"unknown request field{advice}"))
        try:
            orjson.dumps(defaults[name])
        except TypeError:
            faults.append(Fault(here, "expected a value that JSON can hold"))
    return faults


def near_miss(name: str) -> str:
    """Advice for a misspelt request field. Servers have their own, so it must be very near."""
    return did_you_mean(name.replace("-", "_"), KNOWN, cutoff=0.88)


def _settle(defaults: Json, name: str, path: KeyPath) -> list[Fault]:
    value = defaults[name]
    faults: list[Fault] = []
    # `logprobs` is a switch in chat and a count in completions.
    order = (CompletionFields, ChatFields) if type(value) is int else (ChatFields, CompletionFields)
    for fields in order:
        annotation = get_type_hints(fields, include_extras=True).get(name)
        if annotation is None:
            continue
        adapter = TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))
        try:
            settled = adapter.validate_python(value, strict=isinstance(value, bool))
        except ValidationError as error:
            faults = list(explain(error, value, path))
        else:
            defaults[name] = _with_types_of(settled, value)
            return []
    return faults


def _with_types_of(settled: object, given: object) -> object:
    """Validation drops the nested fields that it doesn't know, so take only its scalars."""
    if isinstance(given, dict) and isinstance(settled, dict):
        return {key: _with_types_of(settled.get(key, item), item) for key, item in given.items()}
    if isinstance(given, list) and isinstance(settled, list):
        return [_with_types_of(*pair) for pair in zip(settled, given, strict=True)]
    return given if type(given) is int and type(settled) is float else settled
