"""The cache for home-made harnesses."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from evalcache.canonical import decode, store_and_load
from evalcache.engine.allocation import gc_paused
from evalcache.engine.chunks import LOCAL_CHUNK, make_chunks
from evalcache.engine.exits import explained
from evalcache.engine.plan import Plan, Rules
from evalcache.engine.settings import Settings, current, store_location
from evalcache.errors import ResponseError, StoreError
from evalcache.identity import memory
from evalcache.identity.config import build_identity, config_fields
from evalcache.identity.weights import checkpoint_id
from evalcache.keys import Entry, ModelIdentity, Request, make_entry
from evalcache.store.catalog import survey
from evalcache.store.layout import in_use, open_store
from evalcache.store.records import COLUMNS, records
from evalcache.store.shelf import Shelf, require_distinct

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class Model:
    """Who answers.

    `weights` is a checkpoint's path, a Hub name or a torch module. Without it, the model is known
    by `name` and `version` alone. `config` holds every setting that could change an answer.
    """

    name: str
    _: dataclasses.KW_ONLY
    weights: Any = None
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    version: str | None = None


class Store:
    """A store of responses. Inside a run or a session, it follows that one's options."""

    @explained()
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._location = None if path is None else store_location(path)
        if not self._settings().off:
            open_store(self._settings().store)

    @explained()
    def get_or_compute(
        self,
        model: Model,
        requests: Iterable[Request],
        compute: Callable[[list[Request]], Iterable[Any]],
    ) -> list[Any]:
        """One response for each request, in order, calling `compute` on the missing ones.

        Identical requests in one call are separate draws. `compute` gets the misses in chunks,
        and returns None for a request that failed, which is passed on and not stored.
        """
        settings, asked = self._settings(), list(requests)

        def is_deterministic(index: int) -> bool:
            return not (asked[index].params.get("temperature") or model.config.get("temperature"))

        rules = Rules(is_deterministic=is_deterministic)
        plan = Plan(settings, _identify(model, settings), asked, rules)
        plan.start()
        for chunk in make_chunks(plan, LOCAL_CHUNK):
            reply = compute([asked[index] for index in chunk])
            plan.commit(chunk, _as_list(reply).copy)
        return plan.results()

    @explained()
    @gc_paused()
    def get(self, model: Model, requests: Iterable[Request], *, draw: int = 0) -> list[Any]:
        """The stored response to each request, or None."""
        settings = self._settings()
        identity = _identify(model, settings)
        entries = [make_entry(identity.id, request, draw) for request in requests]
        found = _on_shelves(settings, identity, entries, Shelf.read)
        return [decode(found[entry.key]) if entry.key in found else None for entry in entries]

    @explained()
    @gc_paused()
    def put(
        self, model: Model, requests: Iterable[Request], responses: Iterable[Any], *, draw: int = 0
    ) -> list[Any]:
        """Store responses, and return those that now count: a key's first writer wins."""
        settings = self._settings()
        if settings.replay:
            raise StoreError("A replay writes nothing. To store responses, run without --replay.")
        identity = _identify(model, settings)
        entries = [make_entry(identity.id, request, draw) for request in requests]
        values = _as_list(responses)
        if len(values) != len(entries):
            raise ResponseError(f"Got {len(values)} responses for {len(entries)} requests.")
        require_distinct(entries)
        own = {e.key: store_and_load(value) for e, value in zip(entries, values, strict=True)}
        earlier = _on_shelves(
            settings,
            identity,
            [entry for entry in entries if own[entry.key][1] is not None],
            lambda shelf, members: shelf.write(members, [own[e.key][0] for e in members]),
        )
        return [decode(earlier[key]) if key in earlier else own[key][1] for key in own]

    def to_dataframe(self, *, model: str | None = None, task: str | None = None) -> "pd.DataFrame":
        """One row for each entry, with the columns of `evalcache export` and exact values."""
        import pandas as pd

        files = open_store(self._settings().store)

        def warn(path: str) -> None:
            warnings.warn(f"{path} is damaged: rows or fields may be missing.", stacklevel=1)

        with in_use(files):
            rows = list(records(files, survey(files, model, task), warn))
        # As objects, or pandas would refuse text with lone surrogates.
        frame = pd.DataFrame(rows, columns=list(COLUMNS), dtype=object)
        return frame.astype({"draw": int, "verified": bool, "migrated": bool})

    def _settings(self) -> Settings:
        settings = current() or Settings(store_location())
        return dataclasses.replace(settings, store=self._location or settings.store)


def _as_list(responses: Iterable[Any]) -> list[Any]:
    # Iterating over these would give each request a letter or a key as its answer.
    if isinstance(responses, str | bytes | Mapping | set) or not isinstance(responses, Iterable):
        raise ResponseError(
            f"Expected a list with one response for each request, not a {type(responses).__name__}."
        )
    return list(responses)


def _on_shelves(
    settings: Settings,
    model: ModelIdentity,
    entries: Sequence[Entry],
    act: Callable[[Shelf, list[Entry]], dict[bytes, bytes]],
) -> dict[bytes, bytes]:
    payloads: dict[bytes, bytes] = {}
    if settings.off or model.doubt:
        return payloads
    files = open_store(settings.store)
    tasks: dict[str, list[Entry]] = {}
    for entry in entries:
        tasks.setdefault(entry.task, []).append(entry)
    with in_use(files):
        for task, members in tasks.items():
            payloads |= act(Shelf(files, model, task), members)
    return payloads


def _identify(model: Model, settings: Settings) -> ModelIdentity:
    facts: dict[str, Any] = {"harness": "api", "version": model.version}
    doubt = None
    if model.weights is None or settings.off:
        facts["name"] = model.name
    elif memory.is_module(model.weights):
        facts["weights"] = f"tensors:{memory.module_digest(model.weights)}"
        facts["autocast"] = memory.autocast()
        doubt = None if model.version else memory.blind_spot(model.weights)
    else:
        facts["weights"] = checkpoint_id(os.fspath(model.weights), settings.digests)
    return build_identity(
        model.name,
        config_fields(model.config),
        facts=facts,
        runtime={},
        verified=model.weights is not None,
        strict=settings.strict,
        version=settings.model_version,
        doubt=doubt,
    )
