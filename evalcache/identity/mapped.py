"""Notices a checkpoint that changes under a model.

On the CPU, tensors are mapped from their file, so `cp` changes the weights of a loaded model.
"""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

OVERWRITTEN = (
    "The checkpoint was overwritten in place during the run, which changes the weights of a model "
    "on the CPU. Evaluate a copy that nothing writes to."
)
CHANGED_WHILE_LOADING = (
    "The model's files changed before it was loaded, so it is not known which weights would "
    "answer. Run again when the checkpoint is complete."
)


class MappedFiles:
    """The files in a folder that a loader may map into memory."""

    def __init__(self, folder: str) -> None:
        path = Path(folder).expanduser().absolute()
        self._marks = _marks([*path.glob("*.safetensors"), *path.glob("*.bin")])

    def were_overwritten(self, modules: Callable[[], Iterable[Any]]) -> bool:
        """Whether one was rewritten in place since the last look, under a module on the CPU."""
        before, now = self._marks, _marks(self._marks)
        self._marks = {file: mark for file, mark in now.items() if mark[0] == before[file][0]}
        return any(mark != before[file] for file, mark in self._marks.items()) and any(
            tensor.device.type == "cpu" for module in modules() for tensor in module.parameters()
        )


def _marks(files: Iterable[Path]) -> dict[Path, tuple[int, int, int]]:
    marks = {}
    for file in files:
        with contextlib.suppress(OSError):
            stat = file.stat()
            marks[file] = stat.st_ino, stat.st_size, stat.st_mtime_ns
    return marks
