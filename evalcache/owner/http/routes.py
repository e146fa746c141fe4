"""Which HTTP requests are calls of a model. The path and the body must both say so."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

from evalcache.adapters.links import names_server_state
from evalcache.adapters.routes import SMALL_PROMPT, SMALL_TOKENS

Body = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    name: str
    # The end of the path. What comes before it is the API's address.
    path: str
    # The field that holds the prompt or the conversation.
    prompt: str
    # Where the path is a common word, the body must name a model too.
    needs_model: bool = True
    # Where a call says how many tokens it wants at most.
    token_limit: str | None = "max_tokens"


_AZURE = r"(/deployments/(?P<model>[^/]+))?"
CHAT = Route("chat", _AZURE + "/chat/completions", "messages", needs_model=False)
COMPLETIONS = Route("completions", _AZURE + "/completions", "prompt")
EMBEDDINGS = Route("embeddings", _AZURE + "/embeddings", "input", token_limit=None)
RESPONSES = Route("responses", _AZURE + "/responses", "input", token_limit="max_output_tokens")
MESSAGES = Route("messages", "/messages", "messages")
GEMINI = Route(
    "generateContent",
    "/(?P<model>[^/]+)(:|%3A)(streamG|g)enerateContent",
    "contents",
    token_limit="generationConfig.maxOutputTokens",
)
OLLAMA_CHAT = Route("ollama chat", "/api/chat", "messages", token_limit="options.num_predict")
OLLAMA_GENERATE = Route(
    "ollama generate", "/api/generate", "prompt", token_limit="options.num_predict"
)

_ROUTES = [
    (route, re.compile(route.path + "/?$"))
    for route in (
        *(CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES),
        *(MESSAGES, GEMINI, OLLAMA_CHAT, OLLAMA_GENERATE),
    )
]
# These start something that the server keeps, so their reply is no answer that could be stored.
_JOBS: dict[str, Callable[[Body], bool]] = {
    "/batches": lambda body: "input_file_id" in body or "requests" in body,
    ":batchGenerateContent": lambda body: "batch" in body,
    "/v1/conversations": lambda body: True,
    "/runs": lambda body: "assistant_id" in body,
}
# These call a model too, so a replay must not send them.
_UNCACHED = (
    "/api/embed", "/api/embeddings", ":batchEmbedContents", ":embedContent", ":rawPredict",
    ":streamRawPredict",
)  # fmt: skip
_SMALL_PROMPTS = {
    "messages": [{"role": "user", "content": SMALL_PROMPT}],
    "contents": [{"role": "user", "parts": [{"text": SMALL_PROMPT}]}],
}


@functools.lru_cache(maxsize=256)
def find_route(path: str) -> tuple[Route, re.Match[str]] | None:
    for route, pattern in _ROUTES:
        if match := pattern.search(path):
            return route, match
    return None


@functools.lru_cache(maxsize=256)
def may_reach_a_model(method: str, url: str) -> bool:
    """Whether the body is worth reading."""
    path = url.partition("?")[0]
    ends = (*_JOBS, *_UNCACHED)
    return method.upper() == "POST" and (path.endswith(ends) or bool(find_route(path)))


def is_of_an_uncached_route(path: str) -> bool:
    return path.endswith(_UNCACHED)


def is_model_call(route: Route, match: re.Match[str], body: Body) -> bool:
    prompt = body.get(route.prompt)
    if route is RESPONSES:  # Its input may be on the server, in a template or an earlier turn.
        prompt = prompt or body.get("prompt") or body.get("previous_response_id")
    if route.prompt == "messages" and not isinstance(prompt, list):
        return False
    address = match.string[: match.start()]
    is_versioned = route in (COMPLETIONS, EMBEDDINGS, RESPONSES) and address.endswith("/v1")
    is_named = isinstance(body.get("model"), str) or match.groupdict().get("model") or is_versioned
    # With no prompt, ollama's routes load or unload a model.
    has_prompt = prompt or (route is COMPLETIONS and prompt is not None)
    return bool(has_prompt and (is_named or not route.needs_model))


def changes_the_server(path: str, body: Body) -> bool:
    if found := find_route(path):
        is_to_a_model = "model" in body or is_model_call(*found, body)
        return is_to_a_model and (bool(body.get("background")) or names_server_state(body))
    return any(path.endswith(end) and is_job(body) for end, is_job in _JOBS.items())


def small_body(route: Route, body: Body, url: str) -> Body:
    """Return the body of the cheapest call to the model that `body` asks."""
    small: Body = {name: body[name] for name in ("model", "provider", "stream") if name in body}
    small[route.prompt] = _SMALL_PROMPTS.get(route.prompt, SMALL_PROMPT)
    limit = route.token_limit
    # OpenAI's reasoning models refuse the older name, and many other servers the newer.
    is_openai = "max_tokens" not in body and re.search(r"\.openai\.(azure\.)?com/", url)
    if route is CHAT and (is_openai or "max_completion_tokens" in body):
        limit = "max_completion_tokens"
    if limit:
        outer, _, inner = limit.partition(".")
        small[outer] = {inner: SMALL_TOKENS} if inner else SMALL_TOKENS
    return small
