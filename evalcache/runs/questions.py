"""Gathers lined-up requests into questions, since one question may take several requests."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from evalcache.canonical import encode_key
from evalcache.runs.answers import Answer
from evalcache.runs.conversations import as_text
from evalcache.runs.pairing import Line

# lm-eval sends each choice as a request of its own, and only their context ties them together. A
# context with more choices than there are letters is taken for one that many questions share.
_MOST_CHOICES = 26
# These differ between the samples or the choices of one question.
_PER_REQUEST = ("epoch", "idx")


@dataclasses.dataclass
class Reply:
    """All that one run answered to a question."""

    answers: list[Answer]
    # The logprob of each choice that was scored. A logprob that is not finite is None.
    logprobs: dict[str, float | None]
    # The text of each sample that was generated.
    samples: list[str]
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def best_choice(self) -> str | None:
        """The likeliest choice, if there are several to choose from."""
        known = {choice: value for choice, value in self.logprobs.items() if value is not None}
        return max(known, key=known.__getitem__) if known and len(self.logprobs) > 1 else None

    @property
    def is_refused(self) -> bool:
        return any(answer.refusal is not None for answer in self.answers)

    def differs_from(self, other: "Reply") -> bool:
        """Logprobs move with any change of a model, so among choices only the likeliest counts."""
        if self.best_choice is not None:
            return self.best_choice != other.best_choice
        pairs = zip(self.answers, other.answers, strict=False)
        return not all(own.says_the_same_as(theirs) for own, theirs in pairs)


@dataclasses.dataclass
class Question:
    """A question, with each run's reply, or None where a run did not ask it."""

    replies: list[Reply | None]

    @property
    def first(self) -> Reply:
        return next(filter(None, self.replies))

    @property
    def changes(self) -> list[bool]:
        """For each run, whether it answered otherwise than the first run that has the question."""
        first = self.first
        return [bool(r and r is not first and r.differs_from(first)) for r in self.replies]


def questions_of(lines: Sequence[Line]) -> list[Question]:
    groups: list[list[Line]] = []
    known: dict[Hashable, list[Line]] = {}
    for line in lines:
        names = [(run, _question_name(answer)) for run, answer in enumerate(line) if answer]
        group = next((known[name] for name in names if name in known), [])
        if not group:
            groups.append(group)
        group.append(line)
        for name in names:
            known.setdefault(name, group)
    return [
        Question([_reply(list(filter(None, column))) for column in zip(*part, strict=True)])
        for group in groups
        for part in _split_if_unrelated(group)
    ]


def _is_one_choice(answer: Answer) -> bool:
    """Whether this is lm-eval's request for one choice, whose answer is (logprob, is_greedy)."""
    said = answer.said
    is_pair = type(said) is tuple and len(said) == 2 and isinstance(said[0], int | float)
    return is_pair and len(answer.request["choices"] or ()) == 1


def _question_name(answer: Answer) -> Hashable:
    request = answer.request
    params = {name: value for name, value in request["params"].items() if name not in _PER_REQUEST}
    choices = None if _is_one_choice(answer) else request["choices"]
    return answer.model.id, encode_key(request | {"params": params, "choices": choices}, "request")


def _split_if_unrelated(group: list[Line]) -> Iterator[list[Line]]:
    firsts = [next(filter(None, line)) for line in group]
    by_choice = defaultdict(list)
    for answer, line in zip(firsts, group, strict=True):
        by_choice[str(answer.request["choices"])].append(line)
    is_shared = not firsts[0].request["query"] or len(by_choice) > _MOST_CHOICES
    yield from by_choice.values() if is_shared and _is_one_choice(firsts[0]) else [group]


def _reply(answers: list[Answer]) -> Reply | None:
    if not answers:
        return None
    answers.sort(key=lambda answer: (_epoch(answer), answer.sample))
    reply = Reply(answers, {}, [])
    for answer in answers:
        choices = answer.request["choices"] or []
        if _is_one_choice(answer):
            reply.logprobs[as_text(choices[0])] = _finite(answer.said[0])
        elif answer.logprobs and answer.said is answer.logprobs and _fit(choices, answer.logprobs):
            reply.logprobs |= zip(map(as_text, choices), map(_finite, answer.logprobs), strict=True)
        else:
            reply.samples.append(answer.refusal or _sample_text(answer.said))
    if _is_one_choice(answers[0]):  # The store does not keep the order of separate requests.
        reply.logprobs = dict(sorted(reply.logprobs.items()))
    return reply


def _fit(choices: Sequence[Any], logprobs: Any) -> bool:
    return isinstance(logprobs, list) and len(choices) == len(logprobs)


def _epoch(answer: Answer) -> int:
    epoch = answer.request["params"].get("epoch")
    return epoch if isinstance(epoch, int) else 0


def _finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _sample_text(said: Any) -> str:
    """Put a text, and what came with it such as a tool call, on lines of their own."""
    has_text = isinstance(said, list) and any(isinstance(part, str) for part in said)
    return "\n".join(map(as_text, said)) if has_text else as_text(said)
