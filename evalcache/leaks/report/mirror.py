"""`--write-clean FOLDER`: each training file again, under its own name, without its leaks."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evalcache.errors import EvalcacheError
from evalcache.leaks.inputs import storage, token_files
from evalcache.leaks.inputs.blocks import is_one_value, read_json
from evalcache.leaks.inputs.items import Items
from evalcache.leaks.inputs.parts import Reader
from evalcache.leaks.inputs.shards import Shard
from evalcache.leaks.inputs.sources import REMOVED, Source
from evalcache.leaks.inputs.tables import read_table
from evalcache.leaks.matching.found import Found
from evalcache.leaks.matching.training import Tally, Training
from evalcache.leaks.report import clean
from evalcache.leaks.workers import on_cores
from evalcache.terminal import byte_progress


class _Copy(NamedTuple):
    source: Source
    found: Found
    to: Path


@dataclasses.dataclass(frozen=True)
class Mirror:
    path: str
    # Each training file, and what describes it, with its name in the folder.
    names: dict[Source, str]

    @staticmethod
    def plan(path: str, training: Training) -> "Mirror":
        folder = Path(path).resolve()
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise EvalcacheError(
                f"{path} is there already. Name a new or empty folder for --write-clean."
            )
        listings = training.listings
        if inside := [given for given in listings if folder.is_relative_to(Path(given).resolve())]:
            raise EvalcacheError(
                f"{path} is inside {inside[0]}. Name a folder beside it for --write-clean."
            )
        root = os.path.commonpath([_absolute(listing.root) for listing in listings.values()])
        files = [*training.sources, *(note for each in listings.values() for note in each.notes)]
        names = {file: os.path.relpath(_absolute(file.path), root) for file in files}
        if astray := [file.path for file, name in names.items() if name.split(os.sep)[0] == ".."]:  # noqa: PTH206
            raise EvalcacheError(f"{astray[0]} would lie outside {path}. Give its own folder.")
        if len(set(names.values())) < len({file.location for file in files}):
            raise EvalcacheError(
                f"Two training files would have one name in {path}. Clean them apart."
            )
        return Mirror(path, names)

    def write(self, reader: Reader, tally: Tally, items: Items, jobs: int | None) -> str:
        """The folder appears whole or not at all. Returns the path of the list of removed rows."""
        folder = Path(self.path).resolve()
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".tmp", f".{folder.name}.", folder.parent) as scratch:
                draft = Path(scratch, folder.name)
                draft.mkdir()
                files = {name: source for source, name in self.names.items()}
                copies = [
                    _Copy(s, tally.files.get(s, Found()), draft / n) for n, s in files.items()
                ]
                with (
                    on_cores(reader, list(self.names), jobs) as workers,
                    byte_progress("writing", sum(s.stamp.size for s in self.names)) as advance,
                ):
                    for copy, _ in workers.map(_write, copies):
                        advance(copy.source.stamp.size)
                with (draft / REMOVED).open("w") as file:
                    file.writelines(json.dumps(row) + "\n" for row in _removed(tally, items))
                draft.replace(folder)
        except OSError as error:
            raise EvalcacheError(f"Cannot write {self.path}: {error.strerror or error}.") from error
        return str(Path(self.path, REMOVED))


def _absolute(path: str) -> str:
    """Links are not followed, as the user knows the files by the names that were given."""
    return os.path.abspath(path.removeprefix("s3:/"))  # noqa: PTH100


def _removed(tally: Tally, items: Items) -> Iterator[dict[str, Any]]:
    for source, found in tally.files.items():
        for row, (kind, item) in sorted(found.removed.items()):
            [pool] = [each for each in items.sets if item in each.items]
            yield {
                "train_file": source.path,
                "train_row": row,
                "kind": kind,
                "eval": pool.name,
                "eval_id": items.ids[item],
                "eval_row": item - pool.items.start,
            }


def _write(reader: Reader, copy: _Copy) -> None:
    source, found, path = copy
    if source.format == "code" and found.removed:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    clean.check_unchanged(source)
    with path.open("wb") as file:
        if isinstance(source, Shard):
            clean.write_tokens(file, source, clean.kept_rows(reader, {source: found}))
            if index := source.file.index:
                token_files.write_index(path.with_suffix(".idx"), index, found.removed)
        elif not found.removed:
            with storage.reading(source.path):
                original = storage.open_file(source.location, source.stamp)
            with original:
                shutil.copyfileobj(original, file)
        else:
            with storage.through(source.codec, file, "wb") as stream:
                _write_rows(stream, reader, source, found)


def _write_rows(file: Any, reader: Reader, source: Source, found: Found) -> None:
    if source.format in ("csv", "tsv"):
        number = -1
        for row, text, _ in read_table(source, reader.names):
            if row is None or (number := number + 1) not in found.removed:
                file.write(text.encode())
    elif is_one_value(source):
        file.write(clean.as_json(_without(*read_json(source)[:2], sorted(found.removed))) + b"\n")
    elif source.format in ("parquet", "arrow"):
        clean.write_columns(file, source.format, clean.kept_rows(reader, {source: found}))
    else:
        clean.write_lines(file, clean.kept_rows(reader, {source: found}))


def _without(value: Any, rows: list[Any], removed: Sequence[int]) -> Any:
    """The object around the rows stays, unless it is the row or holds a leak itself."""
    is_leaking = rows[0] is value or removed[-1] == len(rows)
    gone = set(removed)
    rows[:] = [row for number, row in enumerate(rows) if number not in gone]
    return rows if is_leaking else value
