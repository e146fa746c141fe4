"""The tokens that a stored response stands for, where it says."""

from collections.abc import Iterable
from typing import Any


def tokens_in(responses: Iterable[Any]) -> dict[str, int]:
    """APIs give counts under `usage`, and lighteval's local backends the tokens themselves."""
    read = written = 0
    for response in responses:
        if type(response) is dict and type(usage := response.get("usage") or response) is dict:
            read += _count(usage.get("input_tokens") or usage.get("prompt_tokens"))
            written += _count(usage.get("output_tokens") or usage.get("completion_tokens"))
    return {"input_tokens": read, "output_tokens": written} if read or written else {}


def _count(tokens: Any) -> int:
    if type(tokens) is not list:
        return tokens if type(tokens) is int else 0
    return sum(map(_count, tokens)) if tokens and type(tokens[0]) is list else len(tokens)
