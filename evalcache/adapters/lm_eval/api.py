"""Tells an API's failures from its answers, and keeps what was paid for before an error."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from evalcache.adapters.endings import Failed, ended_badly
from evalcache.adapters.hooks import replaced
from evalcache.adapters.lm_eval import backends
from evalcache.adapters.lm_eval.requests import FailedScore


class Receipts:
    """Stands in for lm-eval's cache hook, which a backend tells of each answer as it arrives."""

    def __init__(self, instances: Sequence[Any]) -> None:
        self.answers: dict[int, Any] = {}
        self._waiting: dict[Any, list[int]] = defaultdict(list)
        for position, instance in enumerate(instances):
            if len(instance.args) <= 2:  # With images, the backend reports another prompt.
                self._waiting[_name(instance.request_type, instance.args)].append(position)

    def add_partial(self, method: str, arguments: Any, response: Any) -> None:
        if arguments and (positions := self._waiting.get(_name(method, arguments))):
            self.answers[positions.pop(0)] = response


def _name(method: str, arguments: Any) -> Any:
    # The requests of one call have the same generation settings.
    return method, repr(arguments[:2] if method == "loglikelihood" else arguments[0])


@contextlib.contextmanager
def marking_failures(lm: Any) -> Iterator[None]:
    """lm-eval gives a null or unreadable reply as "", which is also a valid answer."""
    if not backends.extends(type(lm), "TemplateAPI"):
        yield
        return
    parse_texts, parse_scores = lm.parse_generations, lm.parse_logprobs
    module = sys.modules["lm_eval.models.api_models"]
    placeholder = getattr(module, "LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER", "")

    def parse_generations(outputs: Any, **options: Any) -> list[Any]:
        texts = list(parse_texts(outputs=outputs, **options))
        return [
            text if _is_answer(text, choice) else Failed(placeholder if text is None else text)
            for text, choice in zip(texts, _choices(outputs, len(texts)), strict=True)
        ]

    def parse_logprobs(outputs: Any, **options: Any) -> list[Any]:
        scores = list(parse_scores(outputs=outputs, **options))
        return [
            _as_failed(score) if ended_badly(choice) or _is_empty_sum(score) else score
            for score, choice in zip(scores, _choices(outputs, len(scores)), strict=True)
        ]

    with (
        replaced(lm, "parse_generations", parse_generations),
        replaced(lm, "parse_logprobs", parse_logprobs),
    ):
        yield


def marked(lm: Any, reply: Any) -> Any:
    """The older clients show us no reply, and give "" when they give up."""
    cls = type(lm)
    if backends.is_remote(cls) and not backends.extends(cls, "TemplateAPI"):
        return [Failed() if r == "" else _as_failed(r) if _is_empty_sum(r) else r for r in reply]
    return reply


def _choices(outputs: Any, count: int) -> list[Any]:
    """For each answer, the part of the replies that says how it ended."""
    replies = outputs if isinstance(outputs, list) else [outputs]
    try:
        parts = [c for r in replies for c in sorted(r["choices"], key=lambda c: c["index"])]
    except (KeyError, TypeError):  # Not in OpenAI's format.
        parts = replies
    return parts if len(parts) == count else [next(filter(ended_badly, replies), {})] * count


def _is_answer(text: Any, choice: Any) -> bool:
    if ended_badly(choice):
        return False
    return bool(text) or (
        text == ""
        and isinstance(choice.get("text", (choice.get("message") or {}).get("content")), str)
    )


def _is_empty_sum(score: Any) -> bool:
    """A server that ignores `echo` scores no token, and the sum of none is the integer 0."""
    return type(score) is tuple and type(score[0]) is int and score[0] == 0


def _as_failed(score: Any) -> Any:
    return score and (FailedScore(score[0]), *score[1:])
