"""A server on loopback whose every reply comes from a function of the test's."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


class Response(NamedTuple):
    # JSON, or else the text to send. With None, the server hangs up.
    body: Any
    status: int = 200
    headers: tuple = ()


def completion(text, reason="stop", model="m", **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}}
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    head = {"id": "c", "object": "chat.completion", "created": 0, "model": model, "usage": usage}
    return head | {"choices": [choice | {"finish_reason": reason}]}


def stream(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.bodies = []
        # Gets the path and the body. It returns a Response, or just the body of one.
        self.respond = lambda path, body: completion("a")

    def take_count(self):
        count, self.bodies = len(self.bodies), []
        return count

    def handle_error(self, request, client_address):
        pass  # Clients hang up.


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        response = self.server.respond(self.path, body)
        reply, status, headers = response if type(response) is Response else Response(response)
        if reply is None:
            return
        is_text = isinstance(reply, str)
        data = (reply if is_text else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if is_text else "application/json")
        for name, value in (("content-length", len(data)), ("retry-after-ms", 1), *headers):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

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
