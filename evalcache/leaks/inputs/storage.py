"""Lists and opens files on this machine and objects in S3, plain or compressed."""

import bz2
import contextlib
import fnmatch
import functools
import glob
import gzip
import io
import lzma
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from evalcache.errors import InputError
from evalcache.store.remote_file import RemoteFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
_LONGEST_WINDOW = {zstd.DecompressionParameter.window_log_max: 31}
_DECOMPRESSION_ERRORS = (EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError)
REQUEST_BYTES = 4 << 20


class Stamp(NamedTuple):
    """A file's size and version, which tell whether another machine or pass sees the same file.

    The version is the modification time, or in S3 the ETag.
    """

    size: int = 0
    version: str = ""


def is_remote(path: str) -> bool:
    return path.startswith("s3://")


def absolute_location(path: str) -> str:
    """Return a path that names the same file in any process, whatever its working folder."""
    return path if is_remote(path) else os.path.realpath(path)


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Turn any failure to read or decode `path` into an `InputError` that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    except (OSError, pa.ArrowException, *_DECOMPRESSION_ERRORS) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause}.") from error


def not_utf8(path: str) -> InputError:
    """Return the error for a file in another encoding."""
    return InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")


def check_not_utf16(path: str, data: bytes) -> None:
    """Refuse text that starts with NULs. UTF-16 without a BOM would decode, and match nothing."""
    if b"\0" in data[:8]:
        raise not_utf8(path)


def stamp_of(path: str) -> Stamp | None:
    """Return a file's stamp, or None if the path is a folder or does not exist."""
    if is_remote(path):
        return _list_objects(path, most=1).get(path)
    with reading(path):
        try:
            status = Path(path).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
    if stat.S_ISDIR(status.st_mode):
        return None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a file or a folder. Save it as a file first.")
    return Stamp(status.st_size, str(status.st_mtime_ns))


def is_visible(location: str, stamp: Stamp) -> bool:
    """Return whether this machine has the file, in the version that was listed."""
    try:
        return stamp_of(location) == stamp
    except InputError:
        return False


def folder_before_wildcards(path: str) -> str:
    """Return the deepest folder that holds all that a folder's path or a glob matches."""
    fixed = re.split(r"[*?[]", path)[0]
    if fixed == path or Path(path).is_dir():
        return path
    return fixed.rpartition("/")[0] or "."


def files_in(path: str) -> dict[str, Stamp | None]:
    """Return the files below a folder or a glob's matches, but not those in hidden folders.

    A broken link has no stamp.
    """
    if is_remote(path):
        prefix = re.split(r"[*?[]", path)[0]
        patterns = {path, path.replace("**/", "")}
        patterns |= {f"{pattern.rstrip('/')}/*" for pattern in patterns}
        return {
            name: stamp
            for name, stamp in _list_objects(prefix).items()
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
            and "/." not in "/" + name[len(prefix) :].rpartition("/")[0]
        }
    matches = [path] if Path(path).exists() else glob.glob(path, recursive=True)  # noqa: PTH207
    return {file: stamp_of(file) for match in matches for file in _walk(match)}


def _walk(path: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    if not Path(path).is_dir():
        yield path
        return
    seen = set()
    for folder, subfolders, names in os.walk(path, onerror=refuse, followlinks=True):
        real = Path(folder).resolve()
        if real in seen:  # A link may lead back to a folder above it.
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (str(Path(folder, name)) for name in names)


def open_file(location: str, stamp: Stamp) -> io.BufferedReader:
    """Open a file or an S3 object for reading, as raw bytes."""
    if is_remote(location):
        file = RemoteFile(stamp.size, functools.partial(_read_range, location, stamp))
        return io.BufferedReader(file, REQUEST_BYTES)
    return Path(location).open("rb")


def with_codec(codec: str | None, file: Any, mode: str) -> Any:
    """Wrap a file, to decompress what is read from it or compress what is written to it."""
    if codec == "zstd":
        options = _LONGEST_WINDOW if mode == "rb" else None
        return zstd.open(file, mode, options=options)  # type: ignore[call-overload]
    if codec == "gzip":
        return gzip.GzipFile("", mode, compresslevel=6, fileobj=file, mtime=0)
    if codec:
        return (lzma.open if codec == "xz" else bz2.open)(file, mode)
    return contextlib.nullcontext(file)


@functools.lru_cache(maxsize=1)
def _client(process: int, variables: tuple[tuple[str, str], ...]) -> Any:
    """Return an S3 client. The arguments only key the cache.

    A forked worker must not share its parent's connections, and new AWS variables need a new
    client.
    """
    import boto3

    return boto3.session.Session().client("s3")


@contextlib.contextmanager
def _s3(path: str) -> Iterator[tuple[Any, str, str]]:
    """Yield a client, the bucket and the key, and turn boto's errors into an `InputError`."""
    bucket, _, key = path.removeprefix("s3://").partition("/")
    if "@" in bucket or ":" in bucket:
        raise InputError("An s3:// path takes no credentials. Set them as for the AWS CLI.")
    try:
        from botocore.exceptions import BotoCoreError, ClientError

        variables = tuple(pair for pair in os.environ.items() if pair[0].startswith("AWS_"))
        yield _client(os.getpid(), variables), bucket, key
    except ImportError as error:
        raise InputError(f"{path} needs the extra `s3`. Run: pip install boto3") from error
    except (BotoCoreError, ClientError, ValueError) as error:
        code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
        raise InputError(
            f"Cannot read {path}: {code or type(error).__name__}. Check the bucket, "
            "AWS_ENDPOINT_URL and your credentials."
        ) from error


def _list_objects(prefix: str, most: int | None = None) -> dict[str, Stamp]:
    with _s3(prefix) as (client, bucket, key):
        pages = client.get_paginator("list_objects_v2").paginate(
            Bucket=bucket, Prefix=key, PaginationConfig={"MaxItems": most}
        )
        return {
            f"s3://{bucket}/{each['Key']}": Stamp(each["Size"], each["ETag"])
            for page in pages
            for each in page.get("Contents", ())
            if not each["Key"].endswith("/")
        }


def _read_range(path: str, stamp: Stamp, start: int, end: int) -> bytes:
    """Return a part of an S3 object. This fails if it was replaced after it was listed."""
    with _s3(path) as (client, bucket, key):
        part = {"Range": f"bytes={start}-{end - 1}", "IfMatch": stamp.version}
        return bytes(client.get_object(Bucket=bucket, Key=key, **part)["Body"].read())
