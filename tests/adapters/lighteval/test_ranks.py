"""lighteval on several ranks, under torchrun."""

import json
from pathlib import Path

from tests.adapters.lighteval import ranks_script
from tests.adapters.lighteval.ranks_script import QUESTIONS, responses
from tests.support.commands import torchrun


def test_two_ranks_get_what_one_gets(tiny_checkpoint):
    expected = responses(tiny_checkpoint, QUESTIONS, off=True)
    responses(tiny_checkpoint, QUESTIONS[:4], store="half")
    responses(tiny_checkpoint, QUESTIONS[1:], store="nearly")

    report = torchrun(ranks_script.__file__, tiny_checkpoint)

    for rank in "01":
        assert json.loads(Path(f"rank-{rank}.json").read_text()) == {
            **dict.fromkeys(["cold", "warm", "half warm", "one miss"], expected),
            "error on rank 0": "ReplayMissError",
            "different data": "EvalcacheError",
        }
    # Counted once, not once for each rank: two methods, and 7 + 3 + 1 new questions.
    assert (report["stored"], report["hits"]) == (22, 34)
    assert not Path("unseen/format-1/responses").exists()
    assert responses(tiny_checkpoint, QUESTIONS, store="cold", replay=True) == expected
