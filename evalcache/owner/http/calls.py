"""Decides what becomes of a POST that may call a model, and stores the server's reply to a miss."""

import contextlib
import dataclasses
import gzip
import json
import secrets
import zlib

import psutil

from evalcache.adapters.links import links_in
from evalcache.engine.single import Single
from evalcache.errors import EvalcacheError, ReplayMissError
from evalcache.hooks.asking import refusal
from evalcache.hooks.computing import Caller
from evalcache.hooks.exchange import LARGEST_BODY, SEEN
from evalcache.hooks.messages import (
    BeginCall,
    EndCall,
    EndOfDryRun,
    LacksOnlyItsClosing,
    Pass,
    Reply,
    Send,
)
from evalcache.identity.served import with_links
from evalcache.identity.servers import LookFailed, Server
from evalcache.keys import ModelIdentity, as_sample, make_entry
from evalcache.owner.http import replies, requests, routes
from evalcache.owner.state import RunState

Outcome = Reply | Send | Pass | EndOfDryRun

_TOO_LARGE = f"is larger than {LARGEST_BODY >> 20} MiB"
_SMALL_CALL_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class _Sent:
    """A miss or a recheck that a client is sending."""

    state: RunState
    route: routes.Route
    body: routes.Body
    request: Single
    process: int


# By their tickets. A reply may come after its session has ended, so no run holds these.
_under_way: dict[int, _Sent] = {}
# The process that holds each ticket, where the owner can see whether that lives.
_clients: dict[int, int] = {}


def begin(state: RunState, call: BeginCall) -> Outcome:
    try:
        return _begin(state, call)
    except EvalcacheError as error:
        return _refuse(state, error)


def end(given: EndCall) -> None:
    _clients.pop(given.ticket, None)
    if not (sent := _under_way.pop(given.ticket, None)):
        return
    state, request, text = sent.state, sent.request, _text(given.body or b"")
    answer = replies.answer_in(sent.route, sent.body, text, is_cut=given.is_cut, run=state.run)
    spent = answer["usage"] if answer else replies.tokens_in(text)
    request.count_spent(spent, was_billed=bool(answer or (given.is_cut and text)))
    if given.body is None:
        state.warn(f"A reply that {_TOO_LARGE} was passed on, and not stored.")
    elif answer and any(secret in text for secret in requests.credentials_in(sent.body)):
        state.warn("A reply repeats a credential of its request, so it is not stored.")
        answer = None
    elif not (answer or given.is_cut):
        state.warn("A reply was not a whole answer, so it was passed on and not stored.")
    value = answer and answer | {"headers": given.headers, "body": text}
    try:
        if request.is_recheck:
            if not value:
                request.give_back()
            request.compare(value, lambda response: replies.essence(sent.route, response))
        elif value:
            request.answer(value, replies.named_snapshot(text) or "")
        else:
            request.fail()
    except EvalcacheError as error:
        _refuse(state, error)


def lacks_only_its_closing(asked: LacksOnlyItsClosing) -> bool:
    sent, text = _under_way.get(asked.ticket), _text(asked.body).replace("\r\n", "\n")
    return bool(sent and replies.lacks_only_its_closing(sent.route, sent.body, text))


def _begin(state: RunState, call: BeginCall) -> Outcome:
    path, _, query = call.url.partition("#")[0].partition("?")
    found = routes.find_route(path)
    if routes.is_of_an_uncached_route(path):
        return _uncached(state, "on a route that evalcache does not know")
    if call.is_too_large:
        return _uncached(state, f"whose body {_TOO_LARGE}")
    headers = {name.lower(): value for name, value in reversed(call.headers)}
    if call.content is None or headers.get("content-encoding"):
        return _uncached(state, "whose body is streamed or compressed") if found else Pass()
    try:
        body = json.loads(call.content)
    except (ValueError, RecursionError):
        return Pass()
    if not isinstance(body, dict):
        return Pass()
    if routes.changes_the_server(path, body):
        which = "that changes state on the server, such as a batch or a conversation"
        return _uncached(state, which)
    if not (found and routes.is_model_call(*found, body)):
        return Pass()
    if call.caller is Caller.PROCESS_OF_MODEL:
        return _uncached(state, "from a process that a model started", warns=False)
    if state.refusal and not state.run.replay:
        return refusal(state.refusal)

    route, match = found
    # A call that is on its way to our own proxy has that in its Host header.
    host = None if SEEN in headers else headers.get("host")
    endpoint = requests.Endpoint.of(state, route, match, body, host)
    links = links_in(body, call.folder)
    asked = requests.to_request(route, match, query, call.headers, body, links.files)
    model = endpoint.just_seen(call.process) or _look(endpoint, call, route, body)
    model = with_links(state.run, model) if links.has_unseen else model
    entry = make_entry(model.id, asked)
    if not requests.is_deterministic(route, body):
        entry = as_sample(model.id, entry, state.run.repeat)
    # The thread may be at work for a model, which must get a new sample and a real recheck.
    must_send = call.caller is Caller.UNKNOWN_THREAD and (entry.is_sampled or state.run.recheck)
    _free_draws_of_dead_clients(entry.request)
    request = Single(state.run, model, entry, numbering="all", may_hit=not must_send)
    return _outcome(_Sent(state, route, body, request, call.process))


def _free_draws_of_dead_clients(request: bytes) -> None:
    """A worker that is killed on a timeout never ends its call, and its retry needs that draw."""
    for ticket, process in list(_clients.items()):
        sent = _under_way.get(ticket)
        if sent and sent.request.entry.request == request and not psutil.pid_exists(process):
            end(EndCall(ticket, {}, b"", is_cut=True))


def _outcome(sent: _Sent) -> Outcome:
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
    pieces = replies.pieces(stored["body"], stored["headers"].get("content-type", ""))
    return Reply(200, stored["headers"] | {"x-evalcache": "hit"}, pieces)


def _look(
    endpoint: requests.Endpoint, call: BeginCall, route: routes.Route, body: routes.Body
) -> ModelIdentity:
    """Ask the server what it serves, with the credentials and certificates of the call."""
    headers = dict(call.headers)
    if SEEN in headers:
        headers = {name: value for name, value in headers.items() if name.lower() != "host"}
    headers |= call.connection.headers
    url = call.url.partition("#")[0]

    def small_call(server: Server) -> str | None:
        small_body = routes.small_body(route, body, url)
        try:
            return replies.named_snapshot(
                server.send(url, small_body, headers, _SMALL_CALL_SECONDS)
            )
        except LookFailed:
            return None

    connection = dataclasses.replace(call.connection, headers=headers)
    return endpoint.look(connection, small_call, call.process)


def _uncached(state: RunState, which: str, *, warns: bool = True) -> Outcome:
    """Let a model call pass that cannot be cached, unless a guard forbids it."""
    if state.run.dry_run:
        state.note({"stopped": True})
        return EndOfDryRun()
    if state.run.replay:
        raise ReplayMissError(f"A replay cannot make a model call {which}. Run without --replay.")
    if state.run.has_dollar_budget:
        raise EvalcacheError(
            f"--max-dollars cannot price a model call {which}. Set the limit with: --max-misses N"
        )
    state.spend(1)
    if warns and not state.run.off:
        state.warn(f"A model call {which} was passed on, and not cached.")
    return Pass()


def _refuse(state: RunState, error: EvalcacheError) -> Reply:
    """A script may swallow the reply, so the run notes the error too."""
    if state.refusal is None:
        state.refusal = str(error)
        state.note({"error": str(error), "refused": type(error).__name__})
    return refusal(str(error))


def _text(data: bytes) -> str:
    with contextlib.suppress(OSError, EOFError, zlib.error, ValueError):
        # Some servers compress though they were asked not to.
        return (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode()
    return ""
