"""Notices when the checkpoint of a loaded model is overwritten.

On the CPU, tensors are mapped from their file, so `cp` changes the weights of a loaded model.
"""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

# The adapters show these messages when a checkpoint has changed.
OVERWRITTEN = (
    "The checkpoint was overwritten in place during the run, which changes the weights of a model "
    "on the CPU. Evaluate a copy that nothing writes to."
)
CHANGED_WHILE_LOADING = (
    "The model's files changed before it was loaded, so it is not known which weights would "
    "answer. Run again when the checkpoint is complete."
)


class _FileVersion(NamedTuple):
    inode: int
    size: int
    modified_ns: int


class MappedFiles:
    """Watches the files in a checkpoint's folder that a loader may map into memory."""

    def __init__(self, folder: str) -> None:
        path = Path(folder).expanduser().absolute()
        self._versions = _versions_of([*path.glob("*.safetensors"), *path.glob("*.bin")])

    def were_overwritten(self, modules: Callable[[], Iterable[Any]]) -> bool:
        """Return whether the weights of a model on the CPU were rewritten since the last check.

        `modules` gives the model's torch modules. It is called only if a file has changed.
        """
        before, now = self._versions, _versions_of(self._versions)
        # A file with a new inode was replaced whole. The model keeps the old one, which is safe.
        self._versions = {file: new for file, new in now.items() if new.inode == before[file].inode}
        if all(version == before[file] for file, version in self._versions.items()):
            return False
        return any(
            tensor.device.type == "cpu" for module in modules() for tensor in module.parameters()
        )


def _versions_of(files: Iterable[Path]) -> dict[Path, _FileVersion]:
    versions = {}
    for file in files:
        with contextlib.suppress(OSError):
            stat = file.stat()
            versions[file] = _FileVersion(stat.st_ino, stat.st_size, stat.st_mtime_ns)
    return versions
