"""The Python API for home-made harnesses: a `Store`, and the `Model` that answers."""

import contextlib
import dataclasses
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from evalcache.adapters.client.chunks import LOCAL_CHUNK, make_chunks
from evalcache.adapters.client.plan import Plan, Rules
from evalcache.adapters.client.randomness import fresh_stream
from evalcache.canonical import decode, encode_key
from evalcache.config import configured, repeat_in_environment, store_location
from evalcache.errors import (
    CopiesError,
    DuplicateSampleError,
    EncodingError,
    EvalcacheError,
    ResponseError,
)
from evalcache.hooks import messages
from evalcache.hooks.exits import explained
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import current
from evalcache.hooks.stopping import end_of_dry_run
from evalcache.identity import memory
from evalcache.identity.checkpoints import checkpoint_id
from evalcache.identity.config import build_identity, config_fields
from evalcache.identity.secrets import cleaned_options
from evalcache.keys import (
    Entry,
    ModelIdentity,
    Request,
    as_sample,
    describe_request,
    make_entry,
    payload_of,
    redrawn,
)

if TYPE_CHECKING:
    import pandas as pd

    from evalcache.owner.owner import Owner

_SAMPLING = ("temperature", "do_sample")


@dataclasses.dataclass(frozen=True)
class Model:
    """The model that answers some requests.

    `weights` is a checkpoint's path, a Hub name or a torch module. Without it, the model is known
    by `name` and `version` alone. `config` holds every setting that could change an answer.
    """

    name: str
    _: dataclasses.KW_ONLY
    weights: Any = None
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    version: str | None = None


# For each run, the identities of its models that have no weights, by their encoded fields.
_identities: weakref.WeakKeyDictionary[Run, dict[bytes, ModelIdentity]] = (
    weakref.WeakKeyDictionary()
)


class Store:
    """A store of responses. Inside a run or a session, it follows that one's options.

    Outside, the object is a run of its own, which lasts as long as the object does.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._location = None if path is None else store_location(path)
        self._made_by = os.getpid()
        self._own: tuple[Owner, Run] | None = None
        with self._run() as run:
            if self._location not in (None, run.store):  # Any trouble with it shows now.
                run.ask(messages.CheckStore(self._location))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._location,), {"_made_by": self._made_by, "_own": None}

    def get_or_compute(
        self,
        model: Model,
        requests: Iterable[Request],
        compute: Callable[[list[Request]], Iterable[Any]],
        *,
        draw: int | None = None,
    ) -> list[Any]:
        """Return one response for each request, in order, calling `compute` on the missing ones.

        Identical requests in one call are separate draws, and a sampled request gets a new draw
        each time that a run asks it. With `draw`, they count from that number instead. `compute`
        gets the misses in chunks, and returns None for a failure, which is not stored.
        """
        with self._run() as run:
            asked, identity = list(requests), _identify(model, run)
            sampled, first = _which_are_sampled(model, asked), 0 if draw is None else draw
            plan = Plan(
                run,
                identity,
                lambda: _entries(identity, asked, first, repeats_are_draws=True),
                Rules(is_deterministic=lambda i: not sampled[i], is_sampled=sampled.__getitem__),
                store=self._location,
                has_named_draws=draw is not None,
            )
            if run.dry_run and plan.misses:
                raise end_of_dry_run(run)
            chunks = make_chunks(plan, LOCAL_CHUNK) if plan.pending else []
            while chunks:
                with contextlib.ExitStack() as stack:
                    # A script that seeds itself would give the samples that are stored once more.
                    if plan.needs_new_seeds and any(sampled[index] for index in chunks[0]):
                        stack.enter_context(fresh_stream(plan.entries[chunks[0][0]].key))
                    given = stack.enter_context(plan.calling_model([asked[i] for i in chunks[0]]))
                    reply = _as_list(compute(given))
                try:
                    plan.commit(chunks[0], reply.copy)
                    del chunks[0]
                except CopiesError as error:  # Then all its repeats need one call.
                    repeats = {i for i in plan.misses if plan.entries[i].request == error.request}
                    others = ([i for i in chunk if i not in repeats] for chunk in chunks)
                    chunks = [sorted(repeats), *filter(None, others)]
            return plan.results()

    def get(self, model: Model, requests: Iterable[Request], *, draw: int = 0) -> list[Any]:
        """Return the stored response to each request, or None."""
        with self._run() as run:
            identity, entries = _named_entries(model, list(requests), draw, run)
            asked = messages.LookUp(identity, entries, "read", "none", store=self._location)
            payloads = run.ask(asked).payloads
            if run.dry_run and None in payloads:
                raise end_of_dry_run(run)  # Its caller would go on to ask the model.
            return [decode(payload) if payload else None for payload in payloads]

    def put(
        self, model: Model, requests: Iterable[Request], responses: Iterable[Any], *, draw: int = 0
    ) -> list[Any]:
        """Store responses, and return those that now count: a key's first writer wins."""
        values = _as_list(responses)
        with self._run() as run:
            identity, entries = _named_entries(model, list(requests), draw, run)
            if len(values) != len(entries):
                raise ResponseError(f"Got {len(values)} responses for {len(entries)} requests.")
            keys: set[bytes] = set()
            for entry in entries:
                if entry.key in keys:
                    raise DuplicateSampleError(
                        f"One write holds {describe_request(entry.request)} twice, so nothing was "
                        "written. Give each repeat its own draw, or use get_or_compute, which "
                        "numbers them."
                    )
                keys.add(entry.key)
            encoded = list(map(payload_of, values))
            results = [value for _, value in encoded]
            good = [index for index, value in enumerate(results) if value is not None]
            answers = [(entries[index], encoded[index][0]) for index in good]
            for at, payload in run.ask(
                messages.Put(identity, answers, store=self._location)
            ).items():
                results[good[at]] = decode(payload)
            return results

    def to_dataframe(self, *, model: str | None = None, task: str | None = None) -> "pd.DataFrame":
        """Return a row for each entry, with the columns of `evalcache export` and exact values."""
        import pandas as pd

        from evalcache.store.catalog import survey
        from evalcache.store.layout import in_use, open_store
        from evalcache.store.records import COLUMNS, records, stored

        files = open_store(self._location or store_location())

        def warn(path: str) -> None:
            warnings.warn(f"{path} is damaged: rows or fields may be missing.", stacklevel=1)

        with in_use(files):
            rows = list(records(stored(files, survey(files, model, task), warn)))
        # As objects, or pandas would refuse text with lone surrogates.
        frame = pd.DataFrame(rows, columns=list(COLUMNS), dtype=object)
        return frame.astype({"draw": int, "verified": bool, "migrated": bool})

    @contextlib.contextmanager
    def _run(self) -> Iterator[Run]:
        with explained():
            if run := current():
                yield run
                return
            location = self._location or store_location()
            if not (self._own and self._own[1].store == location and self._own[1].is_owned_here):
                self._own = self._open_own_run(location)
            owner, run = self._own
            try:
                yield run
            finally:  # With no run around it, nothing comes later to try a failed write again.
                owner.flush()

    def _open_own_run(self, location: str) -> tuple["Owner", Run]:
        from evalcache.owner.owner import Owner
        from evalcache.runs.packs import stores_at

        config, stack, owner = configured(location), contextlib.ExitStack(), Owner()
        stack.callback(owner.end_runs)
        weakref.finalize(self, stack.close)
        asked = Run(
            location,
            strict=config.strict,
            sources=[files.location for files in stack.enter_context(stores_at(config.sources))],
            reuse_across=config.reuse_across,
            repeat=repeat_in_environment(),
        )
        # Copies in a pool's workers would each count draws from 0, and so share their samples.
        is_copy = self._made_by != os.getpid()
        return owner, owner.open(asked, is_reported=False, is_detached=is_copy)


def _named_entries(
    model: Model, requests: list[Request], draw: int, run: Run
) -> tuple[ModelIdentity, list[Entry]]:
    run.note_versions()
    identity = _identify(model, run)
    pairs = zip(
        _entries(identity, requests, draw), _which_are_sampled(model, requests), strict=True
    )
    return identity, [
        as_sample(identity.id, e, run.repeat) if sampled else e for e, sampled in pairs
    ]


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
        if request.params and (params := cleaned_options(request.params)) is not request.params:
            request = dataclasses.replace(request, params=params)
        entry = make_entry(model.id, request, 0, place)
        number = drawn.get(entry.key, draw)
        drawn[entry.key] = number + 1 if repeats_are_draws else number
        entries.append(redrawn(model.id, entry, number) if number else entry)
    return entries


def _is_sampled(settings: Any) -> bool:
    if not isinstance(settings, Mapping):
        settings = config_fields(settings)
    return any(
        _is_sampled(value) if type(value) is dict else str(name).endswith(_SAMPLING) and bool(value)
        for name, value in settings.items()
    )


def _which_are_sampled(model: Model, requests: list[Request]) -> list[bool]:
    samples = _is_sampled(model.config)
    return [samples or _is_sampled(request.params) for request in requests]


def _as_list(responses: Iterable[Any]) -> list[Any]:
    # Iterating over these would give each request a letter or a key as its answer.
    if isinstance(responses, str | bytes | Mapping | set) or not isinstance(responses, Iterable):
        raise ResponseError(
            f"Expected a list with one response for each request, not a {type(responses).__name__}."
        )
    return list(responses)


def _identify(model: Model, run: Run) -> ModelIdentity:
    """Return a model's identity. Without weights, that is worked out once for equal fields."""
    try:
        fields = model.weights is None and encode_key([model.name, model.version, model.config], "")
    except EncodingError:  # A setting that is dropped needs no encoding.
        fields = b""
    known = _identities.setdefault(run, {})
    if not fields:
        return _look_at(model, run)
    return known.get(fields) or known.setdefault(fields, _look_at(model, run))


def _look_at(model: Model, run: Run) -> ModelIdentity:
    facts: dict[str, Any] = {"harness": "api", "version": model.version}
    why_uncached = None
    if model.weights is None or run.off:
        facts["name"] = model.name
    elif memory.is_module(model.weights):
        facts["weights"] = f"tensors:{memory.module_digest(model.weights)}"
        facts["autocast"] = memory.autocast()
        why_uncached = None if model.version else memory.why_unhashable(model.weights)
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
        why_uncached=why_uncached,
    )
