"""Names what differs between two requests or two models."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from evalcache.canonical import encode_key
from evalcache.identity.readable import HAS_DIGESTS
from evalcache.identity.secrets import cleaned_options

_PLAIN_WORDS = {"query": "prompt", "fewshot_samples": "few-shots"}
_PHRASES = {
    "epoch": "new epoch",
    "repeat": "new repeat",
    "ignored by rule": "other --ignore-text or --ignore-field",
    "server restarts": "the server has forgotten the conversation",
    "links.run": "what it links to may have changed",
    "server.arguments": "the server's command line changed",
    "server.posts": "the run posted something else to the server",
    "server.probe": "the server answers its probe differently",
    "server.process": "the server is another process",
    "server.run": "no evidence that the server is the same",
}
_PROMPTS = ("query", "choices", "messages", "fewshot_samples", "doc")
_SHORT_TEXT = 24
_FIELDS_NAMED = 3


class Difference(NamedTuple):
    """A field, with its value in what is stored and in what was asked."""

    field: str
    stored: Any
    asked: Any


def between(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> list[Difference]:
    """Return the fields whose values would not give the same key."""
    return [
        Difference(field, _shown(stored, field), _shown(asked, field))
        for field in {**stored, **asked}
        if (field in stored) != (field in asked)
        or encode_key(stored[field], field) != encode_key(asked[field], field)
    ]


def _shown(fields: Mapping[str, Any], field: str) -> Any:
    """Return a field's value without any credential, as the first release stored some."""
    value, name = fields.get(field), field.rpartition(".")[2]
    return value if name in _PROMPTS else cleaned_options({name: value}).get(name, "#")


def request_fields(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return a decoded request's fields and its parameters as one flat dict."""
    fields = {name: value for name, value in request.items() if name not in ("params", HAS_DIGESTS)}
    params = request["params"].items()
    return fields | {f"params.{k}" if k in fields else k: value for k, value in params}


def reason_for(differences: list[Difference]) -> str:
    """Put differences into a few words for the summary."""
    if any(difference.field == "fewshot_samples" for difference in differences):
        # lighteval's task name holds the number of shots.
        differences = [difference for difference in differences if difference.field != "task"]
    if differences[1:]:
        causes = [difference for difference in differences if not _only_follows(difference)]
        differences = causes or differences
    phrases = list(dict.fromkeys(map(_phrase, differences)))
    more = [f"{len(phrases) - _FIELDS_NAMED} more"] if len(phrases) > _FIELDS_NAMED else []
    return ", ".join(phrases[:_FIELDS_NAMED] + more)


def _only_follows(difference: Difference) -> bool:
    """Return whether this difference comes with others, which then say more.

    Seeds come and go with the temperature, a grader's code moves with the prompt, and a server's
    probe, process and command line with its weights or settings.
    """
    is_new_seed = difference.field == "random_seeds" and None in difference[1:]
    of_server = ("server.arguments", "server.probe", "server.process")
    return is_new_seed or difference.field in ("grader_code", *of_server)


def _phrase(difference: Difference) -> str:
    name = difference.field.rpartition(".")[2]
    if name in ("weights", "files"):
        return "weights changed"
    if difference.field in _PHRASES:
        return _PHRASES[difference.field]
    if name in _PLAIN_WORDS or difference.field.startswith(("weights.", "memory.")):
        return f"{_PLAIN_WORDS.get(name, name)} changed"
    if difference.field.startswith("source_of."):
        return f"the source of {name} changed"
    if _is_short(difference.stored) and _is_short(difference.asked):
        return f"{name}: {difference.stored!r} -> {difference.asked!r}"
    return f"{name} changed"


def _is_short(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _SHORT_TEXT and not value.startswith("#")  # Not a masked value.
    return value is None or isinstance(value, int | float)
