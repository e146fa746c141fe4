"""Pairs the requests of two runs by their content, and says what differs."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from evalcache.canonical import as_name, decode, encode_key
from evalcache.owner.differences import between, request_fields
from evalcache.owner.questions import Questions
from evalcache.sharing.rows import rows_of
from evalcache.store import runs
from evalcache.store.files import Files
from evalcache.store.records import said


class _Answer(NamedTuple):
    key: str
    model_id: str
    model: str
    request: dict[str, Any]
    draw: int
    said: Any

    @property
    def task(self) -> str:
        """Without lighteval's number of shots."""
        name = str(as_name(self.request["task"]))
        return name.rpartition("|")[0] or name

    @property
    def slot(self) -> Hashable:
        """Which of a question's several requests and repeats this is."""
        epoch = self.request["params"].get("epoch")
        return self.task, self.request["method"], str(self.request["split"]), self.draw, str(epoch)


_Pairs = list[tuple[_Answer, _Answer]]


def compare(
    first: runs.Record, second: runs.Record, stores: Sequence[Sequence[Files]]
) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    left, right = (
        _answers(record, each, fields) for record, each in zip((first, second), stores, strict=True)
    )
    pairs: _Pairs = []
    # A run may ask several models the same, so a model's own requests are paired first.
    for whole, owner in itertools.product((True, False), ("model_id", "model", "draw")):
        pairs += _pair(left, right, functools.partial(_name, owner=owner, whole=whole))
    pairs += _pair_edits(left, right, [old for old, _ in pairs])

    models = dict.fromkeys((old[1:3], new[1:3]) for old, new in pairs)
    if not pairs and len(first["models"]) == len(second["models"]) == 1 and left and right:
        models = {(left[0][1:3], right[0][1:3]): None}
    prompts = [
        (old, new)
        for old, new in pairs
        if encode_key(old.request, "") != encode_key(new.request, "")
    ]
    changed = [
        (old, new) for old, new in pairs if encode_key(old.said, "") != encode_key(new.said, "")
    ]
    return {
        "paired": len(pairs),
        "changed": len(changed),
        "only_first": len(left),
        "only_second": len(right),
        "models": [
            {
                "first": old[1],
                "second": new[1],
                "differences": _sides(fields[old[0]], fields[new[0]]),
            }
            for old, new in models
            if old[0] != new[0]
        ],
        "prompts": [
            _about(old, new)
            | {"differences": _sides(*(request_fields(a.request) for a in (old, new)))}
            for old, new in prompts
        ],
        "answers": [
            _about(old, new) | {"first": old.said, "second": new.said} for old, new in changed
        ],
    }


def _answers(record: runs.Record, stores: Sequence[Files], fields: dict[str, Any]) -> list[_Answer]:
    names = {
        model["id"]: model["name"] for model in [*record["models"], *record.get("borrowed", ())]
    }
    abouts: dict[bytes, Any] = {}
    answers = []
    for _, encoded, row in rows_of(record, stores):
        about = abouts.get(encoded) or abouts.setdefault(encoded, decode(encoded))
        fields[model_id := about["model_id"]] = about["model"]
        request, answer = decode(row.request), said(decode(row.payload))
        answers.append(
            _Answer(row.key.hex(), model_id, names.get(model_id, ""), request, row.draw, answer)
        )
    return sorted(
        answers,
        key=lambda answer: (answer.task, str(answer.request["query"]), answer.draw, answer.key),
    )


def _name(answer: _Answer, *, owner: str, whole: bool) -> Hashable:
    content = answer.request if whole else [answer.request["query"], answer.request["choices"]]
    return getattr(answer, owner), answer.slot, encode_key(content, "request")


def _pair(left: list[_Answer], right: list[_Answer], name: Callable[[_Answer], Hashable]) -> _Pairs:
    """Takes the pairs out of both lists."""
    waiting = defaultdict(list)
    for answer in reversed(left):
        waiting[name(answer)].append(answer)
    return _taken(
        [(waiting[n].pop(), new) for new in right if waiting.get(n := name(new))], left, right
    )


def _pair_edits(left: list[_Answer], right: list[_Answer], others: list[_Answer]) -> _Pairs:
    def place(answer: _Answer) -> Hashable:
        return answer.slot, encode_key(answer.request["choices"], "")

    questions = Questions(
        lambda: [(old.request["query"], place(old), old) for old in left],
        lambda: [answer.request["query"] for answer in (*left, *others)],
    )
    pairs: dict[str, tuple[_Answer, _Answer]] = {}
    for new in right if left else ():
        for old in questions.like(new.request["query"], place(new)):
            pairs.setdefault(old.key, (old, new))
    return _taken(list(pairs.values()), left, right)


def _taken(pairs: _Pairs, left: list[_Answer], right: list[_Answer]) -> _Pairs:
    for side, answers in enumerate((left, right)):
        gone = {id(pair[side]) for pair in pairs}
        answers[:] = [answer for answer in answers if id(answer) not in gone]
    return pairs


def _sides(first: dict[str, Any], second: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"field": name, "first": a, "second": b} for name, a, b in between(first, second)]


def _about(old: _Answer, new: _Answer) -> dict[str, Any]:
    keys = {"first_key": old.key, "second_key": new.key}
    task = as_name(new.request["task"])
    return {"task": task, "query": new.request["query"], "draw": new.draw} | keys
