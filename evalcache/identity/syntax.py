"""Questions about a model's code that only its text can answer."""

import ast
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import CodeType


@functools.lru_cache(maxsize=4096)
def imports_in(code: CodeType) -> tuple[str, ...]:
    return tuple(_imports(_function_tree(code)))


def imports_in_file(file: str) -> tuple[str, ...]:
    return tuple(_imports(_tree(Path(file).read_bytes())))


@functools.lru_cache(maxsize=256)
def set_from_environment(source: bytes) -> frozenset[str]:
    """The constants of a module that hold an environment variable."""
    return frozenset(
        target.id
        for node in _tree(source).body
        if isinstance(node, ast.Assign)
        and any(
            getattr(part, "attr", getattr(part, "id", "")) in ("environ", "getenv")
            for part in ast.walk(node.value)
        )
        for target in node.targets
        if isinstance(target, ast.Name)
    )


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (base + alias.name for alias in node.names)


def _function_tree(code: CodeType) -> ast.Module:
    try:
        source = inspect.getsource(code)
    except OSError:
        source = ""
    # Unlike dedenting, this survives a multi-line string that starts at the margin.
    return _tree(f"if True:\n{source}" if source[:1].isspace() else source)


def _tree(source: str | bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # A lambda cut out of its line, or a binary module.
        return ast.Module([], [])
