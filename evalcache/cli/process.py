"""Runs the user's command so that, to its caller, evalcache is not there."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import IO

_PR_SET_PDEATHSIG = 1
_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_FORWARDED = {getattr(signal, name) for name in _NAMES if hasattr(signal, name)}
_FROM_KEYBOARD = {getattr(signal, name, None) for name in ("SIGINT", "SIGQUIT")}


def run_command(
    command: Sequence[str],
    stdout: IO[str] | None = None,
    environment: dict[str, str] | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> int:
    """Run a command, and return its exit status, or minus the signal that killed it.

    `meanwhile` is called once it has started.
    """
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        # The terminal signals the whole foreground group. A second Ctrl-C would cut a clean-up.
        elif not (number in _FROM_KEYBOARD and _in_foreground()):
            child.send_signal(number)

    for number in _FORWARDED:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, forward)
    on_linux = sys.platform == "linux"
    child = subprocess.Popen(
        command,
        stdout=stdout,
        env=environment,
        close_fds=False,
        preexec_fn=_die_with_parent if on_linux else None,
    )
    for number in early:
        child.send_signal(number)
    meanwhile()
    return child.wait()


def exit_like(status: int) -> None:
    """End this process the way the command ended."""
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise SystemExit(status if status >= 0 else 128 - status)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _die_with_parent() -> None:
    """kill -9 cannot be forwarded, and must not leave an evaluation running unseen."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
