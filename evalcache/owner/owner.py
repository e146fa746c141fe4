"""The owner, which opens and keeps the runs and sessions of a process and its children."""

import atexit
import dataclasses
import functools
import importlib.util
import os
import secrets
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from platformdirs import user_cache_dir

from evalcache.errors import EvalcacheError
from evalcache.hooks import credentials, messages, start
from evalcache.hooks.environment import PROXY_VARIABLES
from evalcache.hooks.link import Callback
from evalcache.hooks.run import Run, owners_here
from evalcache.owner.draws import Draws
from evalcache.owner.membership import which_run
from evalcache.owner.server import Server
from evalcache.owner.state import RunState
from evalcache.store.layout import DIGESTS

if TYPE_CHECKING:
    from evalcache.owner.guard_proxy import GuardProxy


class Owner:
    """The holder of some runs, which answers their messages.

    With a `server`, it answers other processes too.
    """

    def __init__(self, server: Server | None = None) -> None:
        self.server = server
        self._address = server.address if server else f"none-{secrets.token_hex(8)}"
        self._states: dict[str, RunState] = {}
        # The runs that are open, oldest first, and the options of all that ever were.
        self._open: list[Run] = []
        self._known: dict[str, Run] = {}
        owners_here[self._address] = self

    def open(
        self,
        asked: Run,
        packs: Sequence[messages.PackClaim] = (),
        parent: RunState | None = None,
        **kind: bool,
    ) -> Run:
        """Begin a run. `kind` holds options of its `RunState`."""
        options = _within(parent.run, asked) if parent else asked
        if options.replay and options.off:
            raise EvalcacheError("--replay needs the cache that --off turns off. Give one of them.")
        if parent:
            parent.flush()
            if parent.run.is_later_repeat and options.repeat != parent.run.repeat:
                parent.warn(
                    f"A session names its own repeat, so --repeat {parent.run.repeat} does not "
                    "give it new samples."
                )
        state = self._new_state(asked, packs, parent, **kind)
        self._open.append(state.run)
        return state.run

    def start_serving(self) -> None:
        """Load all that answers will need first, as the install may be gone when they come."""
        importlib.import_module("evalcache.owner.dispatch")
        if self.server:
            self.server.start(self.answer)

    def stop_serving(self) -> None:
        """Close the socket for good. A later run of this process gets another owner."""
        if self.server:
            self.server.close()
            _of_process.pop(os.getpid(), None)
            _stopped.append(self)

    def answer(self, run_id: str, message: Any, callback: Callback | None) -> Any:
        """Return the reply to a message about one of its runs."""
        match message:
            case messages.HoldsCredentials():
                return credentials.merge(message.known)
            case messages.WhichRun():
                return which_run(self._open[:], self._known[run_id], message)
            case messages.Open():
                return self.open(message.run, message.replayed_packs, self.state(run_id))
            case messages.WithoutCache():
                return self._without_cache(self.state(run_id))
        from evalcache.owner import dispatch

        try:
            return dispatch.answer(self.state(run_id), message, callback)
        finally:
            if isinstance(message, messages.Close):
                self.forget(run_id)

    def state(self, run_id: str) -> RunState:
        return self._states.get(run_id) or self._states.setdefault(run_id, self._late(run_id))

    def _late(self, run_id: str) -> RunState:
        """Return a state for a process that has outlived its session, to store its answers."""
        run = _with_budget_spent(self._known[run_id])
        around = [state for id_ in run.enclosing if (state := self._states.get(id_))]
        if around:
            late = RunState(run, around[-1], around[-1].draws, is_reported=False)
        else:
            late = RunState(run, None, Draws(), (), **_DETACHED)
        late.has_ended = True
        late.shared.members.append(late)
        return late

    def forget(self, run_id: str) -> None:
        """Free an ended run, and those inside it that a killed process has left open."""
        for state in list(self._states.values()):
            if run_id in (state.run.id, *state.run.enclosing):
                self._states.pop(state.run.id, None)
                state.shared.members.remove(state)
                if state.guard_proxy:
                    state.guard_proxy.close()
                if state.run in self._open:
                    self._open.remove(state.run)

    def flush(self) -> None:
        for state in list(self._states.values()):
            state.flush(is_last=True)

    def end_runs(self) -> None:
        """Write all that waits, as nothing will be asked any more."""
        for state in list(self._states.values()):
            state.has_ended = True
        self.flush()

    def _new_state(
        self,
        asked: Run,
        packs: Sequence[messages.PackClaim],
        parent: RunState | None,
        **kind: bool,
    ) -> RunState:
        run = _within(parent.run, asked) if parent else asked
        home = user_cache_dir("evalcache") if "://" in run.store else run.store
        has_own_guard = asked.guard or (asked.max_misses, asked.max_dollars) != (None, None)
        proxy = _new_guard_proxy() if has_own_guard and self.server else None
        run = dataclasses.replace(
            run,
            guard_proxy=proxy.url if proxy else run.guard_proxy,
            user_proxies={name: os.environ[name] for name in PROXY_VARIABLES if name in os.environ},
            id=secrets.token_hex(4),
            repeat=run.repeat or 1,
            has_budget=run.has_budget or (run.max_misses, run.max_dollars) != (None, None),
            has_dollar_budget=run.has_dollar_budget or run.max_dollars is not None,
            host=socket.gethostname(),
            address=self._address,
            user=os.geteuid(),
            digests_folder=str(Path(home, DIGESTS)),
            library_folders=_library_folders() if self.server else (),
        )
        state = RunState(run, parent, _draws_for(asked, parent), packs, **kind)
        for pack in packs:
            state.draws.moved |= {bytes.fromhex(k): draw for k, draw in pack.moved_draws.items()}
        if proxy:
            state.guard_proxy = proxy
            proxy.start(state)
        state.stores()  # Any trouble with them shows now.
        state.shared.members.append(state)
        self._states[run.id], self._known[run.id] = state, run
        return state

    def _without_cache(self, state: RunState) -> Run:
        if not state.twin_without_cache:
            asked = Run(state.run.store, off=True, is_session=True)
            state.twin_without_cache = self._new_state(asked, (), state).run
        return state.twin_without_cache


_DETACHED = {"is_reported": False, "is_detached": True}


def _new_guard_proxy() -> "GuardProxy":
    from evalcache.owner.guard_proxy import GuardProxy

    return GuardProxy()


def _within(outer: Run, inner: Run) -> Run:
    """Return the options of a run inside another, which cannot undo a `--replay` or an `--off`."""
    every = outer.checkpoint_every if inner.checkpoint_every is None else inner.checkpoint_every
    versions = [v for v in (outer.model_version, inner.model_version) if v is not None]
    return dataclasses.replace(
        inner,
        replay=outer.replay or inner.replay,
        off=outer.off or inner.off,
        strict=outer.strict or inner.strict,
        model_version="/".join(dict.fromkeys(versions)) if versions else None,
        checkpoint_every=every,
        recheck=max(outer.recheck, inner.recheck),
        http=outer.http and inner.http,
        proxies={**outer.proxies, **inner.proxies},
        dry_run=outer.dry_run or inner.dry_run,
        repeat=inner.repeat or outer.repeat,
        has_budget=outer.has_budget,
        guard_proxy=outer.guard_proxy,
        allow=outer.allow if outer.guard else [*outer.allow, *inner.allow],
        ignore_text=list(dict.fromkeys([*outer.ignore_text, *inner.ignore_text])),
        ignore_field=list(dict.fromkeys([*outer.ignore_field, *inner.ignore_field])),
        routes=[*outer.routes, *inner.routes],
        has_dollar_budget=outer.has_dollar_budget,
        prices={**inner.prices, **outer.prices},
        sources=[*inner.sources, *outer.sources],
        stand_ins={**inner.stand_ins, **outer.stand_ins},
        replayed_packs=[*outer.replayed_packs, *inner.replayed_packs],
        enclosing=[*outer.enclosing, outer.id],
        replacement_job=outer.replacement_job,
        command_line=outer.command_line or inner.command_line,
    )


def _draws_for(asked: Run, parent: RunState | None) -> Draws:
    """Return a new run's counter. A session shares its run's, unless it only reads."""
    if not parent:
        return Draws()
    if asked.replay and not parent.run.replay:
        replays = parent.shared.draws_of_replays
        replays.moved |= parent.draws.moved
        return replays
    return parent.draws.copy() if asked.dry_run else parent.draws


def _with_budget_spent(run: Run) -> Run:
    """Return the run with no budget left, for where nobody can tell how much is."""
    if run.has_dollar_budget:
        return dataclasses.replace(run, max_dollars=0)
    return dataclasses.replace(run, max_misses=0) if run.has_budget else run


@functools.cache
def _library_folders() -> list[str]:
    specs = map(importlib.util.find_spec, start.LENT_LIBRARIES)
    places = (spec.submodule_search_locations or [str(spec.origin)] for spec in specs if spec)
    return list(dict.fromkeys(str(Path(paths[0]).parent) for paths in places))


_of_process: dict[int, Owner] = {}
# These still answer their own process, to end their runs.
_stopped: list[Owner] = []
_making = threading.Lock()


def of_this_process() -> Owner:
    """Return the owner of this process's runs. It outlasts them, as a pool of workers may."""
    with _making:
        if os.getpid() not in _of_process:
            _of_process[os.getpid()] = Owner(Server())
            atexit.register(_flush_at_exit)
        return _of_process[os.getpid()]


def open_detached(run: Run) -> Run:
    """Begin a run here with the options of one whose owner is out of reach."""
    owner = of_this_process()
    owner.start_serving()
    return owner.open(
        dataclasses.replace(_with_budget_spent(run), enclosing=(), guard_proxy=""),
        (),
        None,
        **_DETACHED,
    )


def _flush_at_exit() -> None:
    if owner := _of_process.get(os.getpid()):
        owner.flush()
