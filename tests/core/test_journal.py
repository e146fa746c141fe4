"""What a process notes is read back whole, whatever its names hold and wherever it was cut."""

import json
import random
from base64 import b64decode
from collections import Counter

import pytest

from evalcache.run import journal
from evalcache.run.report import build_report
from evalcache.store.layout import partition_folder

NAMES = ["plain", "lone \udc80 surrogate", 'a "quote"\nand [a line]', ""]


@pytest.mark.parametrize("seed", range(20))
def test_tallies_add_up_beside_lines_that_were_cut_short(scratch, seed):
    rng, lines, warnings = random.Random(seed), [], []
    counts, uses = Counter(), {}
    for _ in range(60):
        model, task, used = rng.choice(NAMES), rng.choice(NAMES), rng.randbytes(64)
        hits, tokens = rng.randrange(3), rng.choice([1, 2**70])
        tally = journal.tally_line(
            {"id": "m", "name": model}, task, {"hits": hits}, used, {"tokens": tokens}
        )
        event = journal.event_line({"warning": task})
        line = rng.choice([tally, event])
        if rng.random() < 0.3:
            line = line[: rng.randrange(len(line))]
        elif line is event:
            warnings.append({"warning": task})
        else:
            counts.update({(model, task, "hits"): hits, (model, task, "tokens"): tokens})
            uses[model, task] = uses.get((model, task), b"") + used
        lines.append(line)
    (path := scratch / "journal").write_bytes(b"".join(lines))

    read_counts, read_uses = Counter(), {}
    for event in (tallies := journal.read(path, "used")):
        subject = event["model"]["name"], event["task"]
        read_uses[subject] = read_uses.get(subject, b"") + b64decode(event["used"])
        read_counts.update(
            {(*subject, k): n for k, n in (event["counts"] | event["saved"]).items()}
        )
    assert (read_counts, list(read_uses.items())) == (counts, list(uses.items()))
    assert journal.read(path, "warning") == warnings
    assert len(journal.read(path)) == len(tallies) + len(warnings)


def test_a_line_is_plain_json_and_many_tallies_are_read_as_one(scratch):
    line = journal.tally_line({"id": "m"}, "t", {"hits": 1}, b"abc", {"seconds": 0.5})
    subject = {"model": {"id": "m"}, "task": "t", "folder": partition_folder("m", "t")}
    # The process that began the run may have an earlier release, which reads it so.
    one = {"counts": {"hits": 1}, "used": "YWJj", "saved": {"seconds": 0.5}}
    assert json.loads(line) == subject | one
    (path := scratch / "journal").write_bytes(line * 3)
    three = {"counts": {"hits": 3}, "used": "YWJj" * 3, "saved": {"seconds": 1.5}}
    assert journal.read(path) == [subject | three]


@pytest.mark.parametrize("task", ["t", "\ud800"])
def test_a_time_that_is_no_number_costs_no_count(scratch, task):
    times = (1.5, float("nan"), float("inf"))
    lines = [journal.tally_line({"id": "m"}, task, {"hits": 1}, b"", {"seconds": s}) for s in times]
    (path := scratch / "journal").write_bytes(b"".join(lines))
    report = build_report("r", journal.read(path))
    assert (report["hits"], report["saved"]["seconds"]) == (3, 1.5)


def test_a_damaged_byte_costs_only_its_line(scratch):
    lines = [journal.tally_line({"id": "m", "name": n}, "t", {}, b"", {}) for n in "@a"]
    (path := scratch / "journal").write_bytes(b"".join(lines).replace(b"@", b"\xff"))
    assert [event["model"]["name"] for event in journal.read(path)] == ["a"]
