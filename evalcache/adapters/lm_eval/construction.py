"""Notes what each model is built from, and lets one that was named wait for its first miss."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from evalcache.adapters.lm_eval import backends, transformers, vllm
from evalcache.adapters.lm_eval.state import CODE, POLICY, State, attributes_of
from evalcache.adapters.models import own_arguments
from evalcache.errors import IdentityError
from evalcache.hooks.exits import explained
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import current
from evalcache.identity.checkpoints import checkpoint_id, is_checkpoint
from evalcache.identity.mapped import CHANGED_WHILE_LOADING, MappedFiles
from evalcache.identity.values import is_setting, settings_among

# The arguments of built-in backends that name a folder or a Hub model.
_CHECKPOINTS = (
    "pretrained", "model", "path", "load", "peft", "delta", "lora_local_path", "tokenizer",
    "tokenizer_path",
)  # fmt: skip

# Holds one item until simple_evaluate has begun to build the model that it was given by name.
_named: ContextVar[list[bool] | None] = ContextVar("evalcache_named", default=None)


@contextlib.contextmanager
def by_name(is_named: bool) -> Iterator[None]:
    token = _named.set([True] if is_named else None)
    try:
        yield
    finally:
        _named.reset(token)


def around(lm: Any, construct: Callable[[], None], arguments: dict[str, Any]) -> None:
    run, state = current(), State.of(lm)
    if not run or run.off or state.arguments is not None:
        construct()
        return
    with explained():
        _build(lm, construct, _without_defaults(type(lm), arguments), run)


def _build(lm: Any, construct: Callable[[], None], arguments: dict[str, Any], run: Run) -> None:
    cls, state, named = type(lm), State.of(lm), _named.get()
    is_private = bool(named and named.pop())
    CODE.own_sources(cls)  # Read its files now, before anyone can edit them.
    is_built_in = backends.is_built_in(cls)
    state.arguments = settings_among(arguments) if is_built_in else own_arguments(arguments)
    state.checkpoints = _checkpoints(cls, state.arguments, run)
    state.is_its_files = is_built_in and backends.loads_files(cls)
    state.is_its_files &= bool(state.checkpoints) and all(map(is_setting, arguments.values()))

    def load() -> None:
        if isinstance(folder := arguments.get("pretrained"), str):
            state.mapped_files = MappedFiles(folder)
        construct()
        state.load = None
        if state.is_its_files and _checkpoints(cls, arguments, run) != state.checkpoints:
            raise IdentityError(CHANGED_WHILE_LOADING)

    if (
        is_private
        and state.is_its_files
        and (
            transformers.build_hollow(lm, construct, arguments, run)
            or vllm.build_hollow(lm, construct)
        )
    ):
        state.load = load
        return
    load()
    if state.is_its_files and not is_private:
        attributes = attributes_of(lm)
        state.as_built = attributes.settings() | attributes.digests()


def _without_defaults(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Naming a default builds the same model as leaving it out."""
    defaults = {
        name: parameter.default
        for base in reversed(cls.__mro__[:-1])
        if "__init__" in vars(base)
        for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items()
    }
    return {
        name: value
        for name, value in arguments.items()
        if not (
            backends.is_built_in(cls) and is_setting(value) and value == defaults.get(name, ...)
        )
    }


def _checkpoints(cls: type, arguments: dict[str, Any], run: Run) -> dict[str, str]:
    found = {}
    for name, value in arguments.items():
        if not (value and isinstance(value, str | Path)) or name in POLICY.operational:
            continue
        if name in _CHECKPOINTS and backends.loads_files(cls):
            try:
                found[name] = checkpoint_id(run, str(value), **_hub(cls, name, arguments))
            except IdentityError:
                # The backend may read it in its own way. Then it is known by its object alone.
                return {}
        elif not backends.is_remote(cls) and (is_checkpoint(run, value) or _is_file(value)):
            # The name stays keyed too: the code may read more into it than its files.
            found[f"{name}.files"] = checkpoint_id(run, str(value))
    pretrained = arguments.get("pretrained")
    if backends.extends(cls, "VLLM") and found and not arguments.get("tokenizer"):
        # It takes the model's tokenizer from a revision of its own.
        own = checkpoint_id(run, str(pretrained), **_hub(cls, "tokenizer", arguments))
        found |= {"tokenizer": own} if own != found.get("pretrained") else {}
    return found


def _hub(cls: type, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The options that the backend will load this part with."""
    revision = arguments.get("revision")
    if name.startswith("tokenizer") and backends.engines(cls):
        revision = arguments.get("tokenizer_revision")
    options = {"revision": None if revision is None else str(revision)}
    if name in ("pretrained", "model"):
        for option in ("cache_dir", "token", "subfolder", "local_files_only"):
            if arguments.get(option):
                options[option] = arguments[option]
        if arguments.get("gguf_file"):
            options["entry"] = arguments["gguf_file"]
    return options


def _is_file(value: str | Path) -> bool:
    with contextlib.suppress(OSError, ValueError):  # A prompt, say, too long to be a path.
        return Path(value).is_file()
    return False
