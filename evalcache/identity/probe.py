"""Probes a server: asks for the log-probabilities of the first token after a few fixed prompts.

These numbers change with the weights, so they expose a new model that is served under an old name.
They also vary a little between calls, so a probe is taken in several rounds to measure that noise.
"""

import dataclasses
import itertools
from typing import Any

from evalcache.identity.servers import Server, ServerQueryFailed

# A new probe is taken this many times, to measure how much the server's own answers vary.
ROUNDS = 4
_PROMPTS = ("The capital of France is", "Write a line of a poem.", "def fibonacci(n):")
# TGI refuses to give more than five.
_TOP_TOKENS, _TOP_TOKENS_OF_TGI = 10, 5
_ROUNDING_ERROR = 1e-6
_LOWEST_LOGPROB = -100.0
_TIMEOUT_SECONDS = 300
# Reading a reply raises one of these if it holds no log-probabilities.
_NO_LOGPROBS = (LookupError, TypeError, AttributeError, ValueError)

# For each prompt, the log-probability of each likely token.
Round = list[dict[str, float]]


@dataclasses.dataclass(frozen=True)
class Probe:
    """The calls that make up one round, on one route."""

    server: Server
    path: str
    bodies: list[dict[str, Any]]

    def take_round(self) -> Round:
        """Send each call once. Return an empty list if this route gives no log-probabilities."""
        try:
            replies = (self.server.ask(self.path, body, _TIMEOUT_SECONDS) for body in self.bodies)
            return [_top_logprobs(reply) for reply in replies]
        except _NO_LOGPROBS:
            return []
        except ServerQueryFailed as failure:
            if failure.status != 500:  # That is how some refuse a model with no chat template.
                raise
            return []


def probes_for(server: Server, kind: str | None) -> list[Probe]:
    """Return the probes to try, beginning with the kind of route that the run itself uses."""
    top = _TOP_TOKENS_OF_TGI if kind == "TGI" else _TOP_TOKENS
    common = {"model": server.model, "max_tokens": 1, "temperature": 0}
    if kind == "llama.cpp":
        # With llama.cpp's prompt cache on, earlier requests move a log-probability by up to 0.005.
        common["cache_prompt"] = False
    options = [common | {"lora_path": adapter} for adapter in server.adapters] or [common]
    chats = [
        {"messages": [{"role": "user", "content": prompt}], "logprobs": True, "top_logprobs": top}
        for prompt in _PROMPTS
    ]
    texts = [{"prompt": prompt, "logprobs": top} for prompt in _PROMPTS]

    def probe(path: str, questions: list[dict[str, Any]]) -> Probe:
        return Probe(server, path, [each | question for each in options for question in questions])

    chat, text = probe("/v1/chat/completions", chats), probe("/v1/completions", texts)
    return [chat, text] if server.applies_template else [text, chat]


def agree(first: list[Round], second: list[Round]) -> bool:
    """Return whether two probes, each given as its rounds, may come from the same model.

    They do if their closest rounds differ no more than two rounds of one of them do.
    """
    within = [*itertools.combinations(first, 2), *itertools.combinations(second, 2)]
    noise = max((_distance(*pair) for pair in within), default=0)
    closest = min(_distance(*pair) for pair in itertools.product(first, second))
    return closest <= noise + _ROUNDING_ERROR


def _distance(first: Round, second: Round) -> float:
    """Return the most that a token's log-probability differs between two rounds."""
    if len(first) != len(second) or not (first and all(first + second)):
        return float("inf")
    pairs = zip(first, second, strict=True)
    return max(max(_largest_move(a, b), _largest_move(b, a)) for a, b in pairs)


def _largest_move(own: dict[str, float], other: dict[str, float]) -> float:
    # A token that the other list lacks is at most as likely as the last one there.
    lowest = min(other.values())
    return max(
        abs(logprob - other[token]) if token in other else logprob - lowest
        for token, logprob in own.items()
    )


def _top_logprobs(reply: Any) -> dict[str, float]:
    logprobs = reply["choices"][0]["logprobs"]
    if "content" in logprobs:
        pairs = [(top["token"], top["logprob"]) for top in logprobs["content"][0]["top_logprobs"]]
    else:
        pairs = list(logprobs["top_logprobs"][0].items())
    if not pairs:
        raise ValueError
    # Two tokens can have the same text. The likelier comes last here, and so is the one kept.
    pairs.sort(key=lambda pair: pair[1])
    return {token: max(_LOWEST_LOGPROB, float(logprob)) for token, logprob in pairs}
