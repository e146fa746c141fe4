"""An HTTP call of a model, as our model and request."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote

from evalcache.adapters.routes import adapters_in
from evalcache.hooks.fetch import Connection
from evalcache.identity.config import build_identity
from evalcache.identity.secrets import is_secret, masked, without_credentials, without_secrets
from evalcache.identity.served import LOOK_SECONDS
from evalcache.identity.servers import Server
from evalcache.keys import ModelIdentity, Request
from evalcache.owner import served
from evalcache.owner.http.routes import Body, Route, Whole
from evalcache.owner.state import RunState
from evalcache.owner.watch import ServerWatch

# They say who calls, or how the bytes travel. Every other header is keyed.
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
        if host and f"//{host}/" not in f"{without_secrets(address)}/":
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
        self._last: tuple[ModelIdentity, ServerWatch | None] | None = None

    @staticmethod
    def of(
        state: RunState, route: Route, match: re.Match[str], body: Body, host: str | None
    ) -> "Endpoint":
        address, adapters = match.string[: match.start()], adapters_in([body])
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

    def just_seen(self, process: int) -> ModelIdentity | None:
        """Return the model, if that takes no look at its server."""
        if not self._last:
            return None
        model, watch = self._last
        is_current = not watch or watch.is_current(model.served.fingerprint, process, LOOK_SECONDS)
        return model if is_current else None

    def look(
        self, connection: Connection, small_call: Callable[[Server], Any] | None, process: int
    ) -> ModelIdentity:
        state, server = self._state, dataclasses.replace(self._server, connection=connection)
        resolve = functools.partial(small_call, server) if small_call else None
        model = served.as_served(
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
) -> Request:
    model, field = _name(match, body), route.prompt_field(body)
    prompts = (*_PROMPTS, field)
    options = {
        # JavaScript writes 1 where Python writes 1.0.
        name: int(value) if type(value) is float and value.is_integer() else value
        for name, value in body.items()
        if name not in prompts and (name != "model" or value != model)
    }
    fields = _cleaned(json.dumps(options))[0] | {k: body[k] for k in prompts if k in body}
    question, fields[field] = _last_user_message(body.get(field))
    # A name of ours has a space, and so the rare field that has one gets another.
    params = {name.replace(" ", "  "): value for name, value in fields.items()}
    params["url path"] = unquote(match[0]).rstrip("/")
    if linked_files:
        params["linked files"] = linked_files
    for name, value in parse_qsl(query, keep_blank_values=True) if query else ():
        if name not in ("key", "sig", "signature") and not is_secret(name, value, is_setting=True):
            params.setdefault(f"url {name}=", []).append(
                value if name in _READABLE_QUERIES else masked(value)
            )
    if not route.needs_prompt or route.whole is Whole.BYTES:  # Such a reply may have any format.
        params["header accept"] = [v for k, v in headers if k.lower() == "accept" and v != "*/*"]
    keyed = [_keyed_header(name, value) for name, value in headers if _may_be_keyed(name)]
    for name, value in filter(None, keyed):
        params.setdefault(f"header {name}", []).append(value)
    return Request(question, task=route.name, params=params)


def credentials_in(body: Body) -> set[str]:
    """The texts among its options that are kept out of the store. Short ones occur by chance."""
    return _cleaned(json.dumps({k: v for k, v in body.items() if k not in _PROMPTS}))[1]


@functools.lru_cache(maxsize=16)
def _cleaned(text: str) -> tuple[Body, set[str]]:
    """A run's calls mostly have the same options, which hold all their tools."""
    clean = without_credentials(options := json.loads(text))
    return clean, {each for each in set(_texts(options)) - set(_texts(clean)) if len(each) >= 12}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts(member)


def is_deterministic(route: Route, body: Body) -> bool:
    options = next(filter(None, map(body.get, _OPTIONS)), body)
    temperature = options.get("temperature") if isinstance(options, dict) else None
    return temperature in (0, "0", "0.0") or (temperature is None and not route.samples)


@functools.lru_cache(maxsize=256)
def _may_be_keyed(name: str) -> bool:
    return not _UNKEYED.fullmatch(name.lower())


@functools.lru_cache(maxsize=256)
def _keyed_header(given: str, value: str) -> tuple[str, Any] | None:
    name = given.lower()
    if name in _READABLE_HEADERS:
        return name, value
    if is_secret(name, value, parent="headers"):
        return None
    return name, without_credentials({"headers": {name: value}})["headers"]


def _last_user_message(prompt: Any) -> tuple[Any, Any]:
    """Its text, and the rest of the prompt with a tuple in its place. JSON has none of its own."""
    if not (isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt)):
        return prompt, ()
    for at in reversed(range(len(prompt))):
        if prompt[at].get("role", "user") == "user" and (found := _last_text(prompt[at])):
            return found[0], [*prompt[:at], found[1], *prompt[at + 1 :]]
    return "", prompt


def _last_text(value: Any) -> tuple[str, Any] | None:
    if isinstance(value, str):
        return value, ()
    places = reversed(range(len(value))) if isinstance(value, list) else ()
    for place in (f for f in _TEXT_FIELDS if f in value) if isinstance(value, dict) else places:
        if found := _last_text(value[place]):
            rest = value.copy()
            rest[place] = found[1]
            return found[0], rest
    return None
