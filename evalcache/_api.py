"""The cache for home-made harnesses."""

import contextlib
import dataclasses
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from evalcache.canonical import decode, encode_key
from evalcache.engine.allocation import gc_paused
from evalcache.engine.cache import Cache, payload_of
from evalcache.engine.chunks import LOCAL_CHUNK, make_chunks
from evalcache.engine.plan import Plan, Rules
from evalcache.engine.stopping import end_of_dry_run
from evalcache.errors import (
    CopiesError,
    DuplicateSampleError,
    EncodingError,
    EvalcacheError,
    ResponseError,
    StoreError,
)
from evalcache.identity import memory
from evalcache.identity.config import build_identity, config_fields
from evalcache.identity.secrets import without_credentials
from evalcache.keys import Entry, ModelIdentity, Request, describe_request, make_entry, redrawn
from evalcache.run.checkpoints import checkpoint_id
from evalcache.run.config import configured
from evalcache.run.exits import explained
from evalcache.run.state import Run, current, store_location
from evalcache.sharing.packs import stores_at
from evalcache.store.catalog import survey
from evalcache.store.layout import in_use, open_store
from evalcache.store.records import COLUMNS, records, stored

if TYPE_CHECKING:
    import pandas as pd

_SAMPLING = ("temperature", "do_sample")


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


class _Asked:
    """What a run's calls of the Python API have asked for."""

    def __init__(self, run: Run) -> None:
        self.models: dict[bytes, ModelIdentity] = {}
        self.sampled: set[bytes] = set()


class Store:
    """A store of responses. Inside a run or a session, it follows that one's options."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._location = None if path is None else store_location(path)
        self._own_run: Run | None = None
        with self._cache():
            pass

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._location,)

    def get_or_compute(
        self,
        model: Model,
        requests: Iterable[Request],
        compute: Callable[[list[Request]], Iterable[Any]],
        *,
        draw: int = 0,
    ) -> list[Any]:
        """One response for each request, in order, calling `compute` on the missing ones.

        Identical requests in one call are separate draws, counted from `draw`. `compute` gets the
        misses in chunks, and returns None for a failure, which is passed on and not stored.
        """
        with self._cache() as cache:
            run, asked = cache.run, list(requests)
            identity, samples = _identify(model, run), _is_sampled(model.config)
            sampled = [samples or _is_sampled(request.params) for request in asked]
            plan = Plan(
                run,
                identity,
                lambda: _entries(identity, asked, draw, repeats_are_draws=True),
                Rules(is_deterministic=lambda i: not sampled[i], is_sampled=sampled.__getitem__),
                store=cache.location,
            )
            plan.start()
            if run.dry_run and plan.misses:
                raise end_of_dry_run(run)
            chunks = make_chunks(plan, LOCAL_CHUNK) if plan.pending else []
            while chunks:
                with plan.lending([asked[index] for index in chunks[0]]) as given:
                    reply = _as_list(compute(given))
                try:
                    plan.commit(chunks[0], reply.copy)
                    del chunks[0]
                except CopiesError as error:  # Then all its repeats need one call.
                    repeats = {i for i in plan.misses if plan.entries[i].request == error.request}
                    others = ([i for i in chunk if i not in repeats] for chunk in chunks)
                    chunks = [sorted(repeats), *filter(None, others)]
            results = plan.results()
            if any(sampled) and cache.is_on(identity):
                drawn = zip(plan.entries, sampled, results, strict=True)
                _warn_of_copies(run, {e.key for e, s, result in drawn if s and result is not None})
            return results

    def get(self, model: Model, requests: Iterable[Request], *, draw: int = 0) -> list[Any]:
        """The stored response to each request, or None."""
        with self._cache() as cache, gc_paused():
            identity = _identify(model, cache.run)
            entries = _entries(identity, list(requests), draw)
            found = cache.lookup(identity, entries)
            cache.admit(identity, entries, found, computes=False)
            if cache.run.dry_run and not found.keys() >= {entry.key for entry in entries}:
                raise end_of_dry_run(cache.run)  # Its caller would go on to ask the model.
            return [decode(found[entry.key]) if entry.key in found else None for entry in entries]

    def put(
        self, model: Model, requests: Iterable[Request], responses: Iterable[Any], *, draw: int = 0
    ) -> list[Any]:
        """Store responses, and return those that now count: a key's first writer wins."""
        with self._cache() as cache:
            if cache.run.replay:
                raise StoreError(
                    "A replay writes nothing. To store responses, run without --replay."
                )
            identity, values = _identify(model, cache.run), _as_list(responses)
            entries = _entries(identity, list(requests), draw)
            if len(values) != len(entries):
                raise ResponseError(f"Got {len(values)} responses for {len(entries)} requests.")
            with gc_paused():
                own: dict[bytes, tuple[bytes, Any]] = {}
                for entry, value in zip(entries, values, strict=True):
                    if entry.key in own:
                        raise DuplicateSampleError(
                            f"One write holds {describe_request(entry.request)} twice, so nothing "
                            "was written. Give each repeat its own draw, or use get_or_compute, "
                            "which numbers them."
                        )
                    own[entry.key] = payload_of(value)
                good = [entry for entry in entries if own[entry.key][1] is not None]
                cache.require_writable(identity, {entry.task for entry in good})
                earlier = cache.commit(identity, {key: own[key][0] for key in own}, good)
                return [decode(earlier[key]) if key in earlier else own[key][1] for key in own]

    def to_dataframe(self, *, model: str | None = None, task: str | None = None) -> "pd.DataFrame":
        """One row for each entry, with the columns of `evalcache export` and exact values."""
        import pandas as pd

        files = open_store(self._location or store_location())

        def warn(path: str) -> None:
            warnings.warn(f"{path} is damaged: rows or fields may be missing.", stacklevel=1)

        with in_use(files):
            rows = list(records(stored(files, survey(files, model, task), warn)))
        # As objects, or pandas would refuse text with lone surrogates.
        frame = pd.DataFrame(rows, columns=list(COLUMNS), dtype=object)
        return frame.astype({"draw": int, "verified": bool, "migrated": bool})

    @contextlib.contextmanager
    def _cache(self) -> Iterator[Cache]:
        with explained():
            if run := current():
                yield Cache.of(run, self._location)
                return
            location = self._location or store_location()
            if not (self._own_run and self._own_run.store == location):
                config, stack = configured(location), contextlib.ExitStack()
                weakref.finalize(self, stack.close)
                sources = [
                    files.location for files in stack.enter_context(stores_at(config.sources))
                ]
                self._own_run = Run(
                    location,
                    strict=config.strict,
                    sources=sources,
                    reuse_across=config.reuse_across,
                )
            run = self._own_run
            try:
                yield Cache.of(run)
            finally:  # With no run around it, nothing comes later to try a failed write again.
                run.flush(at_end=True)


def _entries(
    model: ModelIdentity,
    requests: list[Request],
    draw: int,
    *,
    repeats_are_draws: bool = False,
) -> list[Entry]:
    if type(draw) is not int or draw < 0:
        raise EvalcacheError(f"`draw` counts from 0, and cannot be {draw!r}.")
    drawn, entries = dict[bytes, int](), []
    for index, request in enumerate(requests):
        place = index if requests[1:2] else None
        if request.params and (params := without_credentials(request.params)) is not request.params:
            request = dataclasses.replace(request, params=params)
        entry = make_entry(model.id, request, 0, place)
        number = drawn.get(entry.key, draw)
        drawn[entry.key] = number + repeats_are_draws
        entries.append(redrawn(model.id, entry, number) if number else entry)
    return entries


def _is_sampled(settings: Any) -> bool:
    if not isinstance(settings, Mapping):
        settings = config_fields(settings)
    return any(
        _is_sampled(value) if type(value) is dict else str(name).endswith(_SAMPLING) and bool(value)
        for name, value in settings.items()
    )


def _warn_of_copies(run: Run, keys: set[bytes]) -> None:
    seen = run.held(_Asked).sampled
    if not seen.isdisjoint(keys):
        run.warn(
            "A sampled request was asked for again, and got the same response. For a new sample, "
            "give each call its own `draw=`, or put all the repeats in one call."
        )
    seen |= keys


def _as_list(responses: Iterable[Any]) -> list[Any]:
    # Iterating over these would give each request a letter or a key as its answer.
    if isinstance(responses, str | bytes | Mapping | set) or not isinstance(responses, Iterable):
        raise ResponseError(
            f"Expected a list with one response for each request, not a {type(responses).__name__}."
        )
    return list(responses)


def _identify(model: Model, run: Run) -> ModelIdentity:
    """One that has no weights is all in its fields, so it is worked out once for each value."""
    try:
        fields = model.weights is None and encode_key([model.name, model.version, model.config], "")
    except EncodingError:  # A setting that is dropped needs no encoding.
        fields = b""
    known = run.held(_Asked).models
    if not fields:
        return _look_at(model, run)
    return known.get(fields) or known.setdefault(fields, _look_at(model, run))


def _look_at(model: Model, run: Run) -> ModelIdentity:
    facts: dict[str, Any] = {"harness": "api", "version": model.version}
    doubt = None
    if model.weights is None or run.off:
        facts["name"] = model.name
    elif memory.is_module(model.weights):
        facts["weights"] = f"tensors:{memory.module_digest(model.weights)}"
        facts["autocast"] = memory.autocast()
        doubt = None if model.version else memory.blind_spot(model.weights)
    else:
        facts["weights"] = checkpoint_id(run, os.fspath(model.weights))
    return build_identity(
        model.name,
        config_fields(model.config),
        facts=facts,
        runtime={},
        verified=model.weights is not None,
        strict=run.strict,
        version=run.model_version,
        readdress=run.behind_proxies,
        doubt=doubt,
    )
