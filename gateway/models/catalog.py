"""Every name that leads to a model, and which key may use it."""

import hashlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import orjson

from gateway.access import Caller
from gateway.core.concurrency import off_loop_if_heavy
from gateway.core.errors import Forbidden, ModelNotFound
from gateway.core.parameters import ADAPTER_FIELDS, ADAPTER_NAME_FIELDS, Json
from gateway.models.model import Model

_MAX_NAMES_SHOWN = 20
_ADAPTER_INDEX_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Target:
    """Where a request may go. It is decided once, and no later step or relayed field changes it."""

    name: str  # The model's or adapter's name, after aliases.
    model: Model
    adapter: str | None = None  # One that the replicas list.
    fallbacks: tuple[Model, ...] = ()  # Those that the key may reach, in order.

    def has_healthy_fallback(self) -> bool:
        """Whether a fallback model could answer now."""
        return any(model.files and model.pool.has_healthy for model in self.fallbacks)

    def fallback_targets(self) -> Iterator["Target"]:
        """A target for each fallback model, with the models after it as its own fallbacks."""
        for tried, model in enumerate(self.fallbacks, start=1):
            adapter = _listed_adapter(model, model.default_adapter)
            yield Target(model.name, model, adapter, self.fallbacks[tried:])


class Catalog:
    """The names of one config: models, their LoRA adapters, and aliases, in that order of rank."""

    def __init__(self, models: dict[str, Model], aliases: Mapping[str, dict[str, float]]) -> None:
        self._models = models
        self._aliases = {
            alias: {name: weight for name, weight in shares.items() if weight}
            for alias, shares in aliases.items()
        }
        # The most specific pattern wins.
        patterns = sorted((alias for alias in aliases if "*" in alias), key=len, reverse=True)
        self._patterns = [(_compile(pattern), pattern) for pattern in patterns]
        self._targets = {
            name: Target(name, model, None, self._fallbacks(model))
            for name, model in models.items()
        }
        self._owners: defaultdict[bytes, list[Model]] = defaultdict(list)
        for model in models.values():
            for identity in _identities(model):
                self._owners[orjson.dumps(identity)].append(model)
        self._adapters: set[str] = set()
        self._indexed_at = -math.inf

    async def find(
        self, name: str, caller: Caller, conversation: Callable[[], bytes] | None = None
    ) -> Target:
        """The target of a name. Of a weighted alias: the `conversation`'s side, or the heaviest."""
        if target := self._targets.get(name):
            if not caller.may_use(name):
                raise _forbidden(name, "model")
            return target
        alias = self._alias(name)
        if alias is None or await self._is_adapter(name):
            return await self._find_adapter(name, caller)
        if not self._may_use_alias(alias, caller):
            raise _forbidden(name, "model")
        shares = self._aliases[alias]
        if conversation and len(shares) > 1:
            chosen = _side(shares, await off_loop_if_heavy(conversation))
        else:
            chosen = _heaviest(shares)
        if chosen not in self._targets:
            raise ModelNotFound(
                f"The alias '{name[:200]}' leads to '{chosen}', which no server holds now.",
                param="model",
            )
        return self._targets[chosen]

    def narrow(self, target: Target, caller: Caller, fields: Json) -> Target:
        """The target with the adapter that the fields select, and the caller's own fallbacks."""
        model, given = target.model, {}
        if not ADAPTER_FIELDS.isdisjoint(fields):
            given = {n: v for n, v in fields.items() if n in ADAPTER_FIELDS and v is not None}
            if selected := {n: v for n, v in given.items() if n not in model.config.drop_params}:
                if field := self._refused_field(model, selected, caller):
                    raise _forbidden(str(selected[field]), field, "adapter")
                # Another model would answer without the adapter, so there is no fallback.
                adapter = _listed_adapter(model, selected) or target.adapter
                return Target(target.name, model, adapter)
        if not (model.default_adapter or (target.fallbacks and caller.restricted)):
            return target
        adapter = target.adapter or _listed_adapter(model, model.default_adapter)
        fallbacks = tuple(
            other
            for other in target.fallbacks
            # It may take a field that this model drops.
            if caller.may_fall_back_to(other.name) and not self._refused_field(other, given, caller)
        )
        return Target(target.name, model, adapter, fallbacks)

    def names(self, caller: Caller) -> dict[str, Model]:
        """All that the caller may ask for. A weighted alias stands with its heaviest model."""
        names = {name: model for name, model in self._models.items() if caller.may_use(name)}
        for model in list(names.values()):
            for adapter in sorted(_own_adapters(model) - self._models.keys()):
                if self._owners_allow(model, adapter, caller) is not False:
                    names.setdefault(adapter, model)
        for alias, shares in self._aliases.items():
            heaviest = self._models.get(_heaviest(shares))
            is_shown = "*" not in alias and alias not in self._models
            if heaviest and is_shown and self._may_use_alias(alias, caller):
                names.setdefault(alias, heaviest)
        return names

    def _fallbacks(self, model: Model) -> tuple[Model, ...]:
        return tuple(self._models[name] for name in model.config.fallback if name in self._models)

    def _alias(self, name: str) -> str | None:
        if name in self._aliases:
            return name
        return next((alias for pattern, alias in self._patterns if pattern.fullmatch(name)), None)

    def _may_use_alias(self, alias: str, caller: Caller) -> bool:
        return caller.may_use(alias) or all(map(caller.may_use, self._aliases[alias]))

    async def _is_adapter(self, name: str) -> bool:
        """From an index that is a moment old, so that an alias costs no walk over all replicas."""
        if time.monotonic() > self._indexed_at + _ADAPTER_INDEX_SECONDS:
            if self._indexed_at == -math.inf:
                await self._until_probed()
            self._adapters = set().union(*map(_own_adapters, self._models.values()))
            self._indexed_at = time.monotonic()
        return name in self._adapters

    async def _find_adapter(self, name: str, caller: Caller) -> Target:
        await self._until_probed()
        usable = self.names(caller)
        if (model := usable.get(name)) and name in model.adapters():
            return Target(name, model, name)
        shown = ", ".join(list(usable)[:_MAX_NAMES_SHOWN]) or "none"
        raise ModelNotFound(
            f"The model '{name[:200]}' does not exist. Available: {shown}.", param="model"
        )

    async def _until_probed(self) -> None:
        for model in self._models.values():
            await model.probed.wait()

    def _refused_field(self, model: Model, selected: Json, caller: Caller) -> str | None:
        """The first field that would select on this model an adapter that the key may not use."""
        for field, value in selected.items() if caller.restricted else ():
            is_relayed = field not in model.config.drop_params
            if is_relayed and not self._may_select(model, field, value, caller):
                return field
        return None

    def _may_select(self, model: Model, field: str, value: object, caller: Caller) -> bool:
        """Whether a key with a list of models may choose this adapter by a field."""
        if model.default_adapter.get(field) == value:
            return True
        if (allowed := self._owners_allow(model, value, caller)) is not None:
            return allowed
        if model.default_adapter:
            return False  # The key was given this model for its one adapter.
        if field == "lora_name":
            return True  # Only Triton takes one that the replicas do not list.
        if field in ADAPTER_NAME_FIELDS:
            return isinstance(value, str) and value in model.adapters()
        # An id or a path could be another way to write an adapter that the key was refused.
        return all(
            caller.may_use(other.name)
            for other in self._models.values()
            if _share_a_replica(model, other)
        )

    def _owners_allow(self, model: Model, adapter: object, caller: Caller) -> bool | None:
        """An adapter that is configured as a model has that model's rights. None if it is not."""
        owners = self._owners.get(orjson.dumps(adapter))
        if not owners:
            return None
        # Addresses can be spelt in many ways, so a namesake elsewhere counts if there is none here.
        near = [owner for owner in owners if _share_a_replica(model, owner)] or owners
        return any(caller.may_use(owner.name) for owner in near)


def _identities(model: Model) -> list[object]:
    """What stands for the model on its replicas."""
    if model.default_adapter:
        return list(model.default_adapter.values())
    config = model.config
    return list({replica.model or config.model or model.name for replica in config.backends})


def _share_a_replica(one: Model, other: Model) -> bool:
    urls = {replica.url for replica in one.config.backends}
    return any(replica.url in urls for replica in other.config.backends)


def _own_adapters(model: Model) -> set[str]:
    """The listed adapters that a model leads to. One that is an adapter leads to no other."""
    if not model.default_adapter:
        return model.adapters()
    own = _listed_adapter(model, model.default_adapter)
    return {own} if own else set()


def _listed_adapter(model: Model, selected: Json) -> str | None:
    names = (selected.get(field) for field in ADAPTER_NAME_FIELDS)
    return next((n for n in names if isinstance(n, str) and n in model.adapters()), None)


def _compile(pattern: str) -> re.Pattern[str]:
    """`*` is any text. The groups are atomic, so that no name takes long to match."""
    first, *middle, last = map(re.escape, pattern.split("*"))
    return re.compile(f"{first}{''.join(f'(?>.*?{part})' for part in middle)}.*{last}", re.DOTALL)


def _heaviest(shares: dict[str, float]) -> str:
    return max(shares, key=shares.__getitem__)


def _side(shares: dict[str, float], conversation: bytes) -> str:
    """Weighted rendezvous hashing: a change of weights moves as few conversations as it can."""
    digest = hashlib.blake2b(conversation).digest()

    def score(name: str) -> float:
        drawn = hashlib.blake2b(name.encode(), digest_size=6, key=digest).digest()
        return -shares[name] / math.log((int.from_bytes(drawn) + 0.5) / 2**48)

    return max(shares, key=score)


def _forbidden(name: str, param: str, kind: str = "model") -> Forbidden:
    return Forbidden(f"This key may not use the {kind} '{name[:200]}'.", param=param)
