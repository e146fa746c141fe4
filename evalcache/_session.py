"""Turns the cache on for a block of code and the processes that it starts.

The owner is imported late, since a session inside `evalcache run` leaves the store to that.
"""

import contextlib
import dataclasses
import json
import math
import multiprocessing
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from evalcache import errors
from evalcache.config import (
    Config,
    PathLike,
    configured,
    kinds_of_change,
    location,
    repeat_in_environment,
)
from evalcache.errors import EvalcacheError
from evalcache.hooks import credentials, messages, start
from evalcache.hooks.allowed_hosts import allowed_hosts
from evalcache.hooks.exits import explained
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import enclosing, entered
from evalcache.hooks.stderr import say
from evalcache.hooks.stopping import DryRunEnded
from evalcache.ignoring import IgnoreRules, checked_fields, checked_patterns

if TYPE_CHECKING:
    from evalcache.runs.packs import Pack

_KEY_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*_API_KEY")
_LAST_REPEAT = 10**9 - 1


class Session:
    """A run that is open in this process, as `session` yields it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_failed = False
        self._final: dict[str, Any] | None = None

    @property
    def report(self) -> dict[str, Any]:
        """The counts so far, as `evalcache run --report` writes them."""
        return self._final or self._run.ask(messages.Report())


@contextlib.contextmanager
def session(
    *,
    store: PathLike | None = None,
    replay: bool = False,
    off: bool = False,
    strict: bool | None = None,
    model_version: str | None = None,
    checkpoint_every: int | None = None,
    recheck: int = 0,
    report: PathLike | None = None,
    http: bool = True,
    sources: Sequence[PathLike] | None = None,
    tag: str | None = None,
    dry_run: bool = False,
    max_misses: int | None = None,
    reuse_across: Sequence[str] | None = None,
    repeat: int | None = None,
    allow: Sequence[str] = (),
    max_dollars: float | None = None,
    ignore_text: Sequence[str] = (),
    ignore_field: Sequence[str] = (),
) -> Iterator[Session]:
    """Do for this block what `evalcache run` does for a command, with the same options."""
    asked = Run(
        "",
        replay=replay,
        off=off,
        model_version=model_version,
        checkpoint_every=checkpoint_every,
        recheck=recheck,
        http=http,
        tag=tag,
        dry_run=dry_run,
        max_misses=max_misses,
        max_dollars=max_dollars,
        repeat=repeat,
        allow=allowed_hosts(allow),
        ignore_text=checked_patterns(ignore_text),
        ignore_field=checked_fields(ignore_field),
        is_session=True,
    )
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    has_unhooked_workers = not start.is_installed() and multiprocessing.active_children()
    with running(asked, settle(store, sources, strict, reuse_across), report) as opened:
        run = opened._run
        start_serving(run)
        start.install()
        if has_unhooked_workers and run.guard:
            run.warn(
                f"Some worker processes began before the first session, so {run.guard} does not "
                "hold for them, and their calls are not cached. Start the pool inside a session."
            )
        try:
            with contextlib.suppress(DryRunEnded if dry_run else ()):  # type: ignore[arg-type]
                yield opened
        finally:  # In place of the error that an SDK made of it, or of none if that was caught.
            for refusal in run.ask(messages.Events("refused"))[:1]:
                with explained():
                    raise cast(
                        "EvalcacheError", getattr(errors, refusal["refused"])(refusal["error"])
                    )


def settle(
    store: PathLike | None,
    sources: Sequence[PathLike] | None,
    strict: bool | None,
    reuse_across: Sequence[str] | None,
) -> Config:
    """Return a new run's settings. Inside a run, that one has read the variables and the config."""
    if outer := enclosing():
        own, others = location(store or outer.store), list(map(location, sources or ()))
        kinds = kinds_of_change(outer.reuse_across if reuse_across is None else reuse_across)
        return Config(own, others, bool(strict), None, kinds)
    return configured(store, sources, strict, reuse_across)


@contextlib.contextmanager
def running(
    asked: Run, config: Config, report_path: PathLike | None, command: Sequence[str] = ()
) -> Iterator[Session]:
    """Begin a run, inside the enclosing one if there is one, and report when the block ends."""
    _check(asked)
    outer = enclosing()
    report_file = None if report_path is None else Path(report_path).expanduser().absolute()
    with contextlib.ExitStack() as stack:
        sources = [] if asked.off or (outer and outer.off) else config.sources
        packs = _packs_among(sources, stack)
        replayed = list(packs.values()) if asked.replay or (outer and outer.replay) else []
        for pack in replayed:
            stack.enter_context(_with_stand_in_keys(pack.record))
        repeats = [asked.repeat, None if outer else repeat_in_environment()]
        recorded = [pack.record.get("options", {}) for pack in replayed]
        repeats += [options.get("repeat") for options in recorded]
        routes_of_packs = [route for options in recorded for route in options.get("routes", ())]
        # A pack's keys hold the rules of its own run, so the project's rules must not apply to it.
        rules = [pack.ignore_rules for pack in replayed]
        rules = rules or [IgnoreRules(config.ignore_text, config.ignore_field)]
        rules.append(IgnoreRules(asked.ignore_text, asked.ignore_field))
        asked = dataclasses.replace(
            asked,
            store=config.store,
            strict=config.strict,
            reuse_across=config.reuse_across,
            config_file=config.file,
            prices=config.prices,
            allow=[*asked.allow, *config.allow],
            routes=list(dict.fromkeys([*config.routes, *routes_of_packs])),
            ignore_text=list(dict.fromkeys(text for each in rules for text in each.texts)),
            ignore_field=list(dict.fromkeys(name for each in rules for name in each.fields)),
            max_size=config.max_size,
            repeat=next(filter(None, repeats), None),
            sources=[packs[at].folder if at in packs else at for at in sources],
            replayed_packs=[pack.folder for pack in replayed],
            stand_ins={k: v for pack in reversed(replayed) for k, v in pack.stand_ins.items()},
        )
        if report_file:
            _write_report(report_file, None)
        run = _open(asked, outer, replayed)
        opened, raised = Session(run), ""
        try:
            with entered(run):
                yield opened
        except Exception as error:
            opened._has_failed, raised = True, str(error)
            raise
        finally:
            if os.getpid() == run.opened_by:  # A fork may leave the block too.
                # An SDK will not start without its key, even to replay, so the names are recorded.
                keys = sorted(filter(_KEY_VARIABLE.fullmatch, os.environ))
                words = list(map(str, command or sys.argv))
                close = messages.Close(words, config.sources, keys, opened._has_failed, raised)
                opened._final, summary = run.ask(close)
                for line in summary:
                    say(line)
                if report_file:
                    _write_report(report_file, opened._final)


def start_serving(run: Run) -> None:
    """Begin to answer child processes, if this process owns the run."""
    if run.is_owned_here:
        from evalcache.owner.owner import of_this_process

        of_this_process().start_serving()


def stop_serving(run: Run) -> None:
    """Let a child that outlives the command know that it is on its own from now on."""
    if run.is_owned_here:
        from evalcache.owner.owner import of_this_process

        of_this_process().stop_serving()


def _open(asked: Run, outer: Run | None, replayed: Sequence["Pack"]) -> Run:
    claims = [
        messages.PackClaim(pack.file, pack.record["receipt"], pack.record.get("moved_draws", {}))
        for pack in replayed
    ]
    if outer:
        return outer.ask(messages.Open(asked, claims))
    from evalcache.owner.owner import of_this_process

    return of_this_process().open(asked, claims)


def _packs_among(sources: Sequence[str], stack: contextlib.ExitStack) -> dict[str, "Pack"]:
    if not sources:
        return {}
    from evalcache.runs import packs

    return {at: stack.enter_context(packs.opened(at)) for at in sources if packs.is_pack(at)}


@contextlib.contextmanager
def _with_stand_in_keys(record: Mapping[str, Any]) -> Iterator[None]:
    """Set the variables without which a pack's run could not be replayed by someone else.

    An SDK will not start without its key. And a key that stood in a prompt must be the same again,
    or else be its placeholder.
    """
    unset = {name for name in record["key_variables"] if name not in os.environ}
    stand_ins = dict.fromkeys(filter(_KEY_VARIABLE.fullmatch, unset), "none-needed-for-a-replay")
    for name, placeholder in record.get("masked_variables", {}).items():
        is_held = credentials.placeholder(os.environ.get(name, "").strip()) == placeholder
        if credentials.is_credential_name(name) and not is_held:
            stand_ins[name] = placeholder
    before = {name: os.environ[name] for name in stand_ins if name in os.environ}
    os.environ.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            os.environ.pop(name, None)
        os.environ.update(before)


def _check(run: Run) -> None:
    if (run.checkpoint_every or 0) < 0:
        raise EvalcacheError("--checkpoint-every takes a number of requests, or 0 for one call.")
    if run.recheck < 0:
        raise EvalcacheError("--recheck takes a number of hits.")
    if (run.max_misses or 0) < 0:
        raise EvalcacheError("--max-misses takes a number of requests.")
    if not 0 <= (run.max_dollars or 0) < math.inf:
        raise EvalcacheError("--max-dollars takes an amount, such as 5 or 0.25.")
    if run.repeat is not None and not (type(run.repeat) is int and 1 <= run.repeat <= _LAST_REPEAT):
        raise EvalcacheError("--repeat takes the number of a repeat, from 1 up.")
    if run.tag is not None and not re.fullmatch(r"[^\s-].{0,199}", run.tag):
        raise EvalcacheError("--tag takes a name of up to 200 characters, on one line.")


def _write_report(path: Path, report: dict[str, Any] | None) -> None:
    """Write the report as JSON, or with None only make sure that the file can be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if report is None else "w") as file:
            file.write("" if report is None else json.dumps(report, indent=2) + "\n")
    except OSError as error:
        message = f"Cannot write the report {path}: {error.strerror}."
        if report is None:
            raise EvalcacheError(f"{message} Name another file with: --report FILE") from error
        say(f"WARNING: {message}")
