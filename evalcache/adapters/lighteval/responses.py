"""Turns lighteval's `ModelResponse`s into plain data for the store, and back.

A response's plain form, its "value", is a dict of its fields.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from evalcache.adapters.endings import Failed
from evalcache.errors import ResponseError

# A value has this key if the response was of a subclass. It holds the name of that class.
_SUBCLASS = "__class__"
# A value has this key if it must not be stored as this model's answer. It holds None, or the name
# of the other model that wrote the answer.
_FAILED = "__failed__"
# A value has this key if the API said why its text is empty, as a content filter does.
_MEANT = "__empty_on_purpose__"


class EmptyAnswer(str):
    """An answer with no text. It is true, or lighteval would swap it for a plain ""."""

    # The model that it is to be stored under, if that is not the one that the run has accepted.
    other_model: str | None = None

    def __bool__(self) -> bool:
        return True


def to_values(reply: Any) -> list[dict[str, Any]]:
    """Return the value of each response. Raises ResponseError unless `reply` is a list of them."""
    from lighteval.models.model_output import ModelResponse

    if not isinstance(reply, list | tuple):
        raise _not_responses(reply)
    values: list[Any] = []
    for response in reply:
        if type(response) is ModelResponse:
            values.append(_with_failure_noted(vars(response).copy()))
        elif isinstance(response, ModelResponse):
            fields = {f.name: getattr(response, f.name) for f in dataclasses.fields(response)}
            values.append({**fields, **vars(response), _SUBCLASS: type(response).__name__})
        else:
            raise _not_responses(response)
    return values


def to_response(value: dict[str, Any]) -> Any:
    """Rebuild a response from its value, which it takes over. No constructor is run."""
    from lighteval.models.model_output import ModelResponse

    value.pop(_FAILED, None)
    value.pop(_MEANT, None)
    if _SUBCLASS not in value:
        response = object.__new__(ModelResponse)
        response.__dict__ = value
        return response
    name = value[_SUBCLASS]
    cls = next((c for c in _subclasses(ModelResponse) if c.__name__ == name), ModelResponse)
    response = object.__new__(cls)
    for field in value.keys() - {_SUBCLASS}:
        setattr(response, field, value[field])
    return response


def is_failure(value: dict[str, Any], *, empty_is_failure: bool) -> bool:
    """Return whether a value is from a failed call. "" counts only with `empty_is_failure`."""
    text = value["text"]
    is_empty = type(text) is list and (None in text or (empty_is_failure and text == [""]))
    return (is_empty and _MEANT not in value) or _FAILED in value


def of_other_model(value: dict[str, Any]) -> tuple[str, Any] | None:
    """If a failure is a good answer from another model, return that model's name and the answer."""
    answer = {name: member for name, member in value.items() if name != _FAILED}
    return (value[_FAILED], answer) if value.get(_FAILED) else None


def compared_fields(value: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a value that --recheck compares."""
    return {name: value[name] for name in ("text", "logprobs") if value[name]}


def _with_failure_noted(value: dict[str, Any]) -> dict[str, Any]:
    """Turn the marked texts of a value into plain ones, and add a key for each kind of mark."""
    text = value["text"]
    if type(text) is not list or {Failed, EmptyAnswer}.isdisjoint(map(type, text)):
        return value
    authors = {getattr(part, "other_model", None) for part in text}
    if EmptyAnswer in map(type, text):
        value[_MEANT] = True
    if Failed in map(type, text) or any(authors):
        value[_FAILED] = authors.pop() if len(authors) == 1 else None
    value["text"] = [part and "".join(part) for part in text]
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
