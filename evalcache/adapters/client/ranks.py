"""Keeps the processes, or ranks, of one distributed evaluation in step.

Every rank must make the same calls of `each` and `lead` in the same order, or the others hang.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from evalcache.errors import EvalcacheError
from evalcache.keys import ModelIdentity

T = TypeVar("T")


class Ranks:
    """The ranks of an evaluation. This base class is a single process, and subclasses are several.

    Rank 0, the leader, is the only one that looks answers up and stores them.
    """

    size = 1
    is_leader = True

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and give all the results, or any error, to every rank."""
        return [work()]

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` on the leader alone, and give its result or its error to every rank."""
        return work()

    def agree_on_model(self, identify: Callable[[], ModelIdentity]) -> ModelIdentity:
        """Run `identify` on every rank, and return one identity that covers them all."""
        identities = self.each(identify)
        first, ids = identities[0], [identity.id for identity in identities]
        if len(set(ids)) == 1:
            return first
        # Each rank holds a shard of the weights, or its own copy differs. All of them count.
        return dataclasses.replace(first, keyed={**first.keyed, "shards": ids})


class TorchRanks(Ranks):
    """The ranks of the default torch.distributed group, which the harness has set up."""

    def __init__(self) -> None:
        self._distributed = sys.modules["torch.distributed"]
        self.size = self._distributed.get_world_size()
        self.is_leader = self._distributed.get_rank() == 0

    def each(self, work: Callable[[], T]) -> list[T]:
        outcomes: list[Any] = [None] * self.size
        mine, error = _attempt(work)
        self._distributed.all_gather_object(outcomes, mine)
        return _results(outcomes, error)

    def lead(self, work: Callable[[], T]) -> T:
        mine, error = _attempt(work) if self.is_leader else (_Outcome(), None)
        outcomes = [mine]
        self._distributed.broadcast_object_list(outcomes, src=0)
        result: T = _results(outcomes, error)[0]
        return result


class GatheringRanks(Ranks):
    """Ranks that can only communicate through a harness's own `gather(value, dst)`."""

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
        return _results(outcomes, error)

    def lead(self, work: Callable[[], T]) -> T:
        result: Any = self.each(work if self.is_leader else lambda: None)[0]
        return cast("T", result)


ALONE = Ranks()


def world_size() -> int:
    """Return the number of ranks in torch.distributed, or 1 if that is not in use."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return 1


class _Outcome(NamedTuple):
    """What one rank sends to the others: the result of its work, or the error that it raised."""

    result: Any = None
    error: EvalcacheError | None = None


def _attempt(work: Callable[[], Any]) -> tuple[_Outcome, Exception | None]:
    """Run `work`. Return the outcome for the other ranks, and any exception as it was raised."""
    try:
        return _Outcome(work()), None
    except EvalcacheError as error:
        return _Outcome(error=error), error
    except Exception as error:  # Other exceptions may not survive pickling, so send their text.
        return _Outcome(error=EvalcacheError(f"Another rank failed: {error!r}")), error


def _results(outcomes: list[_Outcome], local_error: Exception | None) -> list[Any]:
    """Return the results of all ranks, or raise this rank's error, or else the first other's."""
    if local_error:
        raise local_error
    for outcome in outcomes:
        if outcome.error:
            raise outcome.error
    return [outcome.result for outcome in outcomes]
