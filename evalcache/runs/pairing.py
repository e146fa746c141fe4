"""Finds the answers of different runs that belong to the same request.

Requests are paired by their content and never by their position, since a data set may have been
reordered, cut or reworded between two runs.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from evalcache.canonical import encode_key
from evalcache.owner.questions import Questions
from evalcache.runs.answers import Answer

# Each run's answer to one request, in the order of the runs. It is None for a run that did not ask.
PairedAnswers = tuple[Answer | None, ...]
# For each answer of a later run that could be paired, the earlier answer that it goes with.
_Partners = dict[Answer, Answer]
# Two answers can be paired if a rule gives the same value for both.
_MatchRule = Callable[[Answer], Hashable]


def pair_answers(runs: Sequence[Sequence[Answer]]) -> list[PairedAnswers]:
    """Group the runs' answers by request. Each answer is in exactly one group.

    An answer joins a group by matching that group's earliest answer.
    """
    # A group is known by its earliest answer. Each run's column maps that to the run's own answer.
    earliest: list[Answer] = []
    columns: list[dict[Answer, Answer]] = []
    for answers in runs:
        partners = _find_partners(earliest, answers)
        columns.append({partners.get(answer, answer): answer for answer in answers})
        earliest += [answer for answer in answers if answer not in partners]
    return [tuple(column.get(first) for column in columns) for first in earliest]


def _same_request(answer: Answer) -> tuple[Hashable, ...]:
    return answer.task, answer.sample, answer.encoded_request


def _same_question(answer: Answer) -> tuple[Hashable, ...]:
    """Match on what is asked, whatever the settings and the few-shot examples are."""
    request = answer.request
    return *_position(answer), encode_key([request["query"], request["choices"]], "request")


def _position(answer: Answer) -> tuple[Hashable, ...]:
    """Return which of a question's several requests and samples an answer is for."""
    request = answer.request
    epoch = request["params"].get("epoch")
    return answer.task, str(request["method"]), str(request["split"]), answer.sample, str(epoch)


# Each rule pairs what the ones before it have left. A run may ask several models the same, so a
# model's own requests come first. Equal requests come before those with other settings.
_RULES: tuple[_MatchRule, ...] = (
    lambda answer: (*_same_request(answer), answer.model.id),
    lambda answer: (*_same_request(answer), answer.model.name),
    _same_request,
    lambda answer: (*_same_question(answer), answer.model.id),
    lambda answer: (*_same_question(answer), answer.model.name),
    _same_question,
)


def _find_partners(all_old: Sequence[Answer], all_new: Sequence[Answer]) -> _Partners:
    partners: _Partners = {}
    old, new = all_old, all_new
    for rule in _RULES:
        if not (old and new):
            return partners
        partners |= _pair_by_rule(old, new, rule)
        taken = set(partners.values())
        old = [answer for answer in old if answer not in taken]
        new = [answer for answer in new if answer not in partners]
    return partners | _pair_reworded(old, new, all_old)


def _pair_by_rule(old: Sequence[Answer], new: Sequence[Answer], rule: _MatchRule) -> _Partners:
    """Pair the answers that a rule matches. Where it matches several, they are paired in order."""
    waiting = defaultdict(list)
    for answer in reversed(old):
        waiting[rule(answer)].append(answer)
    partners = {}
    for answer in new:
        if matches := waiting.get(rule(answer)):
            partners[answer] = matches.pop()
    return partners


def _pair_reworded(
    old: Sequence[Answer], new: Sequence[Answer], all_old: Sequence[Answer]
) -> _Partners:
    """Pair questions whose wording was edited. `all_old` shows which words are the template's."""

    def place(answer: Answer) -> Hashable:
        return _position(answer), encode_key(answer.request["choices"], "")

    questions = Questions(
        lambda: [(answer.request["query"], place(answer), answer) for answer in old],
        lambda: [answer.request["query"] for answer in all_old],
    )
    successors: dict[Answer, Answer] = {}
    for answer in new:
        for similar in questions.like(answer.request["query"], place(answer)):
            successors.setdefault(similar, answer)
    return {later: earlier for earlier, later in successors.items()}
