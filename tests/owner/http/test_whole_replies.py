"""A reply with status 200 is stored only if it is a whole answer, and only as a whole."""

import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import urllib3

import evalcache

BODY = {"model": "m", "input": ["a", "b"], "texts": ["a", "b"], "query": "q", "file": "f"}


def stream(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def choices(*reasons):
    return {"choices": [{"delta": {"content": "a"}, "finish_reason": each} for each in reasons]}


SOUND, WORD = {"type": "speech.audio.delta", "audio": "AA"}, {"type": "transcript.text.delta"}
# For each path, a failure and a good reply that is much like it.
REPLIES = [
    ("/v1/audio/speech", "<html>502 upstream down</html>", "RIFF"),
    ("/v1/audio/speech", stream(SOUND), stream(SOUND, {"type": "speech.audio.done"})),
    ("/v1/audio/transcriptions", stream(WORD), stream(WORD, {"type": "transcript.text.done"})),
    ("/v1/audio/transcriptions", {"message": "busy"}, {"text": ""}),
    ("/v2/rerank", {"message": "busy"}, {"results": [{"index": 0, "relevance_score": 0}]}),
    ("/rerank", [], [{"index": 0, "score": 0.5}]),
    ("/v2/embed", {"embeddings": {"float": []}}, {"embeddings": {"float": [[1], [2]]}}),
    ("/embed", [[1]], [[1], [2]]),
    ("/api/embed", {"embeddings": [[1]]}, {"embeddings": [[1], [2]]}),
    (
        "/model/m/invoke",
        {"results": [{"outputText": "", "completionReason": "ERROR"}]},
        {"results": [{"outputText": "a", "completionReason": "FINISH"}]},
    ),
    ("/models/m:streamRawPredict", stream(choices("stop", None)), stream(choices("stop", "stop"))),
    ("/my/predict", {"status": "error", "message": "oom"}, {"status": "ok", "label": 1}),
    ("/my/predict", stream({"token": "a"}) + "event: error\ndata: {}\n\n", stream({"token": "a"})),
]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        reply = self.server.reply
        self.send_response(200)
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    def do_GET(self):
        self.send_error(404)

    def log_message(self, *args):
        pass


@pytest.fixture
def ask():
    """Have the server give a reply, read it in a run, and return that with the run's hits."""

    def ask(path, reply, read=lambda response: response.read()):
        server.reply, url = reply, f"http://127.0.0.1:{server.server_port}{path}"
        with evalcache.session(model_version="1") as session:
            data = read(urllib3.request("POST", url, json=BODY, preload_content=False))
        return data, session.report["hits"]

    Path("evalcache.toml").write_text('routes = ["/my/predict"]')
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield ask
        server.shutdown()


@pytest.mark.parametrize(("path", "failure", "answer"), REPLIES)
def test_a_failure_is_asked_again_and_an_answer_is_not(ask, path, failure, answer):
    assert [ask(path, reply)[1] for reply in (failure, answer, answer)] == [0, 0, 1]


@pytest.mark.parametrize(
    "read",
    [
        lambda response: response.read1(3) + response.read(),
        lambda response: response.readline() + response.read(),
        lambda response: next(response) + response.read(),
        lambda response: b"".join(response.readlines()),
        lambda response: response.readinto(start := bytearray(3)) and start + response.read(),
        lambda response: b"".join(iter(response.read1, b"")),
        lambda response: io.BufferedReader(response).read(),
    ],
)
def test_all_is_stored_however_urllib3_s_response_is_read(ask, read):
    sound = b"RIFF\nsound\nmore"
    assert ask("/v1/audio/speech", sound.decode(), read) == (sound, 0)
    assert ask("/v1/audio/speech", "other") == (sound, 1)
