"""Finds the files behind a path, a folder or a glob. One that cannot be read is an error."""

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
_ABOUT_THE_DATA = re.compile(
    r"_[a-z_]+|(readme|licen[cs]e)(\.md|\.txt)?|dataset_(infos?|dict)\.json", re.IGNORECASE
)
# The list of removed rows in a folder of clean data. It is hidden, so that nothing trains on it.
REMOVED = ".removed.jsonl"
KINDS = (
    "JSONL, JSON, CSV, TSV or text, plain or as .gz, .zst, .xz or .bz2; parquet or Arrow; "
    "token shards as .bin or .npy; .xlsx for an eval set; or source code for training data"
)


@dataclasses.dataclass(frozen=True)
class Source:
    path: str
    format: str
    codec: str | None = None
    location: str = dataclasses.field(default="", compare=False)
    stamp: Stamp = dataclasses.field(default=Stamp(), compare=False)

    @staticmethod
    def of(path: str) -> "Source | None":
        """None if the name tells no format."""
        name = PurePath(path.lower())
        codec = storage.CODECS.get(name.suffix)
        kind = _FORMATS.get(PurePath(name.stem).suffix if codec else name.suffix)
        is_known = kind and not (codec and kind in ("parquet", "arrow", "tokens"))
        return Source(path, kind, codec) if kind and is_known else None

    def found(self, stamp: Stamp) -> "Source":
        return dataclasses.replace(self, location=storage.located(self.path), stamp=stamp)

    @property
    def series(self) -> str:
        """The same for the shards that one sequence of documents runs through."""
        return re.sub(r"\d+(?=\D*$)", "#", self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[Any, Any]]:
        """Its content, and the file beneath, which tells how far reading has come."""
        with (
            storage.reading(self.path),
            storage.open_file(self.location or self.path, self.stamp) as file,
            storage.through(self.codec, file, "rb") as stream,
        ):
            yield stream, file


class Listing(NamedTuple):
    # The folder that the files' names are taken to start from.
    root: str
    sources: list[Source]
    # Files that describe the data, such as a README or a saved data set's state.
    notes: list[Source]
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
    """`formats` adds endings, and `default` is for a file that is named itself and has none."""
    path = os.path.expanduser(given)  # noqa: PTH111
    stamp = storage.stamp_of(path)
    files = {path: stamp} if stamp else storage.files_in(path)
    if not files and not Path(path).is_dir():
        raise InputError(f"There is no file {given}. Check the path.")
    root = path.rpartition("/")[0] or "." if stamp else storage.folder_before_wildcards(path)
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
        if _is_excluded(file, exclude) or _serves_another(file):
            continue
        # Excel keeps a hidden "~$" file beside a workbook that is open.
        if name.startswith((".", "~$")) and not stamp:
            if source and name != REMOVED:
                hidden.append(file)
        elif not (own := files[file]):
            raise InputError(f"Cannot read {file}: it is a link to nothing.")
        elif _is_note(file) and not (stamp and source and source.format == "text"):
            listing.notes.append(Source(file, "note").found(own))
        elif source or (stamp and default):
            listing.sources.append((source or Source(file, default)).found(own))
        else:
            (media if _is_media(name) and not stamp else unknown).append(file)
    if unknown:
        others = f", nor do those of {plural(len(unknown) - 1, 'more file')}" * bool(unknown[1:])
        raise InputError(
            f"The name of {unknown[0]} does not tell its format{others}. Give {KINDS}. "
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
    """Pygments knows the file names of some hundreds of languages."""
    patterns = {pattern for _, _, names, _ in get_all_lexers(plugins=False) for pattern in names}
    patterns |= {"*.ipynb", "*.lock", "*.mod", "*.sum", "*.in", "*.conf", "py.typed"}
    # Pygments takes these endings for manual pages, but rows.jsonl.1 is no single document.
    patterns -= {"*.[1-9]"}
    return re.compile("|".join(map(fnmatch.translate, sorted(patterns))), re.IGNORECASE)


def _is_excluded(file: str, patterns: Sequence[str]) -> bool:
    """A pattern may match the file or any folder above it, by its name or its path."""
    return any(
        fnmatch.fnmatchcase(f"/{PurePath(file)}/", f"*/{str(PurePath(pattern)).lstrip('/')}/*")
        for pattern in patterns
    )


def _serves_another(file: str) -> bool:
    """A shard's index or byte counts, or what Python or `datasets` caches beside a file."""
    name = PurePath(file)
    if name.match("__pycache__/*.pyc"):
        return True
    if name.suffix == ".idx":
        return bool(storage.stamp_of(file.removesuffix(".idx") + ".bin"))
    if name.match("*_bytes_*.bin"):
        return bool(storage.stamp_of("_".join(file.rsplit("_bytes_", 1))))
    return name.match("cache-*.arrow") and _is_in_saved_set(file)


def _is_note(file: str) -> bool:
    name = PurePath(file).name
    is_state = name == "state.json" and _is_in_saved_set(file)
    return is_state or bool(_ABOUT_THE_DATA.fullmatch(name))


def _is_in_saved_set(file: str) -> bool:
    return bool(storage.stamp_of(file.removesuffix(PurePath(file).name) + "dataset_info.json"))


def _is_media(name: str) -> bool:
    kind = mimetypes.guess_type(name)[0] or ""
    return kind.startswith(("image/", "audio/", "video/"))


def natural_order(path: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", path))]
