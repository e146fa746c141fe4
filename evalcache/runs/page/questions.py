"""Gathers paired requests into questions.

One question may take several requests: lm-eval sends one for each choice, and a question that is
sampled several times has one for each sample.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from evalcache.canonical import encode_key
from evalcache.runs.answers import Answer
from evalcache.runs.conversations import as_text
from evalcache.runs.pairing import PairedAnswers

# lm-eval sends each choice as a request of its own, and only their context ties them together. A
# context with more choices than there are letters is taken for one that many questions share.
_MOST_CHOICES = 26
# These parameters differ between the samples or the choices of one question.
_PER_REQUEST = ("epoch", "idx")

# The requests of one question, each with every run's answer.
_Requests = list[PairedAnswers]


@dataclasses.dataclass
class Reply:
    """All that one run answered to a question."""

    answers: list[Answer]
    # The logprob of each choice that was scored. A logprob that is not finite is None.
    logprobs: dict[str, float | None]
    # The text of each sample that was generated.
    samples: list[str]
    # The harness's scores, which `reply_scores.attach_scores` fills in.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def task(self) -> str:
        return self.answers[0].task

    @property
    def best_choice(self) -> str | None:
        """The likeliest choice, if there are several to choose from."""
        known = {choice: value for choice, value in self.logprobs.items() if value is not None}
        if not known or len(self.logprobs) < 2:
            return None
        return max(known, key=known.__getitem__)

    @property
    def is_refused(self) -> bool:
        """Whether the API marked any of its answers as a refusal."""
        return any(answer.response.refusal is not None for answer in self.answers)

    def differs_from(self, other: "Reply") -> bool:
        """Return whether another run answered otherwise.

        Logprobs move with any change of a model, so among choices only the likeliest counts.
        """
        if self.best_choice is not None:
            return self.best_choice != other.best_choice
        pairs = zip(self.answers, other.answers, strict=False)
        return not all(own.has_same_output(theirs) for own, theirs in pairs)


@dataclasses.dataclass
class Question:
    """A question, with each run's reply, or None where a run did not ask it."""

    replies: list[Reply | None]

    @property
    def first_reply(self) -> Reply:
        """The reply of the first run that asked the question."""
        return next(filter(None, self.replies))

    def is_changed_in(self, run: int) -> bool:
        """Return whether the run at this index answered otherwise than `first_reply`."""
        reply, first = self.replies[run], self.first_reply
        return reply is not None and reply is not first and reply.differs_from(first)

    @property
    def has_changed(self) -> bool:
        """Whether the answer or a score differs between any of the runs."""
        scores = [reply.metrics for reply in self.replies if reply and reply.metrics]
        has_other_score = any(each != scores[0] for each in scores)
        return has_other_score or any(map(self.is_changed_in, range(len(self.replies))))


def gather_questions(paired: Sequence[PairedAnswers]) -> list[Question]:
    """Return the questions that these requests make up, in the order of their first requests."""
    questions = []
    for group in _group_by_context(paired):
        for requests in _split_shared_context(group):
            by_run = [list(filter(None, answers)) for answers in zip(*requests, strict=True)]
            questions.append(Question([_reply(answers) if answers else None for answers in by_run]))
    return questions


def _group_by_context(paired: Sequence[PairedAnswers]) -> list[_Requests]:
    """Group the requests that have the same context in any one run."""
    groups: list[_Requests] = []
    group_of: dict[Hashable, _Requests] = {}
    for answers in paired:
        contexts = [(run, _context(answer)) for run, answer in enumerate(answers) if answer]
        group = next((group_of[context] for context in contexts if context in group_of), None)
        if group is None:
            group = []
            groups.append(group)
        group.append(answers)
        for context in contexts:
            group_of.setdefault(context, group)
    return groups


def _context(answer: Answer) -> Hashable:
    """Return what an answer's request has in common with the others of its question."""
    request = answer.request
    params = {name: value for name, value in request["params"].items() if name not in _PER_REQUEST}
    choices = None if _is_for_one_choice(answer) else request["choices"]
    return answer.model.id, encode_key(request | {"params": params, "choices": choices}, "request")


def _is_for_one_choice(answer: Answer) -> bool:
    """Return whether this is lm-eval's (logprob, is_greedy) for a single choice."""
    output = answer.response.output
    is_pair = type(output) is tuple and len(output) == 2 and isinstance(output[0], int | float)
    return is_pair and len(answer.request["choices"] or ()) == 1


def _split_shared_context(group: _Requests) -> list[_Requests]:
    """Make a question of each choice, if the context is empty or too common to be a question."""
    earliest = [next(filter(None, answers)) for answers in group]
    if not _is_for_one_choice(earliest[0]):
        return [group]
    by_choice = defaultdict(list)
    for answer, answers in zip(earliest, group, strict=True):
        by_choice[str(answer.request["choices"])].append(answers)
    if not earliest[0].request["query"] or len(by_choice) > _MOST_CHOICES:
        return list(by_choice.values())
    return [group]


def _reply(answers: list[Answer]) -> Reply:
    answers.sort(key=lambda answer: (_epoch(answer), answer.sample))
    logprobs: dict[str, float | None] = {}
    samples = []
    for answer in answers:
        choices, response = answer.request["choices"] or [], answer.response
        output = response.output
        if _is_for_one_choice(answer):
            logprobs[as_text(choices[0])] = _finite(output[0])
        elif response.is_logprobs and isinstance(output, list) and len(output) == len(choices):
            logprobs |= zip(map(as_text, choices), map(_finite, output), strict=True)
        else:
            samples.append(response.refusal or _sample_text(output))
    if _is_for_one_choice(answers[0]):  # The store does not keep the order of separate requests.
        logprobs = dict(sorted(logprobs.items()))
    return Reply(answers, logprobs, samples)


def _epoch(answer: Answer) -> int:
    epoch = answer.request["params"].get("epoch")
    return epoch if isinstance(epoch, int) else 0


def _finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _sample_text(output: Any) -> str:
    """Put a text, and what came with it such as a tool call, on lines of their own."""
    has_text = isinstance(output, list) and any(isinstance(part, str) for part in output)
    return "\n".join(map(as_text, output)) if has_text else as_text(output)
