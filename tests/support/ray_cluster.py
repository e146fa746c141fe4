"""A Ray cluster on loopback. As a script, it prints its address and lasts until stdin closes."""

import contextlib
import os
import subprocess
import sys
import tempfile
from unittest import mock

# The first keeps Ray on 127.0.0.1.
VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextlib.contextmanager
def serving():
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, __file__], env=os.environ | VARIABLES, **options
    ) as head:
        yield head.stdout.readline().strip()


if __name__ == "__main__":
    import ray

    # Ray's API server asks cloud metadata services where it runs, even with usage stats off.
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
    ):
        options = {"num_cpus": 2, "object_store_memory": 100 << 20, "_temp_dir": folder}
        started = ray.init("local", include_dashboard=False, logging_level="ERROR", **options)
        print(started.address_info["address"], flush=True)
        sys.stdin.read()
        ray.shutdown()
