"""What a process notes is read back whole, whatever its names hold and wherever it was cut."""

import random
from collections import Counter

import pytest

from evalcache.run import journal

NAMES = ["plain", "lone \udc80 surrogate", 'a "quote"\nand [a line]', ""]


@pytest.mark.parametrize("seed", range(20))
def test_tallies_add_up_beside_lines_that_were_cut_short(scratch, seed):
    rng, lines, warnings = random.Random(seed), [], []
    counts, uses = Counter(), {}
    for _ in range(60):
        model, task, used = rng.choice(NAMES), rng.choice(NAMES), rng.randbytes(64)
        hits, tokens = rng.randrange(3), rng.choice([1, 2**70])
        tally = journal.tally_line({"id": model}, task, {"hits": hits}, used, {"tokens": tokens})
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

    sums = {(e["model"]["id"], e["task"]): e for e in journal.read(path, "used")}
    assert [(subject, e["used"]) for subject, e in sums.items()] == list(uses.items())
    for (model, task, name), total in counts.items():
        assert (sums[model, task]["counts"] | sums[model, task]["saved"])[name] == total
    assert journal.read(path, "warning") == warnings
    assert len(journal.read(path)) == len(sums) + len(warnings)
