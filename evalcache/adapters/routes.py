"""Works out which server an API client will call, and which of that server's models."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evalcache.hooks.fetch import Connection
from evalcache.identity.hosted import provider_url
from evalcache.identity.servers import Server

# The prompt and token limit of the small call that asks which dated snapshot a model's name stands
# for. OpenAI's Responses API takes no smaller limit.
SMALL_PROMPT, SMALL_TOKENS = "Hi", 16

_ROUTING_VARIABLE = re.compile(
    r".*_(API_BASE|BASE_URL|ENDPOINT)|(WATSONX|WX|WML)_URL|AWS_ENDPOINT_URL.*"
)
_DEPLOYMENT_VARIABLE = re.compile(
    r".*_(API_VERSION|PROJECT|LOCATION|REGION|REGION_NAME|(PROJECT|SPACE|ACCOUNT|TENANT)_ID)"
)
# The prefixes of a provider's environment variables, beside the provider's own name.
_PREFIXES = {
    "bedrock": ("AWS",),
    "huggingface": ("HF",),
    "sagemaker": ("AWS",),
    "watsonx": ("WX", "WML"),
}


def litellm_route(name: str, base_url: str | None) -> dict[str, Any]:
    """Return where LiteLLM will send a model's calls, as facts for the model's identity.

    These are the model's `name` after aliases, each `url` that could apply, and the variables that
    pick a `deployment`. With no `base_url`, LiteLLM's globals and the environment decide the URL.
    """
    import litellm

    name = litellm.model_alias_map.get(name, name)
    try:
        _, provider, _, default_url = litellm.get_llm_provider(name, api_base=base_url)
    except litellm.BadRequestError:  # The calls will fail too, and say why.
        provider, default_url = "", None
    family = re.split("[_-]", provider.removeprefix("text-completion-").removeprefix("custom_"))[0]
    prefixes = (family.upper(), *_PREFIXES.get(family, ()))

    def variables(pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
        for variable, value in sorted(os.environ.items()):
            if value and variable.startswith(prefixes) and pattern.fullmatch(variable):
                yield variable, value

    urls: list[str | None] = [base_url]
    if not base_url:
        urls = [default_url, litellm.api_base, *dict(variables(_ROUTING_VARIABLE)).values()]
    return {
        "name": name,
        "url": [url.rstrip("/") for url in dict.fromkeys(urls) if url],
        "deployment": dict(variables(_DEPLOYMENT_VARIABLE)),
    }


def litellm_server(route: dict[str, Any], api_key: str | None) -> Server:
    """Return the server of a `litellm_route`. It has no address if several could be meant."""
    import litellm

    try:
        provider = litellm.get_llm_provider(route["name"])[1]
    except litellm.BadRequestError:
        provider = ""
    default = "http://localhost:11434" if provider.startswith("ollama") else provider_url(provider)
    urls = route["url"] or [default]
    url = urls[0] if len({each.removesuffix("/v1") for each in urls}) == 1 else ""
    api_key = api_key or os.environ.get(f"{provider.upper()}_API_KEY")
    name = route["name"].partition("/")[2] or route["name"]
    return Server.at(url, name, Connection.with_key(api_key))


def lora_adapters_in(bodies: Iterable[Mapping[str, Any]]) -> tuple[str, ...]:
    """Return the LoRA adapters that these request bodies pick with SGLang's `lora_path`."""
    names: list[Any] = []
    for body in bodies:
        picked = body.get("lora_path")
        names += picked if isinstance(picked, list) else [picked]
    return tuple(sorted({str(name) for name in names if name}))
