"""Digests of the code behind a backend class."""

import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from evalcache.canonical import digest

_STDLIB = sysconfig.get_path("stdlib")
_INSTALLED = {"site-packages", "dist-packages"}


def file_digest(path: str | Path) -> str:
    return digest("source", Path(path).read_bytes())


def class_source(cls: type, skipped_packages: frozenset[str]) -> set[str]:
    """Digests of the files that define a class, and of the user's files that its code names.

    Whole files count, because a constant beside the class can change its answers. Code with no
    file, as in a notebook, counts by its bytecode and the plain constants that it reads.
    """
    found: set[str] = set()
    files: set[str] = set()
    own = [base for base in cls.__mro__ if _package(base) not in skipped_packages]
    queue: list[Any] = list(own)
    seen: set[int] = set()
    while queue:
        item = queue.pop()
        if id(item) in seen or _package(item) in skipped_packages:
            continue
        seen.add(id(item))
        file = _file(item)
        if _package(item) in sys.stdlib_module_names and (not file or file.startswith(_STDLIB)):
            continue
        installed = file is not None and not _INSTALLED.isdisjoint(Path(file).parts)
        if file and (not installed or item in own):
            files.add(file)
        if installed:
            continue
        if isinstance(item, FunctionType):
            named = dict(_globals_named(item))
            queue += filter(_is_code, named.values())
            if file is None:
                plain = {k: v for k, v in named.items() if isinstance(v, str | int | float)}
                found.add(digest("bytecode", [_bytecode(item.__code__), plain]))
        elif isinstance(item, type):
            queue += [*item.__bases__, *_methods(item)]
    return found | set(map(file_digest, files))


def _is_code(value: object) -> bool:
    return isinstance(value, FunctionType | ModuleType | type)


def _package(item: Any) -> str:
    module = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return str(module).partition(".")[0]


def _file(item: Any) -> str | None:
    if isinstance(item, FunctionType):
        # A notebook's cells have made-up file names, and no __file__.
        file = item.__code__.co_filename if "__file__" in item.__globals__ else None
    else:
        module = item if isinstance(item, ModuleType) else sys.modules.get(item.__module__)
        file = getattr(module, "__file__", None)
    return file if file and Path(file).is_file() else None


def _methods(cls: type) -> Iterator[FunctionType]:
    for member in vars(cls).values():
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if isinstance(member, FunctionType):
            yield from filter(inspect.isfunction, [member, inspect.unwrap(member)])


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _globals_named(function: FunctionType) -> Iterator[tuple[str, Any]]:
    names = list(_names(function.__code__))
    for name in names:
        if name in function.__globals__:
            value = function.__globals__[name]
            yield name, inspect.unwrap(value) if inspect.isroutine(value) else value
            if isinstance(value, ModuleType):
                members = vars(value)
                yield from ((f"{name}.{n}", members[n]) for n in names if _is_code(members.get(n)))


def _bytecode(code: CodeType) -> list[Any]:
    constants = [
        _bytecode(value) if isinstance(value, CodeType) else ascii(_ordered(value))
        for value in code.co_consts
    ]
    return [code.co_code, list(code.co_names), constants]


def _ordered(constant: object) -> object:
    return sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant
