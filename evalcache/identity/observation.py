"""Gathers the evidence of which model a server runs, without calling that model.

The evidence is what the server reports about itself and, if it runs on this machine, its process,
its command line and the files that it loaded.
"""

import contextlib
import dataclasses
import datetime
import functools
from pathlib import Path
from typing import Any

import psutil

from evalcache.canonical import digest
from evalcache.errors import IdentityError
from evalcache.identity import server_files
from evalcache.identity.disclosures import Disclosure, disclose
from evalcache.identity.files import FileDigests
from evalcache.identity.listeners import Listener, find_listener, process_id
from evalcache.identity.server_files import ServerStart
from evalcache.identity.server_options import keyed_words
from evalcache.identity.servers import Server, ServerQueryFailed
from evalcache.identity.weights import is_checkpoint, locate


@dataclasses.dataclass(frozen=True)
class Observation:
    """The evidence about a server at one moment."""

    # What goes into the model's key.
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The program's name, or None if it is not one that we know.
    kind: str | None = None
    # Whether both its weights and its settings are known.
    is_complete: bool = False
    # A digest that lasts as long as the server's process does, if anything shows that.
    process: str | None = None
    listener: Listener | None = None
    # Whether it said anything when asked. If not, only its process is worth another look.
    has_disclosed: bool = False
    # For a server of an unknown kind: whether it has a list of models, as real engines do.
    lists_models: bool = False


def observe(server: Server, digests: FileDigests, before: Observation | None) -> Observation:
    """Gather the evidence about a server. Raise ServerQueryFailed if it gives none just now.

    `before` is the last observation of it. If the server reported nothing then, and is not known to
    have restarted, that is returned and no request is sent.
    """
    listener = before.listener if before else None
    is_same_listener = bool(listener and listener.is_alive())
    if before and not before.has_disclosed and (is_same_listener or not listener):
        return before
    if not server.root:
        raise ServerQueryFailed
    ask = functools.cache(lambda: disclose(server, before.kind if before else None))
    if not is_same_listener:
        listener = find_listener(server, ask)
    disclosure = ask()
    process = None
    if listener:
        process = listener.find_process(lambda command: _is_command_of(disclosure, command))

    # At least one of these changes when the server restarts.
    restart_signs: list[Any] = [disclosure.started, disclosure.instance]
    if listener and listener.is_server:
        restart_signs.append(listener.id)
        if not disclosure.kind:
            disclosure = _with_requested_checkpoint(disclosure, server, listener)
    start = ServerStart(disclosure.started, None) if disclosure.started else None
    arguments = None
    if process:
        with contextlib.suppress(psutil.Error):
            restart_signs.append(process_id(process))
            start = server_files.start_of(process)
            arguments = _command_digest(process, disclosure, start, digests)
    weights = _weight_ids(disclosure, start, digests)

    facts = {"backend": disclosure.kind} if disclosure.kind else {}
    facts |= disclosure.settings | (weights or _weight_names(disclosure, start))
    if arguments:
        facts["arguments"] = arguments
    if _puts_date_in_prompt(server, disclosure, start):
        facts["date"] = datetime.date.today().isoformat()
    has_settings = bool(arguments) if process else disclosure.has_all_settings
    return Observation(
        facts,
        disclosure.kind,
        # TGI's launcher takes the dtype and the quantisation, which its listener does not show.
        is_complete=bool(weights and has_settings and disclosure.kind != "TGI"),
        process=digest("process", restart_signs)[:32] if any(restart_signs) else None,
        listener=listener,
        has_disclosed=disclosure != Disclosure(),
        lists_models=disclosure.lists_models,
    )


def _with_requested_checkpoint(
    disclosure: Disclosure, server: Server, listener: Listener
) -> Disclosure:
    """Add when the checkpoint last changed, if the model's name in the requests is a path to one.

    `transformers serve` loads the folder that a request names, and may load it again later.
    """
    with contextlib.suppress(psutil.Error):
        start = ServerStart(0, listener.process.cwd())
        if server.model and is_checkpoint(start.resolve(server.model)):
            times = {"stamps": server_files.change_times([server.model], start)}
            return dataclasses.replace(disclosure, settings=disclosure.settings | times)
    return disclosure


def _puts_date_in_prompt(server: Server, disclosure: Disclosure, start: ServerStart | None) -> bool:
    # ollama applies its chat template even to bare text.
    if not (server.applies_template or disclosure.kind == "ollama"):
        return False
    folders = disclosure.paths.values()
    return disclosure.prints_date or server_files.template_prints_date(folders, start)


def _is_command_of(disclosure: Disclosure, command: list[str]) -> bool:
    """Return whether this is the command line of the server that made the disclosure."""
    if disclosure.kind == "ollama":
        return [Path(word).name for word in command[:2]] == ["ollama", "serve"]
    weights = disclosure.paths.get("weights")
    return any(weights in (word, word.partition("=")[2]) for word in command)


def _command_digest(
    process: Any, disclosure: Disclosure, start: ServerStart, digests: FileDigests
) -> str | None:
    """Return a digest of a server's command line, in which each file counts by its content.

    Return None if one of those files has changed since the server started.
    """
    command = process.cmdline()[1:]
    # The launcher's first line holds the path of a virtualenv, which differs between installs.
    if command and Path(command[0]).name in ("vllm", "sglang"):
        del command[0]
    words = []
    for word in keyed_words(command, process.environ()):
        if word in disclosure.paths.values():  # The weights have fields of their own.
            continue
        # An empty word must not be taken for the working directory.
        if server_files.is_file(word, start) or is_checkpoint(start.resolve(word or "-")):
            content = _content_id(word, start, digests)
            if not content:
                return None
            word = content
        words.append(word)
    return digest("arguments", words)[:32]


def _weight_ids(
    disclosure: Disclosure, start: ServerStart | None, digests: FileDigests
) -> dict[str, Any]:
    """Return an id for each part of the weights, or nothing unless all are known."""
    if disclosure.digest:
        return {"weights": f"digest:{disclosure.digest}"}
    if start is None:
        return {}
    ids = {role: _content_id(name, start, digests) for role, name in disclosure.paths.items()}
    return ids if all(ids.values()) else {}


def _content_id(name: str, start: ServerStart, digests: FileDigests) -> str | None:
    """Return the id of a file or folder, if it is still as the server found it."""
    with contextlib.suppress(IdentityError):
        if path := server_files.unchanged_since(name, start):
            shards = server_files.shards_of(path)
            content = "+".join(locate(str(shard), digests).id for shard in shards)
            # Reading it took time, in which it may have changed.
            return content if server_files.unchanged_since(name, start) else None
    return None


def _weight_names(disclosure: Disclosure, start: ServerStart | None) -> dict[str, Any]:
    """Return what is known of weights whose content is not: their paths, and when they changed."""
    facts: dict[str, Any] = {
        f"{role}_name": digest("path", name)[:32] for role, name in disclosure.paths.items()
    }
    if start and (times := server_files.change_times(disclosure.paths.values(), start)):
        facts["stamps"] = times
    return facts
