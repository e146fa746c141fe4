"""Builds the page's Answers view: a row of JSON for each question, within a limit on their size.

`templates/rows.js` turns these rows into HTML in the browser.
"""

import dataclasses
import itertools
from typing import Any

import msgspec

from evalcache.runs.comparison import Comparison
from evalcache.runs.conversations import conversation
from evalcache.runs.page.questions import Question, Reply, gather_questions
from evalcache.runs.page.reply_scores import attach_scores
from evalcache.runs.scores import QuestionId

# The most bytes of JSON that a page holds. A browser opens this much in about two seconds.
LARGEST_DATA = 40_000_000


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows of the Answers view, and counts that also cover the questions that did not fit."""

    # Each distinct paragraph of the prompts. A row gives a prompt as indices into this list, so
    # that the few-shot examples and instructions that thousands of prompts share are held once.
    paragraphs: list[str]
    rows: list[dict[str, Any]]
    questions: int
    # For each run, the number of questions that it shares with the first and answers otherwise.
    changed: list[int]
    # The questions that did not fit, and how many of those changed in their answer or score.
    left_out: int
    changed_left_out: int
    # For each run, the scored questions that could not be matched to a prompt.
    unmatched_scores: list[list[QuestionId]]


def build_table(comparison: Comparison) -> Table:
    """Make a row of each question that fits. Those that changed are the last to be left out."""
    questions = gather_questions(comparison.paired)
    questions.sort(key=lambda question: question.first_reply.task)
    unmatched = []
    for run, scores in enumerate(comparison.scores):
        replies = filter(None, (question.replies[run] for question in questions))
        unmatched.append(attach_scores(list(replies), scores))

    has_changed = [question.has_changed for question in questions]
    changed_first = sorted(range(len(questions)), key=lambda number: not has_changed[number])
    paragraphs: dict[str, int] = {}
    rows, size = {}, 0
    for number in changed_first:
        known = len(paragraphs)
        row = _row(questions[number], paragraphs)
        added = list(itertools.islice(reversed(paragraphs), len(paragraphs) - known))
        size += _json_size([row, added])
        if size > LARGEST_DATA:
            for paragraph in added:
                del paragraphs[paragraph]
            break
        rows[number] = row

    in_first_run = [question for question in questions if question.replies[0]]
    return Table(
        paragraphs=list(paragraphs),
        rows=[rows[number] for number in sorted(rows)],
        questions=len(questions),
        changed=[
            sum(question.is_changed_in(run) for question in in_first_run)
            for run in range(len(comparison.runs))
        ],
        left_out=len(questions) - len(rows),
        changed_left_out=sum(has_changed) - sum(has_changed[number] for number in rows),
        unmatched_scores=unmatched,
    )


def _row(question: Question, paragraphs: dict[str, int]) -> dict[str, Any]:
    """Return a question's row, and add its new paragraphs to `paragraphs`, each with its index."""
    replies = {run: reply for run, reply in enumerate(question.replies) if reply}
    prompt_of_run = {run: conversation(reply.answers[0]) for run, reply in replies.items()}
    prompts = list(dict.fromkeys(prompt_of_run.values()))
    choices = list(dict.fromkeys(choice for each in replies.values() for choice in each.logprobs))
    cells = {
        run: _cell(reply, choices, prompts.index(prompt_of_run[run]), question.is_changed_in(run))
        for run, reply in replies.items()
    }

    def indices(text: str) -> list[int]:
        return [paragraphs.setdefault(part, len(paragraphs)) for part in text.split("\n\n")]

    return {
        "task": question.first_reply.task,
        "prompts": [[(turn.role, indices(turn.text)) for turn in prompt] for prompt in prompts],
        "choices": choices,
        "replies": [cells.get(run) for run in range(len(question.replies))],
    }


def _cell(reply: Reply, choices: list[str], prompt: int, is_changed: bool) -> dict[str, Any]:
    """Return one run's part of a row. `prompt` is an index into the row's prompts."""
    logprobs = [reply.logprobs.get(choice) for choice in choices] if reply.logprobs else []
    fields = {
        "model": reply.answers[0].model.name,
        "prompt": prompt,
        "samples": reply.samples,
        "logprobs": [None if value is None else round(value, 6) for value in logprobs],
        "scores": reply.metrics,
        "changed": is_changed,
        "refused": reply.is_refused,
    }
    # A page may have 100,000 cells, so what is empty, false or zero is left out.
    cell = {name: value for name, value in fields.items() if value}
    if reply.best_choice is not None:
        cell["best"] = choices.index(reply.best_choice)
    return cell


def _json_size(value: Any) -> int:
    try:
        return len(msgspec.json.encode(value))
    except UnicodeEncodeError:  # A text holds a lone surrogate.
        return len(ascii(value))
