"""Puts together what a server discloses and what its process shows."""

import contextlib
import dataclasses
import datetime
import functools
from pathlib import Path
from typing import Any

import psutil

from evalcache.canonical import digest
from evalcache.errors import IdentityError
from evalcache.identity import loaded
from evalcache.identity.disclosures import Disclosure, disclose
from evalcache.identity.files import FileDigests
from evalcache.identity.listeners import Listener, find_listener, process_id
from evalcache.identity.server_options import keyed_words
from evalcache.identity.servers import LookFailed, Server
from evalcache.identity.weights import is_checkpoint, locate


@dataclasses.dataclass(frozen=True)
class Observation:
    """What one look at a server found. It holds no probe."""

    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    kind: str | None = None
    # Whether both its weights and its settings are known.
    is_complete: bool = False
    # A digest that lasts as long as the server's process does, if anything shows that.
    process: str | None = None
    listener: Listener | None = None
    # Whether it said anything when asked. If not, only its process is worth another look.
    has_disclosed: bool = False
    lists_models: bool = False


def observe(server: Server, digests: FileDigests, before: Observation | None) -> Observation:
    """Look at a server. Raises LookFailed if it does not say what it serves just now."""
    listener = before.listener if before else None
    is_same_listener = bool(listener and listener.is_alive())
    if before and not before.has_disclosed and (is_same_listener or not listener):
        return before
    if not server.root:
        raise LookFailed
    ask = functools.cache(lambda: disclose(server, before.kind if before else None))
    if not is_same_listener:
        listener = find_listener(server, ask)
    found = ask()
    process = listener.find_process(lambda words: _serves(found, words)) if listener else None

    start = loaded.Start(found.started, None) if found.started else None
    arguments = None
    marks: list[Any] = [found.started, found.instance]
    if listener and listener.is_server:
        marks.append(listener.id)
    if listener and listener.is_server and not found.kind:
        found = _with_named_checkpoint(found, server, listener)
    if process:
        with contextlib.suppress(psutil.Error):
            marks.append(process_id(process))
            start = loaded.start_of(process)
            arguments = _arguments(process, found, start, digests)
    weights = _weights(found, start, digests)

    facts = {"backend": found.kind} if found.kind else {}
    facts |= found.settings | (weights or _names_of_weights(found, start))
    if arguments:
        facts["arguments"] = arguments
    prints_date = found.prints_date or loaded.template_prints_date(found.paths.values(), start)
    if prints_date and (server.applies_template or found.kind == "ollama"):  # ollama always does.
        facts["date"] = datetime.date.today().isoformat()
    # TGI's launcher takes the dtype and the quantisation, and the process that listens does not.
    has_settings = bool(arguments) if process else found.has_all_settings
    return Observation(
        facts,
        found.kind,
        is_complete=bool(weights and has_settings and found.kind != "TGI"),
        process=digest("process", marks)[:32] if any(marks) else None,
        listener=listener,
        has_disclosed=found != Disclosure(),
        lists_models=found.lists_models,
    )


def _with_named_checkpoint(found: Disclosure, server: Server, listener: Listener) -> Disclosure:
    """`transformers serve` loads the folder that a request names, and may load it again later."""
    with contextlib.suppress(psutil.Error):
        start = loaded.Start(0, listener.process.cwd())
        if server.model and is_checkpoint(Path(start.folder or "", server.model)):
            stamps = {"stamps": loaded.stamps([server.model], start)}
            return dataclasses.replace(found, settings=found.settings | stamps)
    return found


def _serves(found: Disclosure, command: list[str]) -> bool:
    """Whether this is the command line of the server that disclosed `found`."""
    if found.kind == "ollama":
        return [Path(word).name for word in command[:2]] == ["ollama", "serve"]
    weights = found.paths.get("weights")
    return any(weights in (word, word.partition("=")[2]) for word in command)


def _arguments(
    process: Any, found: Disclosure, start: loaded.Start, digests: FileDigests
) -> str | None:
    """Return a digest of a server's command line, or None if a file in it has changed since."""
    command = process.cmdline()[1:]
    # The launcher's first line holds the path of a virtualenv, which differs between installs.
    if command and Path(command[0]).name in ("vllm", "sglang"):
        del command[0]
    words = []
    for word in keyed_words(command, process.environ()):
        if word in found.paths.values():  # Weights are keyed by their content.
            continue
        if loaded.is_file(word, start) or is_checkpoint(Path(start.folder or "", word or "-")):
            if not (content := _content(word, start, digests)):
                return None
            word = content
        words.append(word)
    return digest("arguments", words)[:32]


def _weights(found: Disclosure, start: loaded.Start | None, digests: FileDigests) -> dict[str, Any]:
    """Return an id for each part of the weights, or nothing unless all are known."""
    if found.digest:
        return {"weights": f"digest:{found.digest}"}
    ids = {role: start and _content(name, start, digests) for role, name in found.paths.items()}
    return ids if all(ids.values()) else {}


def _content(name: str, start: loaded.Start, digests: FileDigests) -> str | None:
    """Return the id of a file or folder, if it is still as the server found it."""
    with contextlib.suppress(IdentityError):
        if path := loaded.unchanged_since(name, start):
            content = "+".join(locate(str(each), digests)[0] for each in loaded.shards_of(path))
            # Reading it took time, in which it may have changed.
            return content if loaded.unchanged_since(name, start) else None
    return None


def _names_of_weights(found: Disclosure, start: loaded.Start | None) -> dict[str, Any]:
    facts: dict[str, Any] = {
        f"{role}_name": digest("path", name)[:32] for role, name in found.paths.items()
    }
    if start and (stamps := loaded.stamps(found.paths.values(), start)):
        facts["stamps"] = stamps
    return facts
