"""Keeps the processes of one distributed evaluation in step."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from evalcache.errors import EvalcacheError
from evalcache.keys import ModelIdentity

T = TypeVar("T")


class Ranks:
    """One process on its own. Rank 0, the leader, is the only one to touch the store."""

    size = 1
    is_leader = True

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run on every rank and give all the results to all. An error on one is raised on all."""
        return [work()]

    def lead(self, work: Callable[[], T]) -> T:
        """Run on the leader alone, and give its result or error to all."""
        return work()

    def agree_on_model(self, identify: Callable[[], ModelIdentity]) -> ModelIdentity:
        identities = self.each(identify)
        first, ids = identities[0], [identity.id for identity in identities]
        if len(set(ids)) == 1:
            return first
        # Each rank holds a shard of the weights, or its own copy differs. All of them count.
        return dataclasses.replace(first, keyed={**first.keyed, "shards": ids})


class TorchRanks(Ranks):
    """The default torch.distributed group, which the harness has set up."""

    def __init__(self) -> None:
        self._distributed = sys.modules["torch.distributed"]
        self.size = self._distributed.get_world_size()
        self.is_leader = self._distributed.get_rank() == 0

    def each(self, work: Callable[[], T]) -> list[T]:
        outcomes: list[Any] = [None] * self.size
        mine, error = _attempt(work)
        self._distributed.all_gather_object(outcomes, mine)
        return [_unwrap(outcome, error) for outcome in outcomes]

    def lead(self, work: Callable[[], T]) -> T:
        mine, error = _attempt(work) if self.is_leader else (None, None)
        box = [mine]
        self._distributed.broadcast_object_list(box, src=0)
        result: T = _unwrap(box[0], error)
        return result


class GatheringRanks(Ranks):
    """Ranks that share only a harness's own `gather(value, dst)`."""

    def __init__(self, rank: int, size: int, gather: Callable[..., Any]) -> None:
        self._rank = rank
        self._gather = gather
        self.size = size
        self.is_leader = rank == 0

    def each(self, work: Callable[[], T]) -> list[T]:
        mine, error = _attempt(work)
        outcomes = [self._gather(mine, dst=rank) for rank in range(self.size)][self._rank]
        if len(outcomes or ()) != self.size:
            raise EvalcacheError(
                f"The model has {self.size} ranks, but cannot gather from them all on each. "
                "Give it a gather_object that heeds `dst`."
            )
        return [_unwrap(outcome, error) for outcome in outcomes]

    def lead(self, work: Callable[[], T]) -> T:
        result: Any = self.each(work if self.is_leader else lambda: None)[0]
        return cast("T", result)


ALONE = Ranks()


def world_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return 1


def _attempt(work: Callable[[], Any]) -> tuple[tuple[Any, EvalcacheError | None], Exception | None]:
    try:
        return (work(), None), None
    except EvalcacheError as error:
        return (None, error), error
    except Exception as error:  # Others may not survive pickling, so they travel as text.
        return (None, EvalcacheError(f"Another rank failed: {error!r}")), error


def _unwrap(outcome: Any, own_error: Exception | None) -> Any:
    result, error = outcome
    if own_error or error:
        raise own_error or error
    return result
