"""The checkpoints that a run names: noted for a pack, or in a replay taken from one."""

import functools
import re
from pathlib import Path
from typing import Any

from evalcache.hooks.run import Run
from evalcache.identity import weights
from evalcache.identity.files import FileDigests
from evalcache.identity.secrets import without_credentials

# Configs, vocabularies and chat templates. Nothing that holds weights, or that Python could run.
SMALL_FILE = re.compile(
    r"(\w*config|tokenizer|vocab|special_tokens_map|added_tokens|chat_template|tekken|params)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|[\w.-]+\.tiktoken|(tokenizer|\w*piece[\w.]*)\.model"
)
LARGEST_SMALL_FILE = 128 << 20


def checkpoint_id(run: Run, name: str, **options: Any) -> str:
    """Identify what `from_pretrained(name)` would load."""
    part = f"{options.get('revision') or 'main'}/{options.get('subfolder') or ''}"
    if (packed := stand_in(run, name)) and part in packed["ids"]:
        run.note({"vouched": name})
        return str(packed["ids"][part])
    found, folder = weights.locate(name, digests_of(run), **options)
    note_use(run, name, folder / (options.get("subfolder") or ""), {part: found})
    return found


def is_checkpoint(run: Run, value: object) -> bool:
    packed = isinstance(value, str | Path) and stand_in(run, str(value))
    return (
        any("files:" in each for each in packed["ids"].values())
        if packed
        else weights.is_checkpoint(value)
    )


def stand_in(run: Run, name: str) -> dict[str, Any] | None:
    """What a pack says of a name: its `ids` and a `folder`. Files that are here count for more."""
    packed = run.stand_ins.get(name)
    return packed if packed and not Path(name).expanduser().exists() else None


def note_use(run: Run, name: str, folder: Path, ids: dict[str, str]) -> None:
    if without_credentials(name) != name:
        return
    # A Hub model's folder fills up as its parts are first loaded, so it is listed each time.
    listed = sorted(folder.iterdir()) if folder.is_dir() else []
    paths = [path for path in listed if SMALL_FILE.fullmatch(path.name)]
    small = (path for path in paths if path.is_file() and path.stat().st_size <= LARGEST_SMALL_FILE)
    files = {path.name: digests_of(run).of_path(path) for path in small}
    use = {"name": name, "ids": ids, "folder": str(folder.absolute()), "files": files}
    run.note({"checkpoint": use})


def digests_of(run: Run) -> FileDigests:
    return _digests_in(run.digests_folder, run.writes)


@functools.lru_cache(maxsize=16)
def _digests_in(folder: str, is_writable: bool) -> FileDigests:
    return FileDigests(Path(folder), writable=is_writable)
