"""One configured model: its replicas, its files, and the backend to use for each replica."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from gateway.backends import BACKENDS
from gateway.backends.probing import ReplicaProber
from gateway.backends.probing.examiner import ReplicaExaminer
from gateway.cache import Cache
from gateway.chat.prompting import Prompter
from gateway.config.schema import Config
from gateway.core.backend import Backend
from gateway.core.capabilities import Capabilities, ServedTemplate
from gateway.core.concurrency import off_loop
from gateway.core.errors import Unavailable
from gateway.core.http import Transport
from gateway.core.parameters import ADAPTER_FIELDS, Json
from gateway.models.files import FileLoader, ModelFiles, ModelFilesError
from gateway.models.tokenizer import Tokenizer
from gateway.routing.pool import Pool, Replica
from gateway.routing.state import Fleet, PoolState

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_RETRY, _LONGEST_RETRY = 1.0, 30.0
_RENDERING_THREADS = 4


class ModelState:
    """What is known of a model across reloads: its pool's state, and the files last loaded."""

    def __init__(self, name: str, fleet: Fleet | None = None) -> None:
        self.name = name
        self.pool = PoolState(name, fleet)
        self.origin: tuple[str | None, str] | None = None  # The files' tokenizer and revision.
        self.files: ModelFiles | None = None
        self.prompter: Prompter | None = None
        self.served: ServedTemplate | None = None
        # For rendering. They start on demand; each reload's own would pile up until a collection.
        self.threads = ThreadPoolExecutor(_RENDERING_THREADS, "render")


class Model:
    """A model under one config. It probes its replicas and loads its files in the background."""

    def __init__(
        self,
        state: ModelState,
        whole: Config,
        transport: Transport,
        loader: FileLoader,
        cache: Cache,
    ) -> None:
        self.name = name = state.name
        self.config = config = whole.models[name]
        self.limits = whole.limits
        self.stream_interval = whole.server.stream_interval
        self.transport = transport
        self.pool = Pool(
            state.pool,
            config,
            partial(ReplicaProber, transport, name, config),
            make_examiner=partial(ReplicaExaminer, transport, self.backend),
        )
        # The fields by which its `defaults` select an adapter, if it is one.
        self.default_adapter = {
            field: value
            for field, value in config.defaults.items()
            if field in ADAPTER_FIELDS and value is not None
        }
        self._state = state
        self.files: ModelFiles | None = None
        self.prompter: Prompter | None = None
        self.error: str | None = None  # Why the files cannot be loaded.
        self.usable = False  # Whether a request can go ahead without `until_usable`.
        self.probed = asyncio.Event()
        self.loaded = asyncio.Event()
        self._store = cache
        self.cache = cache.for_model(name, config, "", False)
        self._backends: dict[int, tuple[Capabilities, list[Backend]]] = {}
        self._named: tuple[Sequence[Replica], str] = (), ""  # `served_name`, and for which kinds.
        self._served: ServedTemplate | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._background: set[asyncio.Task[None]] = set()
        self._loader = loader
        if state.files and state.origin == (config.tokenizer, config.tokenizer_revision):
            # Until its own files are loaded, which may take a download, it serves with these.
            self._served = state.served
            self._adopt(state.files, state.prompter)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.files.tokenizer if self.files else None

    @property
    def files_are_local(self) -> bool:
        return not self.config.tokenizer or Path(self.config.tokenizer).is_absolute()

    def start(self) -> None:
        """Begin probing and loading."""
        self._tasks = [asyncio.create_task(work) for work in (self._probe(), self._keep_loaded())]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.probed.set()
        self.loaded.set()
        await self.pool.close()

    def in_background(self, work: Coroutine[None, None, None]) -> None:
        """Run short work that must outlive the request which started it."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def render_in_thread(self, work: Callable[[], T]) -> T:
        """Not in the shared pool, where a looping template would hold up every other model."""
        return await off_loop(work, self._state.threads)

    async def until_usable(self) -> None:
        """Wait for the first probes and the files. Raises `Unavailable` without the files."""
        if self.usable:
            return
        if not any(replica.capabilities for replica in self.pool.replicas):
            await self.probed.wait()
        if self.files is None:
            await self.loaded.wait()
        if self.files is None:
            raise Unavailable(f"The model '{self.name}' is disabled: {self.error}", retry_after=5)
        if self._template_to_adopt():
            await self._try_loading()
        self.usable = self.prompter is not None or any(r.capabilities for r in self.pool.replicas)

    async def load(self, *, offline: bool = False) -> None:
        """Raises `ModelFilesError`."""
        served = self._template_to_adopt() or self._served
        self._adopt(*await self._loader.load(self.config, served, offline))
        self._served, self.error = served, None
        state = self._state
        state.origin, state.served = (self.config.tokenizer, self.config.tokenizer_revision), served
        state.files, state.prompter = self.files, self.prompter
        self.loaded.set()

    def backend(self, capabilities: Capabilities, kind: str) -> Backend | None:
        """The replica's own route for this kind of request, else the one to translate for."""
        entry = self._backends.get(id(capabilities))
        backends = entry[1] if entry else self._backends_of(capabilities)
        for backend in backends:
            if backend.kind == kind:
                return backend
        return backends[0] if backends else None

    def rule_out_chat(self, capabilities: Capabilities) -> bool:
        """Stop using a chat route that has no template. False if there is no other route."""
        backends = self._backends_of(capabilities)
        others = [backend for backend in backends if backend.kind != "chat"]
        if others:
            self._backends[id(capabilities)] = capabilities, others
        return bool(others)

    def context_length(self, capabilities: Iterable[Capabilities]) -> int | None:
        """The config's, else the longest of these replicas', else that in the model's files."""
        reported = [known.context_length for known in capabilities if known.context_length]
        if self.config.context_length or reported:
            return self.config.context_length or max(reported)
        return self.files.context_length if self.files else None

    def capabilities(self) -> list[Capabilities]:
        """What each kind of its replicas can do. Weight 0 has no say, unless all have."""
        return [
            capabilities for replica in self.pool.kinds if (capabilities := replica.capabilities)
        ]

    def adapters(self) -> set[str]:
        """The LoRA adapters that its replicas list."""
        return {
            adapter for capabilities in self.capabilities() for adapter in capabilities.adapters
        }

    def served_name(self) -> str:
        """What the config does not say of the model on the replicas, for cache keys."""
        changes = self._state.pool.agreement.changes
        if self.config.model:
            return changes
        if (kinds := self.pool.kinds) is not self._named[0]:
            self._named = kinds, " ".join(sorted({each.model for each in self.capabilities()}))
        return self._named[1] + changes

    def status(self) -> Json:
        syntax = self.prompter.syntax if self.prompter else None
        return {
            "error": self.error,
            "template": self.prompter is not None,
            "tool_format": syntax and syntax.tool_format,
            "reasoning_format": syntax and syntax.reasoning_format,
            "context_length": self.context_length(self.capabilities()),
            **self.pool.status(),
        }

    def _backends_of(self, capabilities: Capabilities) -> list[Backend]:
        if entry := self._backends.get(id(capabilities)):
            return entry[1]
        # Replicas that are alike share their backends, so a request is translated once for all.
        made: dict[str, Backend] = {}
        for known, backends in self._backends.values():
            if known == capabilities:
                made |= {backend.api: backend for backend in backends}
                if made.keys() == capabilities.apis & BACKENDS.keys():
                    break
        if len(self._backends) > 2 * len(self.pool.replicas):
            current = {id(replica.capabilities) for replica in self.pool.replicas}
            self._backends = {key: kept for key, kept in self._backends.items() if key in current}
        backends = [
            made.get(api) or make(capabilities, self.config, self.files)
            for api, make in BACKENDS.items()
            if api in capabilities.apis
        ]
        self._backends[id(capabilities)] = capabilities, backends
        return backends

    async def _probe(self) -> None:
        await self.pool.start()
        self.probed.set()

    async def _keep_loaded(self) -> None:
        pause, failed = _FIRST_RETRY, False
        while True:
            if failed or not self.loaded.is_set() or self._template_to_adopt():
                failed = not await self._try_loading()
            if not failed and (self.config.chat_template or (self.prompter and not self._served)):
                return  # No replica's template can take its place.
            await self.pool.rest(pause)
            pause = min(2 * pause, _LONGEST_RETRY) if failed else _FIRST_RETRY

    async def _try_loading(self) -> bool:
        try:
            await self.load()
        except Exception as error:  # Whatever it is, requests must not be left waiting.
            reason = str(error) if isinstance(error, ModelFilesError) else repr(error)
            if reason != self.error:
                logger.error("Cannot load the files of '%s', and will retry: %s", self.name, reason)
            self.error = reason
            self.loaded.set()
            return False
        return True

    def _template_to_adopt(self) -> ServedTemplate | None:
        """A replica's own template, if the config names none and it is not the one in use."""
        if self.config.chat_template or (self.prompter and not self._served):
            return None
        templates = [t for replica in self.pool.kinds if (t := _needed_template(replica))]
        return templates[0] if templates and self._served not in templates else None

    def _adopt(self, files: ModelFiles, prompter: Prompter | None) -> None:
        self.files, self.prompter = files, prompter
        self._backends = {}  # They hold the tokenizer.
        prints_date = bool(files.template and files.template.prints_date)
        self.cache = self._store.for_model(self.name, self.config, files.digest, prints_date)


def _needed_template(replica: Replica) -> ServedTemplate | None:
    capabilities = replica.capabilities
    return capabilities.template if capabilities and "chat" not in capabilities.apis else None
