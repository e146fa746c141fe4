"""Decides what becomes of a request, and stores the server's reply to a miss."""

import dataclasses
import functools
import re
import secrets

import psutil

from evalcache.adapters.client.single import SingleLookup
from evalcache.adapters.endings import UNNAMED_MODEL
from evalcache.adapters.links import links_in
from evalcache.canonical import DEEPEST, is_too_deep
from evalcache.errors import EvalcacheError
from evalcache.hooks.asking import refusal
from evalcache.hooks.computing import Caller
from evalcache.hooks.exchange import LARGEST_BODY
from evalcache.hooks.messages import (
    BeginCall,
    EndCall,
    EndOfDryRun,
    Failure,
    LacksOnlyItsClosing,
    Pass,
    Reply,
    Send,
    Unhooked,
)
from evalcache.identity.served import with_links
from evalcache.identity.servers import Server, ServerQueryFailed
from evalcache.ignoring import IgnoreRules
from evalcache.keys import ModelIdentity, as_sample, make_entry
from evalcache.owner import guard
from evalcache.owner.http import (
    formats,
    model_lists,
    other_posts,
    replies,
    requests,
    routes,
    stored_replies,
)
from evalcache.owner.state import RunState

Outcome = Reply | Send | Pass | EndOfDryRun

_TOO_LARGE = f"is larger than {LARGEST_BODY >> 20} MiB"
_SMALL_CALL_SECONDS = 120
# The summary shows an uncached call only if it has one of these. The report lists them all.
_FIELDS_OF_MODEL_CALLS = frozenset(
    {"contents", "inputs", "instances", "messages", "model", "prompt"}
)
_WORDS_OF_MODEL_CALLS = re.compile(
    r"(chat|complet|embed|generat|infer|invo[ck]|predict)\w*/?$", re.I
)


@dataclasses.dataclass(frozen=True)
class _Sent:
    """A miss or a recheck that a client is sending."""

    state: RunState
    route: routes.Route
    body: routes.Body
    request: SingleLookup
    process: int
    endpoint: requests.Endpoint
    attempt: requests.Attempt | None
    # All of the request that a reply or an error may repeat.
    echoable: routes.Body


# By their tickets. A reply may come after its session has ended, so no run holds these.
_under_way: dict[int, _Sent] = {}
# The process that holds each ticket, where the owner can see whether that lives.
_clients: dict[int, int] = {}


def begin(state: RunState, call: BeginCall) -> Outcome:
    """Return what a client must do with a request: take a reply, send it, or let it pass."""
    try:
        return _begin(state, call)
    except EvalcacheError as error:
        return refusal(guard.refuse(state, error))


def admit_unhooked(state: RunState, asked: Unhooked) -> Pass | EndOfDryRun:
    """Let a request pass that no hooked client makes, or raise if a guard forbids it."""
    is_on_a_route = routes.may_reach_a_model(asked.url, state.run.routes)
    call = guard.UncachedCall(asked.url, None, is_on_a_route, asked.is_one_request)
    try:
        return guard.admit(state, call)
    except EvalcacheError as error:
        guard.refuse(state, error)
        raise


def end(given: EndCall) -> None:
    """Store the server's reply to a miss, or count the call as failed."""
    _clients.pop(given.ticket, None)
    if not (sent := _under_way.pop(given.ticket, None)):
        model_lists.end(given)
        return
    state, request = sent.state, sent.request
    reply = formats.reply_content(given.body or b"", given.headers.get("content-type", ""))
    answer = replies.filter_verdict_in(given.status, reply)
    is_rejected = answer is not None
    if given.status == 200 and not is_rejected:
        answer = replies.answer_in(sent.route, sent.body, reply, is_cut=given.is_cut)
    was_billed = given.status == 200 and bool(answer or (given.is_cut and reply))
    request.count_spent(
        answer["usage"] if answer else replies.tokens_in(reply), was_billed=was_billed
    )
    value = answer and stored_replies.of_answer(answer, given, reply, sent.echoable)
    try:
        if request.is_recheck:
            if not value:
                request.give_back()
            request.compare(value, functools.partial(replies.compared_fields, sent.route))
        elif not answer:
            _fail(sent, given, reply)
        elif not value:
            state.warn("A reply repeats a credential that cannot be masked, so it is not stored.")
            request.fail(None, Failure.UNCOUNTED)
        elif not sent.route.names_snapshot:
            request.answer(value)
        else:
            request.answer(
                value, replies.named_snapshot(reply) or (UNNAMED_MODEL if is_rejected else "")
            )
    except EvalcacheError as error:
        guard.refuse(state, error)


def _fail(sent: _Sent, given: EndCall, reply: formats.Content) -> None:
    state, request = sent.state, sent.request
    if given.body is None:
        state.warn(f"A reply that {_TOO_LARGE} was passed on, and not stored.")
    elif given.status == 200 and not given.is_cut:
        state.warn("A reply was not a whole answer, so it was passed on and not stored.")
    sent.endpoint.conversations.note_error(sent.body, given.status, reply)
    failure = stored_replies.of_failure(given, reply, sent.echoable, request.seconds)
    if failure and sent.attempt and sent.attempt.can_be_stopped:
        # A replay has only the last attempt of such a client, which must not make another.
        failure["headers"] = failure["headers"] | {"x-should-retry": "false"}
    request.fail(failure, _kind_of_failure(sent, given))


def _kind_of_failure(sent: _Sent, given: EndCall) -> Failure:
    is_redirect = 300 <= given.status < 400 and "location" in given.headers
    # An attempt that urllib3 retries by itself ends with neither a status nor an error.
    if is_redirect or not (given.status or given.error):
        return Failure.UNCOUNTED
    # An SDK retries only these by itself. If it says when it does, another call is another sample.
    is_transient = given.status in (0, 408, 409, 429) or given.status >= 500
    is_next_call_a_new_sample = sent.attempt and sent.request.entry.is_sampled
    return Failure.RETRYABLE if is_transient and not is_next_call_a_new_sample else Failure.FINAL


def lacks_only_its_closing(asked: LacksOnlyItsClosing) -> bool:
    """Return whether a stream that its client has left is worth reading to its end."""
    sent, text = (
        _under_way.get(asked.ticket),
        asked.body.decode(errors="replace").replace("\r\n", "\n"),
    )
    return bool(sent and replies.lacks_only_its_closing(sent.route, sent.body, text))


def _begin(state: RunState, call: BeginCall) -> Outcome:
    if call.is_download:
        return model_lists.begin(state, call)
    path, own_routes = routes.path_of(call.url), state.run.routes
    found = routes.find_route(path, own_routes) if call.method == "POST" else None
    headers = {name.lower(): value for name, value in reversed(call.headers)}
    if found and call.digest:
        return _uncached(state, call, f"whose body {_TOO_LARGE}")
    if found and (call.content is None or headers.get("content-encoding")):
        return _uncached(state, call, "whose body is streamed or compressed")
    body = formats.request_body(call.content or b"", headers.get("content-type", ""))
    if found and not found[0].needs_prompt and isinstance(body, list):
        body = {"inputs": body, "is a list": True}
    if not isinstance(body, dict):
        return _other(state, call, {}, is_on_a_route=bool(found))
    if is_too_deep(body):
        reason = f"that is nested more than {DEEPEST} levels deep"
        return (
            _uncached(state, call, reason)
            if found
            else _other(state, call, {}, is_on_a_route=False)
        )
    if call.method == "POST" and routes.changes_the_server(path, body, own_routes):
        reason = "that changes state on the server, such as a batch or a conversation"
        return _uncached(state, call, reason)
    if not (found and routes.is_model_call(*found, body)):
        return _other(state, call, body, is_on_a_route=bool(found))
    if call.caller is Caller.PROCESS_OF_MODEL or not call.may_cache:
        reason = "from a process that a model started" if call.may_cache else "under --no-http"
        return (
            guard.admit(state, guard.UncachedCall(call.url, reason)) if state.run.guard else Pass()
        )
    if state.refusal and not state.run.replay:
        return refusal(state.refusal)

    return _look_up(state, call, *found, body, headers)


def _look_up(
    state: RunState,
    call: BeginCall,
    route: routes.Route,
    match: re.Match[str],
    body: routes.Body,
    headers: dict[str, str],
) -> Outcome:
    """Key a model call, and return its stored reply or a ticket to send it."""
    endpoint = requests.Endpoint.of(state, route, match, body, headers.get("host"))
    links = links_in(body, call.folder)
    query = call.url.partition("#")[0].partition("?")[2]
    rules = IgnoreRules(state.run.ignore_text, state.run.ignore_field)
    asked = requests.to_request(route, match, query, call.headers, body, links.files, rules)
    if restarts := endpoint.conversations.restarts_for(route, body):
        asked = dataclasses.replace(asked, params={**asked.params, "server restarts": restarts})
    model = endpoint.model_if_current(call.process) or _identify_model(endpoint, call, route, body)
    model = with_links(state.run, model) if links.has_unseen else model
    entry = make_entry(model.id, asked, place=requests.place_of(asked))
    if not requests.is_deterministic(route, body):
        entry = as_sample(model.id, entry, state.run.repeat)
    # The thread may be at work for a model, which must get a new sample and a real recheck.
    must_send = call.caller is Caller.UNKNOWN_THREAD and (entry.is_sampled or state.run.recheck)
    _free_draws_of_dead_clients(entry.request)
    if (attempt := requests.attempt_in(headers)) and attempt.is_retry:
        state.shared.failures.note_retry(model, entry, is_replayed=not attempt.can_be_stopped)
    request = SingleLookup(state.run, model, entry, numbering="all", may_hit=not must_send)
    echoable = body | requests.beside_the_body(query, headers)
    return _outcome(_Sent(state, route, body, request, call.process, endpoint, attempt, echoable))


def _free_draws_of_dead_clients(request: bytes) -> None:
    """End the calls of killed workers, as the retry of such a call needs its draw."""
    for ticket, process in list(_clients.items()):
        sent = _under_way.get(ticket)
        if sent and sent.request.entry.request == request and not psutil.pid_exists(process):
            end(EndCall(ticket, {}, b"", is_cut=True))


def _outcome(sent: _Sent) -> Outcome:
    if failure := sent.request.recorded_failure:
        return stored_replies.as_reply(failure, sent.echoable, {"retry-after-ms": "1"})
    stored = sent.request.stored
    if stored is None and sent.state.run.dry_run:
        sent.state.note({"stopped": True})
        return EndOfDryRun()
    if stored is None or sent.request.is_recheck:
        _under_way[ticket := secrets.randbits(63)] = sent
        # In a container, a client's process id may mean nothing here.
        if psutil.pid_exists(sent.process):
            _clients[ticket] = sent.process
        return Send(ticket)
    sent.endpoint.conversations.note_hit(sent.route, sent.body, stored["body"])
    return stored_replies.as_reply(stored, sent.echoable, {"x-evalcache": "hit"})


def _identify_model(
    endpoint: requests.Endpoint, call: BeginCall, route: routes.Route, body: routes.Body
) -> ModelIdentity:
    """Ask the server what it serves, with the credentials and certificates of the call.

    This may make one small, billed call of the model, to learn which snapshot its name means.
    """
    headers = {**dict(call.headers), **call.connection.headers}
    url = call.url.partition("#")[0]

    def small_call(server: Server) -> str | None:
        small_body = routes.small_body(route, body, url)
        try:
            return replies.named_snapshot(
                server.send(url, small_body, headers, _SMALL_CALL_SECONDS)
            )
        except ServerQueryFailed:
            return None

    connection = dataclasses.replace(call.connection, headers=headers)
    return endpoint.look(connection, small_call if route.names_snapshot else None, call.process)


def _uncached(state: RunState, call: BeginCall, reason: str) -> Outcome:
    """Let a model call pass that cannot be cached, unless a guard forbids it."""
    outcome = guard.admit(state, guard.UncachedCall(call.url, reason))
    if isinstance(outcome, Pass) and call.may_cache and not state.run.off:
        state.warn(f"A model call {reason} was passed on, and not cached.")
    return outcome


def _other(state: RunState, call: BeginCall, body: routes.Body, *, is_on_a_route: bool) -> Outcome:
    """Let a request pass that is not known to call a model, unless a guard forbids it."""
    looks_like_one = bool(_WORDS_OF_MODEL_CALLS.search(routes.path_of(call.url)))
    looks_like_one |= not _FIELDS_OF_MODEL_CALLS.isdisjoint(body)
    advice = "If it calls a model, name its path under `routes` in the config. " if body else ""
    # A WebSocket is opened by a GET, and could then carry any number of calls.
    is_one_request = all(name.lower() != "upgrade" for name, _ in call.headers)
    outcome = guard.admit(
        state, guard.UncachedCall(call.url, None, looks_like_one, is_one_request, advice)
    )
    if (
        isinstance(outcome, Pass)
        and not is_on_a_route
        and call.caller is not Caller.PROCESS_OF_MODEL
    ):
        return Pass(other_posts.before(state, call))
    return outcome
