"""A store in an S3 bucket. There are no locks, so writers race on a conditional write."""

import contextlib
import io
import random
import secrets
import time
from collections.abc import Iterator
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from evalcache.canonical import digest
from evalcache.errors import StoreError
from evalcache.store.files import SEGMENT_SUFFIX, Build, FileInfo

# Holds a small segment whole, and the footer of a large one.
_TAIL_SIZE = 512 * 1024
_LOST_THE_RACE = {"PreconditionFailed", "ConditionalRequestConflict"}
_RACES = 200


class S3Files:
    def __init__(self, location: str) -> None:
        self.location = location
        self._bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._errors():
            self._client = boto3.session.Session().client("s3")

    def children(self, folder: str) -> list[str]:
        return sorted(self.listing(folder))

    def listing(self, folder: str) -> dict[str, FileInfo]:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        found = {}
        with self._errors():
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                for item in page.get("CommonPrefixes", ()):
                    found[item["Prefix"][len(prefix) : -1]] = FileInfo(0, 0)
                for item in page.get("Contents", ()):
                    info = FileInfo(item["Size"], item["LastModified"].timestamp())
                    found[item["Key"][len(prefix) :]] = info
        return found

    def open(self, name: str) -> Any:
        return _Object(self, name)

    def publish(self, folder: str, build: Build) -> str | None:
        for lost in range(_RACES):
            names = [name for name in self.children(folder) if name.endswith(SEGMENT_SUFFIX)]
            data = build(names)
            if data is None:
                return None
            # Writers that saw the same listing choose the same name, and only one gets it. The
            # location counts too, so that the names of two stores do not clash when merged.
            name = digest("segment", [self.location, folder, names])[:32] + SEGMENT_SUFFIX
            with self._errors():
                try:
                    self._client.put_object(
                        **self._at(f"{folder}/{name}"), Body=data, IfNoneMatch="*"
                    )
                    return name
                except ClientError as error:
                    if error.response["Error"]["Code"] not in _LOST_THE_RACE:
                        raise
            time.sleep(random.SystemRandom().uniform(0, min(1, 0.01 * 2**lost)))
        raise StoreError(f"Other writers kept {self.location} too busy. Run the command again.")

    def put(self, name: str, data: bytes) -> None:
        with self._errors():
            self._client.put_object(**self._at(name), Body=data)

    def move(self, name: str, to: str) -> None:
        with self._errors():
            self._client.copy_object(**self._at(to), CopySource=self._at(name))
        self.delete(name)

    def delete(self, name: str) -> None:
        with self._errors():
            self._client.delete_object(**self._at(name))

    def exclusive(
        self, folder: str, *, needed: bool = True
    ) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def check_writable(self, folder: str) -> None:
        probe = f"{folder}/.{secrets.token_hex(8)}.tmp"
        with self._errors():
            self._client.put_object(**self._at(probe), Body=b"\0", IfNoneMatch="*")
        with contextlib.suppress(StoreError):  # A run needs no right to delete.
            self.delete(probe)

    def fetch(self, name: str, **options: str) -> tuple[bytes, int]:
        """An object or a range of it, and the size of the whole."""
        with self._errors():
            try:
                reply = self._client.get_object(**self._at(name), **options)
            except ClientError as error:
                if error.response["Error"]["Code"] == "InvalidRange":  # It is empty.
                    return b"", 0
                raise
            data = reply["Body"].read()
        return data, int(reply.get("ContentRange", "").rpartition("/")[2] or len(data))

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        """Not OSError: a reader would take that for damage, and pay for the rows again."""
        try:
            yield
        except (ClientError, BotoCoreError) as error:
            code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
            if code == "NoSuchKey":
                raise FileNotFoundError(code) from error
            raise StoreError(
                f"Cannot use the store {self.location}: {code or type(error).__name__}. Check the "
                "bucket, AWS_ENDPOINT_URL and your credentials, or name another with: --store STORE"
            ) from error


class _Object(io.RawIOBase):
    """An object as a seekable file, for at most two requests however it is read."""

    def __init__(self, files: S3Files, name: str) -> None:
        self._files, self._name, self._position = files, name, 0
        self._tail, self._size = files.fetch(name, Range=f"bytes=-{_TAIL_SIZE}")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        if self._position < self._size - len(self._tail):
            self._tail, self._size = self._files.fetch(self._name)
        start = self._position - (self._size - len(self._tail))
        data = self._tail[start : None if size < 0 else start + size]
        self._position += len(data)
        return data
