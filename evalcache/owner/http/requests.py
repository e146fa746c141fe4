"""Turns an HTTP call into the model and the request that its key is made of."""

import dataclasses
import functools
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from evalcache.adapters.routes import lora_adapters_in
from evalcache.hooks import credentials
from evalcache.hooks.fetch import Connection
from evalcache.identity.config import build_identity
from evalcache.identity.secrets import cleaned_options, cleaned_setting, digested, is_secret
from evalcache.identity.served import LOOK_SECONDS
from evalcache.identity.servers import Server
from evalcache.ignoring import IgnoreRules
from evalcache.keys import ModelIdentity, Request
from evalcache.owner import served
from evalcache.owner.http.routes import Body, Route, Whole
from evalcache.owner.http.server_state import Conversations
from evalcache.owner.state import RunState
from evalcache.owner.watch import ServerWatch

# These say who calls, or how the bytes travel. Any other header is keyed, unless it is a
# credential or a rule ignores it. `to_request` also keys `accept` where it picks the format.
UNKEYED_HEADERS = (
    "accept", "accept-encoding", "accept-language", "amz-sdk-*", "b3", "baggage", "cache-control",
    "connection", "content-length", "content-type", "cookie", "date", "expect", "helicone-auth",
    "host", "http-referer", "idempotency-key", "keep-alive", "openai-organization",
    "openai-project", "origin", "pragma", "proxy-*", "referer", "request-id", "sec-*",
    "sentry-trace", "te", "traceparent", "tracestate", "transfer-encoding", "uber-trace-id",
    "user-agent", "x-amz-content-sha256", "x-amz-date", "x-amzn-trace-id", "x-b3-*",
    "x-cloud-trace-context", "x-correlation-id", "x-datadog-*", "x-evalcache-*",
    "x-goog-api-client", "x-goog-user-project", "x-hf-bill-to", "x-ms-useragent", "x-*request-id",
    "x-*retry-count", "x-server-timeout", "x-stainless-*", "x-title", "x-trace-id",
)  # fmt: skip
_UNKEYED = re.compile("|".join(name.replace("*", ".*") for name in UNKEYED_HEADERS))
_READABLE_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_READABLE_QUERIES = ("api-version", "alt", "beta")
# What the model reads is stored as it is, even where it looks like a credential.
_PROMPTS = ("messages", "input", "contents", "prompt", "system", "instructions")
# Where the APIs put a call's temperature, if not at the top of its body.
_OPTIONS = (
    "generationConfig", "options", "inferenceConfig", "textGenerationConfig", "parameters",
    "sampling_params",
)  # fmt: skip
_TEXT_FIELDS = ("content", "parts", "text")
_SHORTEST_IMAGE = 4096


class Endpoint:
    """A model's name at an address, and what was last found behind it."""

    def __init__(
        self,
        state: RunState,
        name: str,
        address: str,
        host: str | None,
        adapters: tuple[str, ...],
        applies_template: bool,
    ) -> None:
        self._state = state
        facts = {"harness": "http", "name": name, "url": address}
        # A Host header can choose among the servers behind one address.
        if host and f"//{host}/" not in f"{cleaned_setting(address)}/":
            facts["host"] = host
        options: dict[str, Any] = {
            "verified": False,
            "strict": False,
            "version": state.run.model_version,
        }
        self.named = build_identity(name, {}, facts=facts, runtime={}, **options)
        details = {"adapters": adapters, "virtual_host": facts.get("host")}
        self._server = Server.at(
            address, name, Connection(), applies_template=applies_template, **details
        )
        self.conversations = Conversations(state, self.named)
        self._last: tuple[ModelIdentity, ServerWatch | None] | None = None

    @staticmethod
    def of(
        state: RunState, route: Route, match: re.Match[str], body: Body, host: str | None
    ) -> "Endpoint":
        """Return the run's one endpoint for the model that this call asks."""
        address, adapters = match.string[: match.start()], lora_adapters_in([body])
        subject = (
            _name(match, body),
            address,
            host,
            adapters,
            route.applies_template,
        )
        if subject not in state.endpoints:
            state.endpoints[subject] = Endpoint(state, *subject)
        return state.endpoints[subject]

    def model_if_current(self, process: int) -> ModelIdentity | None:
        """Return the model that was last found here, or None if the server must be asked again."""
        if not self._last:
            return None
        model, watch = self._last
        is_current = not watch or watch.is_current(model.served.fingerprint, process, LOOK_SECONDS)
        return model if is_current else None

    def look(
        self, connection: Connection, small_call: Callable[[Server], Any] | None, process: int
    ) -> ModelIdentity:
        """Ask the server what it serves, and return the model with that evidence."""
        state, server = self._state, dataclasses.replace(self._server, connection=connection)
        resolve = functools.partial(small_call, server) if small_call else None
        model = served.with_server_evidence(
            state, self.named, server, resolve, process=process, max_age=LOOK_SECONDS
        )
        self._last = model, state.watch(server) if model.served else None
        return model


def _name(match: re.Match[str], body: Body) -> str:
    in_path = match.groupdict().get("model")
    return unquote(in_path) if in_path else str(body.get("model", "(unnamed)"))


def to_request(
    route: Route,
    match: re.Match[str],
    query: str,
    headers: Sequence[tuple[str, str]],
    body: Body,
    linked_files: list[str],
    rules: IgnoreRules,
) -> Request:
    """Return all of a call that can change its answer, beside the model."""
    model, field = _name(match, body), route.prompt_field(body)
    # These are read first, as a credential must be known even if a rule leaves its header out.
    headers = [(name, value) for name, value in headers if not _is_credential(name, value)]
    if rules:
        named = {"model": body["model"]} if "model" in body else {}
        body, headers = rules.applied_to(body) | named, rules.applied_to_headers(headers)
    prompts = (*_PROMPTS, field)
    options = {
        # JavaScript writes 1 where Python writes 1.0.
        name: int(value) if type(value) is float and value.is_integer() else value
        for name, value in body.items()
        if name not in prompts and (name != "model" or value != model)
    }
    fields = _cleaned(json.dumps(options)) | {k: body[k] for k in prompts if k in body}
    question, fields[field] = _last_user_message(body.get(field))
    # Our own parameter names hold one space. Double the spaces in a body's field names, so that
    # the two cannot collide.
    params = {name.replace(" ", "  "): value for name, value in fields.items()}
    params["url path"] = unquote(match[0]).rstrip("/")
    if linked_files:
        params["linked files"] = linked_files
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name in ("key", "sig", "signature"):
            credentials.learn(value)
        elif not is_secret(name, value, is_setting=True):
            params.setdefault(f"url {name}=", []).append(
                value if name in _READABLE_QUERIES else digested(value)
            )
    if not route.needs_prompt or route.whole is Whole.BYTES:  # Such a reply may have any format.
        params["header accept"] = [v for k, v in headers if k.lower() == "accept" and v != "*/*"]
    for name, value in headers:
        if _may_be_keyed(name):
            params.setdefault(f"header {name.lower()}", []).append(
                _keyed_value(name.lower(), value)
            )
    return Request(question, task=route.name, params=params | rules.params)


def place_of(request: Request) -> str | None:
    """Tell apart the calls that have one query: the turns of an agent, and different images.

    It is not keyed. It leads a miss to the stored row that is most like it.
    """
    turns = next((v for k, v in request.params.items() if k in _PROMPTS and type(v) is list), [])
    later = itertools.takewhile(lambda turn: not _has_question_marker(turn), reversed(turns))
    count = len(list(later))
    images = [
        zlib.crc32(text.encode(errors="replace")) for text in _long_texts(turns[-1 - count :][:1])
    ]
    return f"{count} {images}" if count or images else None


def _has_question_marker(value: Any) -> bool:
    members = value.values() if type(value) is dict else value
    return value == () or (type(value) in (dict, list) and any(map(_has_question_marker, members)))


def _long_texts(value: Any) -> Iterator[str]:
    if type(value) in (dict, list):
        for member in value.values() if type(value) is dict else value:
            yield from _long_texts(member)
    elif type(value) is str and len(value) > _SHORTEST_IMAGE:
        yield value


class Attempt(NamedTuple):
    """What a client that counts its attempts says of this one."""

    is_retry: bool
    # Whether the header `x-should-retry: false` keeps the client from making another.
    can_be_stopped: bool


def attempt_in(headers: Mapping[str, str]) -> Attempt | None:
    """Read the count of the OpenAI and Anthropic SDKs, or of boto3."""
    if count := headers.get("x-stainless-retry-count"):
        return Attempt(count != "0", can_be_stopped=True)
    number = re.search(r"attempt=(\d+)", headers.get("amz-sdk-request", ""))
    return Attempt(number[1] != "1", can_be_stopped=False) if number else None


def beside_the_body(query: str, headers: Mapping[str, str]) -> Body:
    """Return the query and the keyed headers, under names that no body has."""
    keyed = {k: v for k, v in headers.items() if _may_be_keyed(k) and k not in _READABLE_HEADERS}
    return {
        "url query": query,
        "url values": [v for _, v in parse_qsl(query)],
        "all headers": keyed,
    }


@functools.lru_cache(maxsize=16)
def _cleaned(options_as_json: str) -> Body:
    """Return options without credentials. This is cached, as a run's calls mostly share them."""
    return dict(cleaned_options(json.loads(options_as_json)))


def is_deterministic(route: Route, body: Body) -> bool:
    """Return whether a call asks for no sampling."""
    options = next(filter(None, map(body.get, _OPTIONS)), body)
    temperature = options.get("temperature") if isinstance(options, dict) else None
    return temperature in (0, "0", "0.0") or (temperature is None and not route.samples)


@functools.lru_cache(maxsize=256)
def _may_be_keyed(name: str) -> bool:
    return not _UNKEYED.fullmatch(name.lower())


@functools.lru_cache(maxsize=256)
def _is_credential(header: str, value: str) -> bool:
    return is_secret(header.lower(), value, parent="headers")


@functools.lru_cache(maxsize=256)
def _keyed_value(header: str, value: str) -> Any:
    if header in _READABLE_HEADERS:
        return value
    if credentials.is_credential_name(header):  # It is keyed, as it may choose the model too.
        credentials.learn(value)
    return cleaned_options({"headers": {header: value}})["headers"]


def _last_user_message(prompt: Any) -> tuple[Any, Any]:
    """Return the message's text, and the prompt with an empty tuple in its place.

    JSON has no tuples, so nothing that a client sends can pass for that mark.
    """
    if not (isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt)):
        return prompt, ()
    for at in reversed(range(len(prompt))):
        if prompt[at].get("role", "user") == "user" and (found := _last_text(prompt[at])):
            return found[0], [*prompt[:at], found[1], *prompt[at + 1 :]]
    return "", prompt


def _last_text(value: Any) -> tuple[str, Any] | None:
    if isinstance(value, str):
        return value, ()
    places: Sequence[Any] = ()
    if isinstance(value, list):
        places = range(len(value))[::-1]
    elif isinstance(value, dict):
        places = [field for field in _TEXT_FIELDS if field in value]
    for place in places:
        if found := _last_text(value[place]):
            rest = value.copy()
            rest[place] = found[1]
            return found[0], rest
    return None
