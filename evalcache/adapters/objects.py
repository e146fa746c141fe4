"""Identifies a model by its object, for harnesses whose models have no config."""

import contextlib
import platform
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from evalcache.canonical import encode_key
from evalcache.engine.ranks import world_size
from evalcache.identity import memory
from evalcache.identity.contents import Contents, Family, brief, contents_of
from evalcache.identity.runtime import hardware, version_of
from evalcache.identity.secrets import without_credentials, without_secrets
from evalcache.identity.source import survey_class
from evalcache.identity.values import settings_among
from evalcache.keys import ModelIdentity
from evalcache.run.state import Run

_ABSENT = object()
_MANY_FIELDS = 10_000


class _Change(NamedTuple):
    """What a model's answering has made of a value."""

    before: Any
    after: Any
    # Held so that no other container gets its id.
    container: Any


# Globals and containers outlive a model and a run, and several models can share them.
_shared: dict[Any, _Change] = {}


class Observer:
    """Sees a model as it was before it first answered, but for what others have changed since.

    Without that, one that notes its last answer would be a new model in each evaluation.
    """

    def __init__(self, family: Family) -> None:
        self.family = family
        self._own: dict[str, _Change] = {}
        self._calls = 0
        self._given: set[str] = set()
        # When the calls that are under way began: what was found, and what that stood for.
        self._start = Contents(), dict[str, Any]()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Observer, (self.family,)

    def look(self, model: Any, run: Run, *, with_digests: bool = True) -> Contents:
        vouched = bool(run.model_version)
        with self._lock:
            found = contents_of(
                model, self.family, with_globals=not vouched, with_digests=with_digests
            )
            if self._calls:
                self._note_changes(model, found)
            found.fields = self._as_before(model, found)
        if len(found.fields) > _MANY_FIELDS:
            run.warn(
                f"{type(model).__name__} holds so many objects that keying them is slow. "
                "To say what counts, give it a cache_key() method."
            )
        if found.reads_environment and not vouched:
            warn_of_environment(run, model)
        return found

    @contextlib.contextmanager
    def answering(self, model: Any) -> Iterator[None]:
        """What changes in this block is the model's own doing."""
        with self._lock:
            if not self._calls:
                found = contents_of(model, self.family, with_digests=False)
                self._start, self._given = (found, self._as_before(model, found)), set()
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._note_changes(model, contents_of(model, self.family, with_digests=False))

    def assigned_by_others(self, name: str) -> None:
        """Other code has just set an attribute, perhaps while a call is under way."""
        with self._lock:
            self._given |= {name, name.lstrip("_")}
            self._own = {k: v for k, v in self._own.items() if k.split(".")[0] not in self._given}

    def _note_changes(self, model: Any, now: Contents) -> None:
        (start, meant), cls = self._start, type(model)
        for label in changes(start.fields, now.fields).keys() - now.digested:
            if label.split(".")[0] in self._given:
                continue
            container = now.containers.get(label)
            change = _Change(meant.get(label, _ABSENT), now.fields.get(label, _ABSENT), container)
            if is_global := "global" in label.split("."):
                _shared[cls, label] = change
            else:
                self._own[label] = change
            if container is not None and container is start.containers.get(label):
                # It is the log of the class whose code names it. To another it may be an input.
                owners = self._classes_that_name(container, cls) if is_global else []
                _shared[owners[-1] if owners else cls, id(container)] = change

    def _classes_that_name(self, container: Any, cls: type) -> list[type]:
        surveys = {base: survey_class(base, self.family.skipped) for base in cls.__mro__}
        return [
            b for b, survey in surveys.items() if id(container) in map(id, survey.values.values())
        ]

    def _as_before(self, model: Any, found: Contents) -> dict[str, Any]:
        cls, fields = type(model), {}
        known = [label for owner, label in list(_shared) if owner is cls and type(label) is str]
        for label in {**found.fields, **found.containers, **dict.fromkeys([*self._own, *known])}:
            value = found.fields.get(label, _ABSENT)
            if label in self._own and not same(self._own[label].after, value):
                del self._own[label]  # From here on, whatever it holds was put there.
            change = self._own.get(label) or _shared_change(
                cls, label, found.containers.get(label), value
            )
            fields[label] = change.before if change else value
        return {label: value for label, value in fields.items() if value is not _ABSENT}


def before_answering(cls: type, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings among arguments or globals, without what models have done to them."""
    settings = {}
    for name, value in settings_among(values).items():
        change = _shared_change(cls, prefix + name, values[name], brief(value))
        settings[prefix + name] = change.before if change else value
    return {name: value for name, value in settings.items() if value is not _ABSENT}


def _shared_change(cls: type, label: str, container: Any, value: Any) -> _Change | None:
    for name in [*((base, id(container)) for base in cls.__mro__), (cls, label)]:
        if change := _shared.get(name):
            if same(change.after, value):
                return change
            if value is not _ABSENT or container is not None:  # Not merely out of sight.
                _shared.pop(name, None)
    return None


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: now.get(name)
        for name in {**before, **now}
        if not same(before.get(name, _ABSENT), now.get(name, _ABSENT))
    }


def same(first: Any, second: Any) -> bool:
    if first is _ABSENT or second is _ABSENT:
        return first is second
    return first is second or encode_key(first, "A setting") == encode_key(second, "A setting")


def unidentified(name: str) -> ModelIdentity:
    """For a run with the cache off, which needs only a name to count under."""
    name = without_credentials(without_secrets(name))
    return ModelIdentity(name, {"name": name}, {}, verified=False)


def local_runtime(device: Any, *engines: str) -> dict[str, Any]:
    versions = {name: version_of(name) for name in ("torch", "transformers", *engines)}
    where = hardware(device) if hasattr(device, "type") else None
    return versions | {"ranks": world_size(), "machine": platform.machine(), "hardware": where}


def precision() -> dict[str, Any]:
    return {"autocast": asked} if (asked := memory.autocast()) else {}


def warn_of_environment(run: Run, model: Any) -> None:
    run.warn(
        f"{type(model).__name__} reads environment variables or the command line, which "
        "are not keyed. If they change its answers, name each state with: "
        "--model-version NAME",
    )
