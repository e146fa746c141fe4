"""Makes the transformers backend answer a doc the same way, whichever docs share its call.

The backend cuts every prompt of a call to one length, which it takes from the doc with the most
characters. evalcache calls it with only the misses, in chunks, so it would choose other lengths
than in an uncached run. This file works out the uncached run's lengths, and enforces them.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from evalcache.adapters.hooks import replaced
from evalcache.adapters.lighteval.requests import generation_settings
from evalcache.adapters.lighteval.state import State

_TOKENIZER_BATCH = 1024


@dataclasses.dataclass(frozen=True)
class PromptLimit:
    """Where lighteval would cut one doc's prompt, if it were given all the docs at once."""

    tokens: int
    # Whether the prompt is longer than that.
    cuts: bool
    # The prompt's length, if that leaves too little room to generate. It would shorten the answers
    # of its whole batch, so it shares a call only with prompts of the same length.
    crowded_length: int | None


def without_weights(cls: Any, config: Any) -> Any:
    """Build a model with its tokenizer and prompt manager, and an empty network."""
    import torch

    model = object.__new__(cls)

    def create_nothing() -> Any:
        config.model_parallel = model.init_model_parallel(config.model_parallel)[0]
        empty = torch.nn.Module()
        empty.weight = torch.nn.Parameter(torch.zeros(1))
        return empty

    with State.of(model).working(), replaced(model, "_create_auto_model", create_nothing):
        model.__init__(config)
    return model


def prompt_limits(model: Any, docs: Sequence[Any]) -> list[PromptLimit] | None:
    """Return each doc's limit, or None if the model uses continuous batching."""
    if model.continuous_batching:
        return None
    prompts = [model.prompt_manager.prepare_prompt(doc) for doc in docs]
    lengths = []
    for start in range(0, len(prompts), _TOKENIZER_BATCH):
        batch = prompts[start : start + _TOKENIZER_BATCH]
        encoded = model.tokenizer(batch, add_special_tokens=model.add_special_tokens, verbose=False)
        lengths += list(map(len, encoded["input_ids"]))

    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, doc in enumerate(docs):
        groups[generation_settings(doc)].append(index)
    limits = {}
    for members in groups.values():
        longest = max(members, key=lambda index: len(docs[index].query))
        size = docs[longest].generation_size
        limit = forced_limit(model)
        if limit is None:
            limit = model.max_length
            if size is not None:
                tokens = model.tokenizer(prompts[longest], verbose=False)["input_ids"]
                limit = min(limit, len(tokens) + size)
        for index in members:
            kept = min(lengths[index], limit)
            crowded = size is not None and size > 1 and kept + size > model.max_length
            limits[index] = PromptLimit(limit, lengths[index] > limit, kept if crowded else None)
    return [limits[index] for index in range(len(docs))]


def forced_limit(model: Any) -> int | None:
    """Return the model's `max_new_tokens` if lighteval also cuts prompts to it, as 0.13 does."""
    reads_it = "generation_config_dict" in type(model)._padded_greedy_until.__code__.co_names
    limit: int | None = model.generation_config_dict.get("max_new_tokens") if reads_it else None
    return limit


class _CuttingAt:
    """A tokenizer that cuts prompts at one length, whatever the backend asks for."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        self._tokenizer = tokenizer
        self._limit = limit

    def __call__(self, *args: Any, **options: Any) -> Any:
        if options.get("truncation") == "longest_first":
            options["max_length"] = self._limit
        return self._tokenizer(*args, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def cutting_prompts_at(model: Any, limit: PromptLimit) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the model cuts its prompts at `limit`."""
    return replaced(model, "_tokenizer", _CuttingAt(model._tokenizer, limit.tokens))


def reusing_batch_sizes(
    model: Any, found: dict[int, int], limit: PromptLimit | None
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the model does not repeat its search for a batch size.

    `found` holds the sizes so far by input length. One that was found for inputs at least as long
    is reused.
    """
    probe = model._get_batch_size

    def _get_batch_size(max_input_length: int, override_bs: int | None, **options: Any) -> Any:
        if override_bs is not None:
            return override_bs
        needed = max(max_input_length, limit.tokens if limit else 0)
        if not any(length >= needed for length in found):
            found[needed] = probe(needed, override_bs, **options)
        return max(size for length, size in found.items() if length >= needed)

    return replaced(model, "_get_batch_size", _get_batch_size)
