"""Items that differ only in their symbols are different items."""

import itertools
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcache.leaks.gate import check
from evalcache.leaks.options import Options
from evalcache.leaks.text.words import WordOffsets, split_words
from tests.support.corpora import found, leaks, sentences, write_rows

CLOSE = "Close the open brackets in the following sequence: "
PATH = 'This SVG path element <path d="{}"/> draws a shape.'


@pytest.mark.parametrize(
    ("item", "other"),
    [
        (CLOSE + "( [ {", CLOSE + "< <"),
        (CLOSE + "( [ {", CLOSE + "( [ { <"),
        (CLOSE + "( [ {", CLOSE + "( ["),
        (CLOSE + "( [ {", CLOSE + "and then stop."),
        (PATH.format("M 1,2 L 3,4"), PATH.format("M 5,6 L 7,8")),
        ("What is (2 + 3) * 4?", "What is 2 + 3 * 4?"),
        ("Is p \u2227 q true?", "Is p \u2228 q true?"),
        ("Which film is this? \U0001f981\U0001f451", "Which film is this? \U0001f577\U0001f468"),
        ("What does List<int> hold?", "What does List<str> hold?"),
        ('What does <input type="radio"> show?', 'What does <input type="date"> show?'),
        ("What is the type of [1, 2]?", "What is the type of {1, 2}?"),
        ("[1, 2, 3, 4, 5, 6, 7, 8]", "Count with me: 1 2 3 4 5 6 7 8 and rest."),
    ],
)
def test_even_a_lone_item_is_not_blocked_by_other_symbols(item, other):
    assert leaks([other], [item], status=0)["passed"]
    assert found(leaks([other, f"Q: {item}\nA: Yes"], [item])) == [("contained", 0, 1)]


def runs(marks, sizes, between=" "):
    return [between.join(run) for n in sizes for run in itertools.product(marks, repeat=n)]


TASKS = {
    "brackets": [CLOSE + run for run in runs("([{<", (1, 2, 3))],
    "unspaced brackets": [f"Is it balanced?\n{run}" for run in runs("([])", (2, 3), "")],
    "brackets first": [f"{run} Which brackets close these?" for run in runs("([{<", (1, 2, 3))],
    "brackets inside": [f"Does {run} close all that it opens?" for run in runs("([])", (2, 3))],
    "Chinese": [f"请补全下面这个括号序列中缺少的部分\uff1a{run}" for run in runs("([{<", (2, 3))],
    "emoji": [f"Which film do these show? {r}" for r in runs("\U0001f981\u2615\u2708", (2, 3), "")],
    "Morse": [f"Decode this message from Morse code: {run}" for run in runs(".-", (3, 4, 5), "")],
    "mazes": [f"Find the way out:\n#{r[:3]}#\n#{r[3:]}#\nGo." for r in runs("#.", [6], "")],
    "operators": [f"What is 1 {r[0]} 2 {r[1]} 3?" for r in runs(["+", "-", "/", "^"], [2], "")],
    "paths": [PATH.format(f"M {n},2 L 3,{n + 4}") for n in range(40)],
    "HTML": [f"How does <{a}>this</{a}> word look?" for a in ("b", "i", "u", "em", "sub", "h1")],
    "fields": [{"instruction": CLOSE, "input": run} for run in runs("([{<", (1, 2, 3))],
    "any fields": [{"task": CLOSE, "run": run} for run in runs("([{", (3, 4))],
    "patterns": [f"Which words does ^a{a}b{b}c{c}$ match?" for a, b, c in runs("*+?.", [3], "")],
    "options": [
        {"question": CLOSE + run, "choices": ["None", "One", "Two"]} for run in runs("([{<", (2, 3))
    ],
}
FORMS = ["{}", "Q: {}\nA: Yes", "[INST] {} [/INST] Yes", "<|user|>{}<|end|>", "{}\n-> Yes"]


def as_text(row):
    if isinstance(row, str):
        return row
    return row.get("question") or "\n".join(row.values())


@pytest.mark.parametrize("name", TASKS)
def test_half_of_a_task_is_blocked_by_its_own_copies_alone(name):
    rows = random.Random(0).sample(TASKS[name], len(TASKS[name]))
    evals, others = rows[::2], rows[1::2]
    report = leaks(others, evals, "--write-clean", "clean.jsonl", status=0)
    assert (report["findings"], report["clean"]["removed"]) == ([], 0)
    assert found(leaks(evals, evals)) == [("exact", n, n) for n in range(len(evals))]
    for form in FORMS:
        train = [form.format(as_text(row)) for row in [*evals[::2], *others]]
        copied = [(item, row) for _, item, row in found(leaks(train, evals))]
        assert copied == [(n, n // 2) for n in range(0, len(evals), 2)], form


@pytest.mark.parametrize("words", ["", sentences(1)[0]])
def test_the_prompts_of_a_run_are_told_apart_inside_their_template(words):
    prompts = [f"Q: {CLOSE}\n{words} {run}\nA:" for run in runs("([{<", (2, 3))]
    records = [{"task": "t", "query": prompt} for prompt in prompts[::2]]
    train = write_rows("train.jsonl", [*prompts[1::2], prompts[6]])
    report = check(Options([train], [], eval_runs={"run": records}))
    assert [f["eval_row"] for f in report["findings"] if f["blocking"]] == [3]


def test_symbols_may_be_followed_by_their_answer():
    evals = [{"input": CLOSE + "( [", "target": "] )"}, {"input": CLOSE + "{ <", "target": "> }"}]
    train = [CLOSE + "( [ ] )", CLOSE + "{ < > <"]
    assert [each for each in found(leaks(train, evals)) if each[0] != "near"] == [("exact", 0, 0)]


def test_symbols_are_found_on_their_own_lines_of_a_text_file():
    evals = TASKS["mazes"][:10]
    Path("mazes.txt").write_text("\n\n".join([TASKS["mazes"][40], evals[3]]))
    assert found(leaks("mazes.txt", evals)) == [("contained", 3, 4)]


@pytest.mark.parametrize(
    ("item", "copy"),
    [
        ("Let $x^{2} + 1 = y$ hold", "Let \\(x^2+1=y\\) hold"),
        ("Map a -> b and 3 +/- 1", "Map a \u2192 b and 3 \u00b1 1"),
        ("Pick:\n(A) red\n(B) blue", "Pick:\n[A] red\n[B] blue"),
        ("Pick:\n(A) red\n(B) blue", "Pick:\n- **A.** red\n- **B.** blue"),
        ("Is f([-1]) -> (2 - 3)", "is f -1 - 2 - 3"),
        ("So good \U0001f602\U0001f602", "So good"),
        ("<p>One</p><p>two</p>", '<div class="x">One<br>two</div>'),
        ("正确的是\uff1a\uff08 \uff09", "正确的是____"),
        ("Add x and y", 'Add <mjx-container jax="SVG">x</mjx-container> and <mi a="b">y</mi>'),
    ],
)
def test_another_way_to_write_the_same_symbols_is_still_a_copy(item, copy):
    [text] = sentences(1)
    assert found(leaks([f"{text} {copy}"], [f"{text} {item}"])) == [("exact", 0, 0)]


def test_what_follows_a_copy_is_none_of_its_symbols():
    item = f"{sentences(1)[0]} Call f(x)"
    assert leaks([f"[INST] {item} [/INST]"], [f"{item}\n"])["evals"][0]["blocking"] == 1


def test_items_that_differ_only_in_punctuation_are_repeats():
    evals = ["How do I top up?", "how do I top-up", '"How do I top up" ?']
    assert [each[0] for each in found(leaks(["How do I top up."], evals))] == [
        *["exact"] * 3,
        *["duplicate"] * 2,
    ]


SCRAPS = [
    *"aB 7-\n\u00bd\u304c\u8a9e\u00ad\ufb01\u2122\ud800",
    *("<b>", "</p>", '<x y="z">', "&amp;", "&eacute;", "&lt;i&gt;", "\\n", "\\u00e9"),
    '<meta content="one two three four five six seven eight nine">',
]


@given(st.lists(st.sampled_from(SCRAPS), max_size=12).map("".join))
def test_each_word_is_located_in_order(text):
    located = WordOffsets(text)
    assert len(located.starts) == len(located.gaps()) - 1 == len(split_words(text))
    assert located.starts == sorted(located.starts)
    assert all(a < b <= len(text) for a, b in zip(located.starts, located.ends, strict=True))
