"""Makes a served model's identity follow what its server has loaded."""

import contextlib
import dataclasses
import math
import threading
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from evalcache.canonical import digest
from evalcache.errors import IdentityError
from evalcache.identity.probe import agree, take_probe
from evalcache.identity.servers import Disclosure, Server, Unreachable, disclosure
from evalcache.identity.weights import locate
from evalcache.keys import ModelIdentity
from evalcache.run.state import Run
from evalcache.store import notes


class Sighting(NamedTuple):
    """What a server was found to be. With no `facts`, it discloses nothing."""

    facts: dict[str, Any]
    verified: bool
    how: str


_SILENT = Sighting({}, False, "by name and URL")


def as_served(
    run: Run,
    model: ModelIdentity,
    url: object,
    name: object,
    authorization: str | None,
    *,
    max_age: float = 0,
) -> ModelIdentity:
    """`model` is known by its name and URL. A sighting that is `max_age` seconds old will do."""
    server = Server.at(run.behind_proxies(str(url)), str(name), authorization) if url else None
    if run.off or not server:
        return model
    try:
        sighting = run.held(_Watch, server).sighting(max_age, server)
    except Unreachable:
        return dataclasses.replace(model, doubt="its server does not say what it serves just now")
    keyed = dict(model.keyed)
    if sighting.verified:  # Then it is the same model on any host and port.
        keyed = _without(keyed, "://".join(urlsplit(server.root)[:2]))
    keyed |= {f"server.{field}": value for field, value in sighting.facts.items()}
    changes: dict[str, Any] = {"keyed": keyed, "verified": sighting.verified, "how": sighting.how}
    return dataclasses.replace(model, **changes, server=(server, sighting), unserved=model.keyed)


def is_still_served(run: Run, server: Server, sighting: Sighting) -> bool:
    """Asked before answers are stored. A server that has only stopped is no other model."""
    with contextlib.suppress(Unreachable):
        if run.held(_Watch, server).sighting(0, server, is_check=True).facts != sighting.facts:
            run.warn(
                f"The server of {server.model} changed during the run. Its answers from around "
                "then were not stored, and the scores may mix two models."
            )
            return False
    return True


class _Watch:
    """Probes a server once, and again only if what it discloses has changed."""

    def __init__(self, run: Run, server: Server) -> None:
        self._run = run
        self._note = f"seen/{digest('server', [server.root, server.model])[:32]}"
        self._lock = threading.Lock()
        self._checked = -math.inf
        self._state: Any = None
        self._sighting: Sighting | None = None
        self._is_silent = False

    def sighting(self, max_age: float, server: Server, *, is_check: bool = False) -> Sighting:
        with self._lock:
            is_settled = (
                self._is_silent or self._run.replay or time.monotonic() - self._checked < max_age
            )
            if not (self._sighting and is_settled):
                try:
                    self._sighting = self._last_seen() if self._run.replay else self._look(server)
                except Unreachable:
                    # It may come up with other weights, so its old answers cannot be served.
                    if is_check or (self._sighting or self._last_seen()).facts:
                        raise
                    self._sighting = _SILENT
                self._checked = time.monotonic()
            return self._sighting

    def _last_seen(self) -> Sighting:
        for files in self._run.stores():
            if seen := notes.read_server_note(files, self._note, Sighting):
                self._run.note({"server_note": [self._note, seen]})
                return seen._replace(how=f"as last seen at that name and URL ({seen.how})")
        return _SILENT

    def _look(self, server: Server) -> Sighting:
        found = disclosure(server, self._state and self._state[0].kind)
        if found is None:
            self._is_silent = True
            if self._run.writes and self._last_seen().facts:
                self._write(self._note, _SILENT)
            return _SILENT
        weights, verified = self._weights(server, found)
        if self._sighting and (found, weights) == self._state:
            return self._sighting
        facts = {"backend": found.kind, **found.settings, **weights}
        place = digest("served", [facts, server.model, None if verified else server.root])[:32]
        facts["probe"] = probe = self._probe(server, place)
        what = "digest" if found.digest else "files" if verified else "settings and URL"
        sighting = Sighting(
            facts, verified, f"by {found.kind}'s {what}" + ", and a probe" * bool(probe)
        )
        self._state = found, weights
        self._write(self._note, sighting)
        self._run.note({"server_note": [self._note, sighting]})
        return sighting

    def _weights(self, server: Server, found: Disclosure) -> tuple[dict[str, Any], bool]:
        if found.digest:
            return {"weights": f"digest:{found.digest}"}, True
        from evalcache.identity import loaded  # With psutil, which a hosted API never needs.

        start = loaded.start_of_listener(server.root, found.paths["weights"])
        start = start or (loaded.Start(found.started, None) if found.started else None)
        paths = {
            role: start and loaded.unchanged_since(name, start)
            for role, name in found.paths.items()
        }
        with contextlib.suppress(IdentityError):
            if all(paths.values()):
                ids = {
                    role: "+".join(
                        locate(str(p), self._run.digests)[0] for p in loaded.shards_of(path)
                    )
                    for role, path in paths.items()
                    if path
                }
                # Reading them took time, in which they may have changed.
                if start and all(
                    loaded.unchanged_since(name, start) for name in found.paths.values()
                ):
                    return ids, True
        # If its files are here and have changed, only this very process is known to be this model.
        is_stale = start and any(loaded.is_here(name, start) for name in found.paths.values())
        marks = (
            {"started": round(start.time), "stamps": loaded.stamps(found.paths.values(), start)}
            if start and is_stale
            else {}
        )
        return {
            f"{role}_name": digest("path", name)[:32] for role, name in found.paths.items()
        } | marks, False

    def _probe(self, server: Server, place: str) -> str | None:
        """The name of the first probe of this identity that agrees with a new one."""
        if self._run.dry_run:  # It calls no model.
            name: str | None = self._last_seen().facts.get("probe")
            return name
        if not (probe := take_probe(server)):
            return None
        for files in self._run.stores():
            for name, known in notes.server_notes(files, f"probes/{place}", list[dict[str, float]]):
                if all(known) and agree(known, probe):
                    self._write(f"probes/{place}/{name}", known)
                    return name
        self._write(f"probes/{place}/{(name := digest('probe', probe)[:16])}", probe)
        return name

    def _write(self, name: str, value: Any) -> None:
        if self._run.writes:
            notes.write_server_note(self._run.stores()[0], name, value)


def _without(value: Any, origin: str) -> Any:
    if type(value) is dict:
        return {name: _without(member, origin) for name, member in value.items()}
    if type(value) is list:
        return [_without(member, origin) for member in value]
    is_address = isinstance(value, str) and f"{value}/".startswith(f"{origin}/")
    return value.removeprefix(origin) if is_address else value
