"""The tokens that a stored response stands for, where it says."""

from collections.abc import Iterable
from typing import Any

_INPUT = ("input_tokens", "prompt_tokens")
_OUTPUT = ("output_tokens", "completion_tokens")


def tokens_in(responses: Iterable[Any]) -> dict[str, int]:
    """APIs give counts under `usage`, and lighteval's local backends the tokens themselves."""
    totals = {"input_tokens": 0, "output_tokens": 0}
    for response in responses:
        if type(response) is dict and type(usage := response.get("usage") or response) is dict:
            totals["input_tokens"] += _count(usage.get(_INPUT[0]) or usage.get(_INPUT[1]))
            totals["output_tokens"] += _count(usage.get(_OUTPUT[0]) or usage.get(_OUTPUT[1]))
    return {name: total for name, total in totals.items() if total}


def _count(tokens: Any) -> int:
    if type(tokens) is not list:
        return tokens if type(tokens) is int else 0
    return sum(map(_count, tokens)) if tokens and type(tokens[0]) is list else len(tokens)
