"""Reads how many tokens a call took, from an API's reply or from a harness's response.

Each API has its own names for these counts. The functions here return them as `Tokens`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

# `input_tokens` and `output_tokens` count all that a call read and wrote. `cache_read_tokens` and
# `cache_write_tokens` are the parts of the input that a provider's prompt cache prices otherwise.
Tokens = Mapping[str, float]

# Each of these lists the names that the APIs give to one count.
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
_CACHE_READS = ("cached_tokens", "cachedContentTokenCount", "cache_read_tokens")
# Anthropic and Inspect leave these two out of `input_tokens`.
_SEPARATE_CACHE_READS = ("cache_read_input_tokens", "input_tokens_cache_read")
_SEPARATE_CACHE_WRITES = ("cache_creation_input_tokens", "input_tokens_cache_write")

# A larger count is nonsense, and a float could not hold it exactly.
_TOO_MANY = 1 << 53


def in_responses(responses: Iterable[Any]) -> Tokens:
    """Return the total tokens of these responses. One that gives no counts adds nothing.

    An API's response has its counts under `usage` or at its top. lighteval's has the token ids.
    """
    total: Counter[str] = Counter()
    read = written = 0
    for response in responses:
        if type(response) is not dict:
            continue
        usage = response.get("usage") or response
        if type(response.get("input_tokens")) is list:
            read += _count(response["input_tokens"])
            written += _count(response.get("output_tokens"))
        elif type(usage) is dict:
            total.update(_in_usage(usage))
    total.update(_without_zeros(input_tokens=read, output_tokens=written))
    return dict(total)


def in_reply(events: Iterable[Any]) -> dict[str, int]:
    """Return the tokens of one call, given its reply's JSON or each event of its stream.

    A stream may give a count several times. Then the last that is not zero holds.
    """
    usage: dict[str, Any] = {}
    for event in events:
        if type(event) is not dict:
            continue
        for part in (event.get("message"), event.get("response"), event):
            if type(part) is not dict:
                continue
            counts = part.get("usage") or part.get("usageMetadata") or part
            if type(counts) is dict:
                usage |= {name: count for name, count in counts.items() if count}
    return _in_usage(usage)


def _in_usage(usage: dict[str, Any]) -> dict[str, int]:
    """Translate any API's counts to the names of `Tokens`, and leave out those that are zero."""
    read, written = _first_count(usage, _INPUT), _first_count(usage, _OUTPUT)
    if not (read or written):
        return {}
    total = _first_count(usage, _TOTAL)
    from_cache, to_cache = (
        _first_count(usage, _SEPARATE_CACHE_READS),
        _first_count(usage, _SEPARATE_CACHE_WRITES),
    )
    # A gateway may give Anthropic's fields beside a count that includes them. Its total shows so.
    if not total or read + from_cache + to_cache + written <= total:
        read += from_cache + to_cache
    details: dict[str, Any] = next(
        (usage[name] for name in _DETAILS if type(usage.get(name)) is dict), {}
    )
    cached = _first_count(usage | details, _CACHE_READS)
    return _without_zeros(
        input_tokens=read,
        # Gemini bills its thinking as output, and counts it only in the total.
        output_tokens=max(written, total - read),
        cache_read_tokens=from_cache or cached,
        cache_write_tokens=to_cache or _count(usage.get("cache_write_tokens")),
    )


def _without_zeros(**counts: int) -> dict[str, int]:
    return {name: count for name, count in counts.items() if count}


def _first_count(usage: dict[str, Any], names: Iterable[str]) -> int:
    for name in names:
        if tokens := usage.get(name):
            return _count(tokens)
    return 0


def _count(tokens: Any) -> int:
    """Return the number of tokens in a count, a list of ids or a list of such lists, or else 0."""
    if type(tokens) is int:
        return tokens if 0 < tokens < _TOO_MANY else 0
    if type(tokens) is not list:
        return 0
    if tokens and type(tokens[0]) is list:
        return sum(map(_count, tokens))
    return len(tokens)
