"""The folders of a store, and its format version."""

import contextlib
import errno
import functools
import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from evalcache.canonical import digest
from evalcache.errors import StoreError
from evalcache.store.files import SEGMENT_SUFFIX, Files, LocalFiles

T = TypeVar("T")

# The version is a folder's name: no flipped bit changes it, and copied stores merge.
FORMAT = 1
ROOT = f"format-{FORMAT}"
RESPONSES = f"{ROOT}/responses"
DIGESTS = f"{ROOT}/digests"
RUNS = f"{ROOT}/runs"
USAGE = f"{ROOT}/usage"
LAST_USE = f"{ROOT}/last-use"
SERVERS = f"{ROOT}/servers"
SET_ASIDE = f"{ROOT}/set-aside"
_HASHED = re.compile("[0-9a-f]{16,32}")
PARTITION = RESPONSES + "/[0-9a-f]{32}/[0-9a-f]{16}"
_PASSING = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT)
RETRY_SECONDS = (0.05, 0.5, 2)


def open_store(location: str) -> Files:
    """Open a store without writing to it. One that does not exist yet is empty."""
    files = _open_files(location)
    with in_use(files):
        names = retried(files.versions, "")
    versions = [int(m[1]) for name in names if (m := re.fullmatch(r"format-(\d+)", name))]
    if max(versions, default=FORMAT) > FORMAT:
        raise StoreError(
            f"The store {location} has format {max(versions)}, and this evalcache reads up to "
            f"{FORMAT}. Upgrade evalcache, or name another store: "
            "evalcache run --store STORE -- COMMAND"
        )
    return files


def _open_files(location: str) -> Files:
    if "://" not in location:
        return LocalFiles(location)
    if not re.fullmatch(r"s3://[\w.-]+(/.*)?", location):
        # The text is not repeated, as it may hold a password.
        raise StoreError(
            "A store is a folder or s3://BUCKET/PREFIX, with any credentials in the usual AWS "
            "variables or files. Name one with: --store STORE"
        )
    try:
        from evalcache.store.s3 import S3Files
    except ImportError as error:
        raise StoreError("A store in S3 needs the extra `s3`. Run: pip install boto3") from error
    return S3Files(location)


def open_existing_store(location: str, option: str = "--store") -> Files:
    """Open a store that must exist, so that a mistyped path does not pass as an empty store."""
    files = open_store(location)
    if ROOT not in files.versions(""):
        raise StoreError(f"There is no store at {location}. Name one with: {option} STORE")
    return files


@contextlib.contextmanager
def in_use(files: Files) -> Iterator[None]:
    """Turn a failure of the file system into a sentence."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot use the store {files.location}: {error.strerror or error}. "
            "Mend that, or name another: evalcache run --store STORE -- COMMAND"
        ) from error
    except MemoryError as error:
        raise StoreError(
            f"There is not enough memory to read {files.location}. Nothing in it was lost. "
            "Allow the command more, and run it again."
        ) from error


def retried(work: Callable[..., T], *arguments: Any) -> T:
    """Call `work` again after an error that may pass, as those of a network file system do."""
    for seconds in RETRY_SECONDS:
        try:
            return work(*arguments)
        except OSError as error:
            if error.errno not in _PASSING:
                raise
        time.sleep(seconds)
    return work(*arguments)


@functools.lru_cache(maxsize=4096)
def partition_folder(model_id: str, task: str) -> str:
    return f"{RESPONSES}/{model_id[:32]}/{digest('task', task)[:16]}"


def is_partition(folder: str) -> bool:
    return bool(re.fullmatch(PARTITION, folder))


def segment_names(names: Iterable[str]) -> list[str]:
    return sorted(n for n in names if n.endswith(SEGMENT_SUFFIX) and not n.startswith("."))


def command(files: Files, words: str) -> str:
    """Return a command on this store, ready to paste."""
    return f"evalcache {words} --store {shlex.quote(files.location)}"


def partitions_of(files: Files, model_id: str) -> list[str]:
    """Return the folders of a model's partitions."""
    folder = f"{RESPONSES}/{model_id[:32]}"
    tasks = files.versions(folder) if _HASHED.fullmatch(model_id[:32]) else ()
    return [f"{folder}/{task}" for task in sorted(tasks) if _HASHED.fullmatch(task)]


def partition_folders(files: Files) -> Iterator[str]:
    for model in sorted(files.versions(RESPONSES)):
        yield from partitions_of(files, model)
