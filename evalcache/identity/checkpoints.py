"""Identifies the checkpoints that a run loads, in a way that lets a pack replay without them.

A pack is one run in a zip file. A run notes each checkpoint's id and its small files, and these go
into its pack. A replay on a machine that lacks the checkpoint takes them from there.
"""

import functools
import re
from pathlib import Path
from typing import Any

from evalcache.hooks.run import Run
from evalcache.identity import weights
from evalcache.identity.files import FileDigests
from evalcache.identity.secrets import cleaned_options

# These are the files that a pack may hold: configs, vocabularies and chat templates. The pattern
# must match nothing that holds weights, or that Python could run.
SMALL_FILE = re.compile(
    r"(\w*config|tokenizer|vocab|special_tokens_map|added_tokens|chat_template|tekken|params)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|[\w.-]+\.tiktoken|(tokenizer|\w*piece[\w.]*)\.model"
)
LARGEST_SMALL_FILE = 128 << 20


def checkpoint_id(run: Run, name: str, **options: Any) -> str:
    """Return the id of what `from_pretrained(name, **options)` would load, and note its use.

    In a replay, the id may come from a pack. The run then notes that it did not see the weights.
    """
    subfolder = options.get("subfolder") or ""
    part = f"{options.get('revision') or 'main'}/{subfolder}"
    packed = stand_in(run, name)
    if packed and part in packed["ids"]:
        run.note({"vouched": name})
        return str(packed["ids"][part])
    checkpoint = weights.locate(name, file_digests_for(run), **options)
    note_use(run, name, checkpoint.path / subfolder, {part: checkpoint.id})
    return checkpoint.id


def is_checkpoint(run: Run, value: object) -> bool:
    """Return whether a value is the path of a checkpoint, here or where the run's pack was made."""
    if isinstance(value, str | Path) and (packed := stand_in(run, str(value))):
        return any("files:" in each for each in packed["ids"].values())
    return weights.is_checkpoint(value)


def stand_in(run: Run, name: str) -> dict[str, Any] | None:
    """Return what the run's packs hold for a checkpoint: its `ids`, and a `folder` of small files.

    Return None if they hold nothing, or if the name is a path that exists here.
    """
    packed = run.stand_ins.get(name)
    return packed if packed and not Path(name).expanduser().exists() else None


def note_use(run: Run, name: str, folder: Path, ids: dict[str, str]) -> None:
    """Record that the run used a checkpoint, with the digests of the small files in its folder.

    `ids` has the checkpoint's id under "REVISION/SUBFOLDER".
    """
    if cleaned_options(name) != name:  # The record would give the credential away.
        return
    # A Hub model's folder fills up as its parts are first loaded, so it is listed each time.
    listed = sorted(folder.iterdir()) if folder.is_dir() else []
    paths = [path for path in listed if SMALL_FILE.fullmatch(path.name)]
    small = (path for path in paths if path.is_file() and path.stat().st_size <= LARGEST_SMALL_FILE)
    files = {path.name: file_digests_for(run).of_path(path) for path in small}
    use = {"name": name, "ids": ids, "folder": str(folder.absolute()), "files": files}
    run.note({"checkpoint": use})


def file_digests_for(run: Run) -> FileDigests:
    """Return the cache of file digests that this run uses."""
    return _digests_in(run.digests_folder, run.writes)


@functools.lru_cache(maxsize=16)
def _digests_in(folder: str, is_writable: bool) -> FileDigests:
    return FileDigests(Path(folder), writable=is_writable)
