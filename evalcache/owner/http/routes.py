"""Which HTTP requests are calls of a model. The path and the body must both say so."""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from evalcache.adapters.links import names_server_state
from evalcache.adapters.routes import SMALL_PROMPT, SMALL_TOKENS

Body = dict[str, Any]


class Whole(enum.Enum):
    """What shows that a reply is a whole answer. None of them may hold an error."""

    # Each answer that was asked for says why it ended, or else the reply has the route's `answers`.
    ENDINGS = enum.auto()
    # It is JSON that has one of the route's `answers`, and no ending that it gives is a failure.
    JSON = enum.auto()
    # It is sound or plain text that was read to its end, a closed stream, or such JSON.
    BYTES = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """One kind of model call: how to recognise it, and how to read its request and reply."""

    name: str
    # The end of the path. What comes before it is the API's address.
    path: str
    # The fields that may hold the prompt or the conversation. The first that is there counts.
    prompts: tuple[str, ...]
    whole: Whole = Whole.ENDINGS
    answers: tuple[str, ...] = ()
    # Whether those are lists, with a member for each of the request's inputs.
    answers_each: bool = False
    # Where the path is a common word, the body must name a model too.
    needs_model: bool = True
    # False where the path alone shows a model call, and each model has fields of its own.
    needs_prompt: bool = True
    # Whether two calls may get different answers, unless they set a temperature of 0.
    samples: bool = True
    applies_template: bool = True
    # Whether its replies' `model` counts as evidence, and a small call can resolve an alias.
    names_snapshot: bool = True
    # Where a call says how many tokens it wants at most.
    token_limit: str | None = "max_tokens"
    # The variable from which its usual clients take their address.
    variable: str = ""

    def prompt_field(self, body: Body) -> str:
        return next((name for name in self.prompts if body.get(name) is not None), self.prompts[0])


_OPENAI, _GEMINI, _OLLAMA = "OPENAI_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST"
_BEDROCK, _COHERE = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "CO_API_URL"
_AZURE = r"(/deployments/(?P<model>[^/]+))?"
_GOOGLE = r"/(?P<model>[^/]+)(:|%3A)"
_ANY_PROMPT = ("messages", "prompt", "inputs", "input", "inputText", "text", "texts", "query")
# The replies of these routes have no fixed format, or name no snapshot.
_plain = functools.partial(
    Route, whole=Whole.JSON, names_snapshot=False, applies_template=False, needs_model=False
)
_greedy = functools.partial(_plain, samples=False)
_embed = functools.partial(_greedy, answers=("embeddings",), answers_each=True)

CHAT = Route(
    "chat",
    _AZURE + "/chat/completions",
    ("messages",),
    answers=("choices",),
    needs_model=False,
    variable=_OPENAI,
)
COMPLETIONS = Route(
    "completions",
    _AZURE + "/completions",
    ("prompt",),
    answers=("choices",),
    applies_template=False,
    variable=_OPENAI,
)
EMBEDDINGS = Route(
    "embeddings", _AZURE + "/embeddings", ("input",),
    samples=False, applies_template=False, token_limit=None, variable=_OPENAI,
)  # fmt: skip
RESPONSES = Route(
    "responses",
    _AZURE + "/responses",
    ("input",),
    answers=("output",),
    token_limit="max_output_tokens",
    variable=_OPENAI,
)
MESSAGES = Route(
    "messages",
    "/messages",
    ("messages",),
    answers=("content", "delta"),
    variable="ANTHROPIC_BASE_URL",
)
GEMINI = Route(
    "generateContent", _GOOGLE + "(streamG|g)enerateContent", ("contents",),
    answers=("candidates",), token_limit="generationConfig.maxOutputTokens", variable=_GEMINI,
)  # fmt: skip
_ollama = functools.partial(
    Route, answers=("done",), token_limit="options.num_predict", variable=_OLLAMA
)

# The first row that fits a path counts.
ROUTES = (
    _greedy("ollama embeddings", "/api/embeddings", ("prompt", "input"),
            answers=("embedding", "data"), needs_model=True, variable=_OLLAMA),
    CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, MESSAGES, GEMINI,
    _ollama("ollama chat", "/api/chat", ("messages",)),
    _ollama("ollama generate", "/api/generate", ("prompt",)),
    _embed("ollama embed", "/api/embed", ("input",), variable=_OLLAMA),
    _greedy("embedContent", _GOOGLE + "(embedContent|batchEmbedContents)", ("content", "requests"),
            answers=("embedding", "embeddings"), variable=_GEMINI),
    _greedy("predict", r"/(?P<model>[^/]*embedding[^/]*)(:|%3A)predict", ("instances",),
            answers=("predictions",), answers_each=True, variable="GOOGLE_VERTEX_BASE_URL"),
    _plain("rawPredict", _GOOGLE + "(streamR|r)awPredict", _ANY_PROMPT, needs_prompt=False,
           applies_template=True, names_snapshot=True, variable="ANTHROPIC_VERTEX_BASE_URL"),
    _plain("converse", "/model/(?P<model>[^/]+)/converse(-stream)?", ("messages",),
           answers=("stopReason",), variable=_BEDROCK),
    _plain("invoke", "/model/(?P<model>[^/]+)/invoke(-with-response-stream)?", _ANY_PROMPT,
           needs_prompt=False, variable=_BEDROCK),
    _plain("cohere chat", "/v[12]/chat", ("messages", "message"),
           answers=("finish_reason",), variable=_COHERE),
    _embed("embed", "(/v2)?/embed", ("texts", "inputs", "images"), variable=_COHERE),
    _greedy("rerank", "(/v2)?/rerank(ing)?", ("query",),
            answers=("relevance_score", "score"), variable=_COHERE),
    _greedy("moderations", "/moderations", ("input",),
            answers=("results",), names_snapshot=True, token_limit=None, variable=_OPENAI),
    _plain("transcriptions", _AZURE + "/audio/(transcriptions|translations)", ("file",),
           whole=Whole.BYTES, answers=("text",), samples=False, variable=_OPENAI),
    _plain("speech", _AZURE + "/audio/speech", ("input",),
           whole=Whole.BYTES, answers=("audio", "audio_data"), variable=_OPENAI),
    _plain("generate", "/generate(_stream)?", ("inputs", "text", "input_ids"),
           answers=("generated_text", "meta_info")),
)  # fmt: skip

# These start something that the server keeps, so their reply is no answer that could be stored.
_JOBS: dict[str, Callable[[Body], bool]] = {
    "/batches": lambda body: "input_file_id" in body or "requests" in body,
    ":batchGenerateContent": lambda body: "batch" in body,
    "/v1/conversations": lambda body: True,
    "/runs": lambda body: "assistant_id" in body,
}
# Of HTTPS that native code sends, only the host can be seen.
_VARIABLE_OF_HOST = {
    "api.openai.com": _OPENAI,
    "api.anthropic.com": MESSAGES.variable,
    "generativelanguage.googleapis.com": _GEMINI,
    "api.cohere.com": _COHERE,
}
_SMALL_PROMPTS = {
    "messages": [{"role": "user", "content": SMALL_PROMPT}],
    "contents": [{"role": "user", "parts": [{"text": SMALL_PROMPT}]}],
}


def path_of(url: str) -> str:
    """Return a URL without its query and fragment. Mistral's SDK ends a stream's in `#stream`."""
    return url.partition("#")[0].partition("?")[0]


def find_route(path: str, own_routes: Sequence[str] = ()) -> tuple[Route, re.Match[str]] | None:
    """`own_routes` holds the ends of the paths that the project's config names."""
    return _find_route(path, tuple(own_routes))


@functools.lru_cache(maxsize=256)
def _find_route(path: str, own_routes: tuple[str, ...]) -> tuple[Route, re.Match[str]] | None:
    own = [_plain(end, re.escape(end), _ANY_PROMPT, needs_prompt=False) for end in own_routes]
    for route in (*own, *ROUTES):
        if match := re.search(route.path + "/?$", path):
            return route, match
    return None


def may_reach_a_model(url: str, own_routes: Sequence[str]) -> bool:
    """Return whether the body of a POST to this URL is worth reading."""
    path = path_of(url)
    return path.endswith(tuple(_JOBS)) or bool(find_route(path, own_routes))


def proxy_variable_for(url: str) -> str | None:
    """Return the variable that --proxy would have to name, to cache a call of this URL."""
    if found := find_route(path_of(url)):
        return found[0].variable or "NAME=URL"
    return _VARIABLE_OF_HOST.get(urlsplit(url).hostname or "")


def is_model_call(route: Route, match: re.Match[str], body: Body) -> bool:
    """Return whether a body fits its route, as other services use such paths too."""
    prompt = body.get(field := route.prompt_field(body))
    if route is RESPONSES:  # Its input may be on the server, in a template or an earlier turn.
        prompt = prompt or body.get("prompt") or body.get("previous_response_id")
    if not route.needs_prompt:
        return True
    if field == "messages" and not isinstance(prompt, list):
        return False
    address = match.string[: match.start()]
    is_versioned = route in (COMPLETIONS, EMBEDDINGS, RESPONSES) and address.endswith("/v1")
    is_named = isinstance(body.get("model"), str) or match.groupdict().get("model") or is_versioned
    # With no prompt, ollama's routes load or unload a model.
    has_prompt = prompt or (route is COMPLETIONS and prompt is not None)
    return bool(has_prompt and (is_named or not route.needs_model))


def changes_the_server(path: str, body: Body, own_routes: Sequence[str]) -> bool:
    """Return whether a call starts or continues something that the server keeps."""
    if found := find_route(path, own_routes):
        is_to_a_model = "model" in body or is_model_call(*found, body)
        return is_to_a_model and (bool(body.get("background")) or names_server_state(body))
    return any(path.endswith(end) and is_job(body) for end, is_job in _JOBS.items())


def small_body(route: Route, body: Body, url: str) -> Body:
    """Return the body of the cheapest call to the model that `body` asks."""
    kept = ("model", "provider", "stream", "anthropic_version")
    small: Body = {name: body[name] for name in kept if name in body}
    field = route.prompt_field(body)
    small[field] = _SMALL_PROMPTS.get(field, SMALL_PROMPT)
    limit = route.token_limit
    # OpenAI's reasoning models refuse the older name, and many other servers the newer.
    is_openai = "max_tokens" not in body and re.search(r"\.openai\.(azure\.)?com/", url)
    if route is CHAT and (is_openai or "max_completion_tokens" in body):
        limit = "max_completion_tokens"
    if limit:
        outer, _, inner = limit.partition(".")
        small[outer] = {inner: SMALL_TOKENS} if inner else SMALL_TOKENS
    return small
