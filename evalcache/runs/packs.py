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

from evalcache.atomic import whole_or_nothing
from evalcache.errors import InputError, StoreError
from evalcache.hooks import credentials
from evalcache.hooks.allowed_hosts import host_and_port, is_among
from evalcache.identity.checkpoints import SMALL_FILE
from evalcache.identity.readable import readable_request
from evalcache.ignoring import IgnoreRules, checked_fields, checked_patterns
from evalcache.owner.receipt import receipt_of
from evalcache.runs.rows import rows_of
from evalcache.store import failures, layout, runs
from evalcache.store.files import Files, LocalFiles
from evalcache.store.histories import Shortener
from evalcache.store.inspection import inspections
from evalcache.store.rows import Row
from evalcache.store.segment import build_segment, segmentfuls
from evalcache.terminal import plural

FORMAT = 1
LARGEST_PACK = 8 << 30
MOST_FILES = 100_000
_LARGEST_MEMBER = 1 << 30
# JSON takes up to thirty times its size in memory.
LARGEST_RECORD = 8 << 20
_MANIFEST, _RECORD = "manifest.json", "record.json"
_MEMBER = re.compile(
    rf"{_RECORD}|{failures.IN_PACK}|{layout.PARTITION}/[0-9a-f]{{32}}\.parquet|{layout.SERVERS}/seen/[0-9a-f]{{32}}\.json|files/\d+/({SMALL_FILE.pattern})"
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


class _Ignored(msgspec.Struct, frozen=True):
    text: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()


_Variable = Annotated[str, msgspec.Meta(pattern=r"\A\w{1,200}\Z")]
_Placeholder = Annotated[str, msgspec.Meta(pattern=rf"\A{credentials.PLACEHOLDER.pattern}\Z")]


class _Record(msgspec.Struct):
    """What a replay relies on."""

    receipt: str
    checkpoints: list[_Checkpoint]
    key_variables: list[str]
    moved_draws: dict[_Key, _Draw] = {}
    options: _Options = _Options()
    ignored: _Ignored = _Ignored()
    masked_variables: dict[_Variable, _Placeholder] = {}


class _Manifest(msgspec.Struct):
    evalcache_pack: int
    files: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Pack:
    """A pack that has been unpacked and checked."""

    file: str
    # Where it is unpacked. That is a store.
    folder: str
    record: runs.Record
    used: runs.Used

    @property
    def ignore_rules(self) -> IgnoreRules:
        """The rules that its run's keys were made with."""
        ignored, where = self.record.get("ignored", {}), f"In {self.file}, the rule"
        texts, fields = ignored.get("text", ()), ignored.get("fields", ())
        return IgnoreRules(checked_patterns(texts, where), checked_fields(fields, where))

    @property
    def stand_ins(self) -> dict[str, dict[str, Any]]:
        """By each checkpoint's name, its ids and the folder of its small files."""
        return {
            each["name"]: {"ids": each["ids"], "folder": f"{self.folder}/files/{number}"}
            for number, each in enumerate(self.record["checkpoints"])
        }


def write(
    record: runs.Record, stores: Sequence[Files], path: Path, advance: Callable[[int], None]
) -> dict[str, Any]:
    """Write a run's pack, whole or not at all, and return what went in."""
    if path.suffix.lower() != ".zip":
        raise InputError(f"Name a file that ends in .zip, not {path.name}.")
    used = runs.used_by(stores[0], record)
    failed = failures.read(stores[0], failures.path_of(record["run"]))
    if obstacle := _obstacle_to_replay(record, receipt_of(used, failed)):
        raise InputError(f"Run {record['run']} cannot be replayed, because {obstacle}")
    digests: dict[str, str] = {}
    checkpoints, unsteady = _steady_checkpoints(record)
    rows = 0
    with whole_or_nothing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:

        def add(name: str, data: bytes) -> None:
            if len(data) > _limit_of(name):
                raise InputError(
                    f"The run's {name} is past a pack's limit of {_limit_of(name) >> 20} MiB."
                )
            _require_no_credential(data, name)
            digests[name] = blake3(data).hexdigest()
            archive.writestr(name, data, zipfile.ZIP_DEFLATED, compresslevel=1)

        found = rows_of(record, stores, used)
        for (folder, about), members in itertools.groupby(found, lambda each: each[:2]):
            _require_no_credential(about, "the settings of a model")
            checked = (_fit_to_share(row) for _, _, row in members)
            for part in segmentfuls(map(Shortener().shortened, checked)):
                data, rows = build_segment(part, about)[0], rows + len(part)
                add(f"{folder}/{blake3(data).hexdigest(16)}.parquet", data)
                advance(len(part))
        if failed:
            add(failures.IN_PACK, failures.encode(failed))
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


def _obstacle_to_replay(record: runs.Record, receipt: str | None) -> str | None:
    """Return why a run's pack would not give its result again, and what to do about that."""
    again = "Run its command again, and pack the new run."
    if uncached := record.get("uncached_models"):
        return (
            f"{uncached[0]} was not cached. Give its class a cache_key() method, or run it again "
            "with: --model-version NAME"
        )
    allowed = record.get("options", {}).get("allow", ())
    for url in record.get("uncached_model_calls", ()):
        host, port = host_and_port(url)
        if not is_among(allowed, host, port):
            return (
                f"its calls to {url} were not cached. If they call a model, name their path under "
                f"`routes` in the config. If not, run it again with: "
                f"--allow {url.partition('/')[0]}"
            )
    if not record.get("receipt"):
        return f"it has no receipt: it was stopped, or it got no answer. {again}"
    # Release 0.1 did not record what a failed call gave.
    if unanswered := record.get("unanswered", record["failed"]):
        return f"{plural(unanswered, 'request')} got no reply that could be kept. {again}"
    if receipt != record["receipt"]:
        return f"the record of its failed calls is lost. {again}"
    return None


def _fit_to_share(row: Row) -> Row:
    """Check a row once more, as it may be from before its credential was known."""
    row = row._replace(request=readable_request(row.request))
    _require_no_credential(row.request + row.payload + row.origin, f"the row {row.key.hex()[:12]}")
    return row


def _require_no_credential(data: bytes, where: str) -> None:
    if credentials.occur_in(data):
        variables = credentials.known().variable_by_value.items()
        names = [
            name for value, name in variables if name and value.encode(errors="replace") in data
        ]
        raise InputError(
            f"The pack would hold {'the value of ' + names[0] if names else 'a credential'}, in "
            f"{where}, so it was not written. Remove such rows with `evalcache rm --key`, and run "
            "the command again with that credential in its environment, so that it is masked."
        )


def _limit_of(member: str) -> int:
    if member == failures.IN_PACK:
        return failures.LARGEST_FILE
    is_parsed_whole = member == _RECORD or member.startswith(layout.SERVERS)
    return LARGEST_RECORD if is_parsed_whole else _LARGEST_MEMBER


def is_pack(location: str) -> bool:
    """Return whether a store's location names a pack, and not a folder or a bucket."""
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
    """Open folders, buckets or packs for reading."""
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
            if archive.getinfo(name).file_size > _limit_of(name):
                raise ValueError(f"its {name} is past the limit of {_limit_of(name) >> 20} MiB")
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
    if receipt_of(used, failures.read(files, failures.IN_PACK)) != receipt:
        raise ValueError("its rows do not give its receipt")
    return used


def _steady_checkpoints(record: runs.Record) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a checkpoint for each name, and the names that stood for several in the run."""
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
