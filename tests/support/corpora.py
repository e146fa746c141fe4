"""Made-up training and eval data."""

import json
import random
import string
from pathlib import Path

import numpy as np

from tests.support.stores import as_json

_rng = random.Random(0)
WORDS = sorted(
    {"".join(_rng.choices(string.ascii_lowercase, k=_rng.randint(2, 9))) for _ in range(20_000)}
)


def sentences(count, seed=0, words=20):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=words)).capitalize() + "." for _ in range(count)]


def write_rows(path, rows):
    lines = (json.dumps(row if isinstance(row, dict) else {"text": row}) + "\n" for row in rows)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(lines))
    return path


def token_documents(count, seed=0, longest=60):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, 1024, size) for size in rng.integers(20, longest, count)]


def write_shards(stem, documents, shards=1, bos=1):
    """The cuts between shards fall inside documents."""
    tokens = np.concatenate([part for document in documents for part in ([bos], document)])
    for number, part in enumerate(np.array_split(tokens, shards)):
        header = np.zeros(256, "<i4")
        header[:3] = 20240520, 1, len(part)
        Path(f"{stem}_{number:06}.bin").write_bytes(header.tobytes() + part.astype("<u2").tobytes())


def leaks(train, evals, *options, status=1):
    """Rows are written to JSONL. Text is taken as a path."""
    paths = [
        side if isinstance(side, str | Path) else write_rows(f"{name}.jsonl", side)
        for name, side in (("train", train), ("eval", evals))
    ]
    return as_json("leaks", "--train", paths[0], "--eval", paths[1], *options, status=status)


def found(report):
    return [(f["kind"], f.get("eval_id"), f.get("train_row")) for f in report["findings"]]
