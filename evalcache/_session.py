"""Turns the cache on for a block of code and the processes that it starts."""

import contextlib
import dataclasses
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from evalcache import errors
from evalcache._boot import evalcache_watch
from evalcache.engine.cache import Cache
from evalcache.engine.writer import left_behind
from evalcache.errors import EvalcacheError
from evalcache.run.exits import explained
from evalcache.run.report import build_report, summary
from evalcache.run.state import Run, current, entered, store_location
from evalcache.run.terminal import say
from evalcache.store import notes
from evalcache.store.layout import open_store

PathLike = str | os.PathLike[str]

_FAILED_FIRST = "The command failed first, so no request reached the cache."
_UNUSED = (
    "The command ended and no request reached the cache. If it did call a model, it did so in a "
    "way that evalcache does not cover. For a program that is not Python, add --proxy."
)


class Session:
    """What `session` yields."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._id = secrets.token_hex(4)
        self._failed = False
        self._final: dict[str, Any] | None = None

    @property
    def report(self) -> dict[str, Any]:
        """The counts so far, as `evalcache run --report` writes them."""
        return self._final or self._report(at_end=False)

    def _refusal(self) -> EvalcacheError | None:
        """The first error with which an HTTP call was answered."""
        for event in self._run.events():
            if kind := event.get("refused"):
                return cast("EvalcacheError", getattr(errors, kind)(event["error"]))
        return None

    def _report(self, *, at_end: bool) -> dict[str, Any]:
        for batch in left_behind(self._run) if at_end else ():
            Cache.of(self._run, batch.store).writer.write_soon(batch)
        self._run.flush(at_end=at_end)
        return build_report(self._id, self._run.events())


@contextlib.contextmanager
def session(
    *,
    store: PathLike | None = None,
    replay: bool = False,
    off: bool = False,
    strict: bool = False,
    model_version: str | None = None,
    checkpoint_every: int | None = None,
    recheck: int = 0,
    report: PathLike | None = None,
    http: bool = True,
) -> Iterator[Session]:
    """Do for this block what `evalcache run` does for a command, with the same options."""
    run = Run(store_location(store), replay, off, strict, model_version, checkpoint_every, recheck)
    run.http = http
    with running(run, report) as opened:
        evalcache_watch.install()
        try:
            yield opened
        finally:  # In place of the error that an SDK made of it, or of none if that was caught.
            if refusal := opened._refusal():
                with explained():
                    raise refusal


@contextlib.contextmanager
def running(run: Run, report_path: PathLike | None) -> Iterator[Session]:
    """Begin a run, and report when the block ends."""
    if enclosing := current():
        enclosing.flush()
        run = _within(enclosing, run)
    _check(run)
    report_file = None if report_path is None else Path(report_path).expanduser().absolute()
    if report_file:
        _write_report(report_file, None)

    with tempfile.TemporaryDirectory(prefix="evalcache-", ignore_cleanup_errors=True) as folder:
        run.journals = [*run.journals, folder]
        opened = Session(run)
        try:
            with entered(run):
                yield opened
        except Exception:
            opened._failed = True
            raise
        finally:
            opened._final = report = opened._report(at_end=True)
            # Rank 0 counts for all, so another rank's own session has nothing to sum up.
            if report["requests"] or not any("follower" in event for event in run.events()):
                if not (report["requests"] or report["stored"] or report["errors"]):
                    report["warnings"].append(_FAILED_FIRST if opened._failed else _UNUSED)
                for line in summary(report, run):
                    say(line)
            if report_file:
                _write_report(report_file, report)
            if report["misses"] and not (run.off or run.replay):
                with contextlib.suppress(OSError, EvalcacheError):
                    notes.save_run(open_store(run.store), report)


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
        journals=outer.journals,
        instead=outer.instead,
        command_line=outer.command_line or inner.command_line,
    )


def _check(run: Run) -> None:
    if run.replay and run.off:
        raise EvalcacheError("--replay needs the cache that --off turns off. Give one of them.")
    if (run.checkpoint_every or 0) < 0:
        raise EvalcacheError("--checkpoint-every takes a number of requests, or 0 for one call.")
    if run.recheck < 0:
        raise EvalcacheError("--recheck takes a number of hits.")
    Cache.of(run)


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
