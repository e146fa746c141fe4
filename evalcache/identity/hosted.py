"""Recognises the hosts of API providers, and the names of their models.

A *snapshot* is the model that a reply says has answered, such as gpt-4o-2024-08-06. The name in the
request, such as gpt-4o, may be an alias for it.
"""

import re
from collections.abc import Mapping
from typing import Any

# Each provider's host, under its name in LiteLLM and in Inspect. A host that is not here is asked
# what it serves.
_PROVIDERS = {
    "anthropic": "api.anthropic.com",
    "bedrock": "bedrock-runtime.us-east-1.amazonaws.com",
    "cerebras": "api.cerebras.ai",
    "cohere": "api.cohere.com",
    "deepinfra": "api.deepinfra.com",
    "deepseek": "api.deepseek.com",
    "fireworks": "api.fireworks.ai",
    "gemini": "generativelanguage.googleapis.com",
    "google": "generativelanguage.googleapis.com",
    "grok": "api.x.ai",
    "groq": "api.groq.com",
    "huggingface": "router.huggingface.co",
    "mistral": "api.mistral.ai",
    "openai": "api.openai.com",
    "openrouter": "openrouter.ai",
    "sambanova": "api.sambanova.ai",
    "textsynth": "api.textsynth.com",
    "together": "api.together.xyz",
    "vertex": "aiplatform.googleapis.com",
    "watsonx": "us-south.ml.cloud.ibm.com",
    "xai": "api.x.ai",
}
_OTHER_HOSTS = re.compile(
    r"[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com|\w+\.api\.openai\.com"
    r"|[\w-]+-aiplatform\.googleapis\.com|bedrock-runtime\.[\w-]+\.amazonaws\.com"
    r"|[\w-]+\.ml\.cloud\.ibm\.com|api\.together\.ai|api\.cohere\.ai"
)
_DATED = re.compile(r".*[-@_]20\d\d(-?)(0[1-9]|1[0-2])\1(0[1-9]|[12]\d|3[01])(-v\d+(:\d+)?)?")
# Providers put new models behind these names, and their replies only repeat the name.
_MOVING = re.compile(r".*\b(latest\b.*|deepseek-chat|deepseek-reasoner)")
_SEARCHING = re.compile(r"\bsearch\b|:online$|\bsonar\b|\bcompound\b")


def is_provider_host(host: str) -> bool:
    """Return whether a host belongs to a known provider of hosted models."""
    return host in _PROVIDERS.values() or bool(_OTHER_HOSTS.fullmatch(host))


def provider_url(provider: str) -> str:
    """Return an address that stands for a client's default one, or "" for an unknown provider."""
    host = _PROVIDERS.get(re.split("[_-]", provider.removeprefix("text-completion-"))[0])
    return f"https://{host}" if host else ""


def is_dated(snapshot: str) -> bool:
    """Return whether a snapshot's name ends in a full date, and so names one fixed model."""
    return bool(_DATED.fullmatch(snapshot))


def is_moving(snapshot: str) -> bool:
    """Return whether providers are known to put new models behind this name, as with `latest`."""
    return bool(_MOVING.fullmatch(snapshot.lower()))


def searches(model_name: str) -> bool:
    """Return whether a hosted model searches the web for every request."""
    return bool(_SEARCHING.search(model_name))


def is_same_name(first: str, second: str) -> bool:
    """Return whether two names are spellings of the same model's name.

    Gateways add or drop a provider's prefix, and some servers add their default revision.
    """
    plain = (re.sub(r"(@main|:latest)$", "", name.lower()) for name in (first, second))
    short, long = sorted((name.replace("@", "-") for name in plain), key=len)
    return short == long or long.endswith(f"/{short}")


def snapshot_in(reply: Any) -> str:
    """Return the model that a reply or an event of a stream names, or "" if it names none."""
    if not isinstance(reply, Mapping):
        return ""
    name = reply.get("modelVersion") or reply.get("model_version") or reply.get("model")
    if isinstance(name, str) and name:
        return name
    return snapshot_in(reply.get("response")) or snapshot_in(reply.get("message"))
