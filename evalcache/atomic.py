"""Writes a file so that it appears whole or not at all."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from evalcache.errors import EvalcacheError


@contextlib.contextmanager
def replacing(path: Path, suffix: str = ".tmp") -> Iterator[Path]:
    """Yield a hidden path to write, which takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}{suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def whole_or_nothing(path: Path) -> Iterator[Path]:
    """Do as `replacing` for a file that the user has named, and turn a failure into a sentence."""
    try:
        with replacing(path) as temporary:
            yield temporary
    except OSError as error:
        raise EvalcacheError(f"Cannot export to {path}: {error.strerror or error}.") from error
