"""Lists the files behind a path, a folder or a glob, and tells their formats by their names.

A file of an unknown format is an error, since skipping it could hide a leak.
"""

import contextlib
import dataclasses
import fnmatch
import functools
import mimetypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from pygments.lexers import get_all_lexers

from evalcache.errors import InputError
from evalcache.leaks.inputs import storage
from evalcache.leaks.inputs.storage import Stamp
from evalcache.terminal import plural

_FORMATS = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow", ".txt": "text", ".text": "text",
    ".md": "text", ".html": "text", ".htm": "text", ".bin": "tokens", ".npy": "tokens",
}  # fmt: skip
_METADATA_NAMES = re.compile(
    r"_[a-z_]+|(readme|licen[cs]e)(\.md|\.txt)?|dataset_(infos?|dict)\.json", re.IGNORECASE
)
# The list of removed rows in a folder of clean data. It is hidden, so that nothing trains on it.
REMOVED_ROWS_FILE = ".removed.jsonl"
SUPPORTED_FORMATS = (
    "JSONL, JSON, CSV, TSV or text, plain or as .gz, .zst, .xz or .bz2; parquet or Arrow; "
    "token shards as .bin or .npy; .xlsx for an eval set; or source code for training data"
)


@dataclasses.dataclass(frozen=True)
class Source:
    """An input file, with its format and its compression (`codec`)."""

    path: str
    format: str
    codec: str | None = None
    # Its name for any process, and its size and version when it was listed.
    location: str = dataclasses.field(default="", compare=False)
    stamp: Stamp = dataclasses.field(default=Stamp(), compare=False)

    @staticmethod
    def of(path: str) -> "Source | None":
        """Return the source for a path, or None if its name tells no format that can be read."""
        name = PurePath(path.lower())
        codec = storage.CODECS.get(name.suffix)
        kind = _FORMATS.get(PurePath(name.stem).suffix if codec else name.suffix)
        if not kind or (codec and kind in ("parquet", "arrow", "tokens")):
            return None
        return Source(path, kind, codec)

    def with_stamp(self, stamp: Stamp) -> "Source":
        """Return this source with its `location` and `stamp` set."""
        return dataclasses.replace(self, location=storage.absolute_location(self.path), stamp=stamp)

    @property
    def series(self) -> str:
        """Its path with "#" for the last number, which is equal for the shards of one stream."""
        return re.sub(r"\d+(?=\D*$)", "#", self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Any, Any]]:
        """Yield the decompressed stream, and the raw file, whose position shows the progress."""
        with (
            storage.reading(self.path),
            storage.open_file(self.location or self.path, self.stamp) as file,
            storage.with_codec(self.codec, file, "rb") as stream,
        ):
            yield stream, file


class Listing(NamedTuple):
    """The files behind one path."""

    # The folder that the files' names are relative to.
    root: str
    sources: list[Source]
    # Files that describe the data, such as a README or a saved data set's state.
    metadata: list[Source]
    is_one_file: bool


def list_files(
    given: str,
    warnings: list[str],
    exclude: Sequence[str] = (),
    default: str = "",
    formats: Mapping[str, str] | None = None,
    *,
    takes_code: bool = False,
) -> Listing:
    """List the files behind a path, and warn of media and hidden files, which are left out.

    `formats` maps more suffixes to formats. `default` is the format of a file with an unknown
    suffix that `given` names by itself. With `takes_code`, source code is listed too.
    """
    path = os.path.expanduser(given)  # noqa: PTH111
    stamp = storage.stamp_of(path)
    files = {path: stamp} if stamp else storage.files_in(path)
    if not files and not Path(path).is_dir():
        raise InputError(f"There is no file {given}. Check the path.")
    root = (path.rpartition("/")[0] or ".") if stamp else storage.folder_before_wildcards(path)
    listing = Listing(root, [], [], bool(stamp))
    media: list[str] = []
    hidden: list[str] = []
    unknown: list[str] = []
    for file in sorted(files, key=natural_order):
        name, source = PurePath(file).name, Source.of(file)
        if kind := (formats or {}).get(PurePath(file).suffix.lower()):
            source = Source(file, kind)
        elif takes_code and not source:
            source = _as_code(file)
        if _is_excluded(file, exclude) or _is_sidecar(file):
            continue
        # Excel keeps a hidden "~$" file beside a workbook that is open.
        if name.startswith((".", "~$")) and not stamp:
            if source and name != REMOVED_ROWS_FILE:
                hidden.append(file)
        elif not (own := files[file]):
            raise InputError(f"Cannot read {file}: it is a link to nothing.")
        elif _is_metadata(file) and not (stamp and source and source.format == "text"):
            listing.metadata.append(Source(file, "note").with_stamp(own))
        elif source or (stamp and default):
            listing.sources.append((source or Source(file, default)).with_stamp(own))
        elif _is_media(name) and not stamp:
            media.append(file)
        else:
            unknown.append(file)
    if unknown:
        more = len(unknown) - 1
        others = f", nor do those of {plural(more, 'more file')}" if more else ""
        raise InputError(
            f"The name of {unknown[0]} does not tell its format{others}. Give {SUPPORTED_FORMATS}. "
            "To leave files unchecked, add: --exclude GLOB"
        )
    for what, left in (("images, sound or video", media), ("hidden files", hidden)):
        if left:
            warnings.append(f"Not read, as {what}: {plural(len(left), 'file')}, such as {left[0]}.")
    return listing


def _as_code(file: str) -> Source | None:
    name = PurePath(file)
    codec = storage.CODECS.get(name.suffix.lower())
    plain = name.stem if codec else name.name
    return Source(file, "code", codec) if _code_names().match(plain) else None


@functools.cache
def _code_names() -> re.Pattern[str]:
    """Return a pattern for the names of source files, in the languages that Pygments knows."""
    patterns = {pattern for _, _, names, _ in get_all_lexers(plugins=False) for pattern in names}
    patterns |= {"*.ipynb", "*.lock", "*.mod", "*.sum", "*.in", "*.conf", "py.typed"}
    # Pygments takes these endings for manual pages, but rows.jsonl.1 is no single document.
    patterns -= {"*.[1-9]"}
    return re.compile("|".join(map(fnmatch.translate, sorted(patterns))), re.IGNORECASE)


def _is_excluded(file: str, patterns: Sequence[str]) -> bool:
    """Return whether a pattern matches the file or a folder above it, by name or by path."""
    return any(
        fnmatch.fnmatchcase(f"/{PurePath(file)}/", f"*/{str(PurePath(pattern)).lstrip('/')}/*")
        for pattern in patterns
    )


def _is_sidecar(file: str) -> bool:
    """Return whether a file only serves another: a shard's index or byte counts, or a cache."""
    name = PurePath(file)
    if name.match("__pycache__/*.pyc"):
        return True
    if name.suffix == ".idx":
        return bool(storage.stamp_of(file.removesuffix(".idx") + ".bin"))
    if name.match("*_bytes_*.bin"):
        return bool(storage.stamp_of("_".join(file.rsplit("_bytes_", 1))))
    return name.match("cache-*.arrow") and _is_in_saved_set(file)


def _is_metadata(file: str) -> bool:
    name = PurePath(file).name
    is_state = name == "state.json" and _is_in_saved_set(file)
    return is_state or bool(_METADATA_NAMES.fullmatch(name))


def _is_in_saved_set(file: str) -> bool:
    return bool(storage.stamp_of(file.removesuffix(PurePath(file).name) + "dataset_info.json"))


def _is_media(name: str) -> bool:
    kind = mimetypes.guess_type(name)[0] or ""
    return kind.startswith(("image/", "audio/", "video/"))


def natural_order(path: str) -> list[Any]:
    """Return a sort key that puts `part2` before `part10`."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", path))]
