"""Counts the tokens of lm-eval's calls, since its responses are bare texts and numbers."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from evalcache import tokens
from evalcache.adapters.client.meter import Meter
from evalcache.adapters.hooks import replaced
from evalcache.adapters.lm_eval import backends
from evalcache.hooks.run import Run


@contextlib.contextmanager
def counting_replies(lm: Any, meter: Meter) -> Iterator[None]:
    """Within this block, count the tokens that an API reports in each reply that is parsed."""

    def counting(parse: Any) -> Any:
        def count_and_parse(outputs: Any, **options: Any) -> Any:
            for reply in filter(None, outputs if type(outputs) is list else [outputs]):
                meter.add(tokens.in_reply([reply]))
            return parse(outputs=outputs, **options)

        return count_and_parse

    with contextlib.ExitStack() as stack:
        if backends.extends(type(lm), "TemplateAPI"):
            for name in ("parse_generations", "parse_logprobs"):
                stack.enter_context(replaced(lm, name, counting(getattr(lm, name))))
        yield


def count_local(lm: Any, meter: Meter, instances: Sequence[Any], responses: Sequence[Any]) -> None:
    """Count a local model's tokens with its tokenizer. A context counts once for each choice."""
    if not (backends.extends(type(lm), "HFLM") or backends.engine_packages(type(lm))):
        return

    @functools.cache
    def length(text: Any) -> int:
        return len(lm.tok_encode(text)) if isinstance(text, str) and text else 0

    try:
        read = sum(length(t) for each in instances for t in each.args[:2] if isinstance(t, str))
        written = sum(length(response) for response in responses if isinstance(response, str))
    except Exception:  # The answers are computed, and a count is not worth losing them for.
        return
    meter.add({"input_tokens": read, "output_tokens": written}, len(instances))


def split_for_budget(lm: Any, run: Run, chunk: list[int]) -> list[list[int]]:
    """Under --max-dollars, cut a chunk into as many requests as an API client sends at once.

    The budget is checked before each part. With no budget, the chunk stays whole.
    """
    if not (run.has_dollar_budget and backends.extends(type(lm), "TemplateAPI")):
        return [chunk]
    size = max(1, lm._concurrent) * max(1, lm._batch_size) * lm.world_size
    return [chunk[start : start + size] for start in range(0, len(chunk), size)]
