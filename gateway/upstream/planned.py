"""Tasks that follow a plan for each kind of replica: pooling, counting tokens, and audio."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from gateway.backends.documents import excerpt
from gateway.backends.failures import lacks_route, openai_failure
from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError, InvalidRequest, Unsupported
from gateway.core.http import HttpRequest, HttpResponse
from gateway.core.stats import GenerationStats
from gateway.routing.pool import Replica
from gateway.upstream.attempt import Attempt
from gateway.upstream.context import RequestContext
from gateway.upstream.failover import UpstreamTask, run_with_failover

T = TypeVar("T")
Failure = Callable[[int, bytes], GatewayError]


class RouteAbsent(Unsupported):
    """A replica lacks the route. That is no fault: servers have only those that suit the model."""


class Plans(Generic[T]):
    """What `make` gives for each kind of replica, made once. It refuses by `InvalidRequest`."""

    def __init__(self, make: Callable[[Capabilities], T]) -> None:
        self._make = make
        self._made: list[tuple[Capabilities, T | InvalidRequest]] = []

    def get(self, capabilities: Capabilities) -> T | InvalidRequest:
        """The plan for this kind of replica, or why there is none."""
        for other, made in self._made:
            if other is capabilities or other == capabilities:
                return made
        try:
            made = self._make(capabilities)
        except InvalidRequest as error:
            made = error.with_traceback(None)
        self._made.append((capabilities, made))
        return made


class PlannedTask(UpstreamTask, Generic[T]):
    """A task whose `plans` tell what to send to each kind of replica; `carry_out` sends it."""

    committed = False
    refusal: InvalidRequest | None = None

    def __init__(self, context: RequestContext, stats: GenerationStats, plans: Plans[T]) -> None:
        super().__init__(context, stats)
        self.plans = plans
        self._lacking: set[str] = set()  # Replicas that turned out not to have the route.

    @abstractmethod
    async def carry_out(self, attempt: Attempt, plan: T) -> None:
        """Do the work on the attempt's replica, by the plan for its kind."""

    async def perform(self) -> None:
        """Run it with failover, passing over the replicas that lack its route."""
        while True:
            try:
                return await run_with_failover(self)
            except RouteAbsent as error:
                self.refusal = error.with_traceback(None)
                if not self.context.target.model.pool.has_other(self):
                    raise

    def accepts(self, replica: Replica) -> bool:
        capabilities, adapter = replica.capabilities, self.context.target.adapter
        if capabilities is None or replica.name in self._lacking:
            return False
        if adapter and adapter not in capabilities.adapters:
            return False
        plan = self.plans.get(capabilities)
        if isinstance(plan, InvalidRequest):
            self.refusal = self.refusal or plan
        return not isinstance(plan, InvalidRequest)

    async def run(self, attempt: Attempt) -> None:
        replica = attempt.lease.replica
        assert replica.capabilities
        plan = self.plans.get(replica.capabilities)
        if isinstance(plan, InvalidRequest):
            raise plan
        try:
            await self.carry_out(attempt, plan)
        except RouteAbsent:
            self._lacking.add(replica.name)
            raise

    async def ask(
        self, attempt: Attempt, request: HttpRequest, failure: Failure = openai_failure
    ) -> HttpResponse:
        """The replica's whole answer, if its status is 200."""
        response = await attempt.fetch(request)
        self.check_status(request.path, response, failure)
        return response

    def check_status(self, path: str, response: HttpResponse, failure: Failure) -> None:
        """Raise the error that a status other than 200 stands for."""
        if response.status == 200:
            return
        body = bytes(response.body)
        if lacks_route(response.status, body):
            raise self.absent(f"{path} ({response.status}: {excerpt(body)})")
        raise failure(response.status, body)

    def absent(self, route: str) -> RouteAbsent:
        """The error for a route that the replicas lack."""
        model = self.context.target.model.name
        return RouteAbsent(
            f"The replicas of the model '{model}' do not serve {route}.", param="model"
        )
