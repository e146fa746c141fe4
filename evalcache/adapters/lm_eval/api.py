"""Tells an API's failures from its answers, and keeps what was paid for before an error."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from evalcache.adapters.hooks import replaced
from evalcache.adapters.lm_eval import backends
from evalcache.adapters.lm_eval.requests import Failed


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
    parse = lm.parse_generations
    placeholder = sys.modules["lm_eval.models.api_models"].LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER

    def parse_generations(outputs: Any, **options: Any) -> list[Any]:
        texts = list(parse(outputs=outputs, **options))
        choices = _choices(outputs)
        if len(choices) != len(texts):
            choices = [{}] * len(texts)
        return [
            text if _is_answer(text, choice) else Failed(placeholder if text is None else text)
            for text, choice in zip(texts, choices, strict=True)
        ]

    with replaced(lm, "parse_generations", parse_generations):
        yield


def marked(lm: Any, reply: Any) -> Any:
    """The older clients show us no reply, and give "" when they give up."""
    cls = type(lm)
    if backends.is_remote(cls) and not backends.extends(cls, "TemplateAPI"):
        return [Failed() if response == "" else response for response in reply]
    return reply


def _choices(outputs: Any) -> list[Any]:
    try:
        return [
            choice
            for reply in (outputs if isinstance(outputs, list) else [outputs])
            for choice in sorted(reply["choices"], key=lambda choice: choice["index"])
        ]
    except (KeyError, TypeError):  # Not in OpenAI's format.
        return []


def _is_answer(text: Any, choice: Any) -> bool:
    if choice.get("finish_reason") == "content_filter":
        return False
    sent = choice.get("text", (choice.get("message") or {}).get("content"))
    return bool(text) or (text == "" and isinstance(sent, str))
