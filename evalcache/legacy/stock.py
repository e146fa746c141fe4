"""Finds and reads stock cache files. This needs no harness.

They lie at <model>/<model hash>/<task>/<task hash>/<METHOD>.parquet.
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
# Stock lighteval scans for *.parquet, so it never sees these.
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
    path: Path
    model_hash: str
    task: str
    task_hash: str | None
    method: str
    is_backup: bool


def resolve(given: str | None) -> Path:
    path = Path(given or DEFAULT_ROOT).expanduser().absolute()
    if not (path.exists() or (_NAME.fullmatch(path.name) and find_files(path, backups=True))):
        raise EvalcacheError(f"There is nothing at {path}. Name a cache folder or file.")
    return path


def walk(root: Path) -> Iterator[Path]:
    """Through links too, as lighteval reads through them, but no folder twice."""
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        folders[:] = [] if real in seen else sorted(folders)
        if real not in seen:
            yield from (Path(folder, name) for name in sorted(names))
        seen.add(real)


def find_files(root: Path, *, backups: bool = False) -> list[CacheFile]:
    """`root` may be a file that repair has set aside, and then only its backups are there."""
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
    """Raises one of `segment.UNPARSED` if the file cannot be read."""
    with path.open("rb") as file:
        for batch in pq.ParquetFile(file, pre_buffer=False).iter_batches(_BATCH_ROWS):
            yield from batch.to_pylist()


def defect(row: dict[str, Any]) -> str | None:
    """`malformed`, `failed`, or None for a row that holds an answer."""
    sample = row.get("sample")
    if not (isinstance(row.get("sample_id"), str) and isinstance(sample, dict)):
        return "malformed"
    if not RESPONSE_FIELDS.issuperset(sample) or None in (
        sample.get("text"),
        sample.get("logprobs"),
    ):
        return "malformed"
    return "failed" if is_failure(sample) else None


def is_failure(sample: dict[str, Any]) -> bool:
    text = sample["text"]
    # Only API backends record a list of messages, and "" is what they give when retries run out.
    from_api = isinstance(sample.get("input"), list)
    return isinstance(text, list) and (None in text or (from_api and text == [""]))


def is_dropped(sample: dict[str, Any], method: str) -> bool:
    """Whether stock lighteval leaves this response out, and shifts the later ones up."""
    guessed = "LOGPROBS" if sample["logprobs"] else "GENERATIVE" if sample["text"] else None
    return guessed != method
