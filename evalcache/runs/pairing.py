"""Lines up the requests of several runs by their content. `diff` and the page both rest on it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from evalcache.canonical import encode_key
from evalcache.owner.questions import Questions
from evalcache.runs.answers import Answer

# One request, with each run's answer to it, or None where a run did not ask it.
Line = list[Answer | None]
_Pairs = list[tuple[Answer, Answer]]

# Each rule pairs what the ones before it have left. A run may ask several models the same, so a
# model's own requests come first. Equal requests come before those with other settings.
_RULES: tuple[Callable[[Answer], Hashable], ...] = (
    lambda answer: (answer.slot, answer.content, answer.model.id),
    lambda answer: (answer.slot, answer.content, answer.model.name),
    lambda answer: (answer.slot, answer.content),
    lambda answer: (answer.slot, answer.question, answer.model.id),
    lambda answer: (answer.slot, answer.question, answer.model.name),
    lambda answer: (answer.slot, answer.question),
)


def line_up(runs: Sequence[Sequence[Answer]]) -> list[Line]:
    """Return a line for each request. A later run's answer is paired with a line's first."""
    lines: dict[Answer, Line] = {}
    for number, answers in enumerate(runs):
        partners = {new: old for old, new in _pairs(list(lines), list(answers))}
        for answer in answers:
            line = lines.setdefault(partners.get(answer, answer), [None] * len(runs))
            line[number] = answer
    return list(lines.values())


def _pairs(left: list[Answer], right: list[Answer]) -> _Pairs:
    pairs: _Pairs = []
    everyone = left
    for rule in _RULES:
        if not (left and right):
            return pairs
        pairs += (found := _pair_equals(left, right, rule))
        taken = {answer for pair in found for answer in pair}
        left, right = ([each for each in side if each not in taken] for side in (left, right))
    return pairs + _pair_edits(left, right, everyone)


def _pair_equals(
    left: list[Answer], right: list[Answer], rule: Callable[[Answer], Hashable]
) -> _Pairs:
    waiting = defaultdict(list)
    for answer in reversed(left):
        waiting[rule(answer)].append(answer)
    return [(equals.pop(), new) for new in right if (equals := waiting.get(rule(new)))]


def _pair_edits(left: list[Answer], right: list[Answer], everyone: list[Answer]) -> _Pairs:
    """Pair questions whose wording was edited. `everyone` shows which words are the template's."""

    def place(answer: Answer) -> Hashable:
        return answer.slot, encode_key(answer.request["choices"], "")

    questions = Questions(
        lambda: [(old.request["query"], place(old), old) for old in left],
        lambda: [answer.request["query"] for answer in everyone],
    )
    partners: dict[Answer, Answer] = {}
    for new in right:
        for old in questions.like(new.request["query"], place(new)):
            partners.setdefault(old, new)
    return list(partners.items())
