"""An item is all of its text that is particular to it, whatever its file calls the fields."""

import csv
import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.leaks.layouts import LAYOUTS, STEMS, exam, random_samples, with_edits
from tests.support.corpora import found, leaks, sentences, write_rows
from tests.support.stores import command

SAMPLES, OTHER_SAMPLES = random_samples(100), random_samples(200, seed=1)
ITEMS, OTHERS = sentences(30), sentences(100, seed=1)


def counts(train, evals, *options):
    return leaks(train, evals, "--fail-on", "none", *options, status=0)["evals"][0]


def copies(train, evals):
    kinds = counts(train, evals)["kinds"]
    return kinds.get("exact", 0) + kinds.get("contained", 0)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_copy_blocks_edits_are_found_and_other_items_pass(name):
    rows, renderings = zip(*map(LAYOUTS[name], SAMPLES), strict=True)
    for train in [rows, *zip(*renderings, strict=True)]:
        assert copies(train, rows) == len(rows)
    rng = random.Random(0)
    edited = [LAYOUTS[name](with_edits(sample, rng))[1][0] for sample in SAMPLES]
    assert counts(edited, rows)["leaked"] >= 0.9 * len(rows)
    others = [each for row, texts in map(LAYOUTS[name], OTHER_SAMPLES) for each in (row, *texts)]
    assert counts(others, rows)["kinds"] == {}


def test_a_stem_is_stock_even_where_only_one_item_has_it():
    stems = [*STEMS[:29], "Which one of the following would the retired ferry pilot dispute?"]
    evals = [{"context": a, "question": b} for a, b in zip(ITEMS, stems, strict=True)]
    train = [{"context": a, "question": b} for a, b in zip(OTHERS, stems, strict=False)]
    report = leaks([*train, ITEMS[3]], evals, "--write-clean", "clean.jsonl")
    assert found(report) == [("exact", 3, 30)]
    assert report["clean"]["removed"] == 1


def test_a_stem_that_rows_share_gives_way_to_a_field_of_any_name():
    evals = [{"prompt": STEMS[n % 3], "zeile": item} for n, item in enumerate(ITEMS)]
    assert found(leaks([*STEMS, f"So {ITEMS[2]}"], evals)) == [("contained", 2, len(STEMS))]


def test_a_long_question_with_several_samples_is_still_the_item():
    evals = [{"prompt": ITEMS[n // 5], "generated": OTHERS[n]} for n in range(50)]
    assert copies([ITEMS[1]], evals) == 5


def test_a_short_question_needs_its_own_options_close_by():
    evals = [{"question": s.short, "choices": s.words} for s in SAMPLES]
    first, second = SAMPLES[:2]
    scattered = f" {' '.join(OTHERS[:9])} ".join([first.short, *first.words])
    assert found(leaks([exam(first.short, second.words), scattered], evals, status=0)) == []


def test_short_pieces_are_found_wherever_they_stand_in_a_document():
    evals = [{"question": s.short, "choices": s.words} for s in SAMPLES]
    train = [f"{'filler ' * n}{exam(SAMPLES[0].short, SAMPLES[0].words)}" for n in range(300)]
    assert leaks(train, evals)["findings"][0]["train_rows"] == 300


def test_a_passage_without_its_question_only_warns():
    evals = [{"passage": s.solution, "question": s.problem} for s in SAMPLES]
    report = leaks([SAMPLES[0].solution, SAMPLES[1].problem], evals)
    assert [(f["kind"], f["eval_id"], f["blocking"]) for f in report["findings"]] == [
        ("near", 0, False),
        ("exact", 1, True),
    ]


@pytest.mark.parametrize("name", ["answer", "canonical_solution", "weg"])
def test_a_long_answer_without_its_question_warns(name):
    evals = [{"frage": s.problem, name: s.solution, "final": s.words[0]} for s in SAMPLES]
    train = [
        f"So {SAMPLES[0].solution}",
        SAMPLES[1].words[0],
        SAMPLES[2].solution,
        SAMPLES[2].problem,
    ]
    assert found(leaks(train[:2], evals, status=0)) == [("answer", 0, 0)]
    assert found(leaks(train, evals)) == [("answer", 0, 0), ("exact", 2, 3)]
    assert not leaks(train[:1], evals, "--fail-on", "answer")["passed"]


def test_each_run_says_how_many_items_were_too_short():
    evals = [*ITEMS, "Who wrote this book?", "A.", ""]
    train = [*OTHERS, "A.", "Tell me: who wrote this book?"]
    each = counts(train, evals)
    assert (each["too_short"], each["unchecked"], each["leaked"]) == (3, 2, 0)
    sides = ["leaks", "--train", "train.jsonl", "--eval"]
    assert "longer text: 3, and 2 of them not at all" in command(*sides, "eval.jsonl")[1]
    assert "longer text: 0\n" in command(*sides, write_rows("long.jsonl", ITEMS))[1]
    status, output = command(*sides, write_rows("stubs.jsonl", ["A.", "Yes"]))
    assert (status, "nothing could be checked" in output) == (2, True)


def test_a_training_rows_label_is_not_its_text():
    train = [{"text": text, "category": "pending_transfer"} for text in OTHERS]
    assert found(leaks(train, [*ITEMS, "Pending transfer?"], status=0)) == []


@pytest.mark.parametrize("first", [("What is 4 + 3", "7", "input", "", "9"), ("DNA", *"wxyz")])
def test_a_table_without_a_header_loses_no_row(first):
    rows = [(*first, "A"), *((s.short, *s.words, "ABCD"[s.number % 4]) for s in SAMPLES)]
    with Path("mmlu.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    train = [exam(row[0], list(filter(None, row[1:5]))) for row in rows]
    assert found(leaks(train, "mmlu.csv")) == [("contained", n, n) for n in range(101)]
    assert copies("mmlu.csv", "mmlu.csv") == 101


def test_questions_under_a_passage_are_items_with_their_own_ids():
    def paragraph(context, numbers):
        qas = [{"question": SAMPLES[n].short, "id": f"q{n}", "answers": []} for n in numbers]
        return {"context": context, "qas": qas}

    paragraphs = [paragraph(ITEMS[n], range(5 * n, 5 * n + 5)) for n in range(20)]
    data = [{"title": "One", "paragraphs": paragraphs[:9]}, {"paragraphs": paragraphs[9:]}]
    Path("dev.json").write_text(json.dumps({"version": "2", "data": data}))
    report = leaks([OTHERS[0], f"{ITEMS[1]} Q: {SAMPLES[6].short}"], "dev.json")
    expected = [("contained" if n == 6 else "near", f"q{n}", 1) for n in range(5, 10)]
    assert (report["evals"][0]["items"], found(report)) == (100, expected)
    assert copies("dev.json", "dev.json") == 100


def test_lists_beside_a_list_of_questions_are_spread_with_it():
    evals = [
        {"article": text, "questions": [a.short, b.short], "options": [a.words, b.words]}
        for text, a, b in zip(ITEMS, SAMPLES[::2], SAMPLES[1::2], strict=False)
    ]
    assert found(leaks([exam(SAMPLES[3].short, SAMPLES[3].words)], evals)) == [("contained", 3, 0)]


def test_examples_beside_a_question_are_not_the_items():
    evals = [
        {"prompt": item, "shots": [{"question": text} for text in OTHERS[3 * n : 3 * n + 3]]}
        for n, item in enumerate(ITEMS)
    ]
    assert copies(ITEMS, evals) == 30
    assert copies(OTHERS, evals) == 0


def test_the_worked_examples_of_a_problem_are_its_own():
    evals = [
        f"{item}\nOutput: 1\n\nInput: {OTHERS[n]}\nOutput: {n}" for n, item in enumerate(ITEMS)
    ]
    assert [text[:20] for text in ITEMS] == [
        f["eval_text"][:20] for f in leaks(evals, evals)["findings"]
    ]


def test_an_item_without_a_question_is_its_options():
    evals = [{"question": s.short * bool(s.number), "choices": s.phrases} for s in SAMPLES]
    assert found(leaks([exam("", SAMPLES[0].phrases)], evals)) == [("contained", 0, 0)]


def test_the_examples_in_a_chat_are_not_its_question():
    def chat(number):
        said = [OTHERS[2 * number], "4", OTHERS[2 * number + 1], "5", ITEMS[number]]
        roles = ["user", "assistant"] * 3
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, said, strict=False)]}

    assert found(leaks([OTHERS[0], ITEMS[1]], list(map(chat, range(30))))) == [("exact", 1, 1)]


def test_an_instruction_that_the_whole_set_has_may_be_missing():
    evals = [f"{OTHERS[0]}\n{item}\nPut the result in a box." for item in ITEMS]
    train = [OTHERS[0], f"So {ITEMS[1]}", evals[2]]
    assert found(leaks(train, evals)) == [("contained", 1, 1), ("exact", 2, 2)]


TEXTS = st.sampled_from(
    ["", "?", "A.", "7", "-7", "\u8a9e" * 9, *ITEMS[:3], *SAMPLES[0][1:4], STEMS[0]]
)
NAMES = st.sampled_from(["question", "questions", "context", "choices", "answer", "a1", "a2", "x"])
VALUES = st.recursive(
    TEXTS | st.none() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.dictionaries(NAMES, VALUES, min_size=1, max_size=4), min_size=1, max_size=5))
@pytest.mark.slow
def test_a_set_of_any_shape_is_refused_or_found_in_itself(rows):
    path = write_rows("any.jsonl", rows)
    status, output = command("leaks", "--train", path, "--eval", path, "--json")
    if status != 2:
        [each] = json.loads(output)["evals"]
        assert each["blocking"] >= each["items"] - each["too_short"]
        assert status == 1 or each["too_short"]
