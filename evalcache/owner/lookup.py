"""The one path between requests and stores: `look_up`, and then `commit` or `fail` the misses."""

import contextlib
import dataclasses
import random
from collections.abc import Iterable, Mapping, Sequence

from msgspec import structs

from evalcache.adapters.endings import UNNAMED_MODEL
from evalcache.canonical import DEEPEST, decode, digest, encode_key
from evalcache.errors import EncodingError, ReplayMissError, StoreError
from evalcache.hooks.messages import Commit, Committed, Fail, Failure, Found, LookUp, Put
from evalcache.identity.served import lacks_evidence
from evalcache.keys import (
    Entry,
    ModelIdentity,
    by_task,
    describe_request,
    entry_key,
    first_key,
    has_placeholder,
    redrawn,
    with_credential_values,
    without_credential_values,
)
from evalcache.owner import served, spending
from evalcache.owner.cache import Cache, Hit
from evalcache.owner.failures import Repeated
from evalcache.owner.state import RunState
from evalcache.owner.writer import Batch
from evalcache.store import layout
from evalcache.store.records import output_of
from evalcache.store.rows import checksum
from evalcache.terminal import plural
from evalcache.tokens import Tokens

_ASKED_AGAIN = (
    "A sampled request was asked for again with the same `draw=`, and got the same response. For a "
    "new sample each time, leave `draw=` out."
)


def look_up(state: RunState, asked: LookUp) -> Found:
    """Number, read and count some requests. Raise if their misses may not be computed."""
    if not state.run.replay:
        return _look_up(state, asked)
    # A replayed failure takes a draw and may give it back. Another thread that looked up the same
    # request in between would skip that draw.
    with state.recorded_failures().lock:
        return _look_up(state, asked)


def _look_up(state: RunState, asked: LookUp) -> Found:
    cache, model = state.cache(asked.store), asked.model
    entries = _numbered(state, cache, asked)
    try:
        hits = cache.read(model, entries) if asked.may_hit else {}
        failures = _replayed_failures(state, asked, entries, hits)
        others = [entry for at, entry in enumerate(entries) if at not in failures]
        if asked.purpose != "peek":
            _count(state, cache, model, others, hits)
            _admit(state, cache, asked, others, hits)
        rechecks = _choose_rechecks(state, asked, entries, hits)
        if rechecks and asked.purpose == "answer":
            spending.admit(state, model)
    except BaseException:
        give_back(state, model, entries)
        raise
    draws = {at: entry.draw for at, entry in enumerate(entries) if entry is not asked.entries[at]}
    if asked.purpose == "peek":
        give_back(state, model, [entries[at] for at in draws])
    payloads = [hit.payload if (hit := hits.get(entry.key)) else None for entry in entries]
    for at, failure in failures.items():
        payloads[at] = failure.payload
    give_back(state, model, [entries[at] for at in failures if failures[at].frees_draw])
    unmasked = [payload and with_credential_values(payload) for payload in payloads]
    return Found(draws, unmasked, rechecks, list(failures))


def commit(state: RunState, given: Commit) -> Committed:
    """Store the answers to misses, under the model that gave them."""
    for ledger in state.ledgers():
        ledger.add_answers(entry.key for entry, _ in given.answers)
    for entry, _ in given.answers:
        state.shared.failures.note_answer(given.model, entry)
    if given.snapshot == UNNAMED_MODEL:
        state.unnamed_answers.append(given)
        committed = Committed(given.model, {})
    else:
        committed = _commit(state, given)
    commit_unnamed(state, is_last=state.has_ended)
    return committed


def commit_unnamed(state: RunState, *, is_last: bool) -> None:
    """Store the answers that named no model, once another reply names it or the run ends."""
    for given in state.unnamed_answers[:]:
        if is_last or served.knows_snapshot(state, given.model):
            with contextlib.suppress(ValueError):  # Another thread has taken it.
                state.unnamed_answers.remove(given)
                _commit(state, dataclasses.replace(given, snapshot=""))


def _commit(state: RunState, given: Commit) -> Committed:
    if given.snapshot is None or served.accepts(state, given.model, given.snapshot):
        model = served.after_reply(state, given.model)
    else:
        model = served.other_model(state, given.model, given.snapshot)
    answers = [(_rekeyed_for(state, model, entry), payload) for entry, payload in given.answers]
    _note_samples(state, model, answers)
    history = {"seconds": given.seconds_each}
    adopted = _write(state, given.store, model, answers, history, given.tokens, waits=given.waits)
    return Committed(model, adopted)


def put(state: RunState, given: Put) -> dict[int, bytes]:
    """Store answers that no lookup came before. Return, by place, those that were there first."""
    if state.run.replay:
        raise StoreError("A replay writes nothing. To store responses, run without --replay.")
    tasks = {entry.task for entry, _ in given.answers}
    state.cache(given.store).require_writable(given.model, tasks)
    history = {"migrated_from": given.migrated_from} if given.migrated_from else {}
    return _write(state, given.store, given.model, given.answers, history, {}, waits=True)


def fail(state: RunState, given: Fail) -> None:
    """Count misses whose calls have failed, and free their draws."""
    cache, model = state.cache(given.store), given.model
    give_back(state, model, given.entries)
    if state.run.dry_run:
        return
    state.shared.failures.add(state, given)
    if cache.is_written(model) and given.kind is not Failure.UNCOUNTED:
        for task, members in by_task(given.entries).items():
            keys = [entry_key(model.id, entry.request, entry.draw) for entry in members]
            cache.writer.note_failures(layout.partition_folder(model.id, task), keys)


def give_back(state: RunState, model: ModelIdentity, entries: Iterable[Entry]) -> None:
    """Free the draws that these entries took from the run's counter."""
    for entry in entries:
        if entry.is_counted:
            state.draws.give_back(first_key(model.id, entry), entry.draw)


def _numbered(state: RunState, cache: Cache, asked: LookUp) -> list[Entry]:
    """Give requests their draws from the run's counter, under their model's whole identity."""
    model, entries = asked.model, list(asked.entries)
    if asked.numbering == "none" or not cache.is_on(model):
        return entries
    # Without evidence, not even an earlier evaluation of this run may answer a later one.
    numbers_all = asked.numbering == "all" or lacks_evidence(model)
    for at, entry in enumerate(entries):
        if entry.is_sampled or numbers_all:
            first = first_key(model.id, entry)
            draw = state.draws.take(first)
            key = entry_key(model.id, entry.request, draw) if draw else first
            entries[at] = structs.replace(entry, key=key, draw=draw, is_counted=True)
    return entries


def _replayed_failures(
    state: RunState, asked: LookUp, entries: list[Entry], hits: dict[bytes, Hit]
) -> dict[int, Repeated]:
    """Return, by place, the failures that a replay must meet again, and drop their hits."""
    if not state.run.replay or state.run.dry_run or asked.purpose != "answer":
        return {}
    recorded, failures = state.recorded_failures(), {}
    for at, entry in enumerate(entries):
        if failure := recorded.give(state, asked.model, entry, is_stored=entry.key in hits):
            state.count(asked.model, entry.task, {"requests": 1})
            hits.pop(entry.key, None)
            failures[at] = failure
    return failures


def _rekeyed_for(state: RunState, model: ModelIdentity, entry: Entry) -> Entry:
    """Key an answer by the model that gave it, which only the reply may have shown."""
    if entry_key(model.id, entry.request, entry.draw) == entry.key:
        return entry
    draw = entry.draw
    if entry.is_counted:
        draw = state.draws.take(entry_key(model.id, entry.request, 0), preferred=[draw])
    return redrawn(model.id, entry, draw)


def _count(
    state: RunState,
    cache: Cache,
    model: ModelIdentity,
    entries: list[Entry],
    hits: dict[bytes, Hit],
) -> None:
    cache.explainer.note_asked(model, entries)
    if not state.is_reported:
        if hits and cache.is_written(model):
            cache.writer.note_hits(hit.key for hit in hits.values())
        return
    for task, members in by_task(entries).items():
        found = [hit for entry in members if (hit := hits.get(entry.key))]
        counts = {"requests": len(members), "hits": len(found), "misses": len(members) - len(found)}
        saved = {"seconds": len(found) * cache.seconds_for_a_row(model, task)} if found else {}
        state.count(model, task, counts, saved)
        if found and (average := cache.tokens_for_a_row(model, task)):
            tokens = {name: count * len(found) for name, count in average.items()}
            spending.count(state, "saved", model, tokens, len(found))
        # A borrowed answer is used under its lender's key, where a pack or a tag will find it.
        for lender in {hit.lender for hit in found}:
            lent = [hit for hit in found if hit.lender is lender]
            uses = [hit.key + checksum(hit.key, hit.payload) for hit in lent]
            state.use(layout.partition_folder((lender or model).id, task), uses)
            if lender:
                borrowed = {"id": lender.id, "name": lender.name, "across": lender.across}
                state.note({"borrowed": borrowed | {"hits": len(lent)}})
    samples = [(e, hits[e.key].payload) for e in entries if e.is_sampled and e.key in hits]
    _note_samples(state, model, samples)
    if reused := sum(entry.key not in state.draws.answered for entry, _ in samples):
        state.note({"reused_samples": reused})


def _admit(
    state: RunState, cache: Cache, asked: LookUp, entries: list[Entry], hits: dict[bytes, Hit]
) -> None:
    """Raise if the misses may not be computed or stored, and else charge them to the budget.

    This also marks named draws as used, and queues the misses to be explained.
    """
    run, model, computes = state.run, asked.model, asked.purpose == "answer"
    if model.why_uncached and not run.off:
        state.warn(
            f"Not caching {model.name}: {model.why_uncached}. "
            "To vouch for it, name its state with: --model-version NAME"
        )
    if computes and cache.is_on(model):
        for entry in entries:
            is_named = entry.is_sampled and not entry.is_counted
            was_free = not is_named or state.draws.mark(first_key(model.id, entry), entry.draw)
            if not was_free and entry.key in hits:
                state.warn(_ASKED_AGAIN)
    if not (misses := [entry for entry in entries if entry.key not in hits]):
        return
    if computes and cache.is_on(model):
        cache.offer_reuse(model, misses)
    if computes and run.replay and not run.dry_run:
        reason = cache.explainer.explain_now(model, misses)
        share = f"{len(misses):,} of {plural(len(entries), 'request')}"
        raise ReplayMissError(
            f"{share if entries[1:] else 'Some requests'} for {model.name} are not in "
            f"{cache.location}{' or the stores of --from' if run.sources else ''}. The first is "
            f"{describe_request(misses[0].request)}: {reason}. "
            "To compute them, run without --replay."
        )
    cache.explainer.explain_soon(model, misses)
    if computes and not run.dry_run:
        spending.admit(state, model)
        state.spend(len(misses))
        cache.require_writable(model, by_task(misses))
        for ledger in state.ledgers():
            ledger.add_misses(entry.key for entry in misses)


def _choose_rechecks(
    state: RunState, asked: LookUp, entries: list[Entry], hits: dict[bytes, Hit]
) -> list[int]:
    """Pick random hits, borrowed ones first, up to the allowance for their model and kind."""
    lenders = {at: hit.lender for at in asked.recheckable if (hit := hits.get(entries[at].key))}
    if not lenders or state.run.dry_run:
        return []
    # Nobody knows what comes after a lone request, so borrowed ones have an allowance of their own.
    is_lone_and_borrowed = entries[0].is_lone and lenders[0]
    allowance = asked.model.id, "borrowed" if is_lone_and_borrowed else asked.kind
    count = state.take_rechecks(allowance, len(lenders), is_used=asked.purpose == "answer")
    if not count:
        return []
    # The global stream is not ours to use: a harness has seeded it, and tasks draw from it.
    shuffled = random.SystemRandom().sample(list(lenders), len(lenders))
    return sorted(sorted(shuffled, key=lambda at: lenders[at] is None)[:count])


def _write(
    state: RunState,
    store: str | None,
    model: ModelIdentity,
    answers: Sequence[tuple[Entry, bytes]],
    history: Mapping[str, object],
    tokens: Tokens,
    *,
    waits: bool,
) -> dict[int, bytes]:
    """Return the payloads to use instead of these, by place, as another job stored them first."""
    cache, adopted = state.cache(store), dict[bytes, bytes]()
    payloads = {entry.key: without_credential_values(payload) for entry, payload in answers}
    for task, members in by_task(entry for entry, _ in answers).items():
        own = [(entry, payloads[entry.key]) for entry in members]
        each = {"tokens": spending.share_of_each(tokens, members, answers)} if tokens else {}
        batch = Batch(model, task, own, {**history, **each}, served.to_check(state, model))
        if state.is_reported:
            state.use(batch.folder, [entry.key + checksum(entry.key, data) for entry, data in own])
        if not cache.is_written(model):
            continue
        if waits:
            adopted |= cache.writer.write(batch)
        else:
            cache.writer.write_soon(batch)
    if state.has_ended:  # Nothing comes later to flush it.
        cache.flush(is_last=True)
    state.draws.answered.update(entry.key for entry, _ in answers if entry.is_sampled)
    usable = {key: with_credential_values(payload) for key, payload in adopted.items()}
    return {
        at: usable[entry.key]
        for at, (entry, _) in enumerate(answers)
        if entry.key in usable and not has_placeholder(usable[entry.key])
    }


def _note_samples(
    state: RunState, model: ModelIdentity, answers: Sequence[tuple[Entry, bytes]]
) -> None:
    """Note what was said, so that the run can tell whether its repeats are all copies."""
    if not state.is_reported:
        return
    samples = []
    for entry, payload in answers:
        response = decode(payload) if entry.is_sampled else None
        # Inspect stores these marks where a provider gave no answer of its own.
        is_mark = type(response) is dict and response.keys() & {"delegated", "out_of_time"}
        if response and not is_mark:
            with contextlib.suppress(EncodingError):
                question = entry_key(model.id, _without_epoch(entry.request), 0)[:8].hex()
                samples.append(
                    (question, entry.key[:8].hex(), digest("", output_of(response))[:16])
                )
    if samples:
        state.note({"samples": samples})


def _without_epoch(request: bytes) -> bytes:
    """Return what a request shares with its repeats, as Inspect numbers those inside it."""
    if b"epoch" not in request:  # This spares most requests, images among them, a decoding.
        return request
    fields = decode(request)
    fields["params"].pop("epoch", None)
    return encode_key(fields, "request", DEEPEST + 2)
