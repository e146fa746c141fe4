"""Builds a model's identity from its settings, and decides which of them go into its key.

Every setting is keyed unless it is a secret or this file lists it. So an unknown setting can cause
a needless miss, but never a wrong hit.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from evalcache.canonical import encode_key
from evalcache.identity.secrets import cleaned_options, cleaned_setting, is_secret
from evalcache.keys import ModelIdentity

# These cannot change an answer, and are never keyed.
OPERATIONAL = frozenset({
    "api_max_retry", "api_retry_multiplier", "api_retry_sleep", "cache_dir", "concurrent_requests",
    "gpu_memory_utilization", "local_files_only", "low_cpu_mem_usage", "max_retries",
    "mem_fraction_static", "num_retries", "org_to_bill", "parallel_calls_count", "reuse_existing",
    "swap_space", "timeout", "verbose",
})  # fmt: skip

# These change an answer only through rounding. They are recorded, and keyed only under --strict.
EXECUTION = frozenset({
    "batch_size", "compile", "data_parallel_size", "device", "device_map", "dp_size",
    "max_num_batched_tokens", "max_num_seqs", "model_parallel", "pipeline_parallel_size",
    "tensor_parallel_size", "tp_size",
})  # fmt: skip

# A tool or a template may have a field with one of these names too, which can change an answer. So
# they are left out of the key only where they are the model's own settings.
_GENERIC_NAMES = {
    "timeout",
    "verbose",
    "max_retries",
    "num_retries",
    "batch_size",
    "compile",
    "device",
}

# A setting under one of these prefixes is still one of the model's own. They are our labels for
# where it was found, and the places where loaders and clients take their options.
_OPTION_PREFIXES = re.compile(
    r"((argument|edited|args|cfg|config|settings|lighteval_config"
    r"|(model|model_loading|tokenizer|server|engine|client|vllm|sglang|hf|openai)"
    r"_(kwargs|args)|client)\.)*"
)


@dataclasses.dataclass(frozen=True)
class Policy:
    """The names of the settings that are not keyed as usual, for one harness.

    A harness adds its own names to its Policy. To add one to OPERATIONAL or EXECUTION would change
    the keys that the other harnesses have stored.
    """

    operational: frozenset[str] = OPERATIONAL
    execution: frozenset[str] = EXECUTION
    # This is False for a class of the user's, where `timeout` or `secret` may change an answer.
    knows_names: bool = True

    def for_class(self, *, is_built_in: bool) -> "Policy":
        """Return this policy for one of the harness's own model classes, or for the user's."""
        return dataclasses.replace(self, knows_names=is_built_in)


COMMON = Policy()


def config_fields(config: Any) -> dict[str, Any]:
    """Return the fields of a mapping, a dataclass, a pydantic model or a plain object.

    The fields of a nested config get dotted names.
    """
    return dict(_flatten(config if isinstance(config, Mapping) else _members(config), ""))


def build_identity(
    name: str,
    config: Mapping[str, Any],
    *,
    facts: Mapping[str, Any],
    runtime: Mapping[str, Any],
    verified: bool,
    strict: bool,
    version: str | None,
    why_uncached: str | None = None,
    policy: Policy = COMMON,
    readdress: Callable[[str], str] = str,
    harness_code: Iterable[str] = (),
) -> ModelIdentity:
    """Return the identity of a model that has this name and these settings.

    Args:
        config: The model's settings, of which `policy` says which are keyed.
        facts: What is always keyed, such as the id of the weights.
        runtime: The versions and the hardware, which are keyed only if `strict`.
        verified: Whether the facts identify the weights themselves, and not just a name.
        version: The user's --model-version. It is keyed, and it overrides `why_uncached`.
        why_uncached: The reason why the identity could miss a change of the model, if there is one.
        readdress: Maps an address of evalcache's proxy, which is new in every run, to the real one.
        harness_code: Those digests of source files in `facts` that are the harness's own.
    """
    facts, config = _readdressed(dict(facts), readdress), _readdressed(dict(config), readdress)
    keyed = {field: cleaned_setting(value) for field, value in facts.items()}
    execution = dict(runtime)
    for field, value in config.items():
        if _is_left_out(field, value, policy):
            continue
        value = cleaned_setting(value, field.rpartition(".")[2])
        # This raises an error that names the setting, if the value has no encoding.
        encode_key(value, f"The model's setting {field}")
        if _name_in_policy(field) in policy.execution:
            execution[field] = value
        else:
            keyed[f"config.{field}"] = value
    if strict:
        keyed.update({f"execution.{field}": value for field, value in execution.items()})
    if version is not None:
        keyed["model_version"] = version
        why_uncached = None
    shown_name = cleaned_options(cleaned_setting(name))
    code = frozenset(each[:16] for each in harness_code)
    return ModelIdentity(shown_name, keyed, execution, verified, why_uncached, harness_code=code)


def _is_left_out(field: str, value: Any, policy: Policy) -> bool:
    """Return whether a setting is operational or a secret, and so neither keyed nor recorded."""
    # In a class of the user's, a familiar name may mean anything once it is given a value.
    has_usual_meaning = policy.knows_names or value is None or value is False
    name = _name_in_policy(field)
    if name in policy.operational and (has_usual_meaning or name not in _GENERIC_NAMES):
        return True
    path = _without_prefixes(field)
    if has_usual_meaning and is_secret(path.partition(".")[0], value, is_setting=True):
        return True
    parent = path.rpartition(".")[0].rpartition(".")[2]
    return is_secret(field.rpartition(".")[2], value, parent=parent)


def _name_in_policy(field: str) -> str:
    """Return a field's last part, or its whole path if that part is a generic name."""
    last = field.rpartition(".")[2].lower()
    return _without_prefixes(field) if last in _GENERIC_NAMES else last


def _readdressed(value: Any, readdress: Callable[[str], str]) -> Any:
    if type(value) is dict:
        return {name: _readdressed(member, readdress) for name, member in value.items()}
    if type(value) is list:
        return [_readdressed(member, readdress) for member in value]
    return readdress(value) if type(value) is str else value


@functools.lru_cache(maxsize=4096)
def _without_prefixes(field: str) -> str:
    return _OPTION_PREFIXES.sub("", field.lower(), count=1)


def is_config(value: object) -> bool:
    """Return whether a value is an instance of a dataclass or of a pydantic model."""
    kind = type(value)
    return hasattr(kind, "model_fields") or dataclasses.is_dataclass(kind)


def _members(config: Any) -> dict[str, Any]:
    if hasattr(type(config), "model_fields"):
        return {name: _as_declared(config, name, value) for name, value in config}
    if dataclasses.is_dataclass(config):
        return {f.name: getattr(config, f.name) for f in dataclasses.fields(config)}
    declared = {k: v for k, v in vars(type(config)).items() if isinstance(v, str | int | float)}
    public = {**declared, **getattr(config, "__dict__", {})}
    return {name: value for name, value in public.items() if not name.startswith("_")}


def _as_declared(config: Any, name: str, value: Any) -> Any:
    """Return a field's default, if its value is that integer as a float, and else its value.

    pydantic turns a temperature of 0 into 0.0 if it is given, and not if it is the default. The two
    must have one key.
    """
    default = getattr(type(config).model_fields.get(name), "default", None)
    return default if type(value) is float and type(default) is int and value == default else value


def _flatten(members: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in members.items():
        if is_config(value):
            yield from _flatten(_members(value), f"{prefix}{name}.")
        elif isinstance(value, Mapping) and str(name).endswith(("_kwargs", "_parameters")):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
