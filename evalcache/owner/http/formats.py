"""Reads the formats that model APIs use beside plain JSON: forms, events and Amazon's frames."""

import base64
import contextlib
import email.message
import email.parser
import gzip
import json
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from blake3 import blake3

# A reply's body is text, unless it is sound or Amazon's binary frames.
Content = str | bytes

DONE = {"type": "[DONE]"}
_EVENT_END = re.compile(r"\r\n\r\n|\n\n|\r\r")
_LINE_END = re.compile(r"\r\n|\n|\r")
_ERROR_EVENT = re.compile(r"^event: ?error\s*$", re.MULTILINE)
_AMAZON_FRAMES = "amazon.eventstream"
# A frame begins with its own length and that of its headers, and a checksum. It ends with another.
_PRELUDE = struct.Struct(">III")


def request_body(data: bytes, content_type: str) -> Any:
    """Return the JSON or the form that a request sends, or None if it is neither."""
    with contextlib.suppress(ValueError, RecursionError):
        is_form = content_type.lower().startswith("multipart/form-data")
        return _form(data, content_type) if is_form else json.loads(data)
    return None


def _form(data: bytes, content_type: str) -> dict[str, Any]:
    """Return a form's fields. A file counts by its bytes and its format, and not by its name."""
    header = email.message.Message()
    header["content-type"] = content_type
    fields: dict[str, list[Any]] = {}
    for part in (b"\r\n" + data).split(f"\r\n--{header.get_boundary()}".encode())[1:-1]:
        head, _, content = part.removeprefix(b"\r\n").partition(b"\r\n\r\n")
        headers = email.parser.BytesHeaderParser().parsebytes(head)
        name = str(headers.get_param("name", header="content-disposition"))
        if (file_name := headers.get_filename()) is None:
            fields.setdefault(name, []).append(content.decode())
        else:
            kind = [PurePath(file_name).suffix.lower(), headers.get_content_type()]
            fields.setdefault(name, []).append(
                {"file": blake3(content).hexdigest(), "format": kind}
            )
    return {name: values if values[1:] else values[0] for name, values in fields.items()}


def reply_content(data: bytes, content_type: str) -> Content:
    """Return a reply's body unpacked, and as text if it is text."""
    if data.startswith(b"\x1f\x8b"):  # Some servers compress though they were asked not to.
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error):
            return ""
    with contextlib.suppress(UnicodeDecodeError):
        if _AMAZON_FRAMES not in content_type:
            return data.decode()
    return data


def pieces(body: Content, content_type: str) -> list[bytes]:
    """Return a reply as a server sends it: an event or a line at a time, if it is a stream."""
    if isinstance(body, bytes):
        return list(_frames(body)) if _AMAZON_FRAMES in content_type else [body]
    if not any(kind in content_type for kind in ("event-stream", "ndjson", "stream+json")):
        return [body.encode()]
    end = _EVENT_END if "event-stream" in content_type else _LINE_END
    cuts = [match.end() for match in end.finditer(body)]
    parts = (body[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True))
    return [part.encode() for part in parts if part]


def events_in(reply: Content) -> list[Any]:
    """Return a stream's events, or else the reply as the only one. Raise if it is malformed."""
    if isinstance(reply, bytes):
        return list(map(_event_in_frame, _frames(reply)))
    if (text := reply.lstrip("\ufeff").strip()).startswith(("{", "[")):
        try:
            return whole if isinstance(whole := json.loads(text), list) else [whole]
        except ValueError:
            return [json.loads(line) for line in text.split("\n") if line.strip()]
    events = []
    for event in _EVENT_END.split(text):
        lines = [line[5:].strip() for line in _LINE_END.split(event) if line.startswith("data:")]
        if _ERROR_EVENT.search(event):
            events.append({"error": _json_or_text("\n".join(lines)) or "no details"})
        elif data := "\n".join(lines):
            events.append(DONE if data == "[DONE]" else json.loads(data))
    return events


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _frames(data: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        size = int.from_bytes(data[at : at + 4], "big")
        frame = data[at : at + size]
        if not (_PRELUDE.size + 4 <= size == len(frame)):
            raise ValueError("The stream ends within a frame.")
        yield frame
        at += size


def _event_in_frame(frame: bytes) -> Any:
    if zlib.crc32(frame[:-4]) != int.from_bytes(frame[-4:], "big"):
        raise ValueError("A frame fails its checksum.")
    start = _PRELUDE.size + _PRELUDE.unpack_from(frame)[1]
    # A header is its name, the code of the type `string`, and its value after its length.
    if b":message-type\x07\x00\x05event" not in frame[:start]:
        return {"error": "The stream holds an exception."}
    event = json.loads(frame[start:-4])
    # `invoke` wraps the events of the model's own format.
    return json.loads(base64.b64decode(event["bytes"])) if "bytes" in event else event
