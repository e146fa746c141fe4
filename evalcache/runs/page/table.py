"""The Answers: the questions as the JSON that report.js shows, within a limit on its size."""

import dataclasses
import itertools
from typing import Any

import msgspec

from evalcache.runs import score_files
from evalcache.runs.comparison import Comparison
from evalcache.runs.conversations import conversation
from evalcache.runs.question_scores import attach_scores
from evalcache.runs.questions import Question, Reply, questions_of

# A browser opens this much in about two seconds.
LARGEST_DATA = 40_000_000


@dataclasses.dataclass(frozen=True)
class Table:
    # Each distinct paragraph of the prompts. A row gives a prompt as places in this list, so that
    # the few-shot examples and instructions that thousands of prompts share are held once.
    paragraphs: list[str]
    rows: list[dict[str, Any]]
    questions: int
    # For each run, the number of questions that it shares with the first and answers otherwise.
    changed: list[int]
    # The questions that did not fit, and how many of those changed in their answer or score.
    left_out: int
    changed_left_out: int
    # For each run, the scored questions that could not be matched to a prompt.
    unmatched_scores: list[list[score_files.Question]]


def table_of(comparison: Comparison) -> Table:
    questions = questions_of(comparison.lines)
    questions.sort(key=lambda question: question.first.answers[0].task)
    unmatched = [
        attach_scores([reply for each in questions if (reply := each.replies[run])], scores)
        for run, scores in enumerate(comparison.scores)
    ]
    changes = [question.changes for question in questions]
    is_changed = [any(c) or _score_moved(q) for q, c in zip(questions, changes, strict=True)]

    paragraphs: dict[str, int] = {}
    rows, size = {}, 0
    for number in sorted(range(len(questions)), key=lambda number: not is_changed[number]):
        known = len(paragraphs)
        row = _row(questions[number], changes[number], paragraphs)
        added = list(itertools.islice(reversed(paragraphs), len(paragraphs) - known))
        size += _size([row, added])
        if size > LARGEST_DATA:
            for paragraph in added:
                del paragraphs[paragraph]
            break
        rows[number] = row
    in_first = [c for question, c in zip(questions, changes, strict=True) if question.replies[0]]
    return Table(
        paragraphs=list(paragraphs),
        rows=[rows[number] for number in sorted(rows)],
        questions=len(questions),
        changed=[sum(each[run] for each in in_first) for run in range(len(comparison.runs))],
        left_out=len(questions) - len(rows),
        changed_left_out=sum(is_changed) - sum(is_changed[number] for number in rows),
        unmatched_scores=unmatched,
    )


def _score_moved(question: Question) -> bool:
    scores = [reply.metrics for reply in question.replies if reply and reply.metrics]
    return any(each != scores[0] for each in scores)


def _row(question: Question, changes: list[bool], paragraphs: dict[str, int]) -> dict[str, Any]:
    turns = [conversation(reply.answers[0]) if reply else () for reply in question.replies]
    prompts = list(dict.fromkeys(filter(None, turns)))
    choices = list(dict.fromkeys(c for reply in question.replies if reply for c in reply.logprobs))

    def places(text: str) -> list[int]:
        return [paragraphs.setdefault(part, len(paragraphs)) for part in text.split("\n\n")]

    return {
        "task": question.first.answers[0].task,
        "prompts": [[(turn.role, places(turn.text)) for turn in prompt] for prompt in prompts],
        "choices": choices,
        "replies": [
            _cell(reply, choices, prompts.index(own), is_changed) if reply else None
            for reply, own, is_changed in zip(question.replies, turns, changes, strict=True)
        ],
    }


def _cell(reply: Reply, choices: list[str], prompt: int, is_changed: bool) -> dict[str, Any]:
    """Leave out what is empty, false or zero, as there may be 100,000 cells."""
    logprobs = [reply.logprobs.get(choice) for choice in choices] if reply.logprobs else []
    fields = {
        "model": reply.answers[0].model.name,
        "prompt": prompt,
        "samples": reply.samples,
        "logprobs": [value and round(value, 6) for value in logprobs],
        "scores": reply.metrics,
        "changed": is_changed,
        "refused": reply.is_refused,
    }
    cell = {name: value for name, value in fields.items() if value}
    if reply.best_choice is not None:
        cell["best"] = choices.index(reply.best_choice)
    return cell


def _size(value: Any) -> int:
    try:
        return len(msgspec.json.encode(value))
    except UnicodeEncodeError:  # A text holds a lone surrogate.
        return len(ascii(value))
