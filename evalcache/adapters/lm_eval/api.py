"""Tells an API's failures from its answers, and sees each answer as it arrives."""

import contextlib
import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from evalcache.adapters.endings import (
    Failed,
    NoContent,
    ended_in_failure,
    from_other_model,
    is_null,
)
from evalcache.adapters.hooks import replaced
from evalcache.adapters.lm_eval import backends
from evalcache.adapters.lm_eval.requests import FailedScore, new_instance, null_placeholder
from evalcache.adapters.routes import SMALL_PROMPT, SMALL_TOKENS
from evalcache.hooks.computing import computing
from evalcache.identity.hosted import snapshot_in


class Arrivals:
    """Stands in for lm-eval's cache hook, which a backend tells of each answer as it arrives."""

    def __init__(self, instances: Sequence[Any], on_answer: Callable[[int, Any], None]) -> None:
        """`on_answer` gets an answer with the place of its request. Twins fill up in order."""
        self._on_answer = on_answer
        # With images, the backend reports another prompt. Such a request is named by its place.
        self._names = [
            _name(instance.request_type, instance.args) if len(instance.args) <= 2 else place
            for place, instance in enumerate(instances)
        ]
        self._waiting: dict[Any, list[int]] = defaultdict(list)
        # How often each answer has been reported, by its request's name and its id.
        self._reported = Counter[tuple[Any, int]]()
        self._kept_alive: list[Any] = []
        for place, name in enumerate(self._names):
            self._waiting[name].append(place)

    def add_partial(self, method: str, arguments: Any, response: Any) -> None:
        if arguments and (places := self._waiting.get(name := _name(method, arguments))):
            self._reported[name, id(response)] += 1
            self._kept_alive.append(response)
            self._on_answer(places.pop(0), response)

    def unreported(self, reply: Sequence[Any]) -> dict[int, Any]:
        """Return the answers in the call's whole reply that did not arrive here, by place."""
        rest = {}
        for name, response in zip(self._names, reply, strict=True):
            if self._reported[name, id(response)]:
                self._reported[name, id(response)] -= 1
            elif self._waiting[name]:
                rest[self._waiting[name].pop(0)] = response
        return dict(sorted(rest.items()))


def _name(method: str, arguments: Any) -> Any:
    # The requests of one call have the same generation settings.
    return method, repr(arguments[:2] if method == "loglikelihood" else arguments[0])


@contextlib.contextmanager
def marking_failures(lm: Any, accepts: Callable[[str], bool]) -> Iterator[None]:
    """Mark what is no answer of this model. lm-eval gives a null reply as "", a valid answer."""
    if not backends.extends(type(lm), "TemplateAPI"):
        yield
        return
    parse_texts, parse_scores = lm.parse_generations, lm.parse_logprobs
    placeholder = null_placeholder()

    def other_model(outputs: Any) -> str | None:
        named = [snapshot_in(reply) for reply in (outputs if type(outputs) is list else [outputs])]
        return next((snapshot for snapshot in named if outputs and not accepts(snapshot)), None)

    def parse_generations(outputs: Any, **options: Any) -> list[Any]:
        texts, other = list(parse_texts(outputs=outputs, **options)), other_model(outputs)
        for at, choice in enumerate(_choices(outputs, len(texts))):
            text = placeholder if texts[at] is None else texts[at]
            if not _is_answer(texts[at], choice):
                texts[at] = Failed(text)
            elif other:
                texts[at] = from_other_model(Failed(text), other)
            elif texts[at] is None:
                texts[at] = NoContent(text)
        return texts

    def parse_logprobs(outputs: Any, **options: Any) -> list[Any]:
        scores, other = list(parse_scores(outputs=outputs, **options)), other_model(outputs)
        for at, choice in enumerate(_choices(outputs, len(scores))):
            if ended_in_failure(choice) or _is_empty_sum(scores[at]):
                scores[at] = _as_failed(scores[at])
            elif other and scores[at]:
                scores[at] = (from_other_model(FailedScore(scores[at][0]), other), *scores[at][1:])
        return scores

    with (
        replaced(lm, "parse_generations", parse_generations),
        replaced(lm, "parse_logprobs", parse_logprobs),
    ):
        yield


def small_call(lm: Any) -> str | None:
    """Ask the backend for a few tokens, and return the model that its reply names."""
    named: list[str] = []

    def note(snapshot: str) -> bool:
        named.append(snapshot)
        return True

    prompt = SMALL_PROMPT
    if backends.sends_messages(type(lm)):
        prompt = lm.apply_chat_template([{"role": "user", "content": SMALL_PROMPT}])
    instance = new_instance("generate_until", (prompt, {"max_gen_toks": SMALL_TOKENS}))
    with (
        contextlib.suppress(Exception),  # If it matters, the run's own calls will raise it too.
        computing(),
        replaced(lm, "cache_hook", Arrivals([], lambda place, response: None)),
        marking_failures(lm, note),
    ):
        lm.generate_until([instance])
    return next(iter(named), None)


def stop_words_sent(lm: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a call that depends on `num_concurrent`, as the model really gets it.

    Sent one by one, calls also stop at the model's EOS string. Sent at once, they stop at the
    backend's default instead, if it has one.
    """
    if not backends.extends(type(lm), "TemplateAPI") or not (lm.eos_string or lm._concurrent > 1):
        return {}
    messages = [{"role": "user", "content": SMALL_PROMPT}]
    one_by_one, at_once = (
        lm._create_payload(messages, generate=True, gen_kwargs=copy.deepcopy(settings), **eos)
        for eos in ({"eos": lm.eos_string}, {})
    )
    sent, other = (at_once, one_by_one) if lm._concurrent > 1 else (one_by_one, at_once)
    return {f"sent.{name}": value for name, value in sent.items() if other.get(name) != value}


def mark_empty_replies(lm: Any, reply: Any) -> Any:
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
    return parts if len(parts) == count else [next(filter(ended_in_failure, replies), {})] * count


def _is_answer(text: Any, choice: Any) -> bool:
    if ended_in_failure(choice):
        return False
    return bool(text) or (bool(choice.keys() & {"message", "text"}) and not is_null(choice))


def _is_empty_sum(score: Any) -> bool:
    """A server that ignores `echo` scores no token, and the sum of none is the integer 0."""
    return type(score) is tuple and type(score[0]) is int and score[0] == 0


def _as_failed(score: Any) -> Any:
    return score and (FailedScore(score[0]), *score[1:])
