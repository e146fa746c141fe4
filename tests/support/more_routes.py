"""The routes of Bedrock, Cohere, Google, TGI and others, added to the loopback model server."""

import base64
import json
import re
import struct
import zlib

from tests.support import model_server


def frame(kind, payload, message_type="event"):
    """One frame of Amazon's event stream."""
    named = {":message-type": message_type, f":{message_type}-type": kind}
    headers = b"".join(
        struct.pack(
            f">B{len(name)}sBH{len(value)}s",
            len(name),
            name.encode(),
            7,
            len(value),
            value.encode(),
        )
        for name, value in (named | {":content-type": "application/json"}).items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    start = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return start + struct.pack(">I", zlib.crc32(start))


def events(*each):
    parts = [
        f"event: {event.get('type', 'message')}\ndata: {json.dumps(event)}\n\n" for event in each
    ]
    return "text/event-stream", [part.encode() for part in parts]


def converse(text, reason):
    message = {"role": "assistant", "content": [{"text": text}]}
    usage = {"inputTokens": 7, "outputTokens": 3, "totalTokens": 10}
    return {"output": {"message": message}, "stopReason": reason or "end_turn", "usage": usage}


def converse_stream(text, reason):
    deltas = [frame("contentBlockDelta", {"delta": {"text": word}}) for word in text.partition(" ")]
    ending = frame("messageStop", {"stopReason": "end_turn"})
    if reason:
        ending = frame("throttlingException", {"message": "slow down"}, "exception")
    return "application/vnd.amazon.eventstream", [*deltas, ending]


def invoke_stream(text, reason):
    each = model_server.messages({"stream": True}, [text], reason or "stop")
    chunks = [{"bytes": base64.b64encode(json.dumps(event).encode()).decode()} for event in each]
    return "application/vnd.amazon.eventstream", [frame("chunk", chunk) for chunk in chunks]


def cohere_chat(text, reason, stream):
    if not stream:
        message = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        return {"id": "c", "finish_reason": reason or "COMPLETE", "message": message}
    return events(
        {"type": "content-delta", "delta": {"message": {"content": {"text": text}}}},
        {"type": "message-end", "delta": {"finish_reason": reason or "COMPLETE"}},
    )


def reply_to(path, body, number, reason):
    """Return JSON, or a content type with its parts, or None for a route that is not here."""
    text, vector = f"Answer {number}", [float(number), 0.5]
    stream = isinstance(body, dict) and body.get("stream")
    moderated = {"flagged": False, "categories": {}, "category_scores": {"hate": number}}
    routes = {
        "/converse": converse(text, reason),
        "/converse-stream": converse_stream(text, reason),
        "/invoke": {"generation": text, "stop_reason": reason or "stop"},
        "/invoke-with-response-stream": invoke_stream(text, reason),
        "/v2/chat": cohere_chat(text, reason, stream),
        "/v2/embed": {"id": "e", "embeddings": {"float": [vector]}},
        "/rerank": {"id": "r", "results": [{"index": 0, "relevance_score": number}]},
        "/moderations": {"id": "m", "model": "m", "results": [moderated]},
        "/transcriptions": {"text": text},
        "/speech": ("audio/mpeg", [b"\xff\xfb", text.encode()]),
        ":batchEmbedContents": {"embeddings": [{"values": vector}]},
        ":predict": {"predictions": [{"embeddings": {"values": vector}}]},
        ":rawPredict": model_server.messages({}, [text], reason or "stop"),
        "/api/embed": {"model": "m", "embeddings": [vector]},
        "/api/embeddings": {"embedding": vector},
        "/tgi/generate": {"generated_text": text, "details": {"finish_reason": reason or "length"}},
        "/sglang/generate": {
            "text": text,
            "meta_info": {"finish_reason": {"type": reason or "stop"}},
        },
        "/my/predict": {"error": reason} if reason else {"label": text},
    }
    return next((reply for end, reply in routes.items() if path.endswith(end)), None)


class Handler(model_server.Handler):
    def do_GET(self):
        if (
            re.search(r"/v1/models$", self.path)
            and "Python-urllib" not in self.headers["User-Agent"]
        ):
            return self.send(200, {"object": "list", "data": [{"id": self.server.listed}]})
        return super().do_GET()

    def do_POST(self):
        path = self.path.partition("?")[0]
        if reply_to(path, {}, 0, None) is None:
            return super().do_POST()
        body = self.read_body()
        self.server.calls.append(model_server.Call(self.path, dict(self.headers), body))
        fault = self.server.faults.pop(0) if self.server.faults else None
        reply = reply_to(path, body, next(self.server.numbers), fault == "abort" and fault)
        if isinstance(reply, dict):
            return self.send(200, reply, fault)
        self.send_response(200)
        self.send_header("Content-Type", reply[0])
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        parts = reply[1][:-1] if fault == "cut" else [*reply[1], b""]
        self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts))
        self.close_connection = fault == "cut"
        return None
