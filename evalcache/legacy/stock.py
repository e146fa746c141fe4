"""Finds and reads the files of lighteval's own ("stock") cache, without importing lighteval.

They lie at <model>/<model hash>/<task>/<task hash>/<METHOD>.parquet. Each row has a `sample_id`,
which is a doc's row number, and a `sample`, which is the response.
"""

import dataclasses
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from evalcache.errors import EvalcacheError

DEFAULT_ROOT = "~/.cache/huggingface/lighteval"
# What `repair` appends to the name of a backup, and of a newer file that an undo has moved aside.
# Stock lighteval scans for *.parquet, so it never sees either.
BACKUP, KEPT = ".evalcache-backup-", ".evalcache-kept-"
RESPONSE_FIELDS = frozenset({
    "argmax_logits_eq_gold", "input", "input_tokens", "logits", "logprobs", "output_tokens",
    "padded_tokens_count", "reasonings", "text", "text_post_processed", "truncated_tokens_count",
    "unconditioned_logprobs",
})  # fmt: skip

_NAME = re.compile(r"(GENERATIVE|LOGPROBS|PERPLEXITY)\.parquet(\.evalcache-(backup|kept)-[\w-]+)?")
_HASH = re.compile("[0-9a-f]{16}")
_BATCH_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class CacheFile:
    """A cache file, and what its path says about it."""

    path: Path
    # Empty if the path does not show it.
    model_hash: str
    # As "name|shots".
    task: str
    # None if lighteval 0.11 wrote the file.
    task_hash: str | None
    # "GENERATIVE", "LOGPROBS" or "PERPLEXITY".
    method: str
    is_backup: bool


def resolve(given: str | None) -> Path:
    """Return the absolute form of the user's PATH, or the default. Raises if nothing is there."""
    path = Path(given or DEFAULT_ROOT).expanduser().absolute()
    if not (path.exists() or (_NAME.fullmatch(path.name) and find_files(path, backups=True))):
        raise EvalcacheError(f"There is nothing at {path}. Name a cache folder or file.")
    return path


def walk(root: Path) -> Iterator[Path]:
    """Yield every file below `root`. Follow links, as lighteval does, but enter no folder twice."""
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        folders[:] = [] if real in seen else sorted(folders)
        if real not in seen:
            yield from (Path(folder, name) for name in sorted(names))
        seen.add(real)


def find_files(root: Path, *, backups: bool = False) -> list[CacheFile]:
    """Return the cache files at or below `root`, and with `backups` also those of `repair`.

    `root` may name a file that `repair` has set aside, of which only the backups exist.
    """
    paths = walk(root) if root.is_dir() else sorted(root.parent.glob(f"{glob.escape(root.name)}*"))
    found = (_parse(path, match) for path in paths if (match := _NAME.fullmatch(path.name)))
    return [file for file in found if backups or not file.is_backup]


def _parse(path: Path, name: re.Match[str]) -> CacheFile:
    model_hash, task, task_hash = "", path.parent.parent.name, path.parent.name
    for *above, last in (path.parent.parts, path.resolve().parent.parts):
        # A task's name may hold slashes, so go up as far as the model's hash.
        depths = (n for n in range(2, len(above)) if _HASH.fullmatch(above[-n]))
        if ".." not in above and (depth := next(depths, None)):
            model_hash, task, task_hash = above[-depth], "/".join(above[1 - depth :]), last
            break
    # 0.11 names a task `suite|task|shots`, and hashes it in a way that later versions cannot.
    if task.count("|") == 2:
        return CacheFile(path, model_hash, task.partition("|")[2], None, name[1], bool(name[2]))
    return CacheFile(path, model_hash, task, task_hash, name[1], bool(name[2]))


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a parquet file's rows. Raises one of `segment.UNPARSED` if it cannot be read."""
    with path.open("rb") as file:
        for batch in pq.ParquetFile(file, pre_buffer=False).iter_batches(_BATCH_ROWS):
            yield from batch.to_pylist()


def defect(row: dict[str, Any]) -> str | None:
    """Return "malformed" or "failed" for a bad row, and None for one that holds an answer."""
    sample = row.get("sample")
    if not (isinstance(row.get("sample_id"), str) and isinstance(sample, dict)):
        return "malformed"
    lacks_fields = sample.get("text") is None or sample.get("logprobs") is None
    if lacks_fields or not RESPONSE_FIELDS.issuperset(sample):
        return "malformed"
    return "failed" if is_failure(sample) else None


def is_failure(sample: dict[str, Any]) -> bool:
    """Return whether a response is what lighteval stores for a failed API call."""
    text = sample["text"]
    # Only API backends record a list of messages, and "" is what they give when retries run out.
    from_api = isinstance(sample.get("input"), list)
    return isinstance(text, list) and (None in text or (from_api and text == [""]))


def is_dropped(sample: dict[str, Any], method: str) -> bool:
    """Return whether stock lighteval leaves this response out, and shifts the later ones up.

    It guesses a response's method from its content, and drops the response if it guesses wrong.
    """
    if sample["logprobs"]:
        return method != "LOGPROBS"
    if sample["text"]:
        return method != "GENERATIVE"
    return True
