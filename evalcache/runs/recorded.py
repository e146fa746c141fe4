"""Finds a recorded run by what the user calls it: a tag, an id, a receipt or a pack."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from evalcache.config import store_location
from evalcache.errors import InputError, StoreError
from evalcache.runs import packs
from evalcache.runs.rows import placed_rows, rows_of
from evalcache.store import layout, runs
from evalcache.store.files import Files, LocalFiles
from evalcache.store.records import Placed
from evalcache.store.rows import Row

# The year 9000, in Unix time. Python has no dates much later.
_LAST_DATE = 221_845_392_000


class _Amount(msgspec.Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0
    dollars: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None = None


class _Options(msgspec.Struct):
    repeat: int = 1


class _BorrowedModel(msgspec.Struct):
    id: str
    name: str
    hits: int
    across: list[str]


class _Costs(msgspec.Struct, kw_only=True):
    saved: _Amount | None = None
    spent: _Amount | None = None


class _DisplayedFields(_Costs, kw_only=True):
    """The types that the commands and the page expect of a record's fields.

    Anyone may have written a pack, so its record is checked against these before it is shown.
    """

    time: Annotated[float, msgspec.Meta(ge=0, le=_LAST_DATE)]
    tag: str | None
    command: list[str]
    options: _Options
    versions: dict[str, str | None]
    models: list[_Costs]
    borrowed: list[_BorrowedModel] = []


@dataclasses.dataclass(frozen=True)
class RecordedRun:
    """A run's record, and the stores that hold its responses."""

    record: runs.Record
    # The first is the run's own store, and the others are those that it read with `--from`.
    stores: Sequence[Files]
    pack: packs.Pack | None = None

    @property
    def name(self) -> str:
        """What to call the run: its pack's file name, else its tag, else its id."""
        if self.pack:
            return Path(self.pack.file).name
        return self.record.get("tag") or self.id

    @property
    def id(self) -> str:
        return str(self.record["run"])

    @property
    def repeat(self) -> int:
        """The number that the run was given with `--repeat`, which is 1 by default."""
        return int(self.record.get("options", {}).get("repeat", 1))

    def rows(self) -> Iterator[tuple[str, bytes, Row]]:
        """Yield each row that the run used, after its folder and its encoded model and task."""
        return rows_of(self.record, self.stores, self._used())

    def placed_rows(self) -> Iterator[Placed]:
        """Yield the rows that the run used, in groups of one model and task."""
        return placed_rows(self.rows())

    def _used(self) -> runs.Used:
        return self.pack.used if self.pack else runs.used_by(self.stores[0], self.record)


@contextlib.contextmanager
def opened(store: str | None, name: str | None) -> Iterator[RecordedRun]:
    """Open the run that has this tag, id or receipt, or with no name the store's latest.

    The name may also be the path of a pack, which needs no store.
    """
    if name is not None and _is_pack_file(name):
        with packs.opened(name) as pack:
            yield RecordedRun(_checked_record(pack), [LocalFiles(pack.folder)], pack)
        return
    with contextlib.ExitStack() as stack:
        try:
            files = layout.open_existing_store(store_location(store))
            stack.enter_context(layout.in_use(files))
            record = _latest(files) if name is None else runs.find(files, name)
        except StoreError as error:
            if name and name.lower().endswith(".zip"):
                raise InputError(f"There is no pack at {name}. Check the path.") from error
            raise
        # A store or a pack that the run read with `--from` may have been removed since.
        sources = [at for at in record.get("sources", ()) if "://" in at or Path(at).exists()]
        yield RecordedRun(record, [files, *stack.enter_context(packs.stores_at(sources))])


def _is_pack_file(name: str) -> bool:
    """Tell a pack from a tag, which may well be the name of some other file too."""
    return Path(name).is_file() and (name.lower().endswith(".zip") or zipfile.is_zipfile(name))


def _checked_record(pack: packs.Pack) -> dict[str, Any]:
    try:
        msgspec.convert(pack.record, _DisplayedFields)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{pack.file} is not a sound pack: its record is damaged ({error}). Ask for another "
            "copy."
        ) from error
    # No pack that evalcache writes names files, and one that does must not get them read.
    return pack.record | {"score_files": []}


def _latest(files: Files) -> runs.Record:
    if records := runs.newest_first(files):
        return records[0]
    raise StoreError(
        f"No run is recorded in {files.location}. To record one, run: evalcache run -- COMMAND"
    )
