"""Which of a server's flags and variables are keyed. One that is not named here is."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from evalcache.identity.config import EXECUTION, OPERATIONAL
from evalcache.identity.secrets import is_secret

# They say where a server listens, what it logs and calls its model, and how it shares its hardware.
_UNKEYED = re.compile(
    "|".join(sorted(OPERATIONAL | EXECUTION))
    + r"|(.*_)?(host|port|ip)|uds|dist_init_addr|root_path|ssl_.*|api_key_file|(allowed_)?origins"
    r"|(.*_)?log(ging)?(_.*)?|v|lv|verbosity|debug|(enable_)?metrics|(no_)?(slots|webui|ui)"
    r"|no_usage_stats|no_cloud|a|alias|served_model_name|models|download_dir|keep_alive"
    r"|t|tb|threads(_.*)?|b|ub|ubatch_size|tp|pp|dp|ngl|(n_)?gpu_layers|base_gpu_id|enforce_eager"
    r"|(no_|skip_server_)?warmup|(no_)?mmap|mlock|num_parallel|max_(queue|loaded_models)"
    r"|max_running_requests|cache|cpu_kvcache_space|cpu_omp_threads_bind"
)
# How each server's environment variables begin. llama.cpp reads any of its flags from one.
_VARIABLE = re.compile(r"(LLAMA_ARG|LLAMA|OLLAMA|VLLM|SGLANG|SGL)_(.+)")
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


def keyed_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if _is_keyed(name, value)}


def keyed_words(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Return a command line's words, and then its server's variables, less the unkeyed ones."""
    words, is_kept = [], True
    for word in command:
        if flag := _FLAG.fullmatch(word):
            is_kept = _is_keyed(flag[1], "")
        if is_kept:
            words += word.split("=", 1) if flag else [word]
    for name, value in sorted(environment.items()):
        if (variable := _VARIABLE.fullmatch(name)) and _is_keyed(variable[2], value):
            words += [name, value]
    return words


def _is_keyed(name: str, value: Any) -> bool:
    name = name.lower().replace("-", "_")
    return not (_UNKEYED.fullmatch(name) or is_secret(name, value, is_setting=True))
