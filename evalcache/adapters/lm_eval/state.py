"""What evalcache knows about one lm-eval model object."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from evalcache.adapters.models import HarnessCode
from evalcache.identity.attributes import Attributes
from evalcache.identity.config import EXECUTION, OPERATIONAL, Policy
from evalcache.identity.mapped import MappedFiles

CODE = HarnessCode(
    "lm_eval",
    ("lm_eval.models.utils", "lm_eval.models.utils_hf"),
    unrelated="decontamination|filters|loggers|tasks",
    helper_modules=re.compile(r"lm_eval\.utils"),
)
POLICY = Policy(
    OPERATIONAL | {
        "ca_cert_path", "concurrent", "download_dir", "num_concurrent", "offload_folder",
        "verify_certificate", "write_out",
    },
    EXECUTION | {
        "batch_schedule", "batch_size_per_gpu", "enforce_eager", "logits_cache", "max_batch_size",
        "max_cpu_memory", "max_memory_per_gpu", "parallelize", "tp_plan",
    },
)  # fmt: skip

_SLOT = "_evalcache_state"
# An accelerator also holds every other model of a training loop.
_NOT_THE_MODEL = frozenset(
    {"accelerator", "batch_sizes", "cache_hook", "evalcache_state", "rank", "world_size"}
)


def attributes_of(lm: Any) -> Attributes:
    return Attributes.of(lm, _NOT_THE_MODEL)


@dataclasses.dataclass
class State:
    # Set by the constructor, if it ran under evalcache.
    arguments: dict[str, Any] | None = None
    checkpoints: dict[str, str] = dataclasses.field(default_factory=dict)
    mapped_files: MappedFiles | None = None
    # A built-in backend that was given only names and settings.
    is_its_files: bool = False
    # How such a model stood when it was built, if other code can reach it and change it.
    as_built: dict[str, Any] | None = None
    # Loads the weights of a model that waits for its first miss.
    load: Callable[[], None] | None = None

    @staticmethod
    def of(lm: Any) -> "State":
        if _SLOT not in vars(lm):
            vars(lm)[_SLOT] = State()
        state: State = vars(lm)[_SLOT]
        return state
