"""The three things that name a response: the model, the request and the draw.

A *draw* numbers the repeats of one request, so that each repeat has an answer of its own.
"""

import itertools
import struct
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from blake3 import blake3
from msgspec import Struct, structs

from evalcache.canonical import (
    DEEPEST,
    as_name,
    as_stored,
    decode,
    digest,
    encode_key,
    hasher,
    map_text,
    store_and_load,
)
from evalcache.errors import EncodingError
from evalcache.hooks import credentials

# The most bytes in one encoded request, and in one response.
LARGEST_VALUE = 256 << 20
TOO_LARGE = f"is larger than {LARGEST_VALUE >> 20} MiB, the most that a store takes"

_PLACEHOLDER_START = credentials.PLACEHOLDER_START.encode()
_new_sample_hash = hasher("sample").copy
_pack_clues = struct.Struct("<II").pack


@dataclass(frozen=True)
class Request:
    """One question for a model. `params` must hold all else that reaches the model."""

    query: Any
    _: KW_ONLY
    choices: Sequence[Any] | None = ()
    task: str = ""
    split: str = ""
    method: str = "generate"
    params: Mapping[str, Any] = field(default_factory=dict)


class SortedRequest(Struct, frozen=True):
    """A Request whose `params` are sorted by name. It takes half the time to make and to key."""

    query: Any
    choices: Sequence[Any] | None
    task: str
    split: str
    method: str
    params: dict[str, Any]


@dataclass(frozen=True)
class ModelIdentity:
    """A model as the cache sees it. Only `keyed` decides which responses are its own."""

    name: str
    keyed: Mapping[str, Any]
    execution: Mapping[str, Any]
    verified: bool
    # Why this identity may miss a change of the model. If set, nothing is read or stored.
    why_uncached: str | None = None
    # How it was identified, in words, and for a served model the `Served` that says so in full.
    how: str | None = None
    served: Any = None
    # The keyed source digests that are the harness's, and not the user's.
    harness_code: frozenset[str] = frozenset()

    @cached_property
    def id(self) -> str:
        return digest("model", dict(sorted(self.keyed.items())))

    @cached_property
    def in_brief(self) -> dict[str, Any]:
        """The model as a report shows it."""
        how = self.how or ("by its weights" if self.verified else "by its name and settings")
        name = as_name(as_stored(self.name, "The model's name"))
        if type(name) is str:  # No JSON encoder but Python's takes a lone surrogate.
            name = name.encode(errors="backslashreplace").decode()
        return {"name": name, "id": self.id, "verified": self.verified, "identified": how}

    def __getstate__(self) -> dict[str, Any]:
        return self._portable

    @cached_property
    def _portable(self) -> dict[str, Any]:
        """The run's owner may lack the classes of a setting, such as torch's dtypes."""
        names = ("name", "keyed", "execution")
        plain = {name: as_stored(getattr(self, name), "model") for name in names}
        return vars(self) | plain | {"id": self.id}


class Entry(Struct, frozen=True, gc=False):
    """A request under its key, encoded before any backend could edit it."""

    key: bytes
    task: str
    split: str
    request: bytes
    draw: int
    # Four bytes for the query and four for its place in the data. They are not keyed, and help to
    # find this entry when a similar request misses.
    clues: bytes
    # False if it has no place in a data set.
    has_place: bool
    # Whether it is one of many that come one at a time, as an HTTP call does.
    is_lone: bool = False
    is_sampled: bool = False
    # Whether its draw is from the run's counter, which gives no draw twice.
    is_counted: bool = False

    @property
    def query(self) -> Any:
        return decode(self.request)["query"]

    @property
    def is_own_sample(self) -> bool:
        """Whether its answer must be independent of every other that this run or job gets."""
        return self.is_sampled and self.is_counted


def sample_id(split: str, query: Any, choices: Sequence[Any] | None = ()) -> str:
    """Name a question by its content, wherever it stands in its data set."""
    encoded = encode_key([split, query, _listed(choices)], "sample")
    return _new_sample_hash().update(encoded).hexdigest()


def entry_key(model_id: str, request: bytes, draw: int) -> bytes:
    """Return the key of one draw of an encoded request to a model."""
    return _hash_after(model_id, draw).copy().update(request).digest()


@lru_cache(maxsize=1024)
def _hash_after(model_id: str, draw: int) -> blake3:
    return hasher("entry").update(model_id.encode() + draw.to_bytes(8, "big"))


def make_entry(
    model_id: str, request: Request | SortedRequest, draw: int = 0, place: Any = None
) -> Entry:
    """Encode and key a request. `place` is its position in its data set, if it has one."""
    params = request.params
    fields = {
        "task": request.task,
        "method": request.method,
        "split": request.split,
        "query": request.query,
        "choices": _listed(request.choices),
        # Order inside a value stays: a model sees the order of a JSON schema's properties.
        "params": params
        if type(request) is SortedRequest
        else {name: params[name] for name in sorted(params)},
    }
    # The fields and `params` are two more levels around the user's data.
    encoded = without_credential_values(encode_key(fields, "request", DEEPEST + 2))
    if len(encoded) > LARGEST_VALUE:
        raise EncodingError(f"A request {TOO_LARGE}. Name its large parts by their digests.")
    key = entry_key(model_id, encoded, draw)
    task, split = as_stored(request.task, "task"), as_stored(request.split, "split")
    query = request.query
    text = query.encode(errors="replace") if isinstance(query, str) else encode_key(query, "query")
    where = f"{task}\0{split}\0{place}".encode(errors="replace")
    clues = _pack_clues(zlib.crc32(text), zlib.crc32(where))
    return Entry(key, task, split, encoded, draw, clues, place is not None)


def make_entries(
    model_id: str,
    requests: Iterable[Request | SortedRequest],
    drawn: Counter[bytes],
    places: Iterable[Any] | None = None,
) -> list[Entry]:
    """Key requests, giving the n-th identical one draw n. `drawn` counts those seen so far."""
    entries = []
    for request, place in zip(requests, places or itertools.count(), strict=False):
        entry = make_entry(model_id, request, 0, place)
        draw = drawn.get(entry.key, 0)
        drawn[entry.key] = draw + 1
        entries.append(redrawn(model_id, entry, draw) if draw else entry)
    return entries


def redrawn(model_id: str, entry: Entry, draw: int) -> Entry:
    """Return the entry under another draw, or under another model."""
    return structs.replace(entry, key=entry_key(model_id, entry.request, draw), draw=draw)


def first_key(model_id: str, entry: Entry) -> bytes:
    """Return the key of the entry's draw 0, which names all of that request's draws."""
    return entry_key(model_id, entry.request, 0) if entry.draw else entry.key


def as_sample(model_id: str, entry: Entry, repeat: int | None) -> Entry:
    """Mark a request as sampled. Each --repeat after the first gives it another key."""
    if (repeat or 1) == 1:
        return structs.replace(entry, is_sampled=True)
    request = encode_key(decode(entry.request) | {"repeat": repeat}, "request")
    return redrawn(model_id, structs.replace(entry, request=request, is_sampled=True), entry.draw)


def by_task(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Group entries by their task, in order."""
    tasks = defaultdict(list)
    for entry in entries:
        tasks[entry.task].append(entry)
    return tasks


def payload_of(response: Any) -> tuple[bytes, Any]:
    """Return a response's bytes, and the response as it would be read back from them."""
    payload, loaded = store_and_load(response)
    if len(payload) > LARGEST_VALUE:
        raise EncodingError(f"A response {TOO_LARGE}. Keep its large parts in files.")
    return payload, loaded


def without_credential_values(encoded: bytes) -> bytes:
    """Return an encoded request or response with a placeholder for each credential of the run."""
    if not credentials.occur_in(encoded):
        return encoded
    return encode_key(map_text(decode(encoded), credentials.mask, in_names=True), "A value")


def with_credential_values(payload: bytes) -> bytes:
    """Return a stored response with those credentials put back that the run holds."""
    if not has_placeholder(payload):
        return payload
    return encode_key(map_text(decode(payload), credentials.unmask, in_names=True), "A response")


def has_placeholder(payload: bytes) -> bool:
    return _PLACEHOLDER_START in payload


def describe_request(encoded: bytes) -> str:
    """Name a request for a message."""
    if not encoded:
        return "one request"
    request = decode(encoded)
    query = repr(request["query"])
    if len(query) > 120:
        query = f"{query[:50]} ... {query[-65:]}"
    places = [f"{field} {request[field]!r}" for field in ("task", "split") if request[field]]
    return f"{query} ({', '.join(places)})" if places else query


def names_task(given: str, task: str) -> bool:
    """Return whether the user's word means this task. It may leave out lighteval's `|shots`."""
    return given in (task, task.rpartition("|")[0] or task)


def _listed(choices: Sequence[Any] | None) -> Any:
    return list(choices) if isinstance(choices, tuple) else choices
