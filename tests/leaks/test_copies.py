"""Copies as they turn up in a corpus: marked up, escaped, wrapped, edited or cut."""

import html
import json
import re
import textwrap
from pathlib import Path

import pytest

from evalcache.leaks.inputs import blocks
from tests.leaks.layouts import exam, random_samples
from tests.support.corpora import found, leaks, sentences

SAMPLES, OTHERS = random_samples(50), sentences(100, seed=1)
ITEMS = [f'Janet\'s 16 {s.body}\n"Caf\u00e9" & 2 < 3rd $\\theta$\t{s.ask}' for s in SAMPLES]


def kinds(train, evals, status=1):
    return leaks(train, evals, status=status)["evals"][0]["kinds"]


def tagged(text):
    return re.sub(r"(?<![x\d])\d+", r'<span class="n big">\g<0></span>', html.escape(text))


@pytest.mark.parametrize(
    "wrap",
    [
        tagged,
        lambda text: "<p>" + tagged(text).replace("\n", "<br/>").replace(" ", "&nbsp;", 1) + "</p>",
        lambda text: html.escape(html.escape(text)),
        lambda text: f'<meta name="description" content="{html.escape(text)}">',
        lambda text: json.dumps({"page": text}),
        lambda text: json.dumps(json.dumps({"page": tagged(text)})),
        lambda text: f"questions = [{text!r}]",
    ],
)
def test_markup_and_escapes_leave_a_copy_verbatim(wrap):
    train = [f"Seen online: {wrap(item)}" for item in ITEMS]
    assert kinds(train, ITEMS) == {"contained": 50}


def test_comparisons_are_not_taken_for_a_tag():
    item = f"If a<b then {OTHERS[0]} and c>d, what is a?"
    assert kinds([item.replace(OTHERS[0], OTHERS[1])], [item], status=0) == {}


@pytest.mark.parametrize("copies", [1, 15, 25, 200])
def test_more_edited_copies_never_mean_fewer_findings(copies):
    train = [item.replace("16", str(100 + n)) for item in ITEMS for n in range(copies)]
    report = leaks(train, ITEMS, "--write-clean", "clean.jsonl", status=0)
    assert (report["evals"][0]["kinds"], report["clean"]["rows"]) == ({"near": 50}, 0)


@pytest.mark.parametrize("end", ["?", "."])
@pytest.mark.parametrize("form", ["{0} {1} {2}", "{0}\n{2}\n{1}", "{2}\n\n{0} {1}"])
@pytest.mark.parametrize("block", ["diagram", "table"])
def test_an_item_is_found_without_a_long_block_of_its_own(block, form, end):
    def inserted(s):
        table = "\n".join(f"| {n} | {s.number * n} | {s.number + n} |" for n in range(2, 50))
        return table if block == "table" else s.diagram.replace("\n", "\n// Mark the point\n", 1)

    evals = [form.format(s.body, s.ask[:-1] + end, inserted(s)) for s in SAMPLES]
    report = leaks(
        [f"So: {s.problem}" for s in SAMPLES], evals, "--write-clean", "c.jsonl", status=0
    )
    assert (report["evals"][0]["kinds"], report["clean"]["rows"]) == ({"near": 50}, 0)


def test_an_item_is_found_without_the_passage_that_it_opens_with():
    evals = [f"{' '.join(sentences(5, s.number + 2))}\n{s.body[:-1]} {s.ask}" for s in SAMPLES]
    assert kinds([item.partition("\n")[2] for item in evals], evals, status=0) == {"near": 50}


@pytest.mark.parametrize("size", [1 << 20, 700])
def test_near_crosses_the_lines_of_a_text_file(size, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    edited = [item.replace("2 <", "seven <") for item in ITEMS]
    texts = [text for pair in zip(OTHERS, edited, strict=False) for text in pair]
    Path("book.txt").write_text("\n\n".join(textwrap.fill(text, 30) for text in texts))
    report = leaks("book.txt", ITEMS, "--write-clean", "clean", status=0)
    assert report["evals"][0]["kinds"] == {"near": 50}
    assert Path("clean/book.txt").read_text().split() == " ".join(OTHERS[:50]).split()


def test_a_question_and_its_options_are_found_on_the_lines_of_a_text_file():
    Path("exam.txt").write_text("\n".join(exam(s.short, s.words) for s in SAMPLES))
    evals = [{"question": s.short, "choices": s.words} for s in SAMPLES]
    assert leaks("exam.txt", evals)["evals"][0]["blocking"] == 50


@pytest.mark.parametrize(
    ("item", "other"),
    [
        ("2 + 3", "2 - 3"),
        ("What is (x+1) * y?", "What is (x+1) / y?"),
        ("What is 7 \u00d7 8?", "What is 7 \u00f7 8?"),
        ("Is a < b true?", "Is a <= b true?"),
        ("The root of -4", "The root of 4"),
    ],
)
def test_another_operator_makes_another_question(item, other):
    assert found(leaks([other, f" {item}"], [item])) == [("exact", 0, 1)]
    assert found(leaks(OTHERS, [item, other, other], status=0)) == [("duplicate", 2, None)]
    assert kinds([f"{OTHERS[0]} {other}"], [f"{OTHERS[0]} {item}"], status=0) == {"near": 1}


@pytest.mark.parametrize(
    "copy",
    [
        "Is 12\u22123 a well known sum of 2 \u00d7 4, or not?",
        "- Is **12** - **3** a *well*-known sum of\n> 2*4 or not",
        "is 12 3 a well known sum of 2 4 or not",
    ],
)
def test_other_spellings_of_the_same_operators_do_not(copy):
    assert kinds([copy], ["Is 12 - 3 a well-known sum of 2 * 4, or not?"]) == {"exact": 1}
