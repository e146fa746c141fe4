"""A run as each of its processes sees it: its options, and the way to its owner."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import json
import os
import socket
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar, cast

from evalcache.errors import EvalcacheError, NoOwnerError
from evalcache.hooks import credentials, messages, start
from evalcache.hooks.link import Callback, Link, NoReply, NotDelivered, NotYet
from evalcache.hooks.stderr import say
from evalcache.hooks.stopping import end_process

R = TypeVar("R")

# The record of a run names the versions of these, if its processes have loaded them.
_RECORDED_PACKAGES = (
    "lighteval", "lm_eval", "inspect_ai", "transformers", "torch", "vllm", "openai", "anthropic",
    "litellm",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """The options of a run or a session. They travel to its child processes in the environment."""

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
    max_misses: int | None = None
    max_dollars: float | None = None
    # The user's prices by model name: dollars for a million input tokens, and for output tokens.
    prices: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    # None leaves the number to the enclosing run, or else makes it 1.
    repeat: int | None = None
    # The kinds of change that the user vouches for.
    reuse_across: Sequence[str] = ()
    # The hosts that a guard lets through, and the ends of the paths of the project's own routes.
    allow: Sequence[str] = ()
    routes: Sequence[str] = ()
    # The patterns and the names of fields that are left out of requests' keys.
    ignore_text: Sequence[str] = ()
    ignore_field: Sequence[str] = ()
    # The most bytes that the store may keep when the run ends.
    max_size: int | None = None
    # Stores that are read after the run's own, and never written.
    sources: Sequence[str] = ()
    # In a replay: the sources that are unpacked packs, and what they say of each checkpoint's name.
    replayed_packs: Sequence[str] = ()
    stand_ins: Mapping[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    # The address behind each URL of the run's proxy.
    proxies: Mapping[str, str] = dataclasses.field(default_factory=dict)
    config_file: str | None = None
    # False in a notebook or a training loop, where an error is the caller's to handle.
    command_line: bool = False
    # A session may end while its child processes live on.
    is_session: bool = False
    # A job to do in place of the evaluation. Its "function" is given the harness's Pipeline.
    replacement_job: dict[str, Any] | None = None
    opened_by: int = dataclasses.field(default_factory=os.getpid)

    # The owner fills in the rest.
    id: str = ""
    # The ids of the runs around this one.
    enclosing: Sequence[str] = ()
    # Whether this run or one around it has any budget, and whether one has --max-dollars.
    has_budget: bool = False
    has_dollar_budget: bool = False
    # The owner's machine and socket, and the user who owns that.
    host: str = ""
    address: str = ""
    user: int = 0
    # Under a guard: the proxy for native code, and the proxy variables that the user had set.
    guard_proxy: str = ""
    user_proxies: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    # Where the digests of files are remembered, and where the owner has its libraries.
    digests_folder: str = ""
    library_folders: Sequence[str] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (self.as_json,)

    @functools.cached_property
    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @property
    def writes(self) -> bool:
        return not (self.replay or self.off or self.dry_run)

    @property
    def guard(self) -> str | None:
        """The option, if any, that forbids a call to reach a model without being counted."""
        if self.replay or self.dry_run:
            return "--dry-run" if self.dry_run else "--replay"
        if self.has_dollar_budget:
            return "--max-dollars"
        return "--max-misses" if self.has_budget else None

    @property
    def is_later_repeat(self) -> bool:
        return (self.repeat or 1) > 1

    @property
    def is_owned_here(self) -> bool:
        return self.address in owners_here

    def behind_proxies(self, url: str) -> str:
        """Return a URL with the real server in place of the run's own --proxy."""
        for own, upstream in self.proxies.items():
            url = url.replace(own, upstream)
        return url

    def ask(
        self,
        message: messages.Message[R],
        callback: Callback | None = None,
        *,
        patience: float | None = None,
    ) -> R:
        """Send a message to the run's owner, and return its reply or raise its error.

        With `patience`, raise NotYet rather than wait longer than that many seconds.
        """
        owner = owners_here.get(self.address)
        if patience and (owner or self.address in _unreachable):
            raise NotYet(None)  # A plain call could not be left once it had begun.
        if owner:
            return cast("R", owner.answer(self.id, message, callback))
        if self.address not in _unreachable:
            try:
                return cast("R", _ask_over_socket(self, message, callback, patience))
            except (NotDelivered, NoReply) as error:
                _stop_if_owner_was_killed(self)
                _unreachable.add(self.address)
                if isinstance(error, NoReply):  # To send it again might store a sample twice.
                    raise NoOwnerError("The run ended while this process was using it.") from None
        with _detaching:
            detached = _detached(self.as_json)
        return detached.ask(message, callback, patience=patience)

    def tell(self, message: messages.Message[None]) -> None:
        """Send a message without waiting for its effect, until `wait_until_heard`."""
        link = _links.get(self.address)
        if (
            link
            and self.address not in _unreachable
            and credentials.known() is _told.get(self.address)
        ):
            with contextlib.suppress(NotDelivered, NoReply):  # `ask` finds out what has happened.
                _answered[self.address] = self
                return link.tell((self.id, message))
        return self.ask(message)

    def wait_until_heard(self) -> None:
        if link := _links.get(self.address):
            with contextlib.suppress(NoReply):
                link.wait_until_heard()

    def warn(self, text: str, *, in_summary: bool = True) -> None:
        self.ask(messages.Warn(text, in_summary))

    def note(self, event: messages.Event) -> None:
        self.ask(messages.Note(json.loads(json.dumps(event))))

    def flush(self) -> None:
        self.ask(messages.Flush())

    def note_versions(self) -> None:
        """Record this process's libraries, as its environment may not be the owner's."""
        _note_versions(self, tuple(filter(sys.modules.__contains__, _RECORDED_PACKAGES)))


class Answerer(Protocol):
    """An owner, as a run in its own process calls it."""

    def answer(self, run_id: str, message: Any, callback: Callback | None) -> Any: ...


# The owners that live in this process, by their addresses.
owners_here: weakref.WeakValueDictionary[str, Answerer] = weakref.WeakValueDictionary()
_links: dict[str, Link] = {}
_unreachable: set[str] = set()
# The credentials that each owner has last been told of.
_told: dict[str, credentials.Known] = {}
# The latest run of each owner to which this process has given answers.
_answered: dict[str, Run] = {}
_detaching = threading.RLock()


@functools.cache
def from_json(text: str) -> Run:
    return Run(**json.loads(text))


def _ask_over_socket(
    run: Run, message: messages.Message[Any], callback: Callback | None, patience: float | None
) -> Any:
    if run.address not in _links:
        if not _is_socket_there(run):
            raise NotDelivered
        _links.setdefault(run.address, Link(run.address))
    if (known := credentials.known()) is not _told.get(run.address):
        if patience:
            raise NotYet(None)
        _links[run.address].ask((run.id, messages.HoldsCredentials(known)), None)
        _told[run.address] = known
    if not isinstance(message, (messages.BeginCall, messages.IsModelRoute)):
        _links[run.address].wait_until_heard()
    if message.brings_answers:
        _answered[run.address] = run
    return _links[run.address].ask((run.id, message), callback, patience)


def _is_socket_there(run: Run) -> bool:
    """On another machine, the same path may be missing, or be somebody else's."""
    try:
        return run.host == socket.gethostname() and os.stat(run.address).st_uid == run.user
    except OSError:
        return False


def _stop_if_owner_was_killed(run: Run) -> None:
    """End this process if the socket is left behind. An owner that ends well removes it."""
    if _is_socket_there(run):
        text = "The process that owns this run was killed, so no answer can be stored. Stopping."
        say(f"ERROR: {text}")
        _answered.clear()
        end_process(SystemExit(2), sends_sigterm=True)
        raise EvalcacheError(text)


@functools.cache
def _detached(settings: str) -> Run:
    """Return a run that this process owns by itself, in place of one that it cannot reach."""
    run = from_json(settings)
    problem = (
        f"Process {os.getpid()} on {socket.gethostname()} cannot reach the owner of its run, which "
        "has ended or is on another machine."
    )
    if sys.version_info < (3, 10):
        raise NoOwnerError(problem)
    start.lend_libraries()
    try:
        from evalcache.owner.owner import open_detached

        detached = open_detached(run)
    except ImportError as error:
        raise NoOwnerError(f"{problem} It cannot open the store either: {error}.") from error
    instead = f"refuses every miss under {run.guard}" if run.guard else "computes its misses"
    say(
        f"WARNING: {problem} It opens {run.store} by itself, reuses no sample, and {instead}. "
        "Its requests are not in the run's report or receipt."
    )
    return detached


@functools.lru_cache(maxsize=16)
def _note_versions(run: Run, packages: tuple[str, ...]) -> None:
    from importlib import metadata

    versions = {"python": ".".join(map(str, sys.version_info[:3]))}
    for name in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    run.note({"versions": versions})


@atexit.register
def _wait_until_stored() -> None:
    """Wait at exit, as a script's next command may read the store or stop the model's server."""
    for address, run in list(_answered.items()):
        with contextlib.suppress(NotDelivered, NoReply, EvalcacheError):
            _links[address].wait_until_heard()
            _links[address].ask((run.id, messages.Flush(is_leaving=True)), None)


def _after_fork() -> None:
    """Make a fork ask its parent's owner over the socket, as any other child does."""
    global _detaching
    _detaching = threading.RLock()
    owners_here.clear()
    _answered.clear()
    _detached.cache_clear()
    for link in _links.values():
        link.forget_connections()


os.register_at_fork(after_in_child=_after_fork)
