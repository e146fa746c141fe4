"""Turns, shared passages, and the fields that are no part of a question."""

import json
import random

import pandas as pd
import pytest

from tests.leaks.layouts import exam, random_samples
from tests.support.corpora import found, leaks, sentences

SAMPLES = random_samples(40)
PASSAGES = [" ".join(sentences(3, seed)) for seed in range(8)]
POSTCARD = "Write a cheerful postcard to your aunt about a week spent sailing around Malta."
RHYME = "Now make it rhyme and keep it much shorter please."


def user(text):
    return {"role": "user", "content": text}


def chat(first, second):
    return [user(first), {"role": "assistant", "content": "Sure."}, user(second)]


CONVERSATIONS = {
    "turns": lambda a, b: {"turns": [a, b]},
    "turns beside prose": lambda a, b: {"note": sentences(1, a)[0], "turns": [a, b]},
    "a list": lambda a, b: {"prompt": [a, b]},
    "columns": lambda a, b: {"turn_1": a, "turn_2": b},
    "messages": lambda a, b: {"messages": chat(a, b)},
    "messages as JSON": lambda a, b: {"dialog": json.dumps(chat(a, b))},
    "rounds": lambda a, b: {"question": [[user(a)], [user(b)]]},
    "pairs": lambda a, b: {"history": [{"bot": sentences(1, t)[0], "user": t} for t in (a, b)]},
    "a history": lambda a, b: {"history": chat(a, b)[:2], "question": b},
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_each_turn_that_is_particular_to_an_item_is_a_question(name):
    shared = "Please say all of that again in much simpler words."
    turns = [(POSTCARD, RHYME), ("Why do otters hold hands?", "Can you go on?")]
    turns += [(s.body, shared if s.number % 2 else s.problem[::-1]) for s in SAMPLES]
    evals = [CONVERSATIONS[name](*each) for each in turns]
    assert leaks([first for first, _ in turns], evals)["evals"][0]["blocking"] == len(evals)
    assert found(leaks([f"{RHYME} Thanks."], evals)) == [("contained", 0, 0)]
    assert leaks([shared, "Can you go on?"], evals, status=0)["passed"]


@pytest.mark.parametrize("options", [(), ("--eval-field", "turns")])
def test_a_lone_conversation_is_blocked_by_its_first_turn(options):
    assert found(leaks([POSTCARD], [{"turns": [POSTCARD, RHYME]}], *options)) == [("exact", 0, 0)]


def test_an_edited_turn_is_removed():
    train = [POSTCARD.replace("Malta", "Crete"), PASSAGES[0]]
    report = leaks(train, [{"turns": [POSTCARD, RHYME]}], "--write-clean", "out", status=0)
    assert (found(report), report["clean"]["removed"]) == ([("near", 0, 0)], 1)


ON_A_PASSAGE = {
    "context": lambda passage, s: {"context": passage, "question": s.ask},
    "any name": lambda passage, s: {"absatz": passage, "question": s.short},
    "after": lambda passage, s: {"question": s.problem, "evidence": passage},
    "chunks": lambda passage, s: {"context": [passage, s.solution * 3], "question": s.ask},
    "a paragraph": lambda passage, s: {"prompt": f"Read this.\n\n{passage}\n\nQuestion: {s.ask}"},
    "one line": lambda passage, s: {"prompt": f"{s.problem} {passage}"},
    "a chat": lambda passage, s: {"messages": chat(passage, s.ask)},
}


@pytest.mark.parametrize("name", ON_A_PASSAGE)
def test_a_shared_passage_is_found_for_each_of_its_questions(name):
    evals = [ON_A_PASSAGE[name](PASSAGES[s.number // 5], s) for s in SAMPLES]
    train = [f"From the web. {PASSAGES[1]}", PASSAGES[6].replace(" ", " new ", 1)]
    report = leaks(train, evals, "--write-clean", "out", status=0)
    assert found(report) == [("near", n, n // 30) for n in (*range(5, 10), *range(30, 35))]
    assert report["clean"]["removed"] == 0
    assert leaks(PASSAGES, evals, "--fail-on", "all")["evals"][0]["blocking"] == 40


def test_a_passage_may_be_the_only_one_of_its_set():
    evals = [{"context": PASSAGES[0], "question": s.ask} for s in SAMPLES]
    assert leaks(PASSAGES, evals, status=0)["evals"][0]["kinds"] == {"near": 40}


@pytest.mark.parametrize(("name", "kinds"), [("system", 4), ("preamble", 1), ("canary", 1)])
def test_an_instruction_is_no_passage(name, kinds):
    evals = [{name: PASSAGES[s.number % kinds], "question": s.ask} for s in SAMPLES]
    assert found(leaks(PASSAGES, evals, status=0)) == []


def tool(number):
    said = sentences(2, number, words=12)
    properties = {"query": {"type": "string", "description": said[0]}}
    schema = {"type": "object", "properties": properties, "required": ["query", "limit"]}
    return {"name": f"tool_{number}", "description": said[1], "parameters": schema}


WITH_TOOLS = {
    "rounds": lambda q, tools: {"question": [[user(q)]], "function": tools},
    "rounds as JSON": lambda q, tools: {"question": json.dumps([[user(q)]]), "function": tools},
    "one tool": lambda q, tools: {"question": q, "api": tools[0]},
    "JSON": lambda q, tools: {"tools": json.dumps(tools), "query": q},
    "any name": lambda q, tools: {"prompt": q, "available": tools},
    "a request": lambda q, tools: {
        "body": {
            "messages": [{"role": "system", "content": PASSAGES[0]}, user(q)],
            "tools": [{"type": "function", "function": each} for each in tools],
        }
    },
    "names": lambda q, tools: {"messages": [user(q)], "path": [each["name"] for each in tools]},
}


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("count", [1, 20])
def test_tool_schemas_are_no_part_of_an_item(name, count):
    asked = ["Find the prime factors of 390", *(f"Is {s.short}" for s in SAMPLES)][:count]
    evals = [WITH_TOOLS[name](q, [tool(n), tool(n + 50)]) for n, q in enumerate(asked)]
    train = [{"messages": [user(q)]} for q in asked]
    assert found(leaks(train, evals)) == [("exact", n, n) for n in range(count)]
    others = [WITH_TOOLS[name]("What time is it?", [tool(n), tool(n + 50)]) for n in range(count)]
    assert found(leaks(others, evals, status=0)) == []


@pytest.mark.parametrize(
    ("label", "shuffled", "header"),
    [(None, False, True), (None, True, True), ("Unnamed: 0", True, True), ("N", False, True),
     (None, False, False)],
)  # fmt: skip
def test_a_column_that_numbers_the_rows_is_not_text(label, shuffled, header):
    rng = random.Random(0)

    def han(size):
        return "".join(chr(rng.randrange(0x4E00, 0x5E00)) for _ in range(size))

    rows = [[han(rng.randint(2, 14)), *(han(1) for _ in "ABCD"), "C"] for _ in range(100)]
    table = pd.DataFrame(rows, columns=["Question", *"ABCD", "Answer"])
    table = table.sample(frac=1, random_state=0) if shuffled else table
    table.to_csv("exam.csv", index_label=label, header=header)
    [each] = leaks([exam(row[0], row[1:5]) for row in rows], "exam.csv")["evals"]
    assert (each["blocking"], len(each["fields"])) == (100, 5)


@pytest.mark.parametrize(
    ("name", "given", "other"),
    [
        ("code", "[1, 2, 3, 4, 5, 6, 7, 8]", "Count with me: 1 2 3 4 5 6 7 8 and rest."),
        ("code", "the quick brown fox jumps over the lazy dog", None),
        ("snippet", "'the quick brown fox jumps over the lazy dog', 3", None),
        ("task", "8\n1 2 3 4 5 6 7 8", None),
    ],
)
@pytest.mark.parametrize("count", [1, 10])
def test_the_input_of_a_program_is_not_its_question(name, given, other, count):
    programs = [
        f"def f(values):\n    {a} = sorted(values)\n    {b} = {a}[::2]\n    return {b} + {c}({d})"
        for a, b, c, d in (s.words for s in SAMPLES[:count])
    ]
    evals = [
        {name: code, "input": given + " 9" * n, "output": "[2]"} for n, code in enumerate(programs)
    ]
    assert found(leaks([other or f"Try {given} now."], evals, status=0)) == []
    assert found(leaks([f"# Solution\n{programs[0]}"], evals)) == [("contained", 0, 0)]


def test_the_input_of_a_short_program_removes_nothing():
    evals = [
        {"code": "def f(x):\n\treturn(x[::2]+[0])", "input": str([*range(1, 9)]), "output": "[1]"}
    ]
    train = ["Count with me: 1 2 3 4 5 6 7 8 and rest."]
    assert leaks(train, evals, "--write-clean", "out", status=0)["clean"]["removed"] == 0


def test_an_input_that_asks_for_a_program_is_the_question():
    evals = [{"input": s.problem, "code": f"def f(x): return {s.body}"} for s in SAMPLES]
    assert found(leaks([SAMPLES[3].problem], evals)) == [("exact", 3, 0)]
