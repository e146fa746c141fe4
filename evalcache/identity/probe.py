"""A server's odds for the first token of a few fixed prompts. Other weights give other odds."""

import contextlib
import itertools
from typing import Any

from evalcache.identity.servers import LookFailed, Server

# A new probe is taken this many times, to measure how much the server's own answers vary.
ROUNDS = 4
_PROMPTS = ("The capital of France is", "Write a line of a poem.", "def fibonacci(n):")
# TGI refuses to give more than five.
_TOP_TOKENS, _TOP_TOKENS_OF_TGI = 10, 5
_ROUNDING = 1e-6
_TIMEOUT_SECONDS = 300

# For each prompt, the log-probability of each likely token.
Round = list[dict[str, float]]


def take_round(server: Server, kind: str | None) -> Round:
    """Send each prompt once. The result is empty if the server gives no log-probabilities."""
    top = _TOP_TOKENS_OF_TGI if kind == "TGI" else _TOP_TOKENS
    common = {"model": server.model, "max_tokens": 1, "temperature": 0}
    options = [common | {"lora_path": adapter} for adapter in server.adapters] or [common]
    chats = [
        {"messages": [{"role": "user", "content": prompt}], "logprobs": True, "top_logprobs": top}
        for prompt in _PROMPTS
    ]
    texts = [{"prompt": prompt, "logprobs": top} for prompt in _PROMPTS]
    for path, questions in (("/v1/chat/completions", chats), ("/v1/completions", texts)):
        bodies = [each | question for each in options for question in questions]
        try:
            with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):
                return [_odds(server.ask(path, body, _TIMEOUT_SECONDS)) for body in bodies]
        except LookFailed as failure:
            if failure.status != 500:  # That is how some refuse a model with no chat template.
                raise
    return []


def agree(first: list[Round], second: list[Round]) -> bool:
    """Whether two probes come as close to each other as the rounds of one of them do."""
    within = (pair for probe in (first, second) for pair in itertools.combinations(probe, 2))
    noise = max(itertools.starmap(_distance, within), default=0)
    return min(itertools.starmap(_distance, itertools.product(first, second))) <= noise + _ROUNDING


def _distance(first: Round, second: Round) -> float:
    """Return the most that a token has moved.

    A token that one round lacks is at most as likely as the last that it lists.
    """
    if len(first) != len(second) or not (first and all(first + second)):
        return float("inf")
    return max(
        abs(odds - other[token]) if token in other else odds - min(other.values())
        for pair in zip(first, second, strict=True)
        for own, other in (pair, pair[::-1])
        for token, odds in own.items()
    )


def _odds(reply: Any) -> dict[str, float]:
    logprobs = reply["choices"][0]["logprobs"]
    if "content" in logprobs:
        pairs = [(top["token"], top["logprob"]) for top in logprobs["content"][0]["top_logprobs"]]
    else:
        pairs = list(logprobs["top_logprobs"][0].items())
    if not pairs:
        raise ValueError
    # Two tokens can read alike. Then the likelier counts.
    return {token: max(-100.0, float(odds)) for token, odds in sorted(pairs, key=lambda p: p[1])}
