"""An OpenAI-style chat server on loopback."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        # By prompt: an HTTP status to fail with, None for null content, or "filter".
        self.failures = {}
        self.answer = lambda body: prompt_of(body).upper()
        # By prompt, or "*" for all: why the reply ended, if not at a stop.
        self.endings = {}
        self.echoes = True
        # What it says of itself, by path, and the odds of its first token.
        self.pages, self.odds = {}, {}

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
        page = self.server.pages.get(self.path, 404)
        data = page if isinstance(page, str) else json.dumps(page)
        self.send(page if isinstance(page, int) else 200, data.encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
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
            top = [{"token": token, "logprob": odds} for token, odds in self.server.odds.items()]
            choices[0]["logprobs"] = {"content": [{"top_logprobs": top}]}
        reply = {
            "id": f"reply-{len(self.server.requests)}",
            "object": "chat.completion",
            "created": 0,
            "model": body["model"],
            "choices": choices,
            "usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10},
        }
        status = failure if isinstance(failure, int) else 200
        data = json.dumps(reply if status == 200 else {"error": {"message": "no"}}).encode()
        self.send(status, data)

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
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
