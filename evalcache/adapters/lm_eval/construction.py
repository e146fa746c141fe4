"""Notes what each lm-eval model is built from, and puts off loading its weights where it can.

Only lm-eval can reach a model that `simple_evaluate` builds from a name. Such a model is first
built without its weights, and loads them at its first miss. A fully cached run never loads them.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from evalcache.adapters.lm_eval import backends, transformers, vllm
from evalcache.adapters.lm_eval.state import CODE, POLICY, State, attributes_of
from evalcache.adapters.models import plain_arguments
from evalcache.errors import IdentityError
from evalcache.hooks.exits import explained
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import current
from evalcache.identity.checkpoints import checkpoint_id, is_checkpoint
from evalcache.identity.mapped import CHANGED_WHILE_LOADING, MappedFiles
from evalcache.identity.values import is_setting, settings_among

# The arguments of built-in backends that name a folder or a Hub model.
_CHECKPOINT_ARGUMENTS = (
    "pretrained", "model", "path", "load", "peft", "delta", "lora_local_path", "tokenizer",
    "tokenizer_path",
)  # fmt: skip

# True until simple_evaluate has begun to build the model that it was given by name.
_next_is_by_name: ContextVar[bool] = ContextVar("evalcache_next_is_by_name", default=False)


@contextlib.contextmanager
def building_by_name(is_by_name: bool) -> Iterator[None]:
    """Say whether the first model that is built in this block is one that lm-eval got by name."""
    token = _next_is_by_name.set(is_by_name)
    try:
        yield
    finally:
        _next_is_by_name.reset(token)


def build_model(lm: Any, construct: Callable[[], None], arguments: dict[str, Any]) -> None:
    """Run a model's constructor, `construct`, and note its arguments and checkpoints.

    Outside a run, and for a base class's constructor, this only calls `construct`.
    """
    run, state = current(), State.of(lm)
    if not run or run.off or state.arguments is not None:
        construct()
        return
    with explained():
        _build(lm, construct, _without_defaults(type(lm), arguments), run)


def _build(lm: Any, construct: Callable[[], None], arguments: dict[str, Any], run: Run) -> None:
    cls, state = type(lm), State.of(lm)
    is_by_name = _next_is_by_name.get()
    _next_is_by_name.set(False)
    CODE.own_sources(cls)  # Read its files now, before anyone can edit them.
    is_built_in = backends.is_built_in(cls)
    state.arguments = settings_among(arguments) if is_built_in else plain_arguments(arguments)
    state.checkpoints = _find_checkpoints(cls, state.arguments, run)
    state.is_built_from_files = (
        is_built_in
        and backends.loads_files(cls)
        and bool(state.checkpoints)
        and all(map(is_setting, arguments.values()))
    )

    def load() -> None:
        if isinstance(folder := arguments.get("pretrained"), str):
            state.mapped_files = MappedFiles(folder)
        construct()
        state.load = None
        if (
            state.is_built_from_files
            and _find_checkpoints(cls, arguments, run) != state.checkpoints
        ):
            raise IdentityError(CHANGED_WHILE_LOADING)

    may_load_later = is_by_name and state.is_built_from_files
    if may_load_later and (
        transformers.build_without_weights(lm, construct, arguments, run)
        or vllm.build_without_engine(lm, construct)
    ):
        state.load = load
        return
    load()
    if state.is_built_from_files and not is_by_name:
        attributes = attributes_of(lm)
        state.as_built = attributes.settings() | attributes.digests()


def _without_defaults(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Drop a built-in backend's arguments that equal their defaults, as they change nothing."""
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


def _find_checkpoints(cls: type, arguments: dict[str, Any], run: Run) -> dict[str, str]:
    """Identify the files that a constructor's arguments name, by argument."""
    found = {}
    for name, value in arguments.items():
        if not (value and isinstance(value, str | Path)) or name in POLICY.operational:
            continue
        if name in _CHECKPOINT_ARGUMENTS and backends.loads_files(cls):
            try:
                found[name] = checkpoint_id(run, str(value), **_hub_options(cls, name, arguments))
            except IdentityError:
                # The backend may resolve this name in its own way. The model is then identified by
                # its weights in memory.
                return {}
        elif not backends.is_remote(cls) and (is_checkpoint(run, value) or _is_file(value)):
            # The name stays keyed too: the code may read more into it than its files.
            found[f"{name}.files"] = checkpoint_id(run, str(value))
    pretrained = arguments.get("pretrained")
    if backends.extends(cls, "VLLM") and found and not arguments.get("tokenizer"):
        # It takes the model's tokenizer from a revision of its own.
        tokenizer = checkpoint_id(run, str(pretrained), **_hub_options(cls, "tokenizer", arguments))
        if tokenizer != found.get("pretrained"):
            found["tokenizer"] = tokenizer
    return found


def _hub_options(cls: type, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the Hub options with which the backend will load what the argument `name` names."""
    revision = arguments.get("revision")
    if name.startswith("tokenizer") and backends.engine_packages(cls):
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
