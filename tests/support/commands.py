"""Runs the installed commands as a user would."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
OFFLINE = ROOT / "docs" / "demo" / "offline"
BIN = Path(sys.executable).parent
EVALCACHE = str(BIN / "evalcache")


def environment(**variables):
    older_harness = [path for path in sys.path if Path(path).parent == ROOT / ".versions"]
    return {
        **os.environ,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(OFFLINE), str(ROOT), *older_harness]),
        **variables,
    }


def execute(*command, env=None, **options):
    return subprocess.run(
        list(map(str, command)),
        env=environment(**env or {}),
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )


def evalcache(*arguments, **options):
    return execute(EVALCACHE, *arguments, **options)


def run_ok(*command, flags=(), **options):
    """`evalcache run`, which must succeed. Returns its report."""
    done = evalcache("run", "--report", "report.json", *flags, "--", *command, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(Path("report.json").read_text())


def counts(report):
    return report["hits"], report["misses"]


def tree(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"{name} is public data that is not part of this checkout")
    return path


def torchrun(script, *arguments):
    """Two CPU ranks on loopback, under `evalcache run`. Returns the report."""
    from tests.support.s3_server import free_ports

    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    variables = {"ACCELERATE_USE_CPU": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return run_ok("torchrun", "--nproc-per-node=2", *rendezvous, script, *arguments, env=variables)
