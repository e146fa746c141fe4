"""lm-eval's instances as our requests, and its responses as plain data."""

import copy
import json
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from evalcache.adapters.endings import Failed
from evalcache.adapters.links import links_among, links_in
from evalcache.errors import ResponseError
from evalcache.identity.files import image_or_file
from evalcache.identity.secrets import without_credentials
from evalcache.keys import Request

METHODS = ("loglikelihood", "loglikelihood_rolling", "generate_until")


class Asked(NamedTuple):
    instance: Any
    split: str


class FailedScore(float):
    """A log-likelihood that is not stored, and neither is any sum that it is part of."""

    def __add__(self, other: float) -> "FailedScore":
        return FailedScore(float(self) + other)

    __radd__ = __add__


def new_instance(method: str, arguments: Any, task: str | None = None, like: Any = None) -> Any:
    """Return a request of lm-eval's own type. It takes its doc from the one that it is `like`."""
    kind = sys.modules["lm_eval.api.instance"].Instance
    doc, index = getattr(like, "doc", {}), getattr(like, "idx", 0)
    return kind(method, doc, tuple(arguments), index, (task, getattr(like, "doc_id", None), 1))


def has_links(instance: Any) -> bool:
    """Whether it gives an image only by its URL, or has a setting that points at something."""
    attached = [each.get("visual") for each in instance.args[2:] if isinstance(each, Mapping)]
    images = [
        one for each in attached for one in (each if isinstance(each, list | tuple) else [each])
    ]
    settings = {k: v for k, v in generation_settings(instance).items() if k != "until"}
    return links_among(images).has_unseen or (bool(settings) and links_in(settings).has_unseen)


def split_of(task: Any) -> str:
    name = "test_split" if task.has_test_docs() else "validation_split"
    return str(getattr(task.config, name, None) or "")


def to_request(asked: Asked, extras: Mapping[str, Any], *, custom: bool) -> Request:
    instance = asked.instance
    query, *rest = instance.args
    params: dict[str, Any] = dict(extras)
    choices = []
    if hasattr(query, "prompt"):  # Chat messages, as JSON.
        params["messages"] = json.loads(query.prompt)
        query = params["messages"][-1].pop("content")
    if rest and instance.request_type == "loglikelihood":
        choices.append(rest.pop(0))
    elif rest and isinstance(rest[0], Mapping) and instance.request_type == "generate_until":
        params |= {f"gen_kwargs.{k}": v for k, v in without_credentials(rest.pop(0)).items()}
    if rest:
        params["attachments"] = list(map(_attachments, rest))
    if custom:  # It may read anything.
        params |= {"doc": instance.doc, "idx": instance.idx}
    return Request(
        query,
        choices=choices,
        task=instance.task_name or "",
        split=asked.split,
        method=instance.request_type,
        params=params,
    )


def _attachments(given: Any) -> Any:
    images = given.get("visual") if isinstance(given, Mapping) else None
    if images is None:
        return given
    is_list = isinstance(images, list | tuple)
    return {
        **given,
        "visual": list(map(image_or_file, images)) if is_list else image_or_file(images),
    }


def generation_settings(instance: Any) -> Mapping[str, Any]:
    settings = instance.args[1:2] if instance.request_type == "generate_until" else ()
    return settings[0] if settings and isinstance(settings[0], Mapping) else {}


def is_sampled(instance: Any) -> bool:
    settings = generation_settings(instance)
    return bool(settings.get("do_sample") or float(settings.get("temperature") or 0))


def length(instance: Any) -> int:
    """Of the context alone, so that the choices of a question stay side by side."""
    context = instance.args[0]
    return len(getattr(context, "prompt", context))


def for_backend(instance: Any) -> Any:
    """A copy, as backends edit generation settings, which would reach only a cold run's log."""
    twin = copy.copy(instance)
    if generation_settings(instance):
        context, settings, *rest = instance.args
        twin.arguments = (context, copy.deepcopy(settings), *rest)
    return twin


def to_values(reply: Any) -> list[Any]:
    if isinstance(reply, str | bytes | Mapping) or not hasattr(reply, "__iter__"):
        raise ResponseError(
            f"The model returned a {type(reply).__name__}, so nothing of that call was stored. "
            "Make it return a list with one response for each request."
        )
    return list(map(_to_value, reply))


def _to_value(response: Any) -> Any:
    if response is None or isinstance(response, Failed):
        return _failure(None if response is None else "".join(response), response)
    if isinstance(response, FailedScore):
        return _failure(float(response), None)
    if isinstance(response, tuple):
        if response and isinstance(response[0], FailedScore):
            return _failure((float(response[0]), *response[1:]), response[0])
        return tuple(response)
    return "".join(response) if isinstance(response, str) else response


def _failure(plain: Any, mark: Any) -> dict[str, Any]:
    return {"failed": plain, "other_model": getattr(mark, "other_model", None)}


def is_failure(value: Any) -> bool:
    return type(value) is dict and value.keys() == {"failed", "other_model"}


def of_other_model(value: Any) -> tuple[str, Any] | None:
    """Return the model that a failed value is a good answer of, and that answer."""
    return (value["other_model"], value["failed"]) if value["other_model"] else None


def to_response(value: Any) -> Any:
    return value["failed"] if is_failure(value) else value
