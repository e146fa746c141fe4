"""Several providers' APIs on loopback. It never gives one answer twice."""

import contextlib
import gzip
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

USAGE = {"input_tokens": 7, "output_tokens": 3}


class Call(NamedTuple):
    path: str
    headers: dict
    body: Any


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.calls = []
        self.numbers = itertools.count()
        # What goes wrong with the next calls: a status, "cut", "no reason", "abort" or "gzip".
        self.faults = []
        # If set, a stream waits for it after its first event.
        self.gate = None

    def take_count(self):
        count, self.calls = len(self.calls), []
        return count

    def handle_error(self, request, client_address):
        pass  # Clients hang up.


def chat(body, words, reason):
    base = {"id": "c", "created": 0, "model": body.get("model"), "object": "chat.completion"}
    if not body.get("stream"):
        message = {"role": "assistant", "content": "".join(words)}
        choice = {"index": 0, "message": message, "text": "".join(words), "finish_reason": reason}
        return base | {"choices": [choice]}
    parts = [({"role": "assistant", "content": word}, None) for word in words] + [({}, reason)]
    return [
        base
        | {"choices": [{"index": 0, "delta": d, "text": d.get("content", ""), "finish_reason": r}]}
        for d, r in parts
    ] + ["[DONE]"]


def responses(body, words, reason):
    part = {"type": "output_text", "text": "".join(words), "annotations": []}
    item = {"type": "message", "id": "m", "role": "assistant", "content": [part]}
    status = {"stop": "completed", "abort": "failed", None: "in_progress"}[reason]
    whole = {"id": "r", "object": "response", "status": status, "output": [item]}
    if not body.get("stream"):
        return whole
    first = {
        "type": "response.created",
        "response": whole | {"status": "in_progress", "output": []},
    }
    deltas = [{"type": "response.output_text.delta", "delta": word} for word in words]
    return [first, *deltas, {"type": f"response.{status}", "response": whole}]


def messages(body, words, reason):
    reason = "end_turn" if reason == "stop" else reason
    base = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": USAGE}
    if not body.get("stream"):
        return base | {"content": [{"type": "text", "text": "".join(words)}], "stop_reason": reason}
    return [
        {"type": "message_start", "message": base | {"content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": w}}
            for w in words
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": USAGE},
        {"type": "message_stop"},
    ]


def gemini(body, words, reason):
    def part(text, last):
        ending = (
            {"finishReason": {"stop": "STOP", "abort": "OTHER"}[reason]} if last and reason else {}
        )
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **ending}]}

    if not body.get("stream"):
        return part("".join(words), True)
    return [part(word, word is words[-1]) for word in words]


def ollama(body, words, reason):
    def part(text, last):
        said = {"message": {"role": "assistant", "content": text}}
        said = said if "messages" in body else {"response": text}
        return {"model": "m", **said, "done": last, **({"done_reason": reason} if last else {})}

    if body.get("stream") is False:
        return part("".join(words), True)
    return [*(part(word, False) for word in words), part("", True)]


def embeddings(body, words, reason):
    count = len(body["input"]) if isinstance(body["input"], list) else 1
    vector = [float(words[1]), 0.5]
    data = [{"object": "embedding", "index": n, "embedding": vector} for n in range(count)]
    return {"object": "list", "model": "m", "data": data if reason == "stop" else []}


ROUTES = {
    "completions": chat,
    "responses": responses,
    "messages": messages,
    "Content": gemini,
    "api/chat": ollama,
    "api/generate": ollama,
    "embeddings": embeddings,
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.headers.get("User-Agent", "").startswith("Python-urllib"):
            return self.send(404, {})  # evalcache, asking what kind of server this is.
        self.server.calls.append(Call(self.path, dict(self.headers), None))
        return self.send(200, {"number": next(self.server.numbers)})

    def do_POST(self):
        body = self.read_body()
        self.server.calls.append(Call(self.path, dict(self.headers), body))
        fault = self.server.faults.pop(0) if self.server.faults else None
        path, number = self.path.partition("?")[0], next(self.server.numbers)
        make = next((make for end, make in ROUTES.items() if path.endswith(end)), None)
        if isinstance(fault, int) or not make or not isinstance(body, dict):
            return self.send(fault or 200, {"error": {"message": "no"}} if fault else number)
        body = body | ({"stream": True} if "streamGenerate" in path else {})
        reason = {"no reason": None, "abort": "abort"}.get(fault, "stop")
        reply = make(body, ["Answer ", str(number), " \u00e9\u2028."], reason)
        if isinstance(reply, dict):
            return self.send(200, reply, fault)
        return self.stream(reply, make is ollama, fault)

    def read_body(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers:
            part = self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]
            data += part
            if not part:
                break
        with contextlib.suppress(ValueError):
            return json.loads(data)
        return data

    def send(self, status, reply, fault=None):
        data = json.dumps(reply).encode()
        self.send_response(status)
        if fault == "gzip":
            data = gzip.compress(data)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Set-Cookie", "session=cookie-secret")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(data[:20] if fault == "cut" else data)
        self.close_connection = fault == "cut"

    def stream(self, events, as_lines, fault):
        self.send_response(200)
        self.send_header(
            "Content-Type", "application/x-ndjson" if as_lines else "text/event-stream"
        )
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events[:2] if fault == "cut" else events:
            text = event if isinstance(event, str) else json.dumps(event)
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = (f"{text}\n" if as_lines else f"{name}data: {text}\n\n").encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            if self.server.gate:
                self.server.gate.wait(60)
        self.close_connection = fault == "cut"
        self.wfile.write(b"" if fault == "cut" else b"0\r\n\r\n")

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
