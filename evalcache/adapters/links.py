"""Finds where a request only points at its content, which may change while the request does not."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evalcache.identity.files import image_or_file

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
# Under these names stands what the model reads or has written. A URL there is only text.
_TEXT = frozenset({
    "annotations", "args", "arguments", "citations", "description", "format", "functionResponse",
    "function_response", "guided_choice", "guided_json", "input_schema", "instructions",
    "json_schema", "metadata", "output_config", "output_format", "parameters",
    "parametersJsonSchema", "responseJsonSchema", "responseSchema", "response_format", "schema",
    "stop", "stop_sequences", "structured_outputs", "system", "text", "thinking",
})  # fmt: skip
# These hold either text or a list of parts.
_TEXT_OR_PARTS = frozenset({"content", "input", "output", "prompt"})
# Addresses of the API itself, in a body that is meant for a gateway.
_ROUTING = frozenset({"api_base", "base_url"})
_KEPT_BY_PROVIDER = frozenset({
    "cachedContent", "cached_content", "data_sources", "file_id", "file_ids", "mcp_servers",
    "plugins", "prompt_id", "search_parameters", "vector_store_ids", "web_search_options",
})  # fmt: skip
_STATE = frozenset({"container", "container_id", "conversation", "conversation_id"})
# The client runs these tools, and sends their results. The provider runs any other.
_CLIENT_TOOL = re.compile(
    r"function|custom|namespace|function_?declarations|computer.*|(local_)?shell|apply_patch"
    r"|(bash|text_editor|memory)_\d+|tool_search.*",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Links:
    # The digest of each `file://` target that can be read here, in order.
    files: list[str]
    # Whether anything else is pointed at.
    has_unseen: bool


def links_in(body: Mapping[str, Any]) -> Links:
    """Look through the body of a call, in the formats of the common APIs."""
    members = list(_members(body))
    urls = [value for _, value in members if isinstance(value, str) and _URL.match(value)]
    found = links_among(urls)
    has_unseen = (
        found.has_unseen
        or any(name in _KEPT_BY_PROVIDER for name, _ in members)
        or (isinstance(prompt := body.get("prompt"), Mapping) and "id" in prompt)
        or (isinstance(tools := body.get("tools"), list) and any(map(_is_run_by_provider, tools)))
    )
    return Links(found.files, has_unseen)


def links_among(images: Iterable[Any]) -> Links:
    """Look through images or other attachments, each of which may be given by its URL."""
    targets = [image_or_file(each) for each in images if isinstance(each, str) and _URL.match(each)]
    files = [target["file"] for target in targets if isinstance(target, dict)]
    return Links(files, has_unseen=len(files) < len(targets))


def names_server_state(body: Mapping[str, Any]) -> bool:
    """Whether a call reads and changes a conversation or a container that the server keeps."""
    return any(name in _STATE for name, _ in _members(body))


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each member that is set, with its name, at any depth outside of plain text."""
    for name, member in value.items():
        is_arguments = name == "input" and isinstance(member, Mapping)
        if name in _TEXT or name in _ROUTING or is_arguments or member in (None, "", [], False):
            continue
        for each in member if isinstance(member, list) else [member]:
            if isinstance(each, Mapping):
                yield name, each
                yield from _members(each)
            elif isinstance(each, int):
                break  # A list of tokens is long, and holds nothing else.
            elif name not in _TEXT_OR_PARTS:
                yield name, each


def _is_run_by_provider(tool: Any) -> bool:
    if not isinstance(tool, Mapping):
        return False
    # Gemini names a tool's kind by a key, and the others by its `type`.
    kinds = [name for name, value in tool.items() if isinstance(value, Mapping | list)]
    if "type" in tool or "name" in tool:
        kinds = [str(tool.get("type") or "function")]
    return not all(map(_CLIENT_TOOL.fullmatch, kinds))
