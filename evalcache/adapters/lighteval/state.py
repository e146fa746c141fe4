"""What evalcache notes about each lighteval model object."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from evalcache.adapters.lighteval import seeds
from evalcache.identity.attributes import Attributes
from evalcache.identity.mapped import MappedFiles

# The attribute that marks a SampleCache whose constructor was skipped.
DISABLED_CACHE = "_evalcache_hollow"
_SLOT = "_evalcache_state"

# True within `State.working`. The request methods that a model calls there are not cached again.
is_model_working: ContextVar[bool] = ContextVar("evalcache_inside", default=False)


def raw_attributes(model: Any) -> dict[str, Any]:
    """Return a model's `__dict__`, without setting off the hooks in `interception.py`.

    An ordinary read of an attribute would load the model's weights, and count as use by other code.
    """
    attributes: dict[str, Any] = object.__getattribute__(model, "__dict__")
    return attributes


def attributes_of(model: Any) -> Attributes:
    """Return the attributes that may shape a model's answers."""
    # An accelerator also holds every other model of a training loop. A config is keyed apart.
    return Attributes.of(model, ("accelerator", "cache", "config", _SLOT.lstrip("_")))


@dataclasses.dataclass
class State:
    """evalcache's notes on one model, which are kept in an attribute of that model."""

    # The constructor's arguments and config, and the ids of the files that they name. They are set
    # only if the constructor ran under evalcache.
    arguments: dict[str, Any] | None = None
    config: Any = None
    checkpoints: dict[str, str] | None = None
    # The config as the constructor found it. The model may have kept copies, so a later edit does
    # not make it the model that the new values would build.
    built_with: dict[str, Any] | None = None
    mapped_files: MappedFiles | None = None
    # Whether its constructor started the torch.distributed group.
    started_ranks: bool = False

    # Runs the constructor. It is set only while that has been put off.
    load: Callable[[], None] | None = None
    # Meanwhile, for the transformers backend, a second model with a tokenizer and no weights.
    weightless: Any = None
    # Whether the constructor was put off, and no other code has used the model since.
    was_deferred: bool = False

    # A built-in model that no other code has used is still what its files say. Just before the
    # first such use, `baseline` gets a snapshot of it, against which later changes show.
    untouched: bool = False
    baseline: dict[str, Any] | None = None

    # How many `unwatched` blocks are open, in all threads.
    busy: int = 0
    # True from when a Pipeline has this model until that Pipeline's constructor ends.
    joining_pipeline: bool = False
    # The `Call`s that have been looked up for a Pipeline, by the name of the request method.
    prepared: dict[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(model: Any) -> "State":
        """Return a model's state, which is made on first use."""
        return State.find(model) or raw_attributes(model).setdefault(_SLOT, State())

    @staticmethod
    def find(model: Any) -> "State | None":
        """Return a model's state, or None if it has none."""
        try:
            return raw_attributes(model).get(_SLOT)
        except AttributeError:
            return None

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Within this block, do not count access to the model, from any thread, as outside use."""
        self.busy += 1
        try:
            yield
        finally:
            self.busy -= 1

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Mark a block in which evalcache reads the model, or has it compute.

        The model is `unwatched`, its request methods skip the cache, and seeds are not recorded.
        """
        token = is_model_working.set(True)
        try:
            with self.unwatched(), seeds.unrecorded():
                yield
        finally:
            is_model_working.reset(token)
