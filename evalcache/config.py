"""Where a run's stores come from: a flag, else the environment, else the project's file."""

import dataclasses
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from platformdirs import user_cache_dir

from evalcache.errors import InputError
from evalcache.hooks.allowed_hosts import allowed_hosts
from evalcache.hooks.sessions import current

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PathLike = str | os.PathLike[str]

CHANGES = ("harness", "code", "url", "server", "links")
_EXPECTED = {
    "store": "a path",
    "from": "a path or a list of paths",
    "strict": "true or false",
    "reuse-across": "a word or a list of words",
    "allow": "a host or a list of hosts",
    "routes": 'a list of paths, such as ["/my/predict"]',
    "prices": "a table of models",
}
_ROUTE = re.compile(r"/?[^\s/?#]+(/[^\s/?#]+)*/?")
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclasses.dataclass(frozen=True)
class Config:
    store: str
    sources: Sequence[str]
    strict: bool
    # The project's file, if anything was taken from it.
    file: str | None
    reuse_across: Sequence[str]
    # By model name, the dollars for a million input tokens and for a million output tokens.
    prices: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    allow: Sequence[str] = ()
    routes: Sequence[str] = ()


def configured(
    store: PathLike | None = None,
    sources: Sequence[PathLike] | None = None,
    strict: bool | None = None,
    reuse_across: Sequence[str] | None = None,
) -> Config:
    given: dict[str, Any] = {
        "store": store or os.environ.get("EVALCACHE_STORE") or None,
        "from": _sources_in_environment() if sources is None else sources,
        "strict": _strict_in_environment() if strict is None else strict,
        "reuse-across": reuse_across,
    }
    given = {name: value for name, value in given.items() if value is not None}
    file, table = _project_file()
    chosen: dict[str, Any] = {"store": user_cache_dir("evalcache"), "from": [], "strict": False}
    chosen |= table | given
    return Config(
        location(chosen["store"]),
        list(map(location, chosen["from"])),
        chosen["strict"],
        str(file) if table.keys() - given.keys() else None,
        kinds_of_change(chosen.get("reuse-across", ())),
        chosen.get("prices", {}),
        chosen.get("allow", ()),
        chosen.get("routes", ()),
    )


def store_location(given: PathLike | None = None) -> str:
    """Return the store that was named, else that of the enclosing run, else the configured one."""
    if given:
        return location(given)
    return run.store if (run := current()) else configured().store


def repeat_in_environment() -> int | None:
    if not (word := os.environ.get("EVALCACHE_REPEAT", "").strip()):
        return None
    if not (word.isascii() and word.isdigit() and len(word) < 10 and int(word) > 0):
        raise InputError(f"EVALCACHE_REPEAT is {word!r}. Make it a number from 1 up.")
    return int(word)


def kinds_of_change(given: Sequence[str], where: str = "--reuse-across") -> list[str]:
    texts = [given] if isinstance(given, str) else given
    kinds = {word for text in texts for word in text.lower().replace(",", " ").split()}
    if unknown := sorted(kinds.difference(CHANGES)):
        raise InputError(f"{where} cannot be {unknown[0]!r}. Use: {', '.join(CHANGES)}.")
    return sorted(kinds)


def location(given: PathLike, base: Path | None = None) -> str:
    if "://" in (text := os.fspath(given)):
        return text.rstrip("/")
    return str((base or Path()).joinpath(os.path.expanduser(text)).absolute())  # noqa: PTH111


def _sources_in_environment() -> list[str] | None:
    names = os.environ.get("EVALCACHE_FROM")
    return None if names is None else [name.strip() for name in names.split(",") if name.strip()]


def _strict_in_environment() -> bool | None:
    word = os.environ.get("EVALCACHE_STRICT", "").strip().lower()
    if word and word not in _TRUTHS:
        raise InputError(f"EVALCACHE_STRICT is {word!r}. Make it 1 or 0.")
    return _TRUTHS.get(word)


def _project_file() -> tuple[Path | None, dict[str, Any]]:
    """The nearest that speaks of evalcache."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        for file in (folder / "evalcache.toml", folder / "pyproject.toml"):
            if os.path.isfile(file) and (table := _read(file)) is not None:  # noqa: PTH113
                return file, _checked(file, table)
    return None, {}


def _read(file: Path) -> Any:
    is_ours = file.name == "evalcache.toml"
    try:
        data = file.read_bytes()
        # Another tool's broken file is no reason to stop.
        document = (
            tomllib.loads(data.decode("utf-8-sig")) if is_ours or b"evalcache" in data else {}
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file} as TOML in UTF-8: {error}.") from error
    tools = document.get("tool")
    table = tools.get("evalcache") if isinstance(tools, dict) else None
    if is_ours and (table is None or len(document) > 1):
        return document
    return table


def _checked(file: Path, table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"In {file}, tool.evalcache must be a table.")
    checked: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("_", "-")
        if name not in _EXPECTED:
            raise InputError(f"{file} has the unknown key {key!r}. Use: {', '.join(_EXPECTED)}.")
        paths = value if name != "store" and isinstance(value, list) else [value]
        if name == "strict" and isinstance(value, bool):
            checked[name] = value
        elif name == "prices" and isinstance(value, dict):
            checked[name] = {model: _rates(file, model, price) for model, price in value.items()}
        elif name == "reuse-across" and all(isinstance(word, str) for word in paths):
            checked[name] = kinds_of_change(paths, f"In {file}, {key}")
        elif name == "allow" and all(isinstance(word, str) for word in paths):
            checked[name] = allowed_hosts(paths, f"In {file}, allow")
        elif name == "routes" and all(isinstance(p, str) and _ROUTE.fullmatch(p) for p in paths):
            checked[name] = ["/" + path.strip("/") for path in paths]
        elif name in ("store", "from") and all(path and isinstance(path, str) for path in paths):
            paths = [location(path, file.parent) for path in paths]
            checked[name] = paths if name == "from" else paths[0]
        else:
            raise InputError(f"In {file}, {name} must be {_EXPECTED[name]}.")
    return checked


def _rates(file: Path, model: str, price: Any) -> list[float]:
    if isinstance(price, dict) and price.keys() == {"input", "output"}:
        rates = [price["input"], price["output"]]
        if all(type(rate) in (int, float) and 0 <= rate < math.inf for rate in rates):
            return list(map(float, rates))
    raise InputError(
        f"In {file}, the price of {model} must have just `input` and `output`, each a number of "
        'dollars per million tokens. Put a name with a dot in quotes, as in [prices."gpt-4.1"].'
    )
