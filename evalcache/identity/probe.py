"""A server's odds for the first token of a few fixed prompts. Other weights give other odds."""

from typing import Any

from evalcache.identity.servers import Server

# Above the noise of a busy server, and far below what a fine-tune or a quantisation does.
TOLERANCE = 0.1
_PROMPTS = ("The capital of France is", "Write a line of a poem.", "def fibonacci(n):")
_TOP = 10
_TIMEOUT_SECONDS = 300

# For each prompt, the log-probability of each likely token.
Probe = list[dict[str, float]]


def take_probe(server: Server) -> Probe:
    """Empty if the server gives no log-probabilities."""
    options = {"model": server.model, "max_tokens": 1, "temperature": 0}
    for path, read in (("/v1/chat/completions", _of_chat), ("/v1/completions", _of_text)):
        try:
            return [read(server, path, options, prompt) for prompt in _PROMPTS]
        except (LookupError, TypeError, AttributeError, ValueError):
            continue
    return []


def agree(first: Probe, second: Probe) -> bool:
    """A token that one of them lacks is at most as likely as its last."""
    return len(first) == len(second) and all(
        abs(odds - other[token]) <= TOLERANCE
        if token in other
        else odds <= min(other.values()) + TOLERANCE
        for pair in zip(first, second, strict=True)
        for own, other in (pair, pair[::-1])
        for token, odds in own.items()
    )


def _of_chat(server: Server, path: str, options: dict[str, Any], prompt: str) -> dict[str, float]:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "logprobs": True,
        "top_logprobs": _TOP,
    }
    return _odds(server.ask(path, options | body, _TIMEOUT_SECONDS))


def _of_text(server: Server, path: str, options: dict[str, Any], prompt: str) -> dict[str, float]:
    return _odds(server.ask(path, options | {"prompt": prompt, "logprobs": _TOP}, _TIMEOUT_SECONDS))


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
