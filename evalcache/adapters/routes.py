"""Where an API client will send its calls, if the environment decides that."""

import os
import re
from collections.abc import Iterator
from typing import Any

_ROUTING_VARIABLE = re.compile(r".*_(API_BASE|BASE_URL|ENDPOINT)")
_DEPLOYMENT_VARIABLE = re.compile(r".*_(API_VERSION|PROJECT|LOCATION)")


def litellm_route(name: str, base_url: str | None) -> dict[str, Any]:
    """Where LiteLLM will send the calls. With no `base_url`, its globals and variables decide."""
    import litellm

    name = litellm.model_alias_map.get(name, name)
    try:
        _, provider, _, default_url = litellm.get_llm_provider(name, api_base=base_url)
    except litellm.BadRequestError:  # The calls will fail too, and say why.
        provider, default_url = "", None
    family = re.split("[_-]", provider.removeprefix("text-completion-").removeprefix("custom_"))[0]

    def variables(pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
        for variable, value in sorted(os.environ.items()):
            if value and variable.startswith(family.upper()) and pattern.fullmatch(variable):
                yield variable, value

    urls = [default_url, litellm.api_base, *dict(variables(_ROUTING_VARIABLE)).values()]
    return {
        "name": name,
        "url": [url.rstrip("/") for url in dict.fromkeys([base_url] if base_url else urls) if url],
        "deployment": dict(variables(_DEPLOYMENT_VARIABLE)),
    }
