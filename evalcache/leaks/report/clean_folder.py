"""`--write-clean FOLDER`: writes each training file again, under its own name, without leaks."""

import dataclasses
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evalcache.errors import EvalcacheError
from evalcache.leaks.inputs import storage, token_files
from evalcache.leaks.inputs.blocks import is_one_json_value, read_json
from evalcache.leaks.inputs.eval_sets import EvalItems
from evalcache.leaks.inputs.shards import Shard
from evalcache.leaks.inputs.sources import REMOVED_ROWS_FILE, Source
from evalcache.leaks.inputs.tables import read_table
from evalcache.leaks.inputs.training_texts import TrainingReader
from evalcache.leaks.matching.corpus import CorpusResult, TrainingFiles
from evalcache.leaks.matching.scan_result import ScanResult
from evalcache.leaks.parallel import local_workers
from evalcache.leaks.report import clean
from evalcache.terminal import byte_progress


class _FileTask(NamedTuple):
    source: Source
    result: ScanResult
    destination: Path


@dataclasses.dataclass(frozen=True)
class CleanFolder:
    """A folder for clean data. Call `plan` before the scan, and `write` after it."""

    path: str
    # Each training file, and each file such as a README, with its relative path in the folder.
    names: dict[Source, str]

    @staticmethod
    def plan(path: str, training: TrainingFiles) -> "CleanFolder":
        """Choose each file's name. Refuse a folder that is in use or inside the training data."""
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
        files = [*training.sources, *(file for each in listings.values() for file in each.metadata)]
        names = {file: os.path.relpath(_absolute(file.path), root) for file in files}
        if outside := [file.path for file, name in names.items() if name.split(os.sep)[0] == ".."]:  # noqa: PTH206
            raise EvalcacheError(f"{outside[0]} would lie outside {path}. Give its own folder.")
        if len(set(names.values())) < len({file.location for file in files}):
            raise EvalcacheError(
                f"Two training files would have one name in {path}. Clean them apart."
            )
        return CleanFolder(path, names)

    def write(
        self,
        reader: TrainingReader,
        corpus_result: CorpusResult,
        items: EvalItems,
        jobs: int | None,
    ) -> str:
        """Write the folder, whole or not at all. Return the path of its list of removed rows."""
        folder = Path(self.path).resolve()
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".tmp", f".{folder.name}.", folder.parent) as scratch:
                draft = Path(scratch, folder.name)
                draft.mkdir()
                files = {name: source for source, name in self.names.items()}
                tasks = [
                    _FileTask(s, corpus_result.files.get(s, ScanResult()), draft / n)
                    for n, s in files.items()
                ]
                with (
                    local_workers(reader, list(self.names), jobs) as workers,
                    byte_progress("writing", sum(s.stamp.size for s in self.names)) as advance,
                ):
                    for task, _ in workers.map(_write_file, tasks):
                        advance(task.source.stamp.size)
                with (draft / REMOVED_ROWS_FILE).open("w") as file:
                    file.writelines(
                        json.dumps(row) + "\n" for row in _removed_rows(corpus_result, items)
                    )
                draft.replace(folder)
        except OSError as error:
            raise EvalcacheError(f"Cannot write {self.path}: {error.strerror or error}.") from error
        return str(Path(self.path, REMOVED_ROWS_FILE))


def _absolute(path: str) -> str:
    """Make a path absolute without following links, so that a file keeps the name it was given."""
    return os.path.abspath(path.removeprefix("s3:/"))  # noqa: PTH100


def _removed_rows(corpus_result: CorpusResult, items: EvalItems) -> Iterator[dict[str, Any]]:
    for source, result in corpus_result.files.items():
        for row, (kind, item) in sorted(result.removed.items()):
            [eval_set] = [each for each in items.sets if item in each.items]
            yield {
                "train_file": source.path,
                "train_row": row,
                "kind": kind,
                "eval": eval_set.name,
                "eval_id": items.ids[item],
                "eval_row": item - eval_set.items.start,
            }


def _write_file(reader: TrainingReader, task: _FileTask) -> None:
    """Write one file without its removed rows. A source file that leaks is left out whole."""
    source, result, path = task
    if source.format == "code" and result.removed:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    clean.check_unchanged(source)
    with path.open("wb") as file:
        if isinstance(source, Shard):
            clean.write_tokens(file, source, clean.filtered_blocks(reader, source, result))
            if index := source.file.index:
                token_files.write_index(path.with_suffix(".idx"), index, result.removed)
        elif not result.removed:
            with storage.reading(source.path):
                original = storage.open_file(source.location, source.stamp)
            with original:
                shutil.copyfileobj(original, file)
        else:
            with storage.with_codec(source.codec, file, "wb") as stream:
                _write_rows(stream, reader, source, result)


def _write_rows(file: Any, reader: TrainingReader, source: Source, result: ScanResult) -> None:
    if source.format in ("csv", "tsv"):
        row_numbers = itertools.count()
        for row, text, _ in read_table(source, reader.names):
            if row is None or next(row_numbers) not in result.removed:
                file.write(text.encode())
    elif is_one_json_value(source):
        value, rows, _ = read_json(source)
        file.write(clean.as_json(_without_rows(value, rows, sorted(result.removed))) + b"\n")
    elif source.format in ("parquet", "arrow"):
        clean.write_columns(file, source.format, clean.filtered_blocks(reader, source, result))
    else:
        clean.write_lines(file, clean.filtered_blocks(reader, source, result))


def _without_rows(value: Any, rows: list[Any], removed: Sequence[int]) -> Any:
    """Return a JSON file's value without the removed rows. `rows` is changed in place.

    An object around the rows stays, unless it is the one row or holds a leak itself. A leak in its
    other members has the row number after the last.
    """
    is_leaking = rows[0] is value or removed[-1] == len(rows)
    gone = set(removed)
    rows[:] = [row for number, row in enumerate(rows) if number not in gone]
    return rows if is_leaking else value
