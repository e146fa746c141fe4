"""Finds where a request only points at its content, which may change while the request does not."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from evalcache.identity.files import image_or_file

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
# Under these names stands what the model reads or has written. A URL there is only text.
_TEXT = frozenset({
    "annotations", "args", "arguments", "citations", "description", "format", "function",
    "functionCall", "functionDeclarations", "functionResponse", "function_call",
    "function_declarations", "function_response", "functions", "guided_choice", "guided_json",
    "input_examples", "instructions", "metadata", "output_config", "output_format", "parameters",
    "response_format", "stop", "stop_sequences", "structured_outputs", "system", "text", "thinking",
})  # fmt: skip
# A value under such a name is an address, even if it is a bare path.
_ADDRESS = re.compile(r"(.*_)?url|.*[uU]ri")
_LONGEST_PATH = 4096
# These fields hold either text or a list of parts.
_TEXT_OR_PARTS = frozenset({"content", "input", "output", "prompt"})
# Addresses of the API itself, in a body that is meant for a gateway.
_ROUTING = frozenset({"api_base", "base_url"})
_KEPT_BY_PROVIDER = frozenset({
    "cachedContent", "cached_content", "connectors", "data_sources", "file_id", "file_ids",
    "mcp_servers", "plugins", "prompt_id", "vector_store_ids",
})  # fmt: skip
_SEARCH_OPTION = re.compile(r"(?!.*beam).*search.*", re.IGNORECASE)
_STATE = frozenset({"container", "container_id", "conversation", "conversation_id"})
# The client runs these tools, and sends their results. The provider runs any other.
_CLIENT_TOOL = re.compile(
    r"function|custom|namespace|function_?declarations|computer.*|(local_)?shell|apply_patch"
    r"|(bash|text_editor|memory)_\d+|tool_search.*",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Links:
    """What a request points at without holding it."""

    # The digest of each `file://` target that can be read here, in order.
    files: list[str]
    # Whether anything else is pointed at.
    has_unseen: bool


def links_in(body: Mapping[str, Any], folder: str = "") -> Links:
    """Look through the body of a call, in the common APIs' formats. Paths start from `folder`."""
    members = list(_members(body))
    texts = [(name, value) for name, value in members if isinstance(value, str)]
    addresses = [value for name, value in texts if _URL.match(value) or _is_path(name, value)]
    found = _read([each if _URL.match(each) else str(Path(folder, each)) for each in addresses])
    has_unseen = (
        found.has_unseen
        or any(name in _KEPT_BY_PROVIDER or _SEARCH_OPTION.fullmatch(name) for name, _ in members)
        or (isinstance(prompt := body.get("prompt"), Mapping) and "id" in prompt)
        or (isinstance(tools := body.get("tools"), list) and any(map(_is_run_by_provider, tools)))
    )
    return Links(found.files, has_unseen)


def links_among(images: Iterable[Any]) -> Links:
    """Look through images or other attachments, each of which may be given by its URL."""
    return _read([each for each in images if isinstance(each, str) and _URL.match(each)])


def names_server_state(body: Mapping[str, Any]) -> bool:
    """Return whether a call goes on with a conversation or a container that the server keeps."""
    return any(name in _STATE for name, _ in _members(body))


def _is_path(name: str, value: str) -> bool:
    is_inline = value.startswith("data:") or len(value) > _LONGEST_PATH
    return not is_inline and bool(_ADDRESS.fullmatch(name))


def _read(addresses: list[str]) -> Links:
    files = [each["file"] for each in map(image_or_file, addresses) if isinstance(each, dict)]
    return Links(files, has_unseen=len(files) < len(addresses))


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each member that is set, with its name, at any depth outside of plain text."""
    for name, member in value.items():
        is_arguments = name == "input" and isinstance(member, Mapping)
        is_text = name in _TEXT or "schema" in str(name).lower() or is_arguments
        if is_text or name in _ROUTING or member in (None, "", [], False):
            continue
        for each in member if isinstance(member, list) else [member]:
            if isinstance(each, Mapping):
                yield str(name), each
                yield from _members(each)
            elif type(each) is int and isinstance(member, list):
                break  # A list of tokens is long, and holds nothing else.
            elif name not in _TEXT_OR_PARTS:
                yield str(name), each


def _is_run_by_provider(tool: Any) -> bool:
    if not isinstance(tool, Mapping):
        return False
    # Gemini names a tool's kind by a key, and the others by its `type`.
    kinds = [name for name, value in tool.items() if isinstance(value, Mapping | list)]
    if "type" in tool or "name" in tool:
        kinds = [str(tool.get("type") or "function")]
    return not all(map(_CLIENT_TOOL.fullmatch, kinds))
