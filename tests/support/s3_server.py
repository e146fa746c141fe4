"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

PORT_FLAGS = [
    f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


class Server:
    bucket = "evalcache-tests"

    def __init__(self, folder):
        self.folder = folder
        self.ports = dict(zip(PORT_FLAGS, free_ports(len(PORT_FLAGS)), strict=True))
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['-s3.port']}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.variables["AWS_ENDPOINT_URL"],
            region_name="us-east-1",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy-secret",
            config=Config(retries={"total_max_attempts": 1}, read_timeout=5),
        )
        keys = [{"accessKey": "dummy", "secretKey": "dummy-secret"}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        command = [
            *("weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=."),
            *("-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"),
            *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=50"),
            "-volume.preStopSeconds=0",
            *(f"{flag}={port}" for flag, port in self.ports.items()),
        ]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.fail((self.folder / "log").read_text()[-3000:])
            time.sleep(0.3)

    def _answers(self):
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=self.bucket)
            self.client.put_object(Bucket=self.bucket, Key="ready", Body=b"yes" * 1000)
            return self.client.get_object(Bucket=self.bucket, Key="ready")["Body"].read()
        except (BotoCoreError, ClientError):
            return False

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def serving(folder):
    if not shutil.which("weed"):
        pytest.skip("the S3 tests need SeaweedFS: no `weed` on PATH")
    server = Server(folder)
    server.start()
    try:
        yield server
    finally:
        server.stop()
