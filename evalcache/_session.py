"""Turns the cache on for a block of code and the processes that it starts."""

import contextlib
import dataclasses
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalcache._boot import evalcache_watch
from evalcache.engine import journal
from evalcache.engine.report import build_report, summary
from evalcache.engine.scope import exported
from evalcache.engine.settings import Settings, current, store_location
from evalcache.engine.stream import commit_streams
from evalcache.errors import EvalcacheError
from evalcache.store import notes
from evalcache.store.layout import open_store

PathLike = str | os.PathLike[str]


class Session:
    """What `session` yields."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._run = secrets.token_hex(4)
        self._final: dict[str, Any] | None = None

    @property
    def report(self) -> dict[str, Any]:
        """The counts so far, as `evalcache run --report` writes them."""
        commit_streams()
        return self._final or build_report(self._run, journal.events(self._folder))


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
) -> Iterator[Session]:
    """Do for this block what `evalcache run` does for a command, with the same options."""
    settings = Settings(
        store_location(store), replay, off, strict, model_version, checkpoint_every, recheck
    )
    with running(settings, report) as opened:
        evalcache_watch.install()
        yield opened


@contextlib.contextmanager
def running(settings: Settings, report_path: PathLike | None) -> Iterator[Session]:
    """Put the settings in the environment, and report when the block ends."""
    if enclosing := current():
        settings = _within(enclosing, settings)
    _check(settings)
    report_file = None if report_path is None else Path(report_path).expanduser().absolute()
    if report_file:
        _write_report(report_file, None)

    with tempfile.TemporaryDirectory(prefix="evalcache-", ignore_cleanup_errors=True) as folder:
        settings = dataclasses.replace(settings, journals=[*settings.journals, folder])
        opened = Session(folder)
        try:
            with exported(settings):
                yield opened
        finally:
            opened._final = opened.report
            # Rank 0 counts for all, so another rank's own session has nothing to sum up.
            follows = any("follower" in event for event in journal.events(folder))
            if opened.report["requests"] or not follows:
                for line in summary(opened.report, settings):
                    journal.say(line)
            if report_file:
                _write_report(report_file, opened.report)
            if opened.report["misses"] and not (settings.off or settings.replay):
                with contextlib.suppress(OSError, EvalcacheError):
                    notes.save_run(open_store(settings.store), opened.report)


def _within(outer: Settings, inner: Settings) -> Settings:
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
        journals=outer.journals,
        instead=outer.instead,
        command_line=outer.command_line or inner.command_line,
    )


def _check(settings: Settings) -> None:
    if settings.replay and settings.off:
        raise EvalcacheError("--replay needs the cache that --off turns off. Give one of them.")
    if (settings.checkpoint_every or 0) < 0:
        raise EvalcacheError("--checkpoint-every takes a number of requests, or 0 for one call.")
    if settings.recheck < 0:
        raise EvalcacheError("--recheck takes a number of hits.")
    if not settings.off:
        open_store(settings.store)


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
        journal.say(f"WARNING: {message}")
