"""A warm run of many tasks from S3, with a delay on each request."""

import contextlib
import http.client
import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

from evalcache import Model, Request, Store
from tests.benchmarks.measuring import (
    ROWS,
    in_new_process,
    prompts,
    response_fields,
    timed_in_session,
    token_rows,
)

TASKS, DELAY = 57, 0.03


class Delaying(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        self.server.requests.append(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(DELAY)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as s3:
            s3.request(self.command, self.path, body, dict(self.headers))
            data = (reply := s3.getresponse()).read()
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_DELETE = forward


class Delayer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), Delaying)
        self.behind, self.requests = behind, []


def measure(store, is_cold):
    """Wall time, with the start of the session, in which boto3 is imported."""
    questions = enumerate(prompts(ROWS))
    asked = [Request(query, task=f"subject {n * TASKS // ROWS}") for n, query in questions]
    answers = dict(zip(prompts(ROWS), map(response_fields, token_rows(ROWS)), strict=True))
    compute, got = (lambda missing: [answers[r.query] for r in missing]) if is_cold else None, []

    def work():
        got.extend(Store().get_or_compute(Model("m"), asked, compute))

    seconds = timed_in_session(lambda: work, store, time.perf_counter)
    assert got == list(answers.values())
    return seconds


def run():
    from tests.support.s3_server import serving

    if not shutil.which("weed"):
        yield "A warm run from S3", "not measured: it needs SeaweedFS's `weed` on PATH"
        return
    Path("s3").mkdir()
    with serving(Path("s3").absolute()) as s3, Delayer(s3.ports["-s3.port"]) as delayer:
        threading.Thread(target=delayer.serve_forever, daemon=True).start()
        store = f"s3://{s3.bucket}/bench"
        with mock.patch.dict(os.environ, s3.variables):
            in_new_process(measure, store, True)
            os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{delayer.server_port}"
            seconds, sent = in_new_process(measure, store, False), len(delayer.requests)
        delayer.shutdown()
    local = [in_new_process(measure, "nearby", is_cold) for is_cold in (True, False)][1]
    result = f"{seconds:.2f} s, {sent} requests; from a folder {local:.2f} s"
    yield f"A warm run of {TASKS} tasks from S3, 30 ms away", result
