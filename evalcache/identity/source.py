"""What a class's code consists of, and which outside values it reads."""

import argparse
import dataclasses
import functools
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from evalcache.canonical import digest
from evalcache.identity import syntax

_STDLIB = sysconfig.get_path("stdlib")
_INSTALLED = {"site-packages", "dist-packages"}
_AMBIENT = {"environ", "getenv", "argv"}


@dataclasses.dataclass
class Survey:
    # Digests of whole files, or of bytecode where there is no file, as in a notebook.
    sources: set[str] = dataclasses.field(default_factory=set)
    # The globals, closure variables and class attributes that the code reads, by dotted name.
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    reads_environment: bool = False


def file_digest(path: str | Path) -> str:
    return digest("source", Path(path).read_bytes())


_installed_digest = functools.cache(file_digest)


def harness_sources(cls: type, package: str, shared: Iterable[str]) -> set[str]:
    """Digests of the harness's files that define a class, and of those that all classes use."""
    root = Path(next(iter(sys.modules[package].__path__)))
    modules = {base.__module__ for base in cls.__mro__ if _package(base) == package}
    files = [root / name for name in shared if (root / name).is_file()]
    files += [Path(str(sys.modules[module].__file__)) for module in modules]
    return set(map(_installed_digest, files))


def survey_class(cls: type, skipped_packages: frozenset[str]) -> Survey:
    """Follow a class's code through the user's own files. Libraries are left out."""
    return run_walk(Walk(cls.__mro__, skipped_packages), list(cls.__mro__))


def run_walk(walk: "Walk", pending: list[Any]) -> Survey:
    values: dict[str, Any] = {}
    while pending:
        while pending:
            pending += walk.visit(pending.pop())
        # Code that was just found may name more attributes of objects that were found before.
        values = walk.values()
        found = (code for value in values.values() for code in walk.code_behind(value))
        pending = [code for code in found if id(code) not in walk.seen]

    survey = walk.survey
    survey.sources |= set(map(file_digest, walk.files))
    survey.reads_environment |= not _AMBIENT.isdisjoint(walk.names)
    survey.values = values
    return survey


class Walk:
    def __init__(self, bases: tuple[Any, ...], skipped_packages: frozenset[str]) -> None:
        self._bases = bases
        self._skipped = skipped_packages
        self.survey = Survey()
        self.roots: list[tuple[str, Any]] = []
        self.names: set[str] = set()
        self.files: set[str] = set()
        self.seen: dict[int, Any] = {}

    def visit(self, item: Any) -> list[Any]:
        """Note a class, function or module, and return the code that it leads to directly."""
        if id(item) in self.seen:
            return []
        self.seen[id(item)] = item
        file = _file(item)
        if not self.is_users(item):
            if file and item in self._bases and self._may_count(item):
                self.files.add(file)  # A backend from an installed plug-in.
            return []
        if file:
            self.files.add(file)
        if isinstance(item, FunctionType):
            self._visit_function(item, file)
        elif isinstance(item, type):
            members = {k: v for k, v in vars(item).items() if not k.startswith(("__", "_abc_"))}
            self.roots += [(f"{item.__name__}.{name}", value) for name, value in members.items()]
            return [*item.__bases__, *_methods(item)]
        return []

    def values(self) -> dict[str, Any]:
        return dict(self._reached())

    def code_behind(self, value: Any) -> list[Any]:
        return [function_or_class(value)]

    def _reached(self) -> Iterator[tuple[str, Any]]:
        return (pair for label, root in self.roots for pair in self.reach(label, root, ()))

    def reach(self, label: str, value: Any, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        """A value, and those of its attributes that any of the code names."""
        yield label, value
        if id(value) in parents or not self._is_namespace(value):
            return
        members = getattr(value, "__dict__", {})
        unkeyed = self._from_environment(_file(value) if type(value) is ModuleType else None)
        for name in sorted(self.names.intersection(members) - unkeyed):
            yield from self.reach(f"{label}.{name}", members[name], (*parents, id(value)))

    def _visit_function(self, function: FunctionType, file: str | None) -> None:
        code, scope = function.__code__, function.__globals__
        names = set(_names_in(code))
        self.names |= names
        read = {name for name in names & scope.keys() if not name.startswith("__")}
        unkeyed = self._from_environment(file) & read
        self.survey.reads_environment |= bool(unkeyed)
        self.roots += [(name, scope[name]) for name in sorted(read - unkeyed)]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self.roots.append((name, cell.cell_contents))
            except ValueError:  # Not assigned yet.
                continue
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if file is None:
            self.survey.sources.add(digest("bytecode", bytecode(code)))
            self.roots += [(f"{function.__name__}.{n}", v) for n, v in enumerate(defaults)]
        self._follow_imports(syntax.imports_in(code), scope.get("__package__"))

    def _follow_imports(self, imported: tuple[str, ...], package: str | None) -> None:
        """An import inside a function may not have run yet, so its files are read, not run."""
        for name in imported:
            for file, its_package in self._module_files(name, package):
                if file not in self.files:
                    self.files.add(file)
                    self._follow_imports(syntax.imports_in_file(file), its_package)

    def _module_files(self, name: str, package: str | None) -> Iterator[tuple[str, str]]:
        try:
            top, *rest = importlib.util.resolve_name(name, package).split(".")
            spec = None if top in self._skipped else importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return
        if spec is None or top in sys.stdlib_module_names:
            return
        folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
        files = [(Path(spec.origin or ""), top if folders else "")]
        for depth, part in enumerate(rest):
            parent = ".".join([top, *rest[:depth]])
            files += [(folder / f"{part}.py", parent) for folder in folders]
            folders = [folder / part for folder in folders]
            files += [(folder / "__init__.py", f"{parent}.{part}") for folder in folders]
        for file, its_package in files:
            if file.suffix == ".py" and file.is_file() and _INSTALLED.isdisjoint(file.parts):
                yield str(file), its_package

    def _from_environment(self, file: str | None) -> frozenset[str]:
        return syntax.set_from_environment(Path(file).read_bytes()) if file else frozenset()

    def _may_count(self, item: Any) -> bool:
        package, file = _package(item), _file(item)
        in_stdlib = package in sys.stdlib_module_names and (not file or file.startswith(_STDLIB))
        return not (in_stdlib or package in self._skipped)

    def is_users(self, item: Any) -> bool:
        return self._may_count(item) and _INSTALLED.isdisjoint(Path(_file(item) or "").parts)

    def _is_namespace(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, ModuleType):
            return self.is_users(value)
        if issubclass(kind, argparse.Namespace | SimpleNamespace) or hasattr(kind, "model_fields"):
            return True
        return not _is_code(value) and (dataclasses.is_dataclass(kind) or self.is_users(kind))


def _is_code(value: object) -> bool:
    return issubclass(type(value), FunctionType | ModuleType | type)


def function_or_class(value: Any) -> Any:
    if inspect.isroutine(value) or type(value).__module__ == "functools":
        value = inspect.unwrap(getattr(value, "func", None) or getattr(value, "__func__", value))
    return value if _is_code(value) else type(value)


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
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if isinstance(member, FunctionType):
            # A wrapper's closure leads to what it wraps, unless the wrapper is a library's.
            yield from filter(inspect.isfunction, [_own_wrapper(member), inspect.unwrap(member)])


def _own_wrapper(function: FunctionType) -> FunctionType | None:
    return function if function.__globals__.get("__name__") == function.__module__ else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def bytecode(code: CodeType) -> list[Any]:
    constants = [
        bytecode(value) if isinstance(value, CodeType) else ascii(_ordered(value))
        for value in code.co_consts
    ]
    return [code.co_code, list(code.co_names), constants]


def _ordered(constant: object) -> object:
    return sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant
