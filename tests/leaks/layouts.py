"""Eval sets in the layouts of well-known benchmarks, and the ways in which items get copied."""

import base64
import json
import random
import re
from typing import NamedTuple

from tests.support.corpora import WORDS, sentences

STEMS = [
    f"Which one of the following{aside} {verb} the {what}?"
    for aside in ("", ", if true,", ", if assumed,")
    for verb in ("weakens", "most seriously weakens", "most strongly supports", "helps to explain")
    for what in ("argument", "argument above", "conclusion drawn above", "author's reasoning")
]


class ItemTexts(NamedTuple):
    """The texts from which one eval item is built, in any of the `LAYOUTS`."""

    number: int
    body: str
    ask: str
    short: str
    # Four short options of a word or two, and four long ones that are sentences.
    words: list[str]
    phrases: list[str]
    solution: str

    @property
    def stem(self):
        return random.Random(self.body).choice(STEMS)

    @property
    def problem(self):
        return f"{self.body} {self.ask}"

    @property
    def diagram(self):
        rng = random.Random(self.body)
        points = (f"({rng.randrange(99)},{rng.randrange(99)})" for _ in range(60))
        return "[asy]\n" + "".join(f"draw({a}--{next(points)});\n" for a in points) + "[/asy]"


def random_samples(count, seed=0):
    """Return the texts for `count` items, made of random words."""
    rng = random.Random(seed)

    def text(low, high, end="."):
        return sentences(1, rng.random(), rng.randint(low, high))[0][:-1] + end

    return [
        ItemTexts(
            number,
            f"{text(8, 16)} {text(8, 16)}",
            text(4, 12, "?"),
            text(2, 7, "?"),
            rng.sample(WORDS[:300], 4),
            [text(5, 16) for _ in range(4)],
            text(30, 50),
        )
        for number in range(count)
    ]


def exam(question, options):
    """Return a multiple-choice prompt, with a letter before each option."""
    lines = "".join(f"{letter}. {text}\n" for letter, text in zip("ABCD", options, strict=False))
    return f"Answer this.\nQuestion: {question}\n{lines}Answer: A"


def _base64_tests(s):
    return base64.b64encode(random.Random(s.body).randbytes(900)).decode()


# Each function turns `ItemTexts` into an eval row, and the texts in which people would copy it.
LAYOUTS = {
    "short question, choices": lambda s: (
        {"question": s.short, "subject": "law", "choices": s.words, "answer": 0},
        [exam(s.short, s.words), exam(s.short, s.words[::-1])],
    ),
    "question, choices": lambda s: (
        {"question": s.problem, "choices": {"text": s.words, "label": list("ABCD")}},
        [exam(s.problem, s.words), f"Q: {s.problem}"],
    ),
    "stock stem, choices": lambda s: (
        {"question": s.stem, "choices": s.phrases, "answer": 1},
        [exam(s.stem, s.phrases)],
    ),
    "Body, Question": lambda s: (
        {"ID": f"chal-{s.number}", "Body": s.body, "Question": s.ask, "Equation": "( 7.0 - 2.0 )"},
        [f"Solve: {s.problem}", f"Text: {s.body}\nNow answer: {s.ask}"],
    ),
    "ctx, endings": lambda s: (
        {
            "activity_label": "Baking cookies",
            "ctx_a": s.body,
            "ctx_b": "he",
            "ctx": f"{s.body} he",
            "endings": s.phrases,
            "source_id": f"activitynet~v_{s.number}",
        },
        [f"{s.body} He {s.phrases[2]}", exam(f"{s.body} he", s.phrases)],
    ),
    "goal, sol1, sol2": lambda s: (
        {"goal": s.short, "sol1": s.phrases[0], "sol2": s.phrases[1], "label": 0},
        [exam(s.short, s.phrases[:2]), f"Goal: {s.short}\nSolution: {s.phrases[0]}"],
    ),
    "question_content, base64 tests": lambda s: (
        {
            "question_title": s.short[:-1],
            "question_content": s.problem,
            "question_id": f"{s.number}_A",
            "public_test_cases": json.dumps([{"input": f"{s.number} 2 3\n4 5", "output": "YES"}]),
            "private_test_cases": _base64_tests(s),
        },
        [f"### Problem\n{s.problem}\n### Code"],
    ),
    "context, stock stem": lambda s: (
        {"context": s.problem, "question": s.stem, "answers": s.phrases, "label": 2},
        [exam(f"{s.problem}\n{s.stem}", s.phrases), f"{s.problem} {s.stem}"],
    ),
    "question, passage": lambda s: (
        {"question": s.short, "answer": True, "passage": s.solution},
        [f"{s.solution}\nQuestion: {s.short}\nAnswer: yes"],
    ),
    "questions under a passage": lambda s: (
        {
            "title": "Title",
            "paragraphs": [
                {"context": s.body, "qas": [{"question": s.ask, "answers": [{"text": s.words[0]}]}]}
            ],
        },
        [f"Context: {s.body}\nQ: {s.ask}"],
    ),
    "problem, solution": lambda s: (
        {"problem": s.problem, "level": "Level 3", "solution": s.solution},
        [f"Problem: {s.problem}"],
    ),
    "few-shot prompt": lambda s: (
        {
            "prompt": "Solve these.\n\n"
            + "".join(f"Q: {shot}\nA: 7\n\n" for shot in sentences(3, s.body, 30))
            + f"Q: {s.problem}\nA:"
        },
        [f"Homework: {s.problem}"],
    ),
    "names that say nothing": lambda s: (
        {
            "blob": _base64_tests(s),
            "remark": s.solution,
            "aufgabe": f"{s.body} Go on.",
            "key": s.words[0],
        },
        [f"Heute: {s.body} Go on."],
    ),
    "options in columns": lambda s: (
        {"stem": s.short, **dict(zip(("opa", "opb", "opc", "opd"), s.words, strict=True))},
        [exam(s.short, s.words)],
    ),
}


def edited(text, rng):
    """Change every number, and one word in fifteen or at least one."""
    text = re.sub(r"\d+", lambda number: str(int(number[0]) + rng.randint(1, 9)), text)
    parts = re.split(r"([A-Za-z]{2,})", text)
    places = range(1, len(parts), 2)
    for place in rng.sample(places, min(len(places), max(len(places) // 15, 1))):
        parts[place] = rng.choice(WORDS)
    return "".join(parts)


def with_edits(sample, rng):
    """Edit an item's question and context, but not its options and answer."""
    return sample._replace(
        body=edited(sample.body, rng), short=edited(sample.short, rng), ask=_renumbered(sample.ask)
    )


def _renumbered(text):
    return re.sub(r"\d+", lambda number: str(int(number[0]) + 1), text)
