"""Keeps the processes of one distributed evaluation in step."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from evalcache.errors import EvalcacheError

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
