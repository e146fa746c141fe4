"""Turns the cache on for a block of code and the processes that it starts.

The engine and pyarrow are imported late, so that `evalcache run` can start its command first.
"""

import contextlib
import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from evalcache import errors
from evalcache._boot import evalcache_watch
from evalcache.engine.allocation import gc_paused
from evalcache.engine.stopping import DryRunEnded
from evalcache.errors import EvalcacheError
from evalcache.run.config import Config, PathLike, configured, kinds_of_change, location
from evalcache.run.exits import explained
from evalcache.run.receipt import receipt_of, used_in
from evalcache.run.record import is_key_variable, record_of
from evalcache.run.report import build_report, summary
from evalcache.run.state import Run, enclosing, entered
from evalcache.run.terminal import say
from evalcache.store import runs

if TYPE_CHECKING:
    from evalcache.sharing.packs import Pack

_FAILED_FIRST = "The command failed first, so no request reached the cache."
_COPIES = (
    "The repeats of each sampled request are all copies of one another, so they count as one "
    "sample. Check for a fixed seed that is sent with every request."
)
_UNUSED = (
    "The command ended and no request reached the cache. If it did call a model, it did so in a "
    "way that evalcache does not cover. For a program that is not Python, add --proxy."
)


class Session:
    """What `session` yields."""

    def __init__(self, run: Run, config: Config, given: Sequence["Pack"]) -> None:
        self._run, self._config, self._packs = run, config, given
        self._failed = False
        # The error that the block ends with, which its caller will see.
        self._raised = ""
        self._final: dict[str, Any] | None = None

    @property
    def report(self) -> dict[str, Any]:
        """The counts so far, as `evalcache run --report` writes them."""
        if self._final:
            return self._final
        self._run.flush()
        return self._report(events := list(self._run.events()), used_in(events))

    def _report(self, events: list[dict[str, Any]], used: runs.Used) -> dict[str, Any]:
        report, run = build_report(self._run.id, events), self._run
        receipt = None if run.off or report["uncached_models"] else receipt_of(used)
        for name in sorted({event["vouched"] for event in events if "vouched" in event}):
            report["warnings"].append(f"The identity of {name} is taken on the pack's word.")
            for model in report["models"]:
                model.update(verified=False, identified="on the pack's word")
        if _are_all_copies(events):
            report["warnings"].append(_COPIES)
        claims = [(pack.file, pack.record["receipt"]) for pack in self._packs if run.replay]
        if run.replay and report["misses"]:
            receipt = None  # Its hits alone could pass for the whole of another run.
        return report | {
            "receipt": receipt,
            "packs": [{"file": f, "receipt": own, "matches": own == receipt} for f, own in claims],
            "config": self._config.file,
            "lower_bound": bool(report["misses"]) and any("stopped" in event for event in events),
        }

    def _load_engine(self) -> None:
        """Not at the end, when answers may have to be saved in haste, or the install be gone."""
        from evalcache.engine.cache import Cache

        Cache.of(self._run)

    def _end(self, command: Sequence[str], report_file: Path | None) -> None:
        from evalcache.engine.cache import Cache
        from evalcache.engine.writer import left_behind

        run = self._run
        for batch in left_behind(run):
            Cache.of(run, batch.store).writer.write_soon(batch)
        run.flush(at_end=True)
        with gc_paused():
            used = used_in(events := list(run.events()))
            self._final = report = self._report(events, used)
        is_used = report["requests"] or report["stored"]
        if is_used and not self._save(events, used, command) and run.tag:
            report["warnings"].append(f"The run was not recorded, so it has no tag {run.tag}.")
        # Rank 0 counts for all, so another rank's own session has nothing to sum up.
        if is_used or not any("follower" in event for event in events):
            if not (is_used or report["errors"] or report["uncached_models"]):
                report["warnings"].append(_FAILED_FIRST if self._failed else _UNUSED)
            told = {event["warning"] for event in events if event.get("in_summary") is False}
            untold = [warning for warning in report["warnings"] if warning not in told]
            for line in summary(report | {"warnings": untold}, run):
                say(line)
            for error in report["errors"]:
                if error != self._raised and run.is_first_to_tell(error):
                    say(f"ERROR: {error}")
        if report_file:
            _write_report(report_file, report)

    def _save(self, events: list[dict[str, Any]], used: runs.Used, command: Sequence[str]) -> bool:
        with contextlib.suppress(OSError, EvalcacheError):  # The store may be read-only.
            if (run := self._run).writes:
                record = record_of(run, self.report, events, command, self._config.sources)
                runs.save(run.stores()[0], record, used)
                return True
        return False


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
) -> Iterator[Session]:
    """Do for this block what `evalcache run` does for a command, with the same options."""
    run = Run("", replay, off, False, model_version, checkpoint_every, recheck, http, tag, dry_run)
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    with running(run, settle(store, sources, strict, reuse_across), report, max_misses) as opened:
        opened._load_engine()  # Before any fork, or each worker would import it.
        evalcache_watch.install()
        try:
            with contextlib.suppress(DryRunEnded if dry_run else ()):  # type: ignore[arg-type]
                yield opened
        finally:  # In place of the error that an SDK made of it, or of none if that was caught.
            if refusal := next(opened._run.events("refused"), None):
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
    """Inside a run, that one has read the environment and the project's file."""
    if outer := enclosing():
        own, others = location(store or outer.store), list(map(location, sources or ()))
        kinds = kinds_of_change(outer.reuse_across if reuse_across is None else reuse_across)
        return Config(own, others, bool(strict), None, kinds)
    return configured(store, sources, strict, reuse_across)


@contextlib.contextmanager
def running(
    run: Run,
    config: Config,
    report_path: PathLike | None,
    max_misses: int | None,
    command: Sequence[str] = (),
) -> Iterator[Session]:
    """Begin a run, and report when the block ends."""
    run.store, run.strict, run.reuse_across = config.store, config.strict, config.reuse_across
    if outer := enclosing():
        outer.flush()
        run = _within(outer, run)
    _check(run, max_misses)
    report_file = None if report_path is None else Path(report_path).expanduser().absolute()
    with contextlib.ExitStack() as stack:
        sources = [] if run.off else config.sources
        given = _packs_among(sources, stack)
        run.sources = [*(given[at].folder if at in given else at for at in sources), *run.sources]
        for pack in given.values() if run.replay else ():
            run.stand_ins = pack.stand_ins | run.stand_ins
            run.replayed_packs = [*run.replayed_packs, pack.folder]
            stack.enter_context(_with_dummy_keys(pack.record["key_variables"]))
        scratch = tempfile.TemporaryDirectory(prefix="evalcache-", ignore_cleanup_errors=True)
        run.journals = [*run.journals, folder := stack.enter_context(scratch)]
        run.miss_limits = run.miss_limits | ({} if max_misses is None else {folder: max_misses})
        run.stores()  # Any trouble with them shows now.
        if report_file:
            _write_report(report_file, None)
        if not (run.http or run.proxies) and run.guard:
            run.warn("With --no-http, a script's own calls to an API are still sent.")
        opened = Session(run, config, list(given.values()))
        try:
            with entered(run):
                yield opened
        except Exception as error:
            opened._failed, opened._raised = True, str(error)
            raise
        finally:
            opened._end(command, report_file)


def _packs_among(sources: Sequence[str], stack: contextlib.ExitStack) -> dict[str, "Pack"]:
    if not sources:
        return {}
    from evalcache.sharing import packs

    return {at: stack.enter_context(packs.opened(at)) for at in sources if packs.is_pack(at)}


@contextlib.contextmanager
def _with_dummy_keys(names: Sequence[str]) -> Iterator[None]:
    unset = {name for name in names if is_key_variable(name) and name not in os.environ}
    os.environ.update(dict.fromkeys(unset, "none-needed-for-a-replay"))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def _are_all_copies(events: list[dict[str, Any]]) -> bool:
    samples: dict[str, dict[str, str]] = {}
    for question, key, answer in (each for event in events for each in event.get("samples", ())):
        samples.setdefault(question, {})[key] = answer
    kinds = [len(set(answers.values())) for answers in samples.values() if len(answers) > 1]
    return set(kinds) == {1}


def _within(outer: Run, inner: Run) -> Run:
    """A script cannot undo the `--replay` or `--off` that it was started with."""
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
        proxies=outer.proxies | inner.proxies,
        dry_run=outer.dry_run or inner.dry_run,
        miss_limits=outer.miss_limits,
        sources=outer.sources,
        stand_ins=outer.stand_ins,
        replayed_packs=outer.replayed_packs,
        journals=outer.journals,
        instead=outer.instead,
        command_line=outer.command_line or inner.command_line,
    )


def _check(run: Run, max_misses: int | None) -> None:
    if run.replay and run.off:
        raise EvalcacheError("--replay needs the cache that --off turns off. Give one of them.")
    if (run.checkpoint_every or 0) < 0:
        raise EvalcacheError("--checkpoint-every takes a number of requests, or 0 for one call.")
    if run.recheck < 0:
        raise EvalcacheError("--recheck takes a number of hits.")
    if (max_misses or 0) < 0:
        raise EvalcacheError("--max-misses takes a number of requests.")
    if run.tag is not None and not re.fullmatch(r"[^\s-].{0,199}", run.tag):
        raise EvalcacheError("--tag takes a name of up to 200 characters, on one line.")


def _write_report(path: Path, report: dict[str, Any] | None) -> None:
    """With no report, only make sure that one could be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if report is None else "w") as file:
            file.write("" if report is None else json.dumps(report, indent=2) + "\n")
    except OSError as error:
        message = f"Cannot write the report {path}: {error.strerror}."
        if report is None:
            raise EvalcacheError(f"{message} Name another file with: --report FILE") from error
        say(f"WARNING: {message}")
