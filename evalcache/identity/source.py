"""Hashes the source that a model runs: the files of its classes, and edits to its packages."""

import base64
import csv
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import re
import sys
import sysconfig
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from evalcache.canonical import digest
from evalcache.identity.values import settings_among

# These libraries wrap and inherit each other's code, so none of it counts as foreign to another.
FRAMEWORKS = frozenset({"accelerate", "deepspeed", "peft", "torch", "transformers"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

# A file may be edited after Python has loaded it, so each class is read once, when first met.
_class_digests: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()


def file_digest(path: str | Path) -> str:
    """Return a digest of a file's bytes. This reads it whole, so it is not meant for weights."""
    return digest("source", Path(path).read_bytes())


_harness_file_digest = functools.cache(file_digest)


def is_installed(file: str) -> bool:
    """Return whether a package manager put the file there. An editable install does not count."""
    path = Path(file)
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    # `pip install --target` can fill any folder, and leaves its records there.
    return any(
        path in _installed_files_in(folder) for folder in path.parents if str(folder) in sys.path
    )


@functools.cache
def _installed_files_in(folder: Path) -> frozenset[Path]:
    """Return the files that an installer has recorded in a folder."""
    records = map(importlib.metadata.PathDistribution, folder.glob("*.dist-info"))
    return frozenset(folder / file for record in records for file in record.files or ())


def is_standard_library(package: str, file: str | None) -> bool:
    """Return whether a module, given by its package and its file, is the standard library's."""
    # The name is not enough: a script of the user's may well be called `code.py` or `trace.py`.
    return package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY))


def package_of(module_name: object) -> str:
    """Return the top-level package in a module's dotted name."""
    return str(module_name).partition(".")[0]


def harness_sources(cls: type, package: str, shared: Iterable[str]) -> set[str]:
    """Return digests of the harness's files that define a class, and of the `shared` modules."""
    root = Path(next(iter(sys.modules[package].__path__)))
    modules = {base.__module__ for base in cls.__mro__ if package_of(base.__module__) == package}
    files = [root.parent / f"{name.replace('.', '/')}.py" for name in shared]
    files += [Path(str(sys.modules[module].__file__)) for module in modules]
    return {_harness_file_digest(file) for file in files if file.is_file()}


def class_sources(cls: type, skipped_packages: Collection[str]) -> set[str]:
    """Return digests of the files that define a class and its bases. Imports are not followed."""
    sources: set[str] = set()
    for base in cls.__mro__:
        package, file = package_of(base.__module__), _module_file(base)
        if package in skipped_packages or is_standard_library(package, file):
            continue
        if base not in _class_digests:
            _class_digests[base] = frozenset(_digests_of_class(base, file))
        sources |= _class_digests[base]
    return sources


def function_source(function: FunctionType) -> str:
    """Return the digest of a function's file or, in a notebook, of its compiled code."""
    file = function.__code__.co_filename
    if "__file__" in function.__globals__ and Path(file).is_file():
        return file_digest(file)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    plain_defaults = settings_among({str(at): value for at, value in enumerate(defaults)})
    return digest("bytecode", _describe_code(function.__code__) + list(plain_defaults.items()))


@functools.cache
def edited_source(package: str, unrelated: str) -> str | None:
    """Return a digest of the package's Python files that no installer put there, if it has any.

    In a clone that is all of them. `unrelated` is a regular expression for the package's top-level
    files and folders that cannot affect a model.
    """
    spec = importlib.util.find_spec(package)
    if not (spec and spec.submodule_search_locations):
        return None
    root = Path(next(iter(spec.submodule_search_locations)))
    record = _installation_record(package, root)
    installed_at = record.stat().st_mtime if record else -1
    # An installer writes the record last, so only a newer file needs to be read.
    newer = [file for file in _python_files(root, unrelated) if file.stat().st_mtime > installed_at]
    recorded = {}
    if record and newer:
        recorded = {row[0]: row[1] for row in csv.reader(record.read_text("utf-8").splitlines())}
    hashes = {file.relative_to(root.parent).as_posix(): _record_hash(file) for file in newer}
    edited = sorted(item for item in hashes.items() if recorded.get(item[0]) != item[1])
    return digest("edited source", edited)[:16] if edited else None


def _python_files(root: Path, unrelated: str) -> Iterator[Path]:
    for path in root.iterdir():
        if re.fullmatch(unrelated, path.name):
            continue
        if path.is_dir():
            yield from (file for file in path.rglob("*.py") if file.suffix == ".py")
        elif path.suffix == ".py":
            yield path


def _installation_record(package: str, root: Path) -> Path | None:
    return next(root.parent.glob(f"{package}-*.dist-info/RECORD"), None)


def _record_hash(file: Path) -> str:
    """Return a file's hash as an installer writes it into RECORD."""
    sha256 = hashlib.sha256(file.read_bytes()).digest()
    return "sha256=" + base64.urlsafe_b64encode(sha256).decode().rstrip("=")


def _module_file(cls: type) -> str | None:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return file if file and Path(file).is_file() else None


def _digests_of_class(cls: type, file: str | None) -> Iterator[str]:
    """Yield digests of the files that define a class or, in a notebook, of its compiled code."""
    if file:
        yield file_digest(file)
        if is_installed(file):
            return
    # lighteval loads a custom model's file without registering its module, so the methods'
    # code is what names that file.
    members = [getattr(m, "fget", getattr(m, "__func__", m)) for m in vars(cls).values()]
    methods = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    methods = [method for method in methods if inspect.isfunction(method)]
    yield from map(function_source, methods)
    # A class from `exec` may name a module whose file does not hold it.
    is_in_a_file = any("__file__" in method.__globals__ for method in methods) if methods else file
    if not is_in_a_file:
        public = {name: value for name, value in vars(cls).items() if not name.startswith("__")}
        if constants := settings_among(public):
            yield digest("constants", constants)


def _describe_code(code: CodeType) -> list[Any]:
    """Return a function's bytecode, names and constants, which hold no line numbers or paths."""

    def spelled_out(constant: object) -> Any:
        if isinstance(constant, CodeType):
            return _describe_code(constant)
        # The order of a set differs between processes.
        return ascii(sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant)

    return [code.co_code, list(code.co_names), list(map(spelled_out, code.co_consts))]
