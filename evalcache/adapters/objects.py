"""Identifies a model by its object, for harnesses whose models have no config."""

import dataclasses
import platform
from collections.abc import Mapping
from typing import Any

from evalcache.canonical import encode_key
from evalcache.engine import journal
from evalcache.engine.ranks import world_size
from evalcache.engine.settings import Settings
from evalcache.identity import memory
from evalcache.identity.contents import Contents, Family, contents_of
from evalcache.identity.runtime import hardware, version_of
from evalcache.identity.secrets import without_secrets
from evalcache.identity.syntax import assigned_by_methods
from evalcache.identity.values import is_scalar
from evalcache.keys import ModelIdentity

_ABSENT = object()


@dataclasses.dataclass
class Observer:
    """Looks at a model time and again, and sees past what the model does to itself.

    Without that, one that notes its last answer would be a new model in each evaluation.
    """

    family: Family
    # For each field that the model changed while it answered: its value before, and after.
    _own_changes: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    _seen: dict[str, Any] = dataclasses.field(default_factory=dict)

    def look(self, model: Any, settings: Settings) -> Contents:
        vouched = bool(settings.model_version)
        found = contents_of(model, self.family, with_globals=not vouched)
        for name, (before, after) in self._own_changes.items():
            if same(found.fields.get(name, _ABSENT), after):
                found.fields[name] = before
        found.fields = {k: v for k, v in found.fields.items() if v is not _ABSENT}
        self._seen = dict(found.fields)
        if found.reads_environment and not vouched:
            warn_of_environment(settings, model)
        return found

    def has_answered(self, model: Any) -> None:
        # What none of its methods assigns was set by other code, even if that ran meanwhile.
        given = {
            name.lstrip("_")
            for name in vars(model).keys() - assigned_by_methods(*type(model).__mro__)
        }
        now = {k: v for k, v in self._plain(model).items() if not (k in given and is_scalar(v))}
        self._own_changes = {
            name: (self._seen.get(name, _ABSENT), value)
            for name, value in now.items()
            if not same(self._seen.get(name, _ABSENT), value)
        }

    def _plain(self, model: Any) -> dict[str, Any]:
        # Not its globals: other code may have set those meanwhile.
        options = {"with_digests": False, "with_globals": False}
        return contents_of(model, self.family, **options).fields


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
    return ModelIdentity(without_secrets(name), {"name": without_secrets(name)}, {}, verified=False)


def local_runtime(device: Any, *engines: str) -> dict[str, Any]:
    versions = {name: version_of(name) for name in ("torch", "transformers", *engines)}
    where = hardware(device) if hasattr(device, "type") else None
    return versions | {"ranks": world_size(), "machine": platform.machine(), "hardware": where}


def precision() -> dict[str, Any]:
    return {"autocast": asked} if (asked := memory.autocast()) else {}


def warn_of_environment(settings: Settings, model: Any) -> None:
    journal.warn(
        settings,
        f"{type(model).__name__} reads environment variables or the command line, which "
        "are not keyed. If they change its answers, name each state with: "
        "--model-version NAME",
    )
