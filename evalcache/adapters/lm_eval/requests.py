"""Turns lm-eval's `Instance`s into evalcache's requests, and its responses into plain data."""

import copy
import json
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from evalcache.adapters.endings import Failed, NoContent
from evalcache.adapters.links import links_among, links_in
from evalcache.errors import ResponseError
from evalcache.identity.files import image_or_file
from evalcache.identity.secrets import cleaned_options
from evalcache.keys import Request

METHODS = ("loglikelihood", "loglikelihood_rolling", "generate_until")

# An answer with null content is stored as this, since its placeholder may be another next time.
_NO_CONTENT = {"text": None}


class InstanceInSplit(NamedTuple):
    """An lm-eval `Instance` with the split of its doc, which the instance does not know."""

    instance: Any
    split: str


class FailedScore(float):
    """A log-likelihood from a failed call. It is not stored, nor is any sum that includes it."""

    def __add__(self, other: float) -> "FailedScore":
        return FailedScore(float(self) + other)

    __radd__ = __add__


def new_instance(method: str, arguments: Any, task: str | None = None, like: Any = None) -> Any:
    """Return a new lm-eval `Instance`, with the doc and index of the instance `like`, if given."""
    kind = sys.modules["lm_eval.api.instance"].Instance
    doc, index = getattr(like, "doc", {}), getattr(like, "idx", 0)
    return kind(method, doc, tuple(arguments), index, (task, getattr(like, "doc_id", None), 1))


def has_links(instance: Any) -> bool:
    """Return whether an image or a setting of the request links to content that is not keyed."""
    images: list[Any] = []
    for attachment in instance.args[2:]:
        if isinstance(attachment, Mapping):
            visual = attachment.get("visual")
            images += visual if isinstance(visual, list | tuple) else [visual]
    settings = {k: v for k, v in generation_settings(instance).items() if k != "until"}
    return links_among(images).has_unseen or (bool(settings) and links_in(settings).has_unseen)


def split_of(task: Any) -> str:
    """Return the name of the split that lm-eval evaluates for a task."""
    name = "test_split" if task.has_test_docs() else "validation_split"
    return str(getattr(task.config, name, None) or "")


def to_request(asked: InstanceInSplit, extras: Mapping[str, Any], *, custom: bool) -> Request:
    """Return the request that is keyed for an instance.

    `extras` holds whatever else shapes the response, such as seeds. If the model runs `custom`
    code, the whole doc is keyed too, since that code may read it.
    """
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
        params |= {f"gen_kwargs.{k}": v for k, v in cleaned_options(rest.pop(0)).items()}
    if rest:
        params["attachments"] = list(map(_attachments, rest))
    if custom:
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
    """Return a multimodal request's extra argument, with its images in a form that can be keyed."""
    images = given.get("visual") if isinstance(given, Mapping) else None
    if images is None:
        return given
    is_list = isinstance(images, list | tuple)
    return {
        **given,
        "visual": list(map(image_or_file, images)) if is_list else image_or_file(images),
    }


def generation_settings(instance: Any) -> Mapping[str, Any]:
    """Return a request's `gen_kwargs`, which are empty unless it is a generation."""
    if instance.request_type != "generate_until" or len(instance.args) < 2:
        return {}
    settings = instance.args[1]
    return settings if isinstance(settings, Mapping) else {}


def is_sampled(instance: Any) -> bool:
    """Return whether a request asks for a random sample, and not for the greedy answer."""
    settings = generation_settings(instance)
    return bool(settings.get("do_sample") or float(settings.get("temperature") or 0))


def length(instance: Any) -> int:
    """Return the length by which to sort a request into a chunk.

    Only the context counts, so that the choices of a question stay side by side.
    """
    context = instance.args[0]
    return len(getattr(context, "prompt", context))


def for_backend(instance: Any) -> Any:
    """Return a copy of an instance to send to the model.

    Backends edit generation settings. On the original, those edits would show in a cold run's log
    and not in a warm run's.
    """
    duplicate = copy.copy(instance)
    if generation_settings(instance):
        context, settings, *rest = instance.args
        duplicate.arguments = (context, copy.deepcopy(settings), *rest)
    return duplicate


def to_values(reply: Any) -> list[Any]:
    """Return a model's responses as plain data, with each failure in the form of `is_failure`."""
    if isinstance(reply, str | bytes | Mapping) or not hasattr(reply, "__iter__"):
        raise ResponseError(
            f"The model returned a {type(reply).__name__}, so nothing of that call was stored. "
            "Make it return a list with one response for each request."
        )
    return list(map(_to_value, reply))


def _to_value(response: Any) -> Any:
    # `"".join` turns a subclass of str into a plain str.
    if response is None:
        return _failure(None, None)
    if isinstance(response, Failed):
        return _failure("".join(response), response)
    if isinstance(response, NoContent):
        return _NO_CONTENT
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
    """Return whether a value from `to_values` stands for a failed call, which is not stored."""
    return type(value) is dict and value.keys() == {"failed", "other_model"}


def of_other_model(value: Any) -> tuple[str, Any] | None:
    """If a failure is a good answer from another model, return that model's name and the answer."""
    return (value["other_model"], value["failed"]) if value["other_model"] else None


def to_response(value: Any) -> Any:
    """Return the response that lm-eval gets for a value. A failure reaches it unchanged."""
    if type(value) is dict and value == _NO_CONTENT:
        return null_placeholder()
    return value["failed"] if is_failure(value) else value


def null_placeholder() -> str:
    """Return the text that lm-eval puts in place of null content. A variable can set it."""
    module = sys.modules.get("lm_eval.models.api_models")
    return str(getattr(module, "LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER", ""))
