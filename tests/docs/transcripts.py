"""Types a page's `console` blocks into a shell, and compares what it prints with the page."""

import os
import re
import signal
import subprocess
from pathlib import Path

from tests.support.commands import environment

SKIP, INTERRUPT = "...", "^C"
# A command goes on after a backslash, and to the end of its here-document.
COMMAND = re.compile(r"^\$ (.*<<'EOF'\n(?s:.*?)\nEOF|(?:.*\\\n)*.*)\n", re.MULTILINE)
# What differs from one machine or run to the next: digests and ids, times, and the home folder.
VARYING = {
    r"\b[0-9a-f]{8,}\b": "DIGEST",
    r"\b\d+\.\d s\b|\b\d+:\d\d:\d\d\b|\b\d+[sm] ago\b": "TIME",
    r"(?<= )/\S*/": "FOLDER/",
}


def steps(page):
    """Each command, with the lines that the page shows for it."""
    for block in re.findall(r"```console\n(.*?)```", page.read_text(), re.DOTALL):
        _, *parts = COMMAND.split(block)
        yield from zip(parts[::2], map(str.splitlines, parts[1::2]), strict=True)


def typed(command, shown, **variables):
    """The lines that it prints. Ctrl-C is pressed after the line that the page has before `^C`."""
    cue = shown[shown.index(INTERRUPT) - 1] if INTERRUPT in shown else None
    printed = []
    with subprocess.Popen(
        ["bash", "-c", command],
        # Unbuffered, stdout and stderr come in the order that they do on a terminal.
        env=environment(PYTHONUNBUFFERED="1", PYTHONPATH="", COLUMNS="100", **variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        for line in process.stdout:
            printed.append(line.rstrip())
            if printed[-1] == cue:
                os.kill(process.pid, signal.SIGINT)
                printed.append(INTERRUPT)
    return printed, process.returncode


def agree(shown, printed):
    """`...` stands for any number of lines."""
    pattern = "".join(
        r"(?:.*\n)*?" if line == SKIP else re.escape(masked(line)) + r"\n" for line in shown
    )
    return bool(re.fullmatch(pattern, "".join(f"{masked(line)}\n" for line in printed)))


def masked(line):
    for pattern, name in VARYING.items():
        line = re.sub(pattern, name, line)
    return line


def follow(page, **variables):
    """Returns the number of commands."""
    commands = list(steps(Path(page)))
    for command, shown in commands:
        if (file := re.fullmatch(r"cat (\S+)", command)) and not Path(file[1]).exists():
            Path(file[1]).write_text("\n".join([*shown, ""]))  # A reader saves what the page shows.
        if exported := re.fullmatch(r"export (\w+)=.*", command):
            [variables[exported[1]]], _ = typed(f"{command}; echo ${exported[1]}", [], **variables)
        printed, status = typed(command, shown, **variables)
        log = "\n".join([f"$ {command}", *printed[-80:]])
        assert agree(shown, printed), log
        assert bool(status) == any(line == INTERRUPT or "ERROR" in line for line in shown), log
    return len(commands)
