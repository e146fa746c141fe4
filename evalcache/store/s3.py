"""A store in an S3 bucket. There are no locks, so writers race on a conditional write.

Segments are numbered. Writers that saw the same last one choose the same next name, and only one
gets it. If the last is deleted, a marker keeps its number, so no name comes back.
"""

import contextlib
import errno
import posixpath
import random
import re
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config

from evalcache.canonical import digest
from evalcache.errors import StoreError
from evalcache.hooks.computing import own_call
from evalcache.store.files import SEGMENT_SUFFIX, Build, FileInfo, Versions
from evalcache.store.lru_cache import LruCache
from evalcache.store.remote_file import RemoteFile

T = TypeVar("T")

# Holds a small segment whole, and the footer of a large one.
_TAIL_SIZE = 512 * 1024
_CACHED_BYTES = 128 << 20
_LOST_THE_RACE = {"PreconditionFailed", "ConditionalRequestConflict"}
_RACES = 200
# One listing of all a model's tasks stands for many, unless it would be too long to parse.
_FEWEST_AT_ONCE, _NAMES_FOR_A_REQUEST = 8, 16
_READERS, _READER = 32, "evalcache-s3"
# Deleting a segment frees its number for a writer whose listing is older than that segment. So no
# writer deletes one this young, and a writer that took longer than this looks again.
SETTLE_SECONDS = 2
_PASSING = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "BadDigest", "OperationAborted", "429"}


class S3Files:
    """The `Files` of a prefix in a bucket."""

    listing_seconds = 5.0

    def __init__(self, location: str) -> None:
        self.location = location
        self._bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        # By name and version: an object's last bytes, and its size.
        self._tails = LruCache[tuple[bytes, int]](_CACHED_BYTES)
        self._settled: dict[str, set[str]] = {}
        self._last: dict[str, int] = {}
        self._may_delete: bool | None = None
        with self._errors():
            config = Config(max_pool_connections=_READERS)
            self._client = boto3.session.Session().client("s3", config=config)

    def versions(self, folder: str) -> Versions:
        return {name: info.version for name, info in self.listing(folder).items()}

    def versions_at_once(self, folders: Collection[str]) -> Mapping[str, Versions]:
        if len(folders) < _FEWEST_AT_ONCE:
            return {}
        with self._errors():
            page = self._client.list_objects_v2(
                Bucket=self._bucket,
                Prefix=f"{self._prefix}{posixpath.commonpath(list(folders))}/",
                MaxKeys=min(1000, _NAMES_FOR_A_REQUEST * len(folders)),
            )
        found: dict[str, dict[str, str]] = {folder: {} for folder in folders}
        for item in page.get("Contents", ()):
            folder, _, name = item["Key"].removeprefix(self._prefix).rpartition("/")
            found.get(folder, {})[name] = item["ETag"]
        return {} if page["IsTruncated"] else found

    def listing(self, folder: str) -> dict[str, FileInfo]:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        found = {}
        with self._errors():
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                for item in page.get("CommonPrefixes", ()):
                    found[item["Prefix"][len(prefix) : -1]] = FileInfo(0, 0)
                for item in page.get("Contents", ()):
                    info = FileInfo(item["Size"], item["LastModified"].timestamp(), item["ETag"])
                    found[item["Key"][len(prefix) :]] = info
        self._last[folder] = max((self._number(folder, name) for name in found), default=0)
        # By the server's clock, as ours may differ.
        before = max((info.modified for info in found.values()), default=0) - SETTLE_SECONDS
        self._settled[folder] = {name for name, info in found.items() if info.modified < before}
        return found

    def open(self, name: str, version: str = "") -> Any:
        """Return an object as a file, which takes two requests at most however it is read."""
        tail, size = self.fetch(name, version)

        def read_range(start: int, end: int) -> bytes:
            nonlocal tail
            if start < size - len(tail):
                tail = self.fetch(name, version, start)[0]
            skipped = size - len(tail)
            return tail[start - skipped : end - skipped]

        return RemoteFile(size, read_range)

    def each(self, read: Callable[[str], T], names: Collection[str]) -> list[T]:
        # Python starts no pool once its main thread has ended, and a run may still be writing then.
        is_ending = not threading.main_thread().is_alive()
        if len(names) < 2 or is_ending or threading.current_thread().name.startswith(_READER):
            return list(map(read, names))
        with ThreadPoolExecutor(_READERS, _READER) as pool:
            return list(pool.map(read, names))

    def publish(self, folder: str, build: Build) -> tuple[str, str] | None:
        for lost in range(_RACES):
            start, seen = time.monotonic(), self.versions(folder)
            number = self._last[folder] + 1  # Now, as a later listing would move it on.
            data = build(seen)
            if data is None:
                return None
            name = f"{self._prefix_of(folder)}{number:016x}{SEGMENT_SUFFIX}"
            path = f"{folder}/{name}"
            if version := self._put(path, data, IfNoneMatch="*") or self._version_if_ours(
                path, data
            ):
                self._last[folder] = max(self._last[folder], number)
                if time.monotonic() - start > SETTLE_SECONDS:
                    others = {k: v for k, v in self.versions(folder).items() if k != name}
                    if others != seen and (kept := build(others)) != data:
                        if kept is None:
                            self.delete(f"{folder}/{name}")
                            return None
                        version = self._put(f"{folder}/{name}", kept)
                return name, version
            time.sleep(random.SystemRandom().uniform(0, min(1, 0.01 * 2**lost)))
        raise StoreError(f"Other writers kept {self.location} too busy. Run the command again.")

    def may_merge(self, folder: str, name: str) -> bool:
        return bool(self._may_delete) and name in self._settled.get(folder, ())

    def put(self, name: str, data: bytes) -> None:
        self._put(name, data)

    def move(self, name: str, to: str) -> None:
        with self._errors():
            self._client.copy_object(**self._at(to), CopySource=self._at(name))
        self.delete(name)

    def delete(self, *names: str) -> None:
        for name in names:
            folder, _, base = name.rpartition("/")
            if self._number(folder, base) >= (self._last.get(folder) or 1):
                self._put(name.removesuffix(SEGMENT_SUFFIX) + ".gone", b"")
            with self._errors():
                self._client.delete_object(**self._at(name))

    def exclusive(
        self, folder: str, *, wait: bool = True
    ) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def check_writable(self, folder: str) -> None:
        if self._may_delete is not None:  # Rights go by bucket and prefix, so once is enough.
            return
        probe = f"{folder}/.{secrets.token_hex(8)}.tmp"
        overwrote = [self._put(probe, b"\0", IfNoneMatch="*") for _ in range(2)][1]
        may_delete = False
        with contextlib.suppress(StoreError):  # A run needs no right to delete.
            self.delete(probe)
            may_delete = True
        if overwrote:
            raise StoreError(
                f"The server of {self.location} ignores If-None-Match, so one job could overwrite "
                "another's responses. Upgrade it, or name another store with: --store STORE"
            )
        self._may_delete = may_delete

    def fetch(self, name: str, version: str, start: int | None = None) -> tuple[bytes, int]:
        """Return an object from `start` on, or else its tail, and the size of the whole."""
        kept = self._tails.get((name, version))
        if kept and (start is None or start >= kept[1] - len(kept[0])):
            return kept
        with self._errors():
            try:
                part = {"Range": f"bytes=-{_TAIL_SIZE}"} if start is None else {}
                reply = self._client.get_object(**self._at(name), **part)
            except exceptions.ClientError as error:
                if error.response["Error"]["Code"] == "InvalidRange":  # It is empty.
                    return b"", 0
                raise
            data = reply["Body"].read()
        if version not in ("", reply["ETag"]):
            raise FileNotFoundError(errno.ENOENT, f"{name} was replaced")
        size = int(reply.get("ContentRange", "").rpartition("/")[2] or len(data))
        self._cache_tail(name, version, data, size)
        return data, size

    def _put(self, name: str, data: bytes, **condition: str) -> str:
        """Write an object and return its version, or "" if the condition failed."""
        with self._errors():
            try:
                reply = self._client.put_object(**self._at(name), Body=data, **condition)
            except exceptions.ClientError as error:
                if error.response["Error"]["Code"] in _LOST_THE_RACE:
                    return ""
                raise
        self._cache_tail(name, reply["ETag"], data[-_TAIL_SIZE:], len(data))
        return str(reply["ETag"])

    def _version_if_ours(self, name: str, data: bytes) -> str:
        """Return the version of an object that holds these bytes.

        boto3 repeats a write whose reply was lost, and the repeat then finds the name taken.
        """
        with contextlib.suppress(FileNotFoundError):
            folder, _, base = name.rpartition("/")
            found = self.listing(folder).get(base)
            if found and found.size == len(data) and self.fetch(name, found.version, 0)[0] == data:
                return found.version
        return ""

    def _prefix_of(self, folder: str) -> str:
        """Return how this folder's segments begin, so that those of two stores do not clash."""
        return digest("segment", [self.location, folder])[:16]

    def _number(self, folder: str, name: str) -> int:
        is_numbered = re.fullmatch(r"[0-9a-f]{32}\.\w+", name)
        return int(name[16:32], 16) if is_numbered and name[:16] == self._prefix_of(folder) else 0

    def _cache_tail(self, name: str, version: str, data: bytes, size: int) -> None:
        if version:
            self._tails.put((name, version), (data, size), len(data))

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        """Raise a failure that may pass as an OSError, so that it is tried again as on a disk."""
        try:
            with own_call():  # A guard must not count or refuse the store's own requests.
                yield
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            reply = getattr(error, "response", None) or {}
            code = reply.get("Error", {}).get("Code") or type(error).__name__
            if code == "NoSuchKey":
                raise FileNotFoundError(errno.ENOENT, code) from error
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if isinstance(error, _PASSING) or code in _PASSING_CODES or status >= 500:
                raise OSError(errno.EIO, code) from error
            raise StoreError(
                f"Cannot use the store {self.location}: {code}. Check the bucket, "
                "AWS_ENDPOINT_URL and your credentials, or name another with: --store STORE"
            ) from error
