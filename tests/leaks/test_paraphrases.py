"""`--paraphrase` with the real embedding model. `make bench ONLY=paraphrase` gives its accuracy."""

import json
import random
from importlib.util import find_spec

import pytest

from evalcache.cli.leaks import DEFAULT_MODEL
from tests.support.commands import shared
from tests.support.corpora import found, leaks, write_rows
from tests.support.stores import command

pytestmark = pytest.mark.skipif(
    not find_spec("sentence_transformers"), reason="needs the extra `semantic`"
)

ITEMS = [
    "A farmer has 17 sheep and buys 26 more at the market. How many sheep does he own now?",
    "Which planet in our solar system has the largest number of moons?",
    "Explain why the sky looks blue during the day but red at sunset.",
    "Mia bakes 45 muffins and sells 18 of them before noon. How many muffins are left?",
]
REWORDED = [
    "After purchasing 26 additional sheep at the market, how many does a farmer with 17 have?",
    "In the solar system, what planet is orbited by the most moons?",
    "Why is the daytime sky blue, and why does it turn red when the sun sets?",
]
SAME_TOPIC = [
    "A baker makes 120 rolls and packs them in bags of 8. How many bags does she fill?",
    "Tom has 9 cows and each gives 14 litres of milk. How much milk does he get?",
    "How far is Neptune from the Sun?",
]
FILLER = (
    "The committee met on Tuesday to discuss the budget. Several members asked for more time. "
    "Parking near the station will be closed in March. The library extends its opening hours. "
) * 3


def test_rewordings_are_found_in_rows_chats_and_documents_and_a_shared_topic_is_not():
    chat = [{"role": "user", "content": REWORDED[1]}, {"role": "assistant", "content": "Saturn."}]
    train = [*SAME_TOPIC, REWORDED[0], {"messages": chat}, f"{FILLER}\n{REWORDED[2]}\n{FILLER}"]
    train.append({"prompt": REWORDED[0], "response": "43"})
    report = leaks(train, ITEMS, "--paraphrase", "--write-clean", "clean.jsonl", status=0)
    assert found(report) == [("paraphrase", item, item + 3) for item in range(3)]
    assert report["clean"]["rows"] == 3


def test_the_model_can_be_a_folder():
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(DEFAULT_MODEL).save("model")
    report = leaks(REWORDED[:1] * 2, ITEMS, "--paraphrase", "model", "--fail-on", "paraphrase")
    assert found(report) == [("paraphrase", 0, 0)]
    sides = ["--train", "train.jsonl", "--eval", "eval.jsonl"]
    status, output = command("leaks", *sides, "--paraphrase-model", "./no/such/folder")
    assert (status, "Cannot load" in output) == (2, True)


def test_a_sample_of_the_public_rephrasings():
    def read(name):
        return list(map(json.loads, shared(f"data/paraphrase/{name}").read_bytes().splitlines()))

    truth = json.loads(shared("data/paraphrase/truth.json").read_text())["leaked"]
    evals = random.Random(0).sample(read("eval.jsonl"), 100)
    leaked = {row["id"] for row in evals} & truth.keys()
    wanted, rows = {truth[name] for name in leaked}, read("train.jsonl")
    train = [row for number, row in enumerate(rows) if row["id"] in wanted or number % 20 == 0]
    report = leaks(
        write_rows("t.jsonl", train), evals, "--paraphrase", "--fail-on", "none", status=0
    )
    flagged = {f["eval_id"] for f in report["findings"] if f["kind"] != "duplicate"}
    assert 2 * len(flagged & leaked) / (len(flagged) + len(leaked)) > 0.9
