"""Which settings of a model are keyed. A field that is not named here is."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from evalcache.canonical import encode_key
from evalcache.identity.secrets import is_secret, without_credentials, without_secrets
from evalcache.keys import ModelIdentity

OPERATIONAL = frozenset({
    "api_max_retry", "api_retry_multiplier", "api_retry_sleep", "cache_dir", "concurrent_requests",
    "gpu_memory_utilization", "local_files_only", "low_cpu_mem_usage", "max_retries",
    "mem_fraction_static", "num_retries", "org_to_bill", "parallel_calls_count", "reuse_existing",
    "swap_space", "timeout", "verbose",
})  # fmt: skip

EXECUTION = frozenset({
    "batch_size", "compile", "data_parallel_size", "device", "device_map", "dp_size",
    "max_num_batched_tokens", "max_num_seqs", "model_parallel", "pipeline_parallel_size",
    "tensor_parallel_size", "tp_size",
})  # fmt: skip


# A tool or a template may have these too, so they count only among the model's own settings.
_OF_ANYTHING = {
    "timeout",
    "verbose",
    "max_retries",
    "num_retries",
    "batch_size",
    "compile",
    "device",
}

# What stands before a setting's name, and leaves it one of the model's own settings: our labels
# for where it was found, and the places where loaders and clients take their options.
_CARRIERS = re.compile(
    r"((argument|edited|args|cfg|config|settings|lighteval_config"
    r"|(model|model_loading|tokenizer|server|engine|client|vllm|sglang|hf|openai)"
    r"_(kwargs|args)|client)\.)*"
)


@dataclasses.dataclass(frozen=True)
class Policy:
    """A harness adds its own names here. Adding one above would change keys that are stored."""

    operational: frozenset[str] = OPERATIONAL
    execution: frozenset[str] = EXECUTION
    # False for a class of the user's, where `timeout` or `secret` may well change an answer.
    knows_names: bool = True

    def for_class(self, *, is_built_in: bool) -> "Policy":
        return dataclasses.replace(self, knows_names=is_built_in)


COMMON = Policy()


def config_fields(config: Any) -> dict[str, Any]:
    """The fields of a config of any common kind. Nested configs get dotted names."""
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
    doubt: str | None = None,
    policy: Policy = COMMON,
    readdress: Callable[[str], str] = str,
    harness_code: Iterable[str] = (),
) -> ModelIdentity:
    """Apply the policy to `config`. `facts` are always keyed, and `runtime` only if `strict`.

    `readdress` gives the address behind one of our own proxy's, which is new in every run.
    """
    facts, config = _readdressed(dict(facts), readdress), _readdressed(dict(config), readdress)
    keyed = {field: without_secrets(value) for field, value in facts.items()}
    execution = dict(runtime)
    for field, value in config.items():
        own, last = _own_name(field), field.rpartition(".")[2]
        parent = own.rpartition(".")[0].rpartition(".")[2]
        setting = own if last.lower() in _OF_ANYTHING else last.lower()
        # In a class of the user's, such a name counts once it is set.
        is_known = policy.knows_names or value is None or value is False
        is_operational = setting in policy.operational and (is_known or setting not in _OF_ANYTHING)
        is_credential = is_known and is_secret(own.partition(".")[0], value, is_setting=True)
        if is_operational or is_credential or is_secret(last, value, parent=parent):
            continue
        value = without_secrets(value, last)
        encode_key(value, f"The model's setting {field}")
        if setting in policy.execution:
            execution[field] = value
        else:
            keyed[f"config.{field}"] = value
    if strict:
        keyed.update({f"execution.{field}": value for field, value in execution.items()})
    if version is not None:
        keyed["model_version"] = version
        doubt = None
    shown, code = without_credentials(without_secrets(name)), (each[:16] for each in harness_code)
    return ModelIdentity(shown, keyed, execution, verified, doubt, harness_code=frozenset(code))


def _readdressed(value: Any, readdress: Callable[[str], str]) -> Any:
    if type(value) is dict:
        return {name: _readdressed(member, readdress) for name, member in value.items()}
    if type(value) is list:
        return [_readdressed(member, readdress) for member in value]
    return readdress(value) if type(value) is str else value


@functools.lru_cache(maxsize=4096)
def _own_name(field: str) -> str:
    return _CARRIERS.sub("", field.lower(), count=1)


def is_config(value: object) -> bool:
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
    """pydantic turns a temperature of 0 into 0.0 if it is given, and not if it is the default."""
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
