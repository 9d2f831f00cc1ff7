"""A model's own files: where they are found, and what they say of its template and tokens."""

import asyncio
import hashlib
import json
import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from gateway.chat.prompting import Prompter
from gateway.chat.template import BadTemplate, ChatTemplate
from gateway.config.models import ModelConfig
from gateway.config.schema import Limits
from gateway.core.capabilities import ServedTemplate
from gateway.core.parameters import Json
from gateway.models.infill import Infill, find_infill
from gateway.models.tokenizer import Tokenizer, fingerprint

logger = logging.getLogger(__name__)

_WANTED = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "config.json",
    "generation_config.json",
    "1_Pooling/config.json",
)


class ModelFilesError(Exception):
    """A model's files cannot be loaded. The message tells the operator what to change."""


def read_model_folder(name: str, revision: str, offline: bool) -> dict[str, bytes]:
    """The files that the gateway has a use for, by their path in the folder."""
    folder = Path(name)
    if not folder.is_absolute():
        folder = _snapshot(name, revision, offline)
    elif revision != "main":
        raise ModelFilesError(f"tokenizer: {name} is a folder, so it has no tokenizer_revision.")
    elif not folder.is_dir():
        raise ModelFilesError(f"tokenizer: {name} is not a folder.")
    try:
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for pattern in _WANTED
            for path in sorted(folder.glob(pattern))
        }
    except OSError as error:
        raise ModelFilesError(
            f"tokenizer: cannot read {error.filename}: {error.strerror}."
        ) from None
    if not files:
        raise ModelFilesError(
            f"tokenizer: {name} has no tokenizer.json, tokenizer_config.json or chat template."
        )
    return files


def _snapshot(name: str, revision: str, offline: bool) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # They would end up among the log lines.
    disable_progress_bars()

    def download(cached_only: bool) -> Path:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=list(_WANTED), local_files_only=cached_only
        )
        return Path(folder)

    problem = "its files are not all in the hub's cache, and nothing is downloaded offline"
    if not offline:
        try:
            return download(cached_only=False)
        except errors.HFValidationError:
            problem = "it is neither a folder nor a Hugging Face id"
        except errors.GatedRepoError:
            problem = "it is gated; accept its terms on the hub and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            problem = f"it has no branch, tag or commit '{revision}' (tokenizer_revision)"
        except errors.RepositoryNotFoundError:
            problem = "there is no such folder or hub model; set HF_TOKEN if it is private"
        except Exception as error:
            # The library passes on the errors of whichever HTTP client and file system it uses.
            problem = f"the download failed ({type(error).__name__}: {_first_line(error)})"
    try:
        folder = download(cached_only=True)
    except (OSError, ValueError):
        raise ModelFilesError(f"tokenizer: cannot load {name}: {problem}.") from None
    if not offline:
        logger.warning("Using the cached files of %s: %s.", name, problem)
    return folder


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


__all__ = ["Interned", "ModelFiles", "ModelFilesError", "ModelFolder", "load_model_files"]

T = TypeVar("T")

_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
# With these, the length in the file is the scaled one already.
_PRESCALED_ROPE = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


@dataclass(frozen=True)
class ModelFiles:
    """What the gateway knows from a model's files. Models with equal files share one."""

    template: ChatTemplate | None
    tokenizer: Tokenizer | None
    bos_token: str | None  # Or the several tokens with which the tokenizer begins a text.
    adds_bos: bool | None  # Whether a server with this tokenizer puts BOS before a prompt.
    special_tokens: dict[str, str]  # By their role, such as `eos_token`.
    end_tokens: tuple[str, ...]
    end_token_ids: tuple[int, ...]
    infill: Infill | None
    context_length: int | None
    config: Json  # config.json
    pooling: Json  # sentence-transformers' 1_Pooling/config.json
    digest: str  # Changes whenever any of the above does.


class Interned(Generic[T]):
    """Immutable objects by their content, so that equal ones are one while anything uses them."""

    def __init__(self) -> None:
        self._objects: WeakValueDictionary[Hashable, T] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, content: Hashable, make: Callable[[], T]) -> T:
        """Blocks while another thread makes one, which may be the same."""
        if (found := self._objects.get(content)) is None:
            with self._lock:
                if (found := self._objects.get(content)) is None:
                    found = self._objects[content] = make()
        return found


_TOKENIZERS: Interned[Tokenizer] = Interned()
_FILES: Interned[ModelFiles] = Interned()


class ModelFolder:
    """One reading of the folder or hub model that a `tokenizer` setting names. Blocks."""

    def __init__(self, name: str | None, revision: str = "main", offline: bool = False) -> None:
        self.name = name
        self.files = read_model_folder(name, revision, offline) if name else {}
        self.hashes = {path: fingerprint(content) for path, content in self.files.items()}
        self.tokenizer = None
        if (source := self.files.pop("tokenizer.json", None)) is not None:
            make = partial(Tokenizer, source)
            try:
                self.tokenizer = _TOKENIZERS.get(self.hashes["tokenizer.json"], make)
            except ValueError as error:
                raise self.fault("tokenizer.json", f"cannot be loaded: {error}") from None

    def text(self, path: str) -> str:
        return _decode(self.files[path], f"tokenizer: {path} of {self.name}")

    def json(self, path: str) -> Json:
        if path not in self.files:
            return {}
        try:
            value = json.loads(self.text(path))
        except ValueError as error:
            raise self.fault(path, f"is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise self.fault(path, "is not a JSON object")
        return value

    def fault(self, path: str, problem: str) -> ModelFilesError:
        return ModelFilesError(f"tokenizer: {path} of {self.name} {problem}.")


def load_model_files(
    config: ModelConfig,
    limits: Limits,
    served: ServedTemplate | None = None,
    folder: ModelFolder | None = None,
) -> ModelFiles:
    """Blocks. `folder` is what the config's `tokenizer` names, if that has been read already."""
    folder = folder or ModelFolder(config.tokenizer, config.tokenizer_revision)
    settings = folder.json("tokenizer_config.json")
    special = _special_tokens(folder, settings, served)
    origin, sources = _template_sources(config, folder, settings, served)
    identity = json.dumps([folder.hashes, sources, special, config.control_tokens], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()
    make = partial(_analyse, config, limits, folder, special, origin, sources, digest)
    return _FILES.get((digest, limits.render_time, limits.max_prompt), make)


def _analyse(
    config: ModelConfig,
    limits: Limits,
    folder: ModelFolder,
    special: dict[str, str],
    origin: str,
    sources: dict[str, str],
    digest: str,
) -> ModelFiles:
    settings, model_config = folder.json("tokenizer_config.json"), folder.json("config.json")
    tokenizer, listed = folder.tokenizer, _listed_tokens(settings)
    template = None
    if sources:
        try:
            template = ChatTemplate(
                sources,
                special,
                limits=limits,
                control_tokens=config.control_tokens,
                tokenizer=tokenizer,
                added_tokens=_added_tokens(settings, listed),
            )
        except BadTemplate as error:
            raise ModelFilesError(f"{origin} is not a usable chat template: {error}") from None

    # A server takes these from config.json where there is no generation_config.json.
    generation = folder.json("generation_config.json") or _text_config(model_config)
    texts = [special.get("eos_token"), template.end_of_turn if template else None]
    end_tokens, end_ids = _end_tokens(texts, generation.get("eos_token_id"), tokenizer, listed)
    prefix = tokenizer.prefix() if tokenizer else ""
    return ModelFiles(
        template=template,
        tokenizer=tokenizer,
        bos_token=prefix or special.get("bos_token"),
        adds_bos=bool(prefix) if tokenizer else _flag(settings.get("add_bos_token")),
        special_tokens=special,
        end_tokens=end_tokens,
        end_token_ids=end_ids,
        infill=find_infill(_added_ids(settings, listed, tokenizer), tokenizer),
        context_length=_context_length(model_config, settings),
        config=model_config,
        pooling=folder.json("1_Pooling/config.json"),
        digest=digest,
    )


def _decode(content: bytes, origin: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ModelFilesError(f"{origin} is not UTF-8 text.") from None


def _token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _special_tokens(
    folder: ModelFolder, settings: Json, served: ServedTemplate | None
) -> dict[str, str]:
    """The variables, such as `bos_token`, that a template is given."""
    given = settings | _mapping(settings.get("extra_special_tokens"))
    # As in transformers, the older file wins unless the newer one lists the added tokens.
    older = folder.json("special_tokens_map.json")
    given = older | given if "added_tokens_decoder" in settings else given | older
    if served:
        fallback = {"bos_token": served.bos_token, "eos_token": served.eos_token}
        given = {name: text for name, text in fallback.items() if text} | given
    texts = {name: _token_text(token) for name, token in given.items() if name.endswith("_token")}
    return {name: text for name, text in texts.items() if text}


def _listed_tokens(settings: Json) -> dict[int, Json]:
    return {
        int(number): token
        for number, token in _mapping(settings.get("added_tokens_decoder")).items()
        if number.isdecimal() and isinstance(token, dict) and _token_text(token)
    }


def _added_tokens(settings: Json, listed: dict[int, Json]) -> dict[str, bool]:
    added = {token["content"]: bool(token.get("special")) for token in listed.values()}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            added |= dict.fromkeys(filter(None, map(_token_text, settings[key])), True)
    return added


def _added_ids(
    settings: Json, listed: dict[int, Json], tokenizer: Tokenizer | None
) -> dict[str, int | None]:
    """Each added token, and its id where a file tells it."""
    if tokenizer:
        return {token: tokenizer.token_id(token) for token in tokenizer.added_tokens}
    ids: dict[str, int | None] = dict.fromkeys(_added_tokens(settings, listed))
    return ids | {token["content"]: number for number, token in listed.items()}


def _template_sources(
    config: ModelConfig, folder: ModelFolder, settings: Json, served: ServedTemplate | None
) -> tuple[str, dict[str, str]]:
    """Where the templates come from, and each by its name."""
    if config.chat_template:
        origin = f"chat_template: {config.chat_template}"
        return origin, {"default": _read_template(config.chat_template, origin)}
    origin = f"tokenizer: the template of {folder.name}"
    named = {
        "default" if path == "chat_template.jinja" else Path(path).stem: folder.text(path)
        for path in folder.files
        if path.endswith(".jinja")
    }
    if named:
        return origin, named
    own, processors = settings.get("chat_template"), folder.json("chat_template.json")
    named = _named_templates(own, origin) if own else {}
    if field := processors.get("chat_template"):
        # As in vLLM: the processor's template knows images, and the tokenizer's knows tools.
        for_tools = named.get("tool_use") or named.get("default")
        named = _named_templates(field, origin)
        if for_tools and for_tools != named.get("default"):
            named = named | {"tool_use": for_tools}
    if named:
        return origin, named
    return "The replica's template", {"default": served.source} if served and served.source else {}


def _read_template(path: Path, origin: str) -> str:
    try:
        source = _decode(path.read_bytes(), origin)
    except OSError as error:
        raise ModelFilesError(f"{origin} cannot be read: {error.strerror}.") from None
    if not source.strip():
        raise ModelFilesError(f"{origin} is empty.")
    return source


def _named_templates(field: Any, origin: str) -> dict[str, str]:
    if isinstance(field, str):
        return {"default": field}
    if isinstance(field, list):
        field = {str(item.get("name")): item.get("template") for item in map(_mapping, field)}
    if not isinstance(field, dict) or not all(isinstance(text, str) for text in field.values()):
        raise ModelFilesError(f"{origin} must be a string or a list of {{name, template}}.")
    return field


def _flag(value: object) -> bool | None:
    return value if isinstance(value, bool) else None


def _end_tokens(
    texts: list[str | None], stated: object, tokenizer: Tokenizer | None, listed: dict[int, Json]
) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Complete the texts with those of the `stated` ids, and the ids with those of the texts."""
    stated_ids = [n for n in (stated if isinstance(stated, list) else [stated]) if type(n) is int]
    stated_ids = [number for number in stated_ids if number >= 0]
    text_by_id: dict[int, str] = {number: token["content"] for number, token in listed.items()}
    text_of = tokenizer.token if tokenizer else text_by_id.get
    id_of = tokenizer.token_id if tokenizer else {t: n for n, t in text_by_id.items()}.get
    all_texts = tuple(dict.fromkeys(filter(None, [*texts, *map(text_of, stated_ids)])))
    ids = [*map(id_of, all_texts), *stated_ids]
    return all_texts, tuple(dict.fromkeys(number for number in ids if number is not None))


def _text_config(config: Json) -> Json:
    return config | _mapping(config.get("text_config") or config.get("llm_config"))


def _positive(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 < value < 2**31 else None


def _context_length(config: Json, settings: Json) -> int | None:
    """As vLLM derives `max_model_len`."""
    text = _text_config(config)
    lengths = filter(None, (_positive(text.get(key)) for key in _LENGTH_KEYS))
    length = _positive(text.get("model_max_length")) or min(lengths, default=None)
    if length is None:
        return None
    if text.get("position_embedding_type") == "absolute":
        # RoBERTa has two positions that no token can take.
        length = min(length, _positive(settings.get("model_max_length")) or length)
    rope = _mapping(text.get("rope_parameters") or text.get("rope_scaling"))
    factor = 1.0
    if "gemma3" not in str(config.get("model_type")):
        # The parameters may be given for each type of layer.
        for layer in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
            if layer.get("rope_type", layer.get("type")) not in _PRESCALED_ROPE:
                factor = _positive(layer.get("factor")) or factor
    return int(length * factor)


# Models retry at about the same time, and all that come within these seconds share one failure.
_FAILURE_LIFE = 0.5
_PROMPTERS: Interned[Prompter] = Interned()


class FileLoader:
    """Each load is one task, so that models that wait for the same download hold no thread."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._loads: dict[Hashable, asyncio.Task[Any]] = {}

    async def load(
        self, config: ModelConfig, served: ServedTemplate | None, offline: bool
    ) -> tuple[ModelFiles, Prompter | None]:
        """Raises `ModelFilesError`."""
        origin = (config.tokenizer, config.tokenizer_revision, offline)
        folder = await self._once([origin], partial(ModelFolder, *origin))
        use = (
            origin,
            config.chat_template,
            config.control_tokens,
            repr(config.tool_format),
            served,
        )
        # After a failure the folder is read again too, since it may have been mended.
        return await self._once([use, origin], partial(self._build, config, served, folder))

    def _build(
        self, config: ModelConfig, served: ServedTemplate | None, folder: ModelFolder
    ) -> tuple[ModelFiles, Prompter | None]:
        files = load_model_files(config, self._limits, served, folder)
        if files.template is None:
            return files, None
        make = partial(Prompter, files, files.template, config.tool_format)
        # A prompter keeps its files alive, so no others can have their id meanwhile.
        return files, _PROMPTERS.get((id(files), repr(config.tool_format)), make)

    async def _once(self, keys: list[Hashable], work: Callable[[], T]) -> T:
        """The result is kept under the first key. A failure forgets them all."""

        def forget() -> None:
            for key in keys:
                self._loads.pop(key, None)

        def done(task: asyncio.Task[T]) -> None:
            if task.cancelled() or task.exception():
                task.get_loop().call_later(_FAILURE_LIFE, forget)

        if keys[0] not in self._loads:
            self._loads[keys[0]] = asyncio.create_task(asyncio.to_thread(work))
            self._loads[keys[0]].add_done_callback(done)
        result: T = await asyncio.shield(self._loads[keys[0]])
        return result
