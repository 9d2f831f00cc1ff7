"""What the two stores have in common."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(slots=True, eq=False)
class Lookup:
    """What a store held under a key. An answer is stored through the lookup that preceded it."""

    key: str
    entry: bytes | None = None
    # Changes when the key is cleared, which voids the lookup. None if nothing can be stored.
    mark: bytes | int | None = None
    answered: bool = True  # Whether the store did answer.
    taken: bool = False  # Whether another request holds the lock, and is generating the answer.
    stalled: bool = False  # Set while a slow client holds the generation up.


class Store(Protocol):
    """None of this raises because of the store's own trouble."""

    async def find(self, key: str, damaged: Lookup | None = None) -> Lookup:
        """The entry; else the lock, if nobody has it. What `damaged` found counts as nothing."""

    async def find_many(self, keys: list[str]) -> list[Lookup]:
        """The entries, without locks."""

    def keep(self, lookup: Lookup, entry: bytes, ttl: float) -> None:
        """Store, unless the key was cleared since. This worker's next `find` sees the entry."""

    def release(self, lookup: Lookup) -> None:
        """Give up the lock, if the lookup holds it."""
