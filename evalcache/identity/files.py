"""Hashes checkpoint files and folders, and caches the digests so that weights are read once."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from blake3 import blake3

from evalcache.canonical import digest
from evalcache.errors import IdentityError
from evalcache.identity.source import file_digest

# A file can change twice within one tick of a coarse clock, and keep its timestamps. So a digest is
# cached only if its file has been left alone for this long.
SETTLE_NS = 2_000_000_000
_READ_SIZE = 8 << 20

# Trainers and harnesses write these into a checkpoint's folder. They cannot affect inference.
_SKIPPED_FOLDER = re.compile(
    r"\..*|__pycache__|checkpoint-\d+|global_step\d+|format-\d+|logs|optimizer|runs|wandb"
)
_SKIPPED_FILE = re.compile(
    r"\..*|README\.md|.*\.(log|out|err)|events\.out\.tfevents\..*"
    r"|(optimizer|scheduler|scaler|rng_state|random_states)([_.-].*)?\.(pt|pth|bin|pkl)"
    r"|trainer_state\.json|training_args\.bin|(all|train|eval)_results\.json"
    r"|(GENERATIVE|LOGPROBS|PERPLEXITY)\.parquet(\.evalcache-.*)?"
    r"|results_\d{4}-.*\.json|details_.*\.parquet"
)


class _FileVersion(NamedTuple):
    # A digest of the file's inode, size and times, which changes whenever the file does.
    stamp: str
    changed_ns: int


class FileDigests:
    """Hashes files, and caches the digests in this process and, given a folder, on disk."""

    def __init__(self, folder: Path | None = None, *, writable: bool = True) -> None:
        self._folder = folder
        self._writable = writable
        self._known: dict[str, str] = {}

    def of_path(self, path: Path) -> str:
        """Return a digest of a file, or of the files in a folder that can affect inference.

        The digest stays the same if the file or the folder is moved.
        """
        with _explaining_read_errors(path):
            if path.is_file():
                return self._of_file(path)
            return self._of_files(path, model_files(path))

    def of_edits_in_snapshot(self, snapshot: Path) -> str | None:
        """Return a digest of the files in a folder of the Hub's cache that are not the commit's.

        Return None if there are none. The cache links each file to a blob, which it names after the
        hash of its content, so an edit shows as a blob with the wrong name.
        """
        with _explaining_read_errors(snapshot):
            edited = [file for file in model_files(snapshot) if not self._is_as_downloaded(file)]
            return self._of_files(snapshot, edited) if edited else None

    def _is_as_downloaded(self, file: Path) -> bool:
        blob = file.readlink().name if file.is_symlink() else ""
        algorithm = {40: "git", 64: "sha256"}.get(len(blob))
        return algorithm is not None and self._of_file(file, algorithm) == blob

    def _of_files(self, folder: Path, files: Iterable[Path]) -> str:
        contents = {file.relative_to(folder).as_posix(): self._of_file(file) for file in files}
        return digest("folder", contents)

    def _of_file(self, path: Path, algorithm: str = "") -> str:
        version = _version_of(path)
        stamp = version.stamp + algorithm
        if known := self._known.get(stamp) or self._recall(stamp):
            return known
        is_settled = time.time_ns() - version.changed_ns > SETTLE_NS
        content = _hash_file(path, algorithm)
        if _version_of(path).stamp != version.stamp:
            raise IdentityError(f"{path} is being written. Run again when it is complete.")
        if is_settled:
            self._remember(stamp, content)
        return content

    def _recall(self, stamp: str) -> str | None:
        if self._folder is None:
            return None
        try:
            content, _, checksum = (self._folder / stamp).read_text("ascii").partition(" ")
        except (OSError, ValueError):
            return None
        return content if checksum == digest("memo", [stamp, content]) else None

    def _remember(self, stamp: str, content: str) -> None:
        self._known[stamp] = content
        if self._folder is not None and self._writable:
            # This write need not be atomic or succeed: the checksum exposes a partial file, and a
            # missing one costs only time.
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                (self._folder / stamp).write_text(f"{content} {digest('memo', [stamp, content])}")


@contextlib.contextmanager
def _explaining_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IdentityError(
            f"Cannot read {error.filename or path} to identify the model: {error.strerror}. "
            "Make it readable, or move it out of the model's folder."
        ) from error


def _hash_file(path: Path, algorithm: str) -> str:
    """Hash a file with BLAKE3, or as the Hub does: "git" for a small file, "sha256" for a large."""
    hasher: Any
    if algorithm == "git":
        hasher = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    elif algorithm == "sha256":
        hasher = hashlib.sha256()
    else:
        hasher = blake3(max_threads=blake3.AUTO)
    with path.open("rb") as file:
        while block := file.read(_READ_SIZE):
            hasher.update(block)
    return str(hasher.hexdigest())


def _version_of(path: Path) -> _FileVersion:
    stat = path.stat()
    fields = [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return _FileVersion(digest("stamp", fields)[:32], max(stat.st_mtime_ns, stat.st_ctime_ns))


def model_files(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files below a folder that can affect inference, in a fixed order.

    `ancestors` holds the folders above it in the recursion, so that a loop of symlinks ends.
    """
    real = folder.resolve()
    if real in ancestors:
        return
    for child in sorted(folder.iterdir(), key=os.fspath):
        if child.is_dir():
            if not _SKIPPED_FOLDER.fullmatch(child.name):
                yield from model_files(child, ancestors | {real})
        elif child.is_file() and not _SKIPPED_FILE.fullmatch(child.name):
            yield child


def image_or_file(image: Any) -> Any:
    """Return what to key for an image: its file's digest if it is a path, and else the image.

    Processors also take an image by its path, and the file there may change.
    """
    is_file_url = isinstance(image, str) and image.lower().startswith("file://")
    path = unquote(urlsplit(image).path) if is_file_url else image
    try:
        if isinstance(path, str | Path) and Path(path).is_file():
            return {"file": file_digest(path)}
    except (OSError, ValueError):  # An inline image may be too long for a path.
        pass
    return image
