"""Decides which of a server's flags and environment variables go into its model's key.

Every flag is keyed unless it is a secret or this file lists it. So is every variable that starts
with a server's prefix, such as VLLM_.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from evalcache.identity.config import EXECUTION, OPERATIONAL
from evalcache.identity.secrets import is_secret

# These say where a server listens, what it logs and calls its model, and how it uses its hardware.
_UNKEYED = re.compile(
    "|".join(sorted(OPERATIONAL | EXECUTION))
    + r"|(.*_)?(host|port|ip)|uds|dist_init_addr|root_path|ssl_.*|api_key_file|(allowed_)?origins"
    r"|(.*_)?log(ging)?(_.*)?|v|lv|verbosity|debug|(enable_)?metrics|(no_)?(slots|webui|ui)"
    r"|no_usage_stats|no_cloud|a|alias|served_model_name|models|download_dir|keep_alive"
    r"|t|tb|threads(_.*)?|b|ub|ubatch_size|tp|pp|dp|ngl|(n_)?gpu_layers|base_gpu_id|enforce_eager"
    r"|(no_|skip_server_)?warmup|(no_)?mmap|mlock|num_parallel|max_(queue|loaded_models)"
    r"|max_running_requests|cache|cpu_kvcache_space|cpu_omp_threads_bind"
)
# Each server's variables begin with one of these. llama.cpp reads any flag from a LLAMA_ARG_ one.
_VARIABLE = re.compile(r"(LLAMA_ARG|LLAMA|OLLAMA|VLLM|SGLANG|SGL)_(.+)")
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


def keyed_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a server's reported options that go into the key."""
    return {name: value for name, value in options.items() if _is_keyed(name, value)}


def keyed_words(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Return the keyed words of a command line, and then each keyed variable's name and value.

    A flag that is left out takes the words after it along, up to the next flag.
    """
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
