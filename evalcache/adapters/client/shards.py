"""Shares out the work of a harness whose ranks each hold a part of the requests, as lm-eval's do.

The ranks pool their requests into one plan, and split each chunk of misses evenly. So no rank idles
or leaves the others waiting in a collective, and no key depends on the number of ranks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from evalcache.adapters.client.ranks import Ranks
from evalcache.canonical import hasher
from evalcache.errors import ResponseError

T = TypeVar("T")


class Shards:
    """The data-parallel shards of an evaluation, as seen from the rank whose shard is `shard`.

    Ranks that run one copy of the model between them give the same shard number.
    """

    def __init__(self, ranks: Ranks, shard: int) -> None:
        self._ranks = ranks
        self._shard = shard
        self._shard_of_rank = ranks.each(lambda: shard)
        self._all_shards = sorted(set(self._shard_of_rank))
        self.count = len(self._all_shards)

    def pool(self, items: list[T], portable: Callable[[T], T]) -> list[T]:
        """Return the items of all shards, in shard order.

        Those of other shards arrive as `portable` copies. This rank's stay the same objects.
        """
        if self.count == 1:
            return items
        parts = self._by_shard(lambda: list(map(portable, items))) | {self._shard: items}
        return [item for number in self._all_shards for item in parts[number]]

    def share(self, chunk: list[int]) -> list[int]:
        """Return this rank's part of a chunk, padded with the last request to an even length."""
        size = self._share_size(chunk)
        start = self._all_shards.index(self._shard) * size
        part = chunk[start : start + size]
        return part + chunk[-1:] * (size - len(part))

    def join(self, chunk: list[int], reply: Callable[[], Sequence[Any]]) -> list[Any]:
        """Return the responses to a whole chunk. On each rank, `reply` gives those to its share."""
        parts = self._by_shard(reply)
        if self.count == 1:
            return list(parts[self._shard])
        if {len(part) for part in parts.values()} != {self._share_size(chunk)}:
            raise ResponseError(
                "A rank returned too few or too many responses. They cannot be matched up, so "
                "none was stored. Make the model return one for each request, in order."
            )
        return [value for number in self._all_shards for value in parts[number]][: len(chunk)]

    def salted(self, key: bytes) -> bytes:
        """Mix this shard's number into `key`, so that each shard samples from another seed."""
        return hasher("shard").update(key + str(self._shard).encode()).digest()

    def _share_size(self, chunk: list[int]) -> int:
        return math.ceil(len(chunk) / self.count)

    def _by_shard(self, work: Callable[[], T]) -> dict[int, T]:
        return dict(zip(self._shard_of_rank, self._ranks.each(work), strict=True))
