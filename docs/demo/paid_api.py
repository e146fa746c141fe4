"""Stands in for a paid API: an OpenAI-style server on loopback that keeps a bill."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

BELIEFS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Australia": "Sydney"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bill.append(question := body["messages"][-1]["content"])
        answer = next((city for land, city in BELIEFS.items() if land in question), "Who knows?")
        choice = {"finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        usage = {"prompt_tokens": len(question.split()), "completion_tokens": len(answer.split())}
        reply = {"model": body["model"], "choices": [choice], "usage": usage}
        self.wfile.write(json.dumps(reply).encode())

    def do_GET(self):
        self.send_error(404)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving():
    """Yields its URL, and the list of the questions that it has been paid for."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bill = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", server.bill
        finally:
            server.shutdown()


if __name__ == "__main__":
    with serving() as (url, _), contextlib.suppress(KeyboardInterrupt):
        print(f"export OPENAI_BASE_URL={url} OPENAI_API_KEY=dummy", flush=True)
        threading.Event().wait()
