"""Digests of checkpoint folders, remembered so that unchanged weights are read once."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from blake3 import blake3

from evalcache.canonical import digest
from evalcache.errors import IdentityError
from evalcache.identity.source import file_digest

# A file can change twice within one tick of a coarse clock, and keep its timestamps.
SETTLE_NS = 2_000_000_000
_READ_SIZE = 8 << 20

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


class FileDigests:
    """Remembers file digests in this process and, given a folder, between processes."""

    def __init__(self, folder: Path | None = None, *, writable: bool = True) -> None:
        self._folder = folder
        self._writable = writable
        self._known: dict[str, str] = {}

    def of_path(self, path: Path) -> str:
        """Digest of a file, or of all in a folder that can affect inference. Not of its place."""
        with _reading(path):
            if path.is_file():
                return self._of_file(path)
            return self._of_files(path, model_files(path))

    def of_edits_in_snapshot(self, snapshot: Path) -> str | None:
        """Return a digest of the files in a folder of the Hub's cache that are not the commit's.

        The cache links each file to a blob, which it names after the hash of its content.
        """
        with _reading(snapshot):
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
        stamp, changed_ns = _stamp(path)
        if known := self._known.get(stamp + algorithm) or self._recall(stamp + algorithm):
            return known
        settled = time.time_ns() - changed_ns > SETTLE_NS
        content: Any = blake3(max_threads=blake3.AUTO)
        if algorithm == "git":
            content = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
        elif algorithm == "sha256":
            content = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(_READ_SIZE):
                content.update(block)
        if _stamp(path)[0] != stamp:
            raise IdentityError(f"{path} is being written. Run again when it is complete.")
        if settled:
            self._remember(stamp + algorithm, content.hexdigest())
        return str(content.hexdigest())

    def _recall(self, stamp: str) -> str | None:
        if self._folder is None:
            return None
        try:
            content, _, seal = (self._folder / stamp).read_text("ascii").partition(" ")
        except (OSError, ValueError):
            return None
        return content if seal == digest("memo", [stamp, content]) else None

    def _remember(self, stamp: str, content: str) -> None:
        self._known[stamp] = content
        if self._folder is not None and self._writable:
            # The seal exposes a torn note, and a lost one costs only time.
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                (self._folder / stamp).write_text(f"{content} {digest('memo', [stamp, content])}")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IdentityError(
            f"Cannot read {error.filename or path} to identify the model: {error.strerror}. "
            "Make it readable, or move it out of the model's folder."
        ) from error


def _stamp(path: Path) -> tuple[str, int]:
    stat = path.stat()
    marks = [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return digest("stamp", marks)[:32], max(stat.st_mtime_ns, stat.st_ctime_ns)


def model_files(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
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
    """Processors also take an image by its path, and then the file is what counts."""
    is_file_url = isinstance(image, str) and image.lower().startswith("file://")
    path = unquote(urlsplit(image).path) if is_file_url else image
    try:
        if isinstance(path, str | Path) and Path(path).is_file():
            return {"file": file_digest(path)}
    except (OSError, ValueError):  # Too long for a path: an inline image.
        pass
    return image
