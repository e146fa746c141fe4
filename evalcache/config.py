"""Where a run's settings come from: a flag, else the environment, else the project's file."""

import dataclasses
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_origin

import msgspec
from platformdirs import user_cache_dir

from evalcache.errors import InputError
from evalcache.hooks.allowed_hosts import allowed_hosts
from evalcache.hooks.sessions import current
from evalcache.ignoring import checked_fields, checked_patterns

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PathLike = str | os.PathLike[str]

CHANGES = ("harness", "code", "url", "server", "links")
_SIZE = re.compile(r"(\d+\.?\d*) *(?:([kmgt])(i)?b?|b)?", re.IGNORECASE)
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


_Text = Annotated[str, msgspec.Meta(min_length=1, pattern=r"\A[^\x00]*\Z")]
_Route = Annotated[str, msgspec.Meta(pattern=r"\A/?[^\s/?#]+(/[^\s/?#]+)*/?\Z")]
_Rate = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class _Price(msgspec.Struct, forbid_unknown_fields=True):
    input: _Rate
    output: _Rate


class _Key(NamedTuple):
    """What the project's file may hold under one name."""

    type: Any
    in_words: str


_KEYS = {
    "store": _Key(_Text, "a path"),
    "from": _Key(list[_Text], "a path or a list of paths"),
    "strict": _Key(bool, "true or false"),
    "reuse-across": _Key(list[str], "a word or a list of words"),
    "allow": _Key(list[_Text], "a host or a list of hosts"),
    "routes": _Key(list[_Route], 'a list of paths, such as ["/my/predict"]'),
    "ignore-text": _Key(list[str], "a pattern or a list of patterns"),
    "ignore-field": _Key(list[_Text], "a name or a list of names"),
    "max-size": _Key(str | int, 'a size, such as "20GB"'),
    "prices": _Key(dict[str, Any], "a table of models"),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings that flags, the environment and the project's file give together."""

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
    ignore_text: Sequence[str] = ()
    ignore_field: Sequence[str] = ()
    max_size: int | None = None


def configured(
    store: PathLike | None = None,
    sources: Sequence[PathLike] | None = None,
    strict: bool | None = None,
    reuse_across: Sequence[str] | None = None,
) -> Config:
    """Return the settings. An argument beats the environment, and that beats the project's file."""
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
        chosen.get("ignore-text", ()),
        chosen.get("ignore-field", ()),
        chosen.get("max-size"),
    )


def store_location(given: PathLike | None = None) -> str:
    """Return the store that was named, else that of the enclosing run, else the configured one."""
    if given:
        return location(given)
    return run.store if (run := current()) else configured().store


def repeat_in_environment() -> int | None:
    """Return the number in EVALCACHE_REPEAT, if that is set."""
    if not (word := os.environ.get("EVALCACHE_REPEAT", "").strip()):
        return None
    if not (word.isascii() and word.isdigit() and len(word) < 10 and int(word) > 0):
        raise InputError(f"EVALCACHE_REPEAT is {word!r}. Make it a number from 1 up.")
    return int(word)


def kinds_of_change(given: Sequence[str], where: str = "--reuse-across") -> list[str]:
    """Return the checked words of --reuse-across. `where` names their source in an error."""
    texts = [given] if isinstance(given, str) else given
    kinds = {word for text in texts for word in text.lower().replace(",", " ").split()}
    if unknown := sorted(kinds.difference(CHANGES)):
        raise InputError(f"{where} cannot be {unknown[0]!r}. Use: {', '.join(CHANGES)}.")
    return sorted(kinds)


def bytes_of(size: str, where: str) -> int:
    """Return a size such as 20GB or 1.5GiB in bytes."""
    found = _SIZE.fullmatch(size.strip()[:40])
    # A bare number is more likely meant in gigabytes than in bytes, and would empty the store.
    if not found or (size.strip()[-1].isdigit() and 0 < float(found[1]) < 1000):
        raise InputError(f"{where} takes a size with its unit, such as 500MB or 20GB.")
    power = " kmgt".index((found[2] or " ").lower())
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def location(given: PathLike, base: Path | None = None) -> str:
    """Return a store's absolute path or URL. A relative path starts from `base`."""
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
    """Return the nearest file that has settings for evalcache, and those settings."""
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
    for key, given in table.items():
        name = key.replace("_", "-")
        if name not in _KEYS:
            raise InputError(f"{file} has the unknown key {key!r}. Use: {', '.join(_KEYS)}.")
        kind, in_words = _KEYS[name]
        is_list_of_one = get_origin(kind) is list and isinstance(given, str)
        try:
            value = msgspec.convert([given] if is_list_of_one else given, kind)
        except msgspec.ValidationError:
            raise InputError(f"In {file}, {name} must be {in_words}.") from None
        checked[name] = _normalised(file, name, value)
    return checked


def _normalised(file: Path, name: str, value: Any) -> Any:
    """Return a value of the right type in the form that a run uses."""
    where = f"In {file}, {name}"
    match name:
        case "store":
            return location(value, file.parent)
        case "from":
            return [location(path, file.parent) for path in value]
        case "reuse-across":
            return kinds_of_change(value, where)
        case "allow":
            return allowed_hosts(value, where)
        case "routes":
            return ["/" + path.strip("/") for path in value]
        case "ignore-text":
            return checked_patterns(value, where)
        case "ignore-field":
            return checked_fields(value, where)
        case "max-size":
            return bytes_of(str(value), where)
        case "prices":
            return {model: _rates(file, model, price) for model, price in value.items()}
    return value


def _rates(file: Path, model: str, price: Any) -> list[float]:
    try:
        return list(msgspec.structs.astuple(msgspec.convert(price, _Price)))
    except msgspec.ValidationError:
        raise InputError(
            f"In {file}, the price of {model} must have just `input` and `output`, each a number "
            "of dollars per million tokens. Put a name with a dot in quotes, as in "
            '[prices."gpt-4.1"].'
        ) from None
