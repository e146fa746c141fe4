"""An OpenAI-style chat server on loopback. As a script, it prints its port and serves $PAGES."""

import contextlib
import itertools
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.connections = [], []
        # By prompt: an HTTP status to fail with, None for null content, or "filter".
        self.failures = {}
        self.answer = lambda body: prompt_of(body).upper()
        # By prompt, or "*" for all: why the reply ended, if not at a stop.
        self.endings = {}
        self.echoes = True
        # What it says of itself, by path, and the odds of its first token. Each may be a function.
        self.pages, self.odds = {}, {}
        # The headers of each GET, and what it does on a POST to any other route.
        self.looks, self.on_post = [], lambda body: None
        # The model that its replies name, if not the requested one, and that of some prompts.
        self.snapshot, self.fallbacks = None, {}

    def named(self, body):
        return self.fallbacks.get(prompt_of(body)) or self.snapshot or body["model"]

    def process_request(self, request, client_address):
        self.connections.append(request)
        super().process_request(request, client_address)

    def server_close(self):
        """As a process that ends does, it also hangs up on the clients that kept a connection."""
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()

    def handle_error(self, request, client_address):
        pass  # Clients hang up.

    def number_answers(self):
        """Make every answer a new one, as a sampling model's are."""
        numbers = itertools.count()
        self.answer = lambda body: f"{prompt_of(body)} #{next(numbers)}"

    def take_prompts(self):
        prompts = sorted(map(prompt_of, self.requests))
        self.requests.clear()
        return prompts


def prompt_of(body):
    content = body["messages"][-1]["content"] if "messages" in body else str(body["prompt"])
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.looks.append(self.headers)
        page = self.server.pages.get(self.path, 404)
        page = page() if callable(page) else page
        data = page if isinstance(page, str) else json.dumps(page)
        self.send(page if isinstance(page, int) else 200, data.encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not ("messages" in body or "prompt" in body):
            return self.send(200, json.dumps(self.server.on_post(body)).encode())
        self.server.requests.append(body)
        failure = self.server.failures.get(prompt_of(body), 200)
        text = "" if failure == "filter" else failure and self.server.answer(body)
        message = text if isinstance(text, dict) else {"content": text}
        ending = self.server.endings.get(prompt_of(body), self.server.endings.get("*", "stop"))
        choices = [
            {
                "index": index,
                "finish_reason": "content_filter" if failure == "filter" else ending,
                "message": {"role": "assistant", **message},
                **({"logprobs": self.scores(body["prompt"])} if body.get("echo") else {}),
            }
            for index in range(body.get("n") or 1)
        ]
        if body.get("top_logprobs"):
            odds = self.server.odds(body) if callable(self.server.odds) else self.server.odds
            top = [{"token": token, "logprob": each} for token, each in odds.items()]
            choices[0]["logprobs"] = {"content": [{"top_logprobs": top}]}
        reply = {
            "id": f"reply-{len(self.server.requests)}",
            "object": "chat.completion",
            "created": 0,
            "model": self.server.named(body),
            "choices": choices,
            "usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10},
        }
        status = failure if isinstance(failure, int) else 200
        data = json.dumps(reply if status == 200 else {"error": {"message": "no"}}).encode()
        return self.send(status, data)

    def send(self, status, data):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("x-should-retry", "false")
        self.end_headers()
        self.wfile.write(data)

    def scores(self, prompt):
        tokens = prompt[0] if isinstance(prompt[0], list) else prompt
        scores = [-0.5] * (1 + len(tokens) * self.server.echoes)
        return {"token_logprobs": scores, "top_logprobs": [{"a": -0.5}] * len(scores)}

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(port=0):
    with Server(port) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    with Server() as own:
        own.pages = json.loads(os.environ["PAGES"])
        print(own.server_port, flush=True)
        own.serve_forever()
