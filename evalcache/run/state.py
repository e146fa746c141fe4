"""A run: its options, which travel in the environment, and all that a process keeps for it."""

import atexit
import contextlib
import dataclasses
import functools
import io
import json
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_dir

from evalcache._boot import evalcache_watch
from evalcache.canonical import digest
from evalcache.identity.files import FileDigests
from evalcache.run import journal
from evalcache.run.config import PathLike, configured, location
from evalcache.run.terminal import say
from evalcache.store.files import Files
from evalcache.store.layout import DIGESTS, open_existing_store, open_store

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Run:
    store: str
    replay: bool = False
    off: bool = False
    strict: bool = False
    model_version: str | None = None
    checkpoint_every: int | None = None
    recheck: int = 0
    http: bool = True
    tag: str | None = None
    dry_run: bool = False
    # The kinds of change that the user vouches for.
    reuse_across: Sequence[str] = ()
    # The --max-misses of each enclosing run that has one, by its journal's folder.
    miss_limits: dict[str, int] = dataclasses.field(default_factory=dict)
    # In a replay: what packs say of each checkpoint's name.
    stand_ins: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    # The address behind each URL of the run's proxy.
    proxies: dict[str, str] = dataclasses.field(default_factory=dict)
    # Stores that are read after the run's own, and never written.
    sources: Sequence[str] = ()
    # One folder for each enclosing run, where every process notes what it did as it happens.
    journals: Sequence[str] = ()
    # False inside a notebook or training loop, where an error is the caller's to handle.
    command_line: bool = False
    # A job to do in place of the evaluation. Its "function" is given the harness's Pipeline.
    instead: dict[str, Any] | None = None
    # In a replay: those of the sources that are unpacked packs.
    replayed_packs: Sequence[str] = ()
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(4))

    def __post_init__(self) -> None:
        self.is_of_main_thread = threading.current_thread() is threading.main_thread()
        self._process = os.getpid()
        self._held: dict[Hashable, Any] = {}
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return _joined, (self.to_json(),)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def held(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """This process's one `make(run, *arguments)`. If it has a `flush`, the run calls that."""
        if self._process != os.getpid():  # A fork's copy is the parent's work, and its locks.
            self.__post_init__()
        name = (make, *arguments)
        part: T | None = self._held.get(name)
        return self._held.setdefault(name, make(self, *arguments)) if part is None else part

    def flush(self, *, at_end: bool = False) -> None:
        """Store and count all that is pending."""
        for part in list(self._held.values()) if self._process == os.getpid() else ():
            if hasattr(part, "flush"):
                part.flush(at_end=at_end)

    @property
    def writes(self) -> bool:
        return not (self.replay or self.off or self.dry_run)

    @property
    def guard(self) -> str | None:
        """The option, if any, under which no model may answer unseen."""
        if self.replay or self.dry_run:
            return "--dry-run" if self.dry_run else "--replay"
        return "--max-misses" if self.miss_limits else None

    def stores(self, location: str | None = None) -> list[Files]:
        """The one that is written, and then those that are only read."""
        return self.held(_open_stores, location or self.store)

    @functools.cached_property
    def digests(self) -> FileDigests:
        home = user_cache_dir("evalcache") if "://" in self.store else self.store
        return FileDigests(Path(home) / DIGESTS, writable=self.writes)

    def behind_proxies(self, url: str) -> str:
        for own, upstream in self.proxies.items():
            url = url.replace(own, upstream)
        return url

    def warn(self, message: str, *, in_summary: bool = True) -> None:
        """Tell the user now, unless this process has already, and put it in the report."""
        if message not in self._warned:
            self._warned.add(message)
            say(f"WARNING: {message}")
            self.note({"warning": message, "in_summary": in_summary})

    def is_first_to_tell(self, error: str) -> bool:
        """True once for each error, among all the processes of the outermost run."""
        try:
            Path(self.journals[0], f"told-{digest('error', error)[:16]}").touch(exist_ok=False)
        except OSError as failure:
            return not isinstance(failure, FileExistsError)
        return True

    def note(self, event: journal.Event) -> None:
        self._append(journal.event_line(event))

    def count(
        self,
        model: dict[str, Any],
        task: str,
        counts: Mapping[str, int],
        used: bytes = b"",
        saved: Mapping[str, float] = {},
    ) -> None:
        """Add to what the report says of a model, given `in_brief`, and of one of its tasks."""
        self._append(journal.tally_line(model, task, counts, used, saved))

    def events(self, having: str = "") -> Iterator[journal.Event]:
        """What all the run's processes have noted, or those events that have a field."""
        for path in sorted(Path(self.journals[-1]).glob("*.jsonl")):
            yield from journal.read(path, having)

    def _append(self, line: bytes) -> None:
        for file in self.held(_open_journals):
            with contextlib.suppress(OSError):  # Counts are not worth failing a run.
                file.write(line)


def _open_stores(run: Run, location: str) -> list[Files]:
    others = (open_existing_store(at, "--from") for at in run.sources if at != location)
    return [] if run.off else [open_store(location), *others]


def _open_journals(run: Run) -> list[io.FileIO]:
    files = []
    for folder in run.journals:
        with contextlib.suppress(OSError):  # A rank on another machine has no such folder.
            files.append(file := io.FileIO(f"{folder}/{os.getpid()}.jsonl", "a"))
            weakref.finalize(run, file.close).atexit = False
    return files


# The runs that this process has begun and not ended, and the environment from before the first.
_open: list[Run] = []
_before: dict[str, str | None] = {}
_changing = threading.Lock()
_own: ContextVar[Run | None] = ContextVar("evalcache_run", default=None)


def current() -> Run | None:
    """The run that this code is inside of, else the process's latest, else its parent's."""
    if not (open_runs := _open[:]):
        return _of_parent()
    if (own := _own.get()) in open_runs:
        return own
    latest = open_runs[-1]
    apart = [run for run in open_runs if run.journals[-1] not in latest.journals]
    if any(run.model_version != latest.model_version for run in apart) and not latest.replay:
        return latest.held(_undecided)
    return latest


def enclosing() -> Run | None:
    """The run that a new one is part of. Those of two worker threads stand side by side."""
    if (own := _own.get()) in _open:
        return own
    return next((run for run in reversed(_open[:]) if run.is_of_main_thread), None) or _of_parent()


def _undecided(run: Run) -> Run:
    run.warn(
        "Sessions with different model versions overlap, so calls from a thread that is inside "
        "none of them are not cached. Run it with contextvars.copy_context().run."
    )
    return dataclasses.replace(run, off=True)


def _of_parent() -> Run | None:
    text = _before.get(evalcache_watch.VARIABLE) if _before else evalcache_watch.run_settings()
    return _joined(text) if text else None


@contextlib.contextmanager
def entered(run: Run) -> Iterator[None]:
    """Make this the run of the block, and of the processes that it starts."""
    outer = _own.get()
    with _changing:
        _open.append(run)
        _export()
    _own.set(run)
    try:
        yield
    finally:
        _own.set(outer)
        with _changing:
            _open.remove(run)
            _export()


def store_location(given: PathLike | None = None) -> str:
    """The store that was named, else that of the enclosing run, else the configured one."""
    if given:
        return location(given)
    return run.store if (run := current()) else configured().store


def _export() -> None:
    """Blocks in several threads can end in any order, so go by those that are left."""
    if not _before:
        _before.update({n: os.environ.get(n) for n in (evalcache_watch.VARIABLE, "PYTHONPATH")})
    variables = dict(_before)
    if _open:
        paths = [str(Path(evalcache_watch.__file__).parent), _before["PYTHONPATH"]]
        variables[evalcache_watch.VARIABLE] = _open[-1].to_json()
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    else:
        _before.clear()
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@functools.cache
def _joined(text: str) -> Run:
    """This process's part of a run that another began."""
    run = Run(**json.loads(text))
    atexit.register(run.flush, at_end=True)
    return run
