"""Keeps a pool to one model.

A server that does not list the configured name may answer for it with its only model, the
*stand-in*. That is a guess, so it is allowed only while nothing speaks against it: no replica has
ever listed the name, and all replicas have the same stand-in.
"""

import logging
from collections.abc import Sequence

from gateway.core.capabilities import Capabilities
from gateway.core.errors import WrongModel
from gateway.routing.health import State
from gateway.routing.replica import Replica

logger = logging.getLogger(__name__)

_ADVICE = "If that is the same model, set `model` for each replica."


class Agreement:
    """What a pool's replicas have been seen to hold. It outlives reloads."""

    def __init__(self, pool_name: str) -> None:
        self._pool_name = pool_name
        # Each name that a server has listed, that server's URL, and its engine.
        self._matches: dict[tuple[str, str], str] = {}
        # Each replica's stand-in. It counts while the replica is down, too.
        self._stand_ins: dict[tuple[str, str], str] = {}
        self._has_stand_ins = False
        # The same, but with placeholders too, and never forgotten.
        self._last_held: dict[tuple[str, str], str] = {}
        # The model that has answered for each name.
        self._agreed: dict[str, str] = {}
        self._changed: dict[str, str] = {}

    @property
    def changes(self) -> str:
        """The models that have taken another's place, for cache keys. Empty until one does."""
        return " ".join(sorted(self._changed.values())) if self._changed else ""

    def admit(
        self, replica: Replica, found: Capabilities, pool: Sequence[Replica], model: str | None
    ) -> bool:
        """Raise `WrongModel` unless the replica may answer with what it holds.

        Other replicas whose stand-in is now disproved leave the pool. `model` is the pool's setting
        of that name. False if the question is to be asked again after the next probe.
        """
        name = replica.config.model or model or self._pool_name
        peers = [
            peer
            for peer in (pool if found.match == "only_model" or self._has_stand_ins else ())
            if peer.name != replica.name
            and peer.weight
            and (peer.config.model or model or self._pool_name) == name
        ]
        self._stand_ins.pop((name, replica.name), None)
        if found.match == "name":
            self._matches[name, replica.config.url] = found.engine
            for peer in peers if replica.weight else ():
                capabilities = peer.capabilities
                if (
                    capabilities
                    and capabilities.match == "only_model"
                    and _is_comparable(capabilities, found.engine)
                ):
                    peer.health.lost_model(
                        f"The server holds {capabilities.listed_as}, but not {name}. {_ADVICE}"
                    )
            if name in self._agreed and replica.weight:
                self._agree(name, name)
        elif found.match and (name, replica.config.url) in self._matches:
            instead = f", but {found.listed_as}" if found.listed_as else ""
            raise WrongModel(f"The server no longer holds {name}{instead}.")
        elif found.match == "only_model":
            return self._admit_stand_in(replica, name, found, peers)
        return True

    def _admit_stand_in(
        self, replica: Replica, name: str, found: Capabilities, peers: Sequence[Replica]
    ) -> bool:
        self._has_stand_ins = True
        for peer in peers:
            engine = self._matches.get((name, peer.config.url))
            if engine and _is_comparable(found, engine):
                raise WrongModel(f"The server holds {found.listed_as}, but not {name}. {_ADVICE}")
        placeholders = found.traits.placeholder_names
        before = self._last_held.get((name, replica.name), found.listed_as)
        self._last_held[name, replica.name] = found.listed_as
        if before != found.listed_as and not placeholders.isdisjoint((before, found.listed_as)):
            logger.warning(
                "%s now answers for '%s' with %s, no longer with %s.",
                *(replica.name, self._pool_name, found.listed_as, before),
            )
        if found.listed_as in placeholders or not replica.weight:
            return True
        held = self._stand_ins[name, replica.name] = found.listed_as.removesuffix(":latest")
        votes = {peer: vote for peer in peers if (vote := self._stand_ins.get((name, peer.name)))}
        rivals = sorted(set(votes.values()) - {held})
        is_starting = any(peer.health.state is State.STARTING for peer in peers)
        if not rivals:
            # A replica that merely answered its first probe sooner has no better right.
            if is_starting and name not in self._agreed:
                return False
            self._agree(name, held)
        elif self._agreed.get(name) != held:
            message = (
                f"No server lists {name}, and the replicas hold different models: "
                f"{', '.join(sorted({held, *rivals}))}. Set `model`."
            )
            for peer, vote in votes.items():
                if vote != self._agreed.get(name) and peer.capabilities:
                    peer.health.lost_model(message)
            raise WrongModel(message)
        return True

    def _agree(self, name: str, held: str) -> None:
        before = self._agreed.setdefault(name, held)
        if before != held:
            self._agreed[name] = self._changed[name] = held
            logger.warning(
                "'%s' is now answered by %s, no longer by %s. Its old cache entries are not used.",
                *(self._pool_name, held, before),
            )


def _is_comparable(stand_in: Capabilities, engine: str) -> bool:
    """Whether its name tells it from another server's model. Triton's `ensemble` does not."""
    return stand_in.engine == engine or stand_in.listed_as not in stand_in.traits.placeholder_names
