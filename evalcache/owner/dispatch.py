"""Gives each message about a run to the function that answers it."""

from typing import Any

from evalcache.hooks import messages
from evalcache.hooks.fetch import Fetched
from evalcache.hooks.link import Callback
from evalcache.identity.servers import couriers
from evalcache.owner import ending, fingerprints, lookup, served, spending
from evalcache.owner.http import calls, routes
from evalcache.owner.server import RemoteCallback
from evalcache.owner.state import RunState


def answer(state: RunState, message: Any, callback: Callback | None) -> Any:
    """Return the reply to a message. `callback` reaches the process that has sent it."""
    match message:
        # HTTP
        case messages.BeginCall():
            return calls.begin(state, message)
        case messages.EndCall():
            calls.end(message)
        case messages.LacksOnlyItsClosing():
            return calls.lacks_only_its_closing(message)
        case messages.IsModelRoute():
            return routes.may_reach_a_model(message.url, state.run.routes)
        case messages.AfterOtherPost():
            state.shared.posts[message.origin].extend(message.mark)
        case messages.Unhooked():
            return calls.admit_unhooked(state, message)
        case messages.OfferCourier():
            _use_courier(message.process, callback)

        # Requests and answers
        case messages.CheckStore():
            state.stores(message.store)
        case messages.LookUp():
            return lookup.look_up(state, message)
        case messages.MayCall():
            spending.admit(state, message.model)
        case messages.Commit():
            return lookup.commit(state, message)
        case messages.Put():
            return lookup.put(state, message)
        case messages.Fail():
            lookup.fail(state, message)
        case messages.TakeDraw():
            return state.draws.take(message.first_key, message.preferred, message.avoided)
        case messages.GiveBack():
            lookup.give_back(state, message.model, message.entries)
        case messages.HasResponses():
            return state.cache().has_responses(message.model, message.task)

        # Who answers
        case messages.Identify():
            return served.with_server_evidence(
                state,
                message.model,
                message.server,
                callback if message.can_call else None,
                process=message.process,
                is_named=message.is_named_by_user,
                max_age=message.max_age,
            )
        case messages.Accepts():
            return served.accepts(state, message.model, message.snapshot)
        case messages.TemplateDate():
            return fingerprints.template_date(state, message.template, message.command, message.now)

        # The report
        case messages.Note():
            state.note(message.event)
        case messages.Count():
            state.count(message.model, message.task, message.counts)
        case messages.CountTokens():
            spending.count(state, message.kind, message.model, message.tokens, message.calls)
        case messages.Warn():
            state.warn(message.text, in_summary=message.in_summary)
        case messages.IsFirstToTell():
            return state.is_first_to_tell(message.error)
        case messages.Events():
            return state.ledger.events(message.having)
        case messages.Flush():
            ending.flush(state, probes_again=message.is_leaving)
        case messages.Report():
            return ending.report_so_far(state)
        case messages.Stamp():
            return ending.stamp(state)
        case messages.Close():
            return ending.close(state, message)
        case _:
            raise TypeError(f"The owner has no answer to a {type(message).__name__}.")
    return None


def _use_courier(process: int, callback: Callback | None) -> None:
    """Send questions to servers through a process, for as long as it lives."""
    assert callback
    if isinstance(callback, RemoteCallback) and callback.is_crowded():
        return  # Each courier holds a connection for good, and would shut other messages out.
    couriers[process] = lambda question: callback(question) or Fetched(None)
    callback(None)  # The process waits for this before it names itself as a courier.
    if isinstance(callback, RemoteCallback):
        callback.wait_until_gone()
        couriers.pop(process, None)
