"""Work for one replica that is no text generation: pooling, counting tokens, or audio."""

import asyncio
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from gateway.backends.documents import excerpt
from gateway.backends.failures import openai_failure
from gateway.backends.probing.asking import ABSENT
from gateway.core.capabilities import Capabilities
from gateway.core.errors import (
    GatewayError,
    InvalidRequest,
    ReplicaError,
    ReplicaTimeout,
    Unsupported,
)
from gateway.core.events import Backpressure
from gateway.core.http import HttpRequest, HttpResponse, Receiver
from gateway.core.record import Record
from gateway.generation.failover import run_with_failover
from gateway.generation.model import Model
from gateway.routing.pool import Lease, Replica

T = TypeVar("T")
Failure = Callable[[int, bytes], GatewayError]

_UNKNOWN_MODEL = re.compile(rb"unknown model|model\b.{0,300}(does not exist|not found)", re.I)


class RouteAbsent(Unsupported):
    """Servers have only the routes that suit their model, so this is no fault of the replica."""


class ByKind(Generic[T]):
    """What `make` gives for each kind of replica, made once. It refuses by `InvalidRequest`."""

    def __init__(self, make: Callable[[Capabilities], T]) -> None:
        self._make = make
        self._made: list[tuple[Capabilities, T | InvalidRequest]] = []

    def get(self, known: Capabilities) -> T | InvalidRequest:
        for other, made in self._made:
            if other is known or other == known:
                return made
        try:
            made = self._make(known)
        except InvalidRequest as error:
            made = error.with_traceback(None)
        self._made.append((known, made))
        return made


class Errand(ABC, Generic[T]):
    """`plans` tells what to send to each kind of replica, and `carry_out` sends it."""

    committed = False

    def __init__(self, model: Model, adapter: str | None, record: Record, plans: ByKind[T]) -> None:
        self.model = model
        self.record = record
        self.tried: list[Replica] = []
        self.refusal: InvalidRequest | None = None
        self._adapter = adapter
        self._plans = plans
        self._lacking: set[str] = set()  # Replicas that turned out not to have the route.

    @abstractmethod
    async def carry_out(self, lease: Lease, plan: T) -> None: ...

    async def perform(self) -> None:
        while True:
            try:
                return await run_with_failover(self.model.pool, self, self.record)
            except RouteAbsent as error:
                self.refusal = error.with_traceback(None)
                if not self.model.pool.has_other(self):
                    raise

    def accepts(self, replica: Replica) -> bool:
        known = replica.capabilities
        if known is None or replica.name in self._lacking:
            return False
        if self._adapter and self._adapter not in known.adapters:
            return False
        plan = self._plans.get(known)
        if isinstance(plan, InvalidRequest):
            self.refusal = self.refusal or plan
        return not isinstance(plan, InvalidRequest)

    def affinity(self) -> bytes:
        """There is no conversation whose prefix a replica could have kept."""
        return random.randbytes(16)

    async def run(self, lease: Lease) -> None:
        known = lease.replica.capabilities
        assert known
        plan = self._plans.get(known)
        if isinstance(plan, InvalidRequest):
            raise plan
        try:
            await self.carry_out(lease, plan)
        except RouteAbsent:
            self._lacking.add(lease.replica.name)
            raise

    async def recover(self, error: ReplicaError) -> bool:
        return True

    async def ask(
        self, lease: Lease, request: HttpRequest, failure: Failure = openai_failure
    ) -> HttpResponse:
        """The replica's whole answer, if its status is 200."""
        response = WholeResponse(lease, self.model.limits.max_answer)
        await self.exchange(lease, request, response)
        self.check_status(request, response, failure)
        return response

    async def exchange(self, lease: Lease, request: HttpRequest, receiver: Receiver) -> None:
        request.headers = self.record.upstream_headers()
        total = self.model.config.timeouts.total
        exchange = self.model.transport.send(lease.replica.endpoint, request, receiver)
        frozen = "The replica has stopped responding."
        lease.on_frozen = lambda: exchange.abort(ReplicaTimeout(frozen))
        try:
            async with asyncio.timeout(total):
                await exchange
        except TimeoutError:
            raise ReplicaTimeout(
                f"The replica did not finish within {total:g} s (timeouts.total)."
            ) from None
        finally:
            lease.on_frozen = None

    def check_status(self, request: HttpRequest, response: HttpResponse, failure: Failure) -> None:
        if response.status == 200:
            return
        body = bytes(response.body)
        if response.status in ABSENT and not _UNKNOWN_MODEL.search(body[:2000]):
            raise self.absent(f"{request.path} ({response.status}: {excerpt(body)})")
        raise failure(response.status, body)

    def absent(self, route: str) -> RouteAbsent:
        return RouteAbsent(
            f"The replicas of the model '{self.model.name}' do not serve {route}.", param="model"
        )


class WholeResponse(HttpResponse):
    """Keeps the body, and tells the pool that the replica is alive."""

    def __init__(self, lease: Lease, max_answer: int) -> None:
        super().__init__(max_answer)
        self.lease = lease
        self._room = max_answer

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.lease.heard()
        super().on_head(status, headers)

    def on_body(self, data: bytes) -> Backpressure:
        self.lease.heard()
        self._room -= len(data)
        if self._room < 0:
            raise ReplicaError(
                f"The answer is larger than {self._max_size} bytes (limits.max_answer)."
            )
        self.body += data
        return None
