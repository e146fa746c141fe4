"""What a store may show of a model's settings and of a request's options.

Beside prompts and replies, only what is known to be harmless is readable. Any other text may be a
secret that nobody can recognise, such as a token in a URL, so the store gets its digest.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from evalcache.canonical import Described, decode, encode_key, map_text
from evalcache.hooks import credentials
from evalcache.identity.secrets import cleaned_options, digested

# A stored request has this field if it shows less than was keyed, and so does not give its key.
HAS_DIGESTS = "has digests"

_READABLE_SETTINGS = frozenset({
    "attn_implementation", "backend", "base_model", "cache_implementation", "date", "dtype",
    "harness", "kv_cache_dtype", "load_format", "model_name", "model_version", "name", "patches",
    "processor", "provider", "quantization", "response_format", "snapshot", "source",
    "stop_tokens", "subfolder", "system_prompt", "tokenizer", "version", "weights",
})  # fmt: skip
# The model reads all that stands under these names, in the APIs' formats and in the harnesses'.
_PROMPTS = frozenset({
    "attachments", "chat_history", "content", "contents", "context", "doc", "documents", "examples",
    "fewshot_samples", "file", "images", "input", "inputs", "inputText", "instances", "instruction",
    "instructions", "message", "messages", "original_query", "preamble", "prompt", "query",
    "requests", "specific", "suffix", "system", "systemInstruction", "system_instruction",
    "system_message", "system_prompt", "template", "text", "texts", "unconditioned_query",
    "description", "functions", "functionDeclarations", "function_declarations", "inputSchema",
    "input_schema", "json_schema", "responseJsonSchema", "responseSchema", "response_format",
    "response_schema", "schema", "generation_grammar", "grammar", "guided_choice", "guided_json",
    "guided_regex",
})  # fmt: skip
_HARMLESS_OPTIONS = frozenset({
    "encoding_format", "effort", "format", "include", "input_type", "language", "model", "name",
    "reasoning_effort", "responseMimeType", "service_tier", "stop", "stopSequences",
    "stop_sequences", "taskType", "tool_choice", "type", "until", "voice",
    "header accept", "header anthropic-beta", "header anthropic-version", "header openai-beta",
    "url alt=", "url api-version=", "url beta=", "url path",
    "attached_files", "earlier_messages", "grader_code", "ignored by rule", "linked files",
})  # fmt: skip
# A short word in lower case is a choice such as "auto", and a digest hides nothing further.
_HARMLESS_TEXT = re.compile(r"[a-z]{0,8}|[\d.]{1,6}|([a-z][a-z0-9+.-]*://[^/@]+/)?#[0-9a-f]{16}")


def fit_to_store(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's keyed fields as a store may hold them, to say later what has changed."""
    stored = {}
    for name, value in fields.items():
        is_readable = name.rpartition(".")[2] in _READABLE_SETTINGS
        stored[name] = cleaned_options(value) if is_readable else digested(value)
    readable: dict[str, Any] = map_text(stored, credentials.mask)
    return readable


def readable_request(encoded: bytes) -> bytes:
    """Return an encoded request as a store may hold it. Most are the same object."""
    request = decode(encoded)
    params = readable_options(request["params"])
    if params == request["params"]:
        return encoded
    return encode_key(request | {"params": params, HAS_DIGESTS: True}, "request")


def readable_options(value: Any, parent: str = "") -> Any:
    """Return options with a digest for each text that is not known to be harmless."""
    if isinstance(value, str | bytes):
        is_harmless = isinstance(value, str) and _HARMLESS_TEXT.fullmatch(value)
        return value if is_harmless else digested(value)
    if isinstance(value, dict):
        return {
            name: member if _is_readable(str(name), parent) else readable_options(member, str(name))
            for name, member in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(readable_options(member, parent) for member in value)
    if isinstance(value, Described):
        return Described(value.kind, readable_options(value.value, parent))
    return value


def hidden_texts(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    """Yield each text that `readable_options` would hide, after the names and places down to it."""
    if isinstance(value, str) and not _HARMLESS_TEXT.fullmatch(value):
        yield path, value
    elif isinstance(value, dict):
        parent = next((step for step in reversed(path) if isinstance(step, str)), "")
        for name, member in value.items():
            if not _is_readable(name, parent):
                yield from hidden_texts(member, (*path, name))
    elif isinstance(value, list):
        for at, member in enumerate(value):
            yield from hidden_texts(member, (*path, at))


def _is_readable(name: str, parent: str) -> bool:
    last = name.rpartition(".")[2]  # lm-eval's options have names such as `gen_kwargs.until`.
    is_tool_schema = name == "parameters" and parent in ("tools", "function")
    return is_tool_schema or last in _PROMPTS or last in _HARMLESS_OPTIONS
