"""Asks the owner what to do with a request, without holding up the program's event loop."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

from evalcache.errors import EvalcacheError, NoOwnerError
from evalcache.hooks import messages
from evalcache.hooks.link import NoReply, NotYet
from evalcache.hooks.messages import Reply
from evalcache.hooks.run import Run
from evalcache.hooks.stderr import say

# An event loop waits this long for the owner, which is enough for a hit. Then a thread takes over.
_MOMENT_SECONDS = 0.002

# Runs a function in a thread, in the way of the program's event loop.
InThread = Callable[[Callable[[], Any]], Awaitable[Any]]


async def ask_owner_async(run: Run, question: messages.BeginCall, in_thread: InThread) -> Any:
    return await _askers().ask(run, question, in_thread)


def ask_owner(run: Run, question: messages.BeginCall, patience: float | None = None) -> Any:
    """Return what the owner says to do with a request. An error of ours becomes a refusal."""
    try:
        outcome = run.ask(question, patience=patience)
        if not isinstance(outcome, messages.Pass):
            run.note_versions()
    except NoOwnerError as error:
        if question.is_download or not run.guard:
            _say_once(f"WARNING: {error} Its calls are sent, and not cached.")
            return messages.Pass()
        _say_once(f"ERROR: {error} Under {run.guard}, it refuses all but downloads.")
        return refusal(str(error))
    except EvalcacheError as error:
        return refusal(str(error))
    return outcome


_say_once = functools.cache(say)


def _abandon(run: Run, asking: concurrent.futures.Future[Any]) -> None:
    if not asking.exception() and isinstance(outcome := asking.result(), messages.Send):
        run.ask(messages.EndCall(outcome.ticket, {}, b"", is_cut=True))


def refusal(text: str) -> Reply:
    """Return an error as an API would send it. A client would retry an exception of ours."""
    details = {"message": f"evalcache: {text}", "type": "invalid_request_error", "code": 400}
    headers = {"content-type": "application/json", "x-should-retry": "false"}
    # boto3 and Cohere's SDK look for the message at the top.
    body = {"type": "error", "error": details, "message": details["message"]}
    return Reply(400, headers, [json.dumps(body).encode()])


class _Askers:
    """Asks the owner on behalf of event loops, from a thread unless the reply comes at once."""

    def __init__(self) -> None:
        self._threads: concurrent.futures.Executor | None = None
        # For each call that a thread is waiting for, the last of those that are identical to it.
        self._latest: dict[tuple[str, bytes | None], concurrent.futures.Future[Any]] = {}

    async def ask(self, run: Run, question: messages.BeginCall, in_thread: InThread) -> Any:
        finish = None
        if not self._latest:
            try:
                return ask_owner(run, question, _MOMENT_SECONDS)
            except NotYet as pending:
                finish = pending.finish
        try:
            asking = self._ask_in_turn(run, question, finish)
        except RuntimeError:  # Once the main thread has ended, no executor takes any more work.
            return _finish(run, question, finish)
        try:
            with contextlib.suppress(concurrent.futures.TimeoutError):
                return asking.result(_MOMENT_SECONDS if run.is_owned_here else 0)
            return await in_thread(asking.result)
        except BaseException:  # The task was cancelled, so whoever asks next must get its draw.
            asking.add_done_callback(functools.partial(_abandon, run))
            raise

    def _ask_in_turn(
        self, run: Run, question: messages.BeginCall, finish: Callable[[], Any] | None
    ) -> concurrent.futures.Future[Any]:
        """Identical calls wait for each other, so that tasks get draws in the order of asking."""
        name = question.url, question.content
        earlier = self._latest.get(name)

        def ask() -> Any:
            if earlier:
                earlier.exception()
            return _finish(run, question, finish)

        def forget(done: object) -> None:
            if self._latest.get(name) is done:
                self._latest.pop(name, None)

        self._threads = self._threads or concurrent.futures.ThreadPoolExecutor(32, "evalcache")
        asking = self._latest[name] = self._threads.submit(ask)
        asking.add_done_callback(forget)
        return asking


def _finish(run: Run, question: messages.BeginCall, finish: Callable[[], Any] | None) -> Any:
    """Wait for the reply to a question that has been sent, or else send it."""
    if finish:
        # If the owner has gone, asking again finds out how. That question has changed no store.
        with contextlib.suppress(NoReply, EvalcacheError):
            outcome = finish()
            run.note_versions()
            return outcome
    return ask_owner(run, question)


_askers = functools.cache(_Askers)
os.register_at_fork(after_in_child=_askers.cache_clear)
