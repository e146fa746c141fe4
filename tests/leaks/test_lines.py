"""A short question counts as a whole line or turn, and not as a phrase inside a sentence."""

import json
from pathlib import Path

import pytest

from tests.leaks.layouts import exam, random_samples
from tests.support.corpora import found, leaks, sentences, write_rows
from tests.support.stores import command

QUESTION = "Why do otters hold hands?"
EVALS = [{"question": QUESTION, "answer": "So they do not drift"}]
OTHERS = sentences(20, seed=1)
LINES = [
    "Q: {}\nA: To keep warm at night.",
    "Q: {} A: To keep warm at night.",
    "Some facts about animals\r\n\r\n{}\r\nTo keep warm.",
    "12. {}\n13. Why do cats purr?",
    "(b) {}\nTo keep warm.",
    "Question 7) {}\nTo keep warm.",
    "## {}\nTo keep warm.",
    "- **Question:** {}\n- **Answer:** To keep warm.",
    "Please answer this trivia question: {}",
    "### Human: {}### Assistant: To keep warm.",
    "A chat with a bot. USER: {} ASSISTANT: To keep warm.</s>",
    "<s>[INST] {} [/INST] To keep warm.</s>",
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\nTo keep warm.<|im_end|>",
    "<|user|>{}<|end|><|assistant|>To keep warm.",
    "<\uff5cUser\uff5c>{}<\uff5cAssistant\uff5c>To keep warm.",
    "<start_of_turn>user\n{}<end_of_turn>",
    '<turn role="user">{}</turn><turn role="bot">To keep warm.</turn>',
    "<div><h2><b>{}</b></h2><p>To keep warm.</p></div>",
    'Logged {{"role": "user", "content": "{}"}}, {{"role": "assistant", "content": "Warmth"}}',
    "Facts\\n{}\\nTo keep warm.",
    "17\t{}\tTo keep warm",
    "| 17 | {} | To keep warm |",
    "Frage: {}? Antwort: Damit sie warm bleiben.",
    "\u95ee\uff1a{}\u7b54\uff1a\u4e3a\u4e86\u4fdd\u6696\u3002",
    "\u3010\u95ee\u9898\u3011{}\u3010\u7b54\u6848\u3011\u4e3a\u4e86\u4fdd\u6696\u3002",
]


@pytest.mark.parametrize(
    "question",
    [
        QUESTION,
        "who wrote the hobbit",
        "Define photosynthesis.",
        "Pourquoi les loutres dorment-elles ?",
        "Почему выдры держатся за лапы?",
        "水獭为什么牵手\uff1f",
        "수달은 왜 손을 잡나요?",
        "ऊदबिलाव हाथ क्यों पकड़ते हैं?",
    ],
)
def test_a_line_or_a_turn_blocks_and_is_removed(question):
    train = [*(line.format(question) for line in LINES), *OTHERS]
    report = leaks(train, [{"question": question, "answer": "?"}], "--write-clean", "clean.jsonl")
    assert found(report) == [("contained", 0, 0)]
    kept = [json.loads(line)["text"] for line in Path("clean.jsonl").read_text().splitlines()]
    assert kept == OTHERS


def test_a_labelled_line_of_a_text_file_blocks():
    Path("qa.txt").write_text("Q: Why do otters hold hands?\nA: To keep warm at night.")
    assert found(leaks("qa.txt", EVALS)) == [("contained", 0, 0)]


@pytest.mark.parametrize(
    "text",
    [
        "Q: Why do otters hold hands while they sleep?\nA: To keep warm.",
        "Q: And why do otters hold hands?\nA: To keep warm.",
        "Q: Why do otters hold Hands Across America: is it a protest?",
        'She asked "Why do otters hold hands?" and left.',
        "I often wonder. Why do otters hold hands? Nobody knows.",
        "Why do otters hold hands\nwhen they sleep in a river?",
        "The child wanted to know\nwhy do otters hold hands?",
        "Why do otters hold hands <b>at night</b>?",
        "Why do otters hold hands \\neq paws?",
    ],
)
def test_a_phrase_inside_a_sentence_does_not(text):
    assert found(leaks([text], EVALS, status=0)) == []


def test_a_line_is_as_good_as_a_message_for_a_question_with_options():
    samples = random_samples(30)
    evals = [{"question": s.short, "choices": s.words} for s in samples]
    train = [samples[0].short, f"Q: {samples[2].short}\nA: No.", exam(samples[3].short, "wxyz")]
    assert found(leaks(train, evals, status=0)) == [("near", 0, 0), ("near", 2, 1)]


def test_the_labels_of_an_eval_prompt_may_be_missing_but_not_its_instruction():
    asked = [QUESTION, "Why do cats purr?", "Why is the sky blue?", "How deep is the sea?"]
    assert found(leaks([QUESTION], [f"Q: {q}\nA:" for q in asked])) == [("exact", 0, 0)]
    assert found(leaks([QUESTION], [f"Translate to French: {q}" for q in asked], status=0)) == []


@pytest.mark.parametrize(
    ("evals", "verdict"),
    [
        (OTHERS[1:], "PASSED: No blocking finding."),
        ([QUESTION], "PASSED: No blocking finding. Of 1 item, 1 checked only in part."),
        (
            [OTHERS[0], QUESTION, "A.", "B."],
            "BLOCKED: 1 exact. Of 4 items, 2 not checked and 1 checked only in part.",
        ),
    ],
)
def test_the_verdict_says_what_was_not_checked(evals, verdict):
    sides = ["--train", write_rows("t.jsonl", OTHERS[:1]), "--eval", write_rows("e.jsonl", evals)]
    assert verdict in command("leaks", *sides)[1].splitlines()
