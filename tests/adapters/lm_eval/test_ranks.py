"""lm-eval on several ranks, and how they share out the misses."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evalcache.adapters.client.ranks import GatheringRanks
from evalcache.adapters.client.shards import Shards
from tests.adapters.lm_eval import ranks_script
from tests.adapters.lm_eval.ranks_script import QUESTIONS, responses
from tests.support.commands import torchrun


def test_two_ranks_get_what_one_gets_and_resume_each_other(tiny_checkpoint):
    expected = responses(tiny_checkpoint, QUESTIONS, off=True)
    responses(tiny_checkpoint, QUESTIONS[:4], store="half")
    responses(tiny_checkpoint, QUESTIONS[:-1], store="nearly")

    report = torchrun(ranks_script.__file__, tiny_checkpoint)

    found = json.loads(Path("ranks.json").read_text())
    assert len(set(found.pop("sampled"))) == 6
    assert found == {
        **dict.fromkeys(["cold", "warm", "half warm", "one miss"], expected),
        "error": "ReplayMissError",
    }
    # Five requests for a question: 7 + 3 + 1 new ones, and six samples. Padding is not counted.
    assert (report["stored"], report["hits"]) == (55 + 6, 85)
    assert not Path("unseen/format-1/responses").exists()
    assert responses(tiny_checkpoint, QUESTIONS, store="cold", replay=True) == expected


def test_ranks_that_have_only_a_gather_split_a_chunk_evenly_and_join_it():
    # The last two run one model between them.
    shard_of_rank, meeting, slots = [0, 1, 1], threading.Barrier(3, timeout=10), [None] * 3

    def work(rank):
        def gather(value, dst):
            slots[rank] = value
            meeting.wait()
            gathered = list(slots) if dst == rank else None
            meeting.wait()
            return gathered

        ranks = GatheringRanks(rank, 3, gather)
        shards = Shards(ranks, shard_of_rank[rank])
        share = shards.share([10, 11, 12])
        joined = shards.join([10, 11, 12], lambda: [-number for number in share])
        return share, joined, ranks.lead(lambda: rank), shards.pool([shard_of_rank[rank]], str)

    with ThreadPoolExecutor(3) as pool:
        shares, joined, led, pooled = zip(*pool.map(work, range(3)), strict=True)
    assert shares == ([10, 11], [12, 12], [12, 12])
    assert (joined, led) == (([-10, -11, -12],) * 3, (0, 0, 0))
    assert pooled == ([0, "1"], ["0", 1], ["0", 1])
