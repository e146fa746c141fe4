"""What evalcache knows about one lighteval model object."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from evalcache.adapters.lighteval import seeds
from evalcache.identity.attributes import Attributes
from evalcache.identity.mapped import MappedFiles

HOLLOW = "_evalcache_hollow"
_SLOT = "_evalcache_state"

# True while a backend works for us. Whatever it calls then is part of that one request.
inside: ContextVar[bool] = ContextVar("evalcache_inside", default=False)


def own(model: Any) -> dict[str, Any]:
    """A model's attributes, read without waking it or counting as a touch."""
    attributes: dict[str, Any] = object.__getattribute__(model, "__dict__")
    return attributes


def attributes_of(model: Any) -> Attributes:
    # An accelerator also holds every other model of a training loop. A config is keyed apart.
    return Attributes.of(model, ("accelerator", "cache", "config", _SLOT.lstrip("_")))


@dataclasses.dataclass
class State:
    # Set by the constructor, if it ran under evalcache.
    arguments: dict[str, Any] | None = None
    config: Any = None
    checkpoints: dict[str, str] | None = None
    # The config as the constructor found it. The model may have kept copies, so a later edit does
    # not make it the model that the new values would build.
    built_with: dict[str, Any] | None = None
    mapped_files: MappedFiles | None = None
    started_ranks: bool = False
    # The constructor, while a Pipeline's model waits for its first miss.
    load: Callable[[], None] | None = None
    weightless: Any = None
    was_deferred: bool = False

    # A built-in model that no outside code has touched is still what its files say. At the first
    # touch we note how it stands in memory, to see later what was changed.
    untouched: bool = False
    baseline: dict[str, Any] | None = None

    busy: int = 0
    joining_pipeline: bool = False
    prepared: dict[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(model: Any) -> "State":
        return State.find(model) or own(model).setdefault(_SLOT, State())

    @staticmethod
    def find(model: Any) -> "State | None":
        try:
            return own(model).get(_SLOT)
        except AttributeError:
            return None

    @contextlib.contextmanager
    def occupied(self) -> Iterator[None]:
        """Mark what happens to the model as ours or its own, in any thread."""
        self.busy += 1
        try:
            yield
        finally:
            self.busy -= 1

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """As `occupied`, and any request made from this block is part of the model's work."""
        token = inside.set(True)
        try:
            with self.occupied(), seeds.unrecorded():
                yield
        finally:
            inside.reset(token)
