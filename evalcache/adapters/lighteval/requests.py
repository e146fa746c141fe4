"""lighteval's docs as our requests, and its responses as plain data."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from evalcache.adapters.endings import Failed
from evalcache.adapters.links import links_among
from evalcache.canonical import encode_key, encoded_once
from evalcache.errors import ResponseError
from evalcache.identity.files import image_or_file
from evalcache.keys import SortedRequest

METHODS = {
    "greedy_until": "GENERATIVE",
    "loglikelihood": "LOGPROBS",
    "loglikelihood_rolling": "PERPLEXITY",
}

_NEVER_KEYED = frozenset({"id", "sampling_methods"})
_NAMED_APART = frozenset({"query", "choices", "task_name"})
# No built-in backend reads these. A field that a later lighteval adds is keyed.
_FOR_METRICS = frozenset({"gold_index", "specific", "original_query", "fewshot_sorting_class"})
_COPIED = frozenset({list, dict})
_SUBCLASS, _FAILED = "__class__", "__failed__"


class RowId(str):
    """A doc's id that also knows its split. A Doc has slots, so there is no other place."""

    split_name = ""

    @classmethod
    def of(cls, row: str, split_name: str) -> "RowId":
        row_id = cls(row)
        row_id.split_name = split_name
        return row_id


def to_requests(
    docs: Sequence[Any], method: str, extras: Sequence[Mapping[str, Any]], *, custom: bool
) -> Iterator[SortedRequest]:
    """`extras` holds, for each doc, what else shapes its response."""
    skipped = _NEVER_KEYED | _NAMED_APART | (frozenset() if custom else _FOR_METRICS)
    shots: dict[int, object] = {}

    def shot(doc: Any) -> object:
        if id(doc) not in shots:
            if custom:
                seen = _fields(doc, _NEVER_KEYED) if dataclasses.is_dataclass(doc) else doc
            else:
                answer = doc.get_golds()[:1]
                seen = {"query": doc.query, "instruction": doc.instruction, "answer": answer}
            shots[id(doc)] = encoded_once(seen, "A few-shot example")
        return shots[id(doc)]

    for doc, extra in zip(docs, extras, strict=True):
        params = _fields(doc, skipped, in_order=True)
        if doc.fewshot_samples:
            params["fewshot_samples"] = list(map(shot, doc.fewshot_samples))
        if extra or hasattr(doc, "__dict__"):
            params = dict(sorted({**params, **extra}.items()))
        split = getattr(doc.id, "split_name", "")
        yield SortedRequest(doc.query, doc.choices, doc.task_name or "", split, method, params)


def has_links(doc: Any) -> bool:
    """Whether the doc, or one of its examples, gives an image only by its URL."""
    docs = [doc, *(doc.fewshot_samples or ())]
    images = [image for each in docs for image in getattr(each, "images", None) or ()]
    return bool(images) and links_among(images).has_unseen


def generation_settings(doc: Any) -> Hashable:
    """Backends take these from the first doc of a batch, so a call must not mix them."""
    grammar = doc.generation_grammar and encode_key(doc.generation_grammar, "generation_grammar")
    stop = tuple(doc.stop_sequences or ())
    return doc.num_samples, doc.use_logits, stop, doc.generation_size, grammar


def length(doc: Any, method: str) -> int:
    """The measure by which lighteval sorts docs into batches."""
    size = operator.length_hint(doc.query)
    if method == "greedy_until" or not doc.choices:
        return size
    return size + max(map(operator.length_hint, doc.choices))


def for_backend(doc: Any) -> Any:
    """A copy, so that a backend's edits reach neither later requests nor only the cold run."""
    kind: Any = type(doc)
    if _is_built_from_fields(kind):
        values = _reader(kind, frozenset(), False)[1](doc)
        return kind(*[value.copy() if type(value) in _COPIED else value for value in values])
    twin = object.__new__(kind)
    for name, value in _members(doc, frozenset()).items():
        setattr(twin, name, value.copy() if type(value) in _COPIED else value)
    return twin


@functools.cache
def _is_built_from_fields(cls: Any) -> bool:
    """lighteval's own Doc is, and its constructor is the quickest way to copy one."""
    is_bare = not (hasattr(cls, "__post_init__") or cls.__dictoffset__)
    return is_bare and cls.__module__.startswith("lighteval.")


def to_values(reply: Any) -> list[dict[str, Any]]:
    from lighteval.models.model_output import ModelResponse

    if not isinstance(reply, list | tuple):
        raise _not_responses(reply)
    values: list[Any] = []
    for response in reply:
        if type(response) is ModelResponse:
            values.append(_marked(vars(response).copy()))
        elif isinstance(response, ModelResponse):
            values.append({**_members(response, frozenset()), _SUBCLASS: type(response).__name__})
        else:
            raise _not_responses(response)
    return values


def response_builder() -> Callable[[dict[str, Any]], Any]:
    from lighteval.models.model_output import ModelResponse

    def build(value: dict[str, Any]) -> Any:
        value.pop(_FAILED, None)
        if _SUBCLASS not in value:
            response = object.__new__(ModelResponse)
            response.__dict__ = value
            return response
        name = value[_SUBCLASS]
        kind = next((c for c in _subclasses(ModelResponse) if c.__name__ == name), ModelResponse)
        response = object.__new__(kind)
        for field in value.keys() - {_SUBCLASS}:
            setattr(response, field, value[field])
        return response

    return build


def is_failure(value: dict[str, Any], *, empty_is_failure: bool) -> bool:
    text = value["text"]
    is_empty = type(text) is list and (None in text or (empty_is_failure and text == [""]))
    return is_empty or _FAILED in value


def of_other_model(value: dict[str, Any]) -> tuple[str, Any] | None:
    """Return the model that a failed value is a good answer of, and that answer."""
    answer = {name: member for name, member in value.items() if name != _FAILED}
    return (value[_FAILED], answer) if value.get(_FAILED) else None


def _marked(value: dict[str, Any]) -> dict[str, Any]:
    if type(text := value["text"]) is list and Failed in map(type, text):
        authors = {getattr(part, "other_model", None) for part in text}
        other_model = authors.pop() if len(authors) == 1 else None
        value |= {"text": [part and "".join(part) for part in text], _FAILED: other_model}
    return value


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in reversed(cls.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)


def _not_responses(value: object) -> ResponseError:
    return ResponseError(
        f"The model returned a {type(value).__name__}, so nothing of that call was stored. "
        "Make it return a list with one ModelResponse for each doc."
    )


@functools.cache
def _reader(
    cls: Any, skipped: frozenset[str], in_order: bool
) -> tuple[list[str], Callable[[Any], Any]]:
    names = [field.name for field in dataclasses.fields(cls) if field.name not in skipped]
    names = sorted(names) if in_order else names
    return names, operator.attrgetter(*names)


def _members(instance: Any, skipped: frozenset[str], in_order: bool = False) -> dict[str, Any]:
    kind: Any = type(instance)
    names, read = _reader(kind, skipped, in_order)
    members = dict(zip(names, read(instance), strict=False))
    if added := getattr(instance, "__dict__", None):
        members.update({name: value for name, value in added.items() if name not in skipped})
    return members


def _fields(doc: Any, skipped: frozenset[str], in_order: bool = False) -> dict[str, Any]:
    fields = _members(doc, skipped, in_order)
    if type(fields["stop_sequences"]) is tuple:
        fields["stop_sequences"] = list(fields["stop_sequences"])
    if type(fields["images"]) in (list, tuple):
        fields["images"] = list(map(image_or_file, fields["images"]))
    return fields
