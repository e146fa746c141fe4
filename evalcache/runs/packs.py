"""A pack: one run's record, rows and small files, in a zip that a stranger can check."""

import contextlib
import dataclasses
import itertools
import json
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from blake3 import blake3

from evalcache.errors import InputError, StoreError
from evalcache.identity.checkpoints import SMALL_FILE
from evalcache.owner.receipt import receipt_of
from evalcache.runs.rows import rows_of
from evalcache.store import layout, runs
from evalcache.store.export import whole_or_nothing
from evalcache.store.files import Files, LocalFiles
from evalcache.store.segment import build_segment, segmentfuls
from evalcache.store.upkeep import inspections

FORMAT = 1
LARGEST_PACK = 8 << 30
MOST_FILES = 100_000
_LARGEST_MEMBER = 1 << 30
_MANIFEST, _RECORD = "manifest.json", "record.json"
_MEMBER = re.compile(
    rf"{_RECORD}|{layout.PARTITION}/[0-9a-f]{{32}}\.parquet|{layout.SERVERS}/seen/[0-9a-f]{{32}}\.json|files/\d+/({SMALL_FILE.pattern})"
)
# Where the run's own files lay is no business of a reviewer's, and its messages may say.
_LEFT_OUT = (
    "sources", "checkpoints", "config", "explanations", "warnings", "errors", "score_files",
)  # fmt: skip


class _Checkpoint(msgspec.Struct):
    name: str
    ids: dict[str, str]


_Key = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
_Draw = Annotated[int, msgspec.Meta(ge=0, lt=10**18)]


class _Options(msgspec.Struct, frozen=True):
    repeat: Annotated[int, msgspec.Meta(ge=1, lt=10**9)] = 1
    routes: tuple[Annotated[str, msgspec.Meta(max_length=1024)], ...] = ()


class _Record(msgspec.Struct):
    """What a replay relies on."""

    receipt: str
    checkpoints: list[_Checkpoint]
    key_variables: list[str]
    moved_draws: dict[_Key, _Draw] = {}
    options: _Options = _Options()


class _Manifest(msgspec.Struct):
    evalcache_pack: int
    files: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Pack:
    file: str
    # Where it is unpacked. That is a store.
    folder: str
    record: runs.Record
    used: runs.Used

    @property
    def stand_ins(self) -> dict[str, dict[str, Any]]:
        return {
            each["name"]: {"ids": each["ids"], "folder": f"{self.folder}/files/{number}"}
            for number, each in enumerate(self.record["checkpoints"])
        }


def write(
    record: runs.Record, stores: Sequence[Files], path: Path, advance: Callable[[int], None]
) -> dict[str, Any]:
    """Returns what went in. The file appears whole or not at all."""
    if path.suffix.lower() != ".zip":
        raise InputError(f"Name a file that ends in .zip, not {path.name}.")
    if uncached := record.get("uncached_models"):
        raise InputError(
            f"Run {record['run']} cannot be replayed, because {uncached[0]} was not cached. Give "
            "its class a cache_key() method, or run it again with: --model-version NAME"
        )
    digests: dict[str, str] = {}
    checkpoints, unsteady = _steady_checkpoints(record)
    rows = 0
    with whole_or_nothing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:

        def add(name: str, data: bytes) -> None:
            digests[name] = blake3(data).hexdigest()
            archive.writestr(name, data, zipfile.ZIP_DEFLATED, compresslevel=1)

        found = rows_of(record, stores, runs.used_by(stores[0], record))
        for (folder, about), members in itertools.groupby(found, lambda each: each[:2]):
            for part in segmentfuls(row for _, _, row in members):
                data, rows = build_segment(part, about)[0], rows + len(part)
                add(f"{folder}/{blake3(data).hexdigest(16)}.parquet", data)
                advance(len(part))
        for number, checkpoint in enumerate(checkpoints):
            for name, (source, digest) in checkpoint.pop("files").items():
                add(f"files/{number}/{name}", _unchanged(source, digest))
        for name, note in record.get("servers", {}).items():
            add(f"{layout.SERVERS}/{name}.json", json.dumps(note).encode())
        public: runs.Record = (
            record | {name: [] for name in _LEFT_OUT} | {"config": None, "checkpoints": checkpoints}
        )
        add(_RECORD, json.dumps(public, indent=1).encode())
        archive.writestr(_MANIFEST, msgspec.json.encode(_Manifest(FORMAT, digests)))
    files = sum(name.startswith("files/") for name in digests)
    return {"file": str(path), "rows": rows, "small_files": files, "needs": unsteady}


def is_pack(location: str) -> bool:
    path = Path(location)
    return (
        "://" not in location
        and not path.is_dir()
        and (path.is_file() or path.suffix.lower() == ".zip")
    )


@contextlib.contextmanager
def opened(file: str) -> Iterator[Pack]:
    """Unpack into a scratch folder, and check all of it."""
    with tempfile.TemporaryDirectory(prefix="evalcache-", ignore_cleanup_errors=True) as folder:
        try:
            _unpack(file, Path(folder))
            record = runs.parse(Path(folder, _RECORD).read_bytes(), "Its record")
            msgspec.convert(record, _Record)
            used = _checked_rows(LocalFiles(folder), record["receipt"])
        except _UNSOUND as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise InputError(
                f"{file} is not a sound pack: {cause.partition('. To ')[0].rstrip('.')}. Nothing "
                "of it was used. Ask for another copy."
            ) from error
        yield Pack(file, folder, record, used)


@contextlib.contextmanager
def stores_at(locations: Sequence[str]) -> Iterator[list[Files]]:
    """Folders, S3 or packs, to read."""
    with contextlib.ExitStack() as stack:
        folders = [
            stack.enter_context(opened(at)).folder if is_pack(at) else at for at in locations
        ]
        yield [layout.open_existing_store(folder, "--from") for folder in folders]


_UNSOUND = (
    *(OSError, ValueError, LookupError, TypeError, EOFError, RuntimeError, MemoryError),
    *(zipfile.BadZipFile, zlib.error, msgspec.MsgspecError, StoreError),
)


def _unpack(file: str, folder: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        sizes = [member.file_size for member in members]
        if len(sizes) > MOST_FILES or sum(sizes) > LARGEST_PACK or max(sizes) > _LARGEST_MEMBER:
            raise ValueError(
                f"it is past the limit of {LARGEST_PACK >> 30} GiB and {MOST_FILES:,} files, "
                "or of 1 GiB for one"
            )
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            raise ValueError("it is compressed in another way than evalcache's")
        if _MANIFEST not in archive.namelist():
            raise ValueError(f"it has no {_MANIFEST}")
        with archive.open(_MANIFEST) as source:
            manifest = msgspec.json.decode(source.read(64 << 20), type=_Manifest)
        if manifest.evalcache_pack != FORMAT:
            raise ValueError(f"it has format {manifest.evalcache_pack}, so upgrade evalcache")
        if sorted(archive.namelist()) != sorted([_MANIFEST, *manifest.files]):
            raise ValueError("files were added to it or taken out")
        for name, digest in manifest.files.items():
            if not _MEMBER.fullmatch(name):
                raise ValueError(f"no pack holds a file called {name[:80]!r}")
            (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
            content = blake3()
            with archive.open(name) as source, target.open("xb") as output:
                while block := source.read(1 << 20):
                    content.update(block)
                    output.write(block)
            if content.hexdigest() != digest:
                raise ValueError(f"{name} was altered")


def _checked_rows(files: Files, receipt: str) -> runs.Used:
    used: runs.Used = {}
    size = 0
    for folder in layout.partition_folders(files):
        for found in inspections(files, folder):
            size += found.footer.size if found.footer else 0
            if size > 8 * LARGEST_PACK or (found.footer and found.footer.size > _LARGEST_MEMBER):
                raise ValueError("its rows are too large once they are decompressed")
            uses = [row.key + row.checksum if row.request else b"" for row in found]
            if found.is_damaged or not all(uses) or found.folder_of_its_rows != folder:
                raise ValueError("some of its rows fail their checksums")
            used.setdefault(folder, set()).update(uses)
    if receipt_of(used) != receipt:
        raise ValueError("its rows do not give its receipt")
    return used


def _steady_checkpoints(record: runs.Record) -> tuple[list[dict[str, Any]], list[str]]:
    """One for each name, and the names that stood for several checkpoints during the run."""
    merged: dict[str, dict[str, Any]] = {}
    unsteady = set()
    for each in record.get("checkpoints", ()):
        own = merged.setdefault(each["name"], {"name": each["name"], "ids": {}, "files": {}})
        if any(own["ids"].setdefault(part, found) != found for part, found in each["ids"].items()):
            unsteady.add(each["name"])
        own["files"] |= {
            n: (Path(each["folder"], n), d)
            for n, d in each["files"].items()
            if SMALL_FILE.fullmatch(n)
        }
    return [each for name, each in merged.items() if name not in unsteady], sorted(unsteady)


def _unchanged(path: Path, digest: str) -> bytes:
    with contextlib.suppress(OSError):
        if blake3(data := path.read_bytes()).hexdigest() == digest:
            return data
    raise InputError(
        f"A replay needs {path}, which has changed or gone. Put it back, and pack again."
    )
