"""Where an API client will send its calls, if the environment decides that."""

import os
import re
from collections.abc import Iterator
from typing import Any

from evalcache.engine.served import as_served
from evalcache.keys import ModelIdentity
from evalcache.run.state import Run

_ROUTING_VARIABLE = re.compile(
    r".*_(API_BASE|BASE_URL|ENDPOINT)|(WATSONX|WX|WML)_URL|AWS_ENDPOINT_URL.*"
)
_DEPLOYMENT_VARIABLE = re.compile(
    r".*_(API_VERSION|PROJECT|LOCATION|REGION|REGION_NAME|(PROJECT|SPACE|ACCOUNT|TENANT)_ID)"
)
# How a provider's variables begin, where that is not its own name.
_PREFIXES = {
    "bedrock": ("AWS",),
    "huggingface": ("HF",),
    "sagemaker": ("AWS",),
    "watsonx": ("WX", "WML"),
}


def litellm_route(name: str, base_url: str | None) -> dict[str, Any]:
    """Where LiteLLM will send the calls. With no `base_url`, its globals and variables decide."""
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

    urls = [default_url, litellm.api_base, *dict(variables(_ROUTING_VARIABLE)).values()]
    return {
        "name": name,
        "url": [url.rstrip("/") for url in dict.fromkeys([base_url] if base_url else urls) if url],
        "deployment": dict(variables(_DEPLOYMENT_VARIABLE)),
    }


def served_through_litellm(
    run: Run, model: ModelIdentity, route: dict[str, Any], key: str | None
) -> ModelIdentity:
    """Only where one address can be meant."""
    provider, _, name = route["name"].partition("/")
    urls = route["url"] or (["http://localhost:11434"] if provider.startswith("ollama") else [])
    key = key or os.environ.get(f"{provider.upper()}_API_KEY")
    if len({url.removesuffix("/v1") for url in urls}) != 1:
        return model
    return as_served(run, model, urls[0], name or provider, key and f"Bearer {key}")
