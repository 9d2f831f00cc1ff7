"""A request's fields on their way in: what may not come twice, the model's settings, their size."""

from collections.abc import Callable, Iterable

from gateway.config.models import ModelConfig
from gateway.core.errors import InvalidRequest
from gateway.core.large_json import dump
from gateway.core.parameters import ADAPTER_FIELDS, KNOWN, Json

BYTES_A_TOKEN = 4
# What an image or a recording is taken to cost. Its size in bytes says little about that.
_TOKENS_A_MEDIUM = 500

MODEL_FIELDS = ADAPTER_FIELDS | {"model", "chat_template"}
TEXT_FIELDS = MODEL_FIELDS | {
    *("messages", "prompt", "tools", "stop", "stream", "stream_options"),
    *("n", "best_of", "max_tokens", "max_completion_tokens"),
}
POOLING_FIELDS = MODEL_FIELDS | {"input", "messages", "query", "documents"}

# Other servers' names for our fields, folded.
_SYNONYMS = {
    "modelname": "model",
    "conversation": "messages",
    "inputids": "prompt",
    "prompttokenids": "prompt",
    "ncmpl": "n",
    "numreturnsequences": "n",
    "npredict": "maxtokens",
    "numpredict": "maxtokens",
    "maxnewtokens": "maxtokens",
}
# In a JSON schema, the names below these are the client's own.
_SCHEMA_WORDS = frozenset({"properties", "$defs", "definitions", "const", "default"})
# Servers merge `chat_template_kwargs` into the arguments of their renderer.
_RENDERER_ARGUMENTS = frozenset({"chattemplate", "messages"})


def remove_doubles(fields: Json, guarded: frozenset[str], config: ModelConfig) -> tuple[str, ...]:
    """Take out every other spelling of a field that the gateway has checked or will set.

    A server may read `Model` as `model`, or unpack an object into its options, and so do something
    other than what was checked. Returns the paths of what was taken out.
    """
    if type(variables := fields.get("chat_template_kwargs")) is dict:
        _refuse_renderer_arguments(variables)
    if KNOWN.issuperset(fields):
        return ()
    own = {*guarded, *config.defaults, *config.drop_params, *KNOWN.intersection(fields)}
    spellings, nested = set(map(_fold, own)), set(map(_fold, guarded))
    removed: list[str] = []
    for name in [name for name in fields if name not in guarded and name not in KNOWN]:
        value = fields[name]
        if name not in own and _fold(name) in spellings:
            del fields[name]
            if value is not None and not _adopt_limit(fields, name, value):
                removed.append(name)
        elif type(value) is dict:
            removed += _remove_nested(name, value, nested)
    return tuple(removed)


def apply_settings(
    given: Json, config: ModelConfig, suits: Callable[[str, Json], bool]
) -> tuple[Json, tuple[str, ...]]:
    """The fields without the model's `drop_params`, and with those of its `defaults` that suit.

    Also returns the names that were dropped. `given` stays as it is, for a fallback model.
    """
    fields = {name: value for name, value in given.items() if name not in config.drop_params}
    for name, value in config.defaults.items():
        if fields.get(name) is None and suits(name, fields):
            fields[name] = value
    return fields, tuple(name for name in config.drop_params if given.get(name) is not None)


def estimate_tokens(size: int, media: Iterable[object] = ()) -> int:
    """The tokens in a body of `size` bytes, of which `media` are the parts that are not text."""
    sizes = [len(dump(medium)) for medium in media]
    return max(size - sum(sizes), 0) // BYTES_A_TOKEN + _TOKENS_A_MEDIUM * len(sizes)


def _fold(name: str) -> str:
    """A name without case, separators or Triton's prefix: all that some server overlooks."""
    folded = name.casefold().replace("_", "").replace("-", "").removeprefix("samplingparam")
    return _SYNONYMS.get(folded, folded)


def _adopt_limit(fields: Json, name: str, value: object) -> bool:
    """Keep another server's token limit, such as `n_predict`, under the name that is checked."""
    is_limit = _fold(name) == "maxtokens" and type(value) is int and 0 <= value < 2**31
    if not is_limit or fields.get("max_tokens", fields.get("max_completion_tokens")) is not None:
        return False
    fields["max_tokens"] = value
    return True


def _remove_nested(path: str, value: Json, guarded: set[str]) -> list[str]:
    removed = []
    for name in list(value):
        if _fold(name) in guarded:
            del value[name]
            removed.append(f"{path}.{name}")
        elif type(value[name]) is dict and name not in _SCHEMA_WORDS:
            removed += _remove_nested(f"{path}.{name}", value[name], guarded)
    return removed


def _refuse_renderer_arguments(variables: Json) -> None:
    for name, value in variables.items():
        if value is not None and _fold(name) in _RENDERER_ARGUMENTS:
            path = f"chat_template_kwargs.{name}"
            raise InvalidRequest(
                f"'{path}' cannot come from a request: it would replace the template or the "
                "messages that the gateway has checked.",
                param=path,
            )
