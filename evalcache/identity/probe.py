"""A server's log-probabilities for the first token of a few prompts, which follow its weights."""

import dataclasses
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
        """Return an empty list if the server gives no log-probabilities here."""
        try:
            replies = (self.server.ask(self.path, body, _TIMEOUT_SECONDS) for body in self.bodies)
            return [_top_logprobs(reply) for reply in replies]
        except _NO_LOGPROBS:
            return []
        except LookFailed as failure:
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
    probes = [
        Probe(server, path, [each | question for each in options for question in questions])
        for path, questions in (("/v1/chat/completions", chats), ("/v1/completions", texts))
    ]
    return probes if server.applies_template else probes[::-1]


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
        abs(logprob - other[token]) if token in other else logprob - min(other.values())
        for pair in zip(first, second, strict=True)
        for own, other in (pair, pair[::-1])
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
    # Two tokens can read alike. Then the likelier counts.
    return {
        token: max(-100.0, float(logprob)) for token, logprob in sorted(pairs, key=lambda p: p[1])
    }
