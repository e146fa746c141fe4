"""Reads counts of tokens from replies and responses, whichever way their API names them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

# `input_tokens` and `output_tokens` count all that a call read and wrote. `cache_read_tokens` and
# `cache_write_tokens` are the parts of the input that a provider's prompt cache prices otherwise.
Tokens = Mapping[str, float]

_INPUT = ("input_tokens", "prompt_tokens", "promptTokenCount", "prompt_eval_count", "inputTokens")
_OUTPUT = (
    "output_tokens",
    "completion_tokens",
    "candidatesTokenCount",
    "eval_count",
    "outputTokens",
)
_TOTAL = ("total_tokens", "totalTokenCount")
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
# Anthropic and Inspect leave these out of `input_tokens`.
_READ_APART = ("cache_read_input_tokens", "input_tokens_cache_read")
_WRITTEN_APART = ("cache_creation_input_tokens", "input_tokens_cache_write")


def in_responses(responses: Iterable[Any]) -> Tokens:
    """Add up responses. APIs give counts under `usage`, and lighteval the tokens themselves."""
    total: Counter[str] = Counter()
    read = written = 0
    for response in responses:
        if type(response) is not dict:
            continue
        if type(tokens := response.get("input_tokens")) is list:
            read += _count(tokens)
            written += _count(response.get("output_tokens"))
        elif type(usage := response.get("usage") or response) is dict:
            total.update(_in_usage(usage))
    total.update(_without_zeros(input_tokens=read, output_tokens=written))
    return dict(total)


def in_reply(events: Iterable[Any]) -> dict[str, int]:
    """Read one call's reply. A stream gives its counts in several events, and the last holds."""
    usage: dict[str, Any] = {}
    for event in (each for each in events if type(each) is dict):
        for part in (event.get("message"), event.get("response"), event):
            if type(part) is dict:
                own = part.get("usage") or part.get("usageMetadata") or part
                usage |= {k: v for k, v in own.items() if v} if type(own) is dict else {}
    return _in_usage(usage)


def _in_usage(usage: dict[str, Any]) -> dict[str, int]:
    read, written = _first(usage, _INPUT), _first(usage, _OUTPUT)
    if not (read or written):
        return {}
    total = _first(usage, _TOTAL)
    from_cache, to_cache = _first(usage, _READ_APART), _first(usage, _WRITTEN_APART)
    # A gateway may give Anthropic's fields beside a count that includes them. Its total shows so.
    if not total or read + from_cache + to_cache + written <= total:
        read += from_cache + to_cache
    details: dict[str, Any] = next(
        (usage[name] for name in _DETAILS if type(usage.get(name)) is dict), {}
    )
    cached = _first(
        usage | details, ("cached_tokens", "cachedContentTokenCount", "cache_read_tokens")
    )
    return _without_zeros(
        input_tokens=read,
        # Gemini bills its thinking as output, and counts it only in the total.
        output_tokens=max(written, total - read),
        cache_read_tokens=from_cache or cached,
        cache_write_tokens=to_cache or _count(usage.get("cache_write_tokens")),
    )


def _without_zeros(**counts: int) -> dict[str, int]:
    return {name: count for name, count in counts.items() if count}


def _first(usage: dict[str, Any], names: Iterable[str]) -> int:
    for name in names:
        if tokens := usage.get(name):
            return _count(tokens)
    return 0


def _count(tokens: Any) -> int:
    if type(tokens) is not list:
        return tokens if type(tokens) is int and 0 < tokens < 1 << 53 else 0
    return sum(map(_count, tokens)) if tokens and type(tokens[0]) is list else len(tokens)
