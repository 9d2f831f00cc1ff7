"""One worker's life: the runtime in use, reloads, and what it reports of itself."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from gateway.config.schema import Config
from gateway.config.watching import ConfigWatcher
from gateway.core.parameters import Json
from gateway.loader import Loader
from gateway.models.discovery import PROBING
from gateway.observe.observer import Observer
from gateway.runtime import Runtime
from gateway.state import State

logger = logging.getLogger(__name__)

# A reload waits this long for model files, so that an edited template applies with it.
_LOADING_PATIENCE = 0.5


class Service:
    """One worker: its state, and the runtime of the config in force.

    `path` is the file to watch, and `loader` has loaded `config` from it. `run_folder` is shared
    by one server's `workers`.
    """

    runtime: Runtime

    def __init__(
        self,
        config: Config,
        path: Path | None = None,
        loader: Loader | None = None,
        *,
        run_folder: Path | None = None,
        workers: int = 1,
        on_reload: Callable[[Config], None] | None = None,
    ) -> None:
        self.config = config
        self.draining = False
        self.started_at = time.time()
        self.observer = Observer(config, self.status, run_folder)
        self._loader = loader or Loader()
        self._state = State(run_folder, self.observer.counts)
        self._state.fleet.probe_budget.workers = workers
        self._on_reload = on_reload
        self._watcher = (
            ConfigWatcher(path, config, self._apply, self._loader.load) if path else None
        )
        self._version = version("inference-gateway")
        self._was_probed = False
        self._swapping = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.runtime = await Runtime.build(self.config, self._state)
        await self.runtime.start()
        await self.observer.start()
        self.observer.configure(self.runtime.config)
        tasks = [asyncio.create_task(self._keep_discovering())]
        tasks += [asyncio.create_task(self._watcher.run())] if self._watcher else []
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.observer.close()
            await self.runtime.close()

    @property
    def ready(self) -> bool:
        # A replica that an edit adds must not take a serving gateway out of rotation.
        self._was_probed = self._was_probed or self.runtime.probed
        return self._was_probed and not self.draining

    def reload(self) -> None:
        if self._watcher:
            self._watcher.trigger()

    def status(self) -> Json:
        state = {"version": self._version, "ready": self.ready, "config": self._config_status()}
        return state | self.runtime.status()

    def _config_status(self) -> Json:
        if self._watcher:
            return asdict(self._watcher.state) | {"path": str(self._watcher.state.path)}
        unedited: Json = {"reloads": 0, "failures": 0, "error": None, "needs_restart": []}
        return {"path": None, "loaded_at": self.started_at, "digest": None} | unedited

    async def _keep_discovering(self) -> None:
        """Swap in another runtime whenever the servers in `discover` hold other models."""
        while True:
            await asyncio.sleep(PROBING.interval)
            try:
                if await self._state.discovery.refresh(self.runtime.transport):
                    async with self._swapping:
                        await self._swap(self.config)
            except Exception:
                logger.exception("Following the servers in `discover` failed.")

    async def _apply(self, config: Config) -> None:
        async with self._swapping:
            await self._swap(config)
        if self._on_reload:
            self._on_reload(config)

    async def _swap(self, config: Config) -> None:
        old = self.runtime
        self._was_probed = self._was_probed or old.probed
        new = await Runtime.build(config, self._state)
        try:
            await new.start()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(new.until_loaded(), _LOADING_PATIENCE)
        finally:
            self.config, self.runtime = config, new
            await old.close(reloading=True)
            await self._state.retain(new.config)
        self.observer.configure(new.config)
