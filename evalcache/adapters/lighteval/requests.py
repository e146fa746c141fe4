"""Turns lighteval's `Doc`s into evalcache's requests."""

import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from evalcache.adapters.links import links_among
from evalcache.canonical import encode_key, encoded_once
from evalcache.identity.files import image_or_file
from evalcache.keys import SortedRequest

# Each request method of a model, and the name of its `SamplingMethod`.
METHODS = {
    "greedy_until": "GENERATIVE",
    "loglikelihood": "LOGPROBS",
    "loglikelihood_rolling": "PERPLEXITY",
}

_NEVER_KEYED = frozenset({"id", "sampling_methods"})
# These fields of a doc have their own place in a request. The others go into its `params`.
_NOT_PARAMS = frozenset({"query", "choices", "task_name"})
# No built-in backend reads these. A field that a later lighteval adds is keyed.
_FOR_METRICS = frozenset({"gold_index", "specific", "original_query", "fewshot_sorting_class"})


class RowId(str):
    """A doc's id that also knows its split. A Doc has slots, so there is no other place."""

    split_name = ""

    @classmethod
    def of(cls, row: str, split_name: str) -> "RowId":
        """Return the id of the doc with this row number in this split."""
        row_id = cls(row)
        row_id.split_name = split_name
        return row_id


def to_requests(
    docs: Sequence[Any], method: str, extras: Sequence[Mapping[str, Any]], *, custom: bool
) -> Iterator[SortedRequest]:
    """Yield the request that is keyed for each doc.

    `extras` holds, for each doc, whatever else shapes its response. If the model runs `custom`
    code, the fields for metrics are keyed too, since that code may read them.
    """
    skipped = _NEVER_KEYED | _NOT_PARAMS | (frozenset() if custom else _FOR_METRICS)
    # Many docs share their few-shot examples, so each example is encoded once.
    examples: dict[int, object] = {}

    def encoded_example(doc: Any) -> object:
        if id(doc) not in examples:
            if custom:
                keyed = _keyed_fields(doc, _NEVER_KEYED) if dataclasses.is_dataclass(doc) else doc
            else:
                answer = doc.get_golds()[:1]
                keyed = {"query": doc.query, "instruction": doc.instruction, "answer": answer}
            examples[id(doc)] = encoded_once(keyed, "A few-shot example")
        return examples[id(doc)]

    for doc, extra in zip(docs, extras, strict=True):
        params = _keyed_fields(doc, skipped)
        if doc.fewshot_samples:
            params["fewshot_samples"] = list(map(encoded_example, doc.fewshot_samples))
        params = dict(sorted({**params, **extra}.items()))
        split = getattr(doc.id, "split_name", "")
        yield SortedRequest(doc.query, doc.choices, doc.task_name or "", split, method, params)


def has_links(doc: Any) -> bool:
    """Return whether the doc, or one of its few-shot examples, gives an image only by its URL."""
    docs = [doc, *(doc.fewshot_samples or ())]
    images = [image for each in docs for image in getattr(each, "images", None) or ()]
    return bool(images) and links_among(images).has_unseen


def generation_settings(doc: Any) -> Hashable:
    """Return a doc's generation settings, in a form that can be compared and hashed.

    Backends take these from the first doc of a batch, so one call must not mix them.
    """
    grammar = doc.generation_grammar and encode_key(doc.generation_grammar, "generation_grammar")
    stop = tuple(doc.stop_sequences or ())
    return doc.num_samples, doc.use_logits, stop, doc.generation_size, grammar


def length(doc: Any, method: str) -> int:
    """Return the length in characters by which lighteval sorts docs into batches."""
    size = operator.length_hint(doc.query)
    if method == "greedy_until" or not doc.choices:
        return size
    return size + max(map(operator.length_hint, doc.choices))


def for_backend(doc: Any) -> Any:
    """Return a copy of a doc to send to the model, with its lists and dicts copied too.

    Backends edit docs. On the original, those edits would change the keys of later requests, and
    would show in a cold run's results but not in a warm run's.
    """
    duplicate = object.__new__(type(doc))
    for name, value in _attributes(doc).items():
        setattr(duplicate, name, value.copy() if type(value) in (list, dict) else value)
    return duplicate


@functools.cache
def _field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def _attributes(doc: Any) -> dict[str, Any]:
    """Return a doc's dataclass fields, and any other attributes that a subclass has set."""
    cls: Any = type(doc)
    return {name: getattr(doc, name) for name in _field_names(cls)} | getattr(doc, "__dict__", {})


def _keyed_fields(doc: Any, skipped: frozenset[str]) -> dict[str, Any]:
    """Return a doc's attributes but the `skipped` ones, in the form in which they are keyed."""
    fields = {name: value for name, value in _attributes(doc).items() if name not in skipped}
    if type(fields["stop_sequences"]) is tuple:
        fields["stop_sequences"] = list(fields["stop_sequences"])
    if type(fields["images"]) in (list, tuple):
        fields["images"] = list(map(image_or_file, fields["images"]))
    return fields
