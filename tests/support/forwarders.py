"""Programs that stand before a server on loopback. Run as a script, this file is a tunnel."""

import contextlib
import shutil
import socket
import subprocess
import sys
import threading

REVERSE_PROXY = """
const http = require("http");
const server = http.createServer((request, response) => {
  const { url: path, method, headers } = request;
  // A pooled connection may be one that the server has just closed.
  const to = { host: "127.0.0.1", port: process.argv[1], agent: false };
  const onward = http.request({ ...to, path, method, headers });
  onward.on("response", (reply) => reply.pipe(response.writeHead(reply.statusCode, reply.headers)));
  request.pipe(onward);
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
"""
PYTHON_PROXY = """
import sys, aiohttp, asyncio
from aiohttp import web

async def serve():
    async def forward(request):
        url = f"http://127.0.0.1:{sys.argv[1]}{request.path}"
        async with client.request(request.method, url, data=await request.read()) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    client, runner = aiohttp.ClientSession(), web.ServerRunner(web.Server(forward))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()

asyncio.run(serve())
"""


@contextlib.contextmanager
def listening(*command, **options):
    """Runs a program that prints its port, and yields its address."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, **options) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def tunnel(port):
    return listening(sys.executable, __file__, port)


def python_proxy(port):
    return listening(sys.executable, "-c", PYTHON_PROXY, port)


def reverse_proxy(port):
    import pytest

    if not shutil.which("node"):
        pytest.skip("no `node` on PATH")
    return listening("node", "-e", REVERSE_PROXY, port)


def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        for pair in ((near, far), (far, near)):
            threading.Thread(target=copy, args=pair, daemon=True).start()
