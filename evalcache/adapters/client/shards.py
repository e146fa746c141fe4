"""For a harness whose ranks each hold a part of the requests.

They pool them into one plan and split each chunk evenly, so no rank idles or leaves the others
waiting in a collective, and no key depends on the number of ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from evalcache.adapters.client.ranks import Ranks
from evalcache.canonical import hasher
from evalcache.errors import ResponseError

T = TypeVar("T")


class Shards:
    """Ranks that run one model between them name the same shard."""

    def __init__(self, ranks: Ranks, own: int) -> None:
        self._ranks = ranks
        self._own = own
        self._of_rank = ranks.each(lambda: own)
        self._names = sorted(set(self._of_rank))
        self.count = len(self._names)

    def pool(self, items: list[T], portable: Callable[[T], T]) -> list[T]:
        """The items of all shards. This rank's own stay the objects that they are."""
        if self.count == 1:
            return items
        parts = self._by_shard(lambda: list(map(portable, items))) | {self._own: items}
        return [item for name in self._names for item in parts[name]]

    def share(self, chunk: list[int]) -> list[int]:
        """This rank's part of a chunk, padded to the length of the others'."""
        size = self._share_size(chunk)
        own = chunk[self._names.index(self._own) * size :][:size]
        return own + chunk[-1:] * (size - len(own))

    def join(self, chunk: list[int], reply: Callable[[], Sequence[Any]]) -> list[Any]:
        """The responses to a chunk, from each rank's reply to its share."""
        parts = self._by_shard(reply)
        if self.count == 1:
            return list(parts[self._own])
        if {len(part) for part in parts.values()} != {self._share_size(chunk)}:
            raise ResponseError(
                "A rank returned too few or too many responses. They cannot be matched up, so "
                "none was stored. Make the model return one for each request, in order."
            )
        return [value for name in self._names for value in parts[name]][: len(chunk)]

    def salted(self, key: bytes) -> bytes:
        return hasher("shard").update(key + str(self._own).encode()).digest()

    def _share_size(self, chunk: list[int]) -> int:
        return -(-len(chunk) // self.count)

    def _by_shard(self, work: Callable[[], T]) -> dict[int, T]:
        return dict(zip(self._of_rank, self._ranks.each(work), strict=True))
