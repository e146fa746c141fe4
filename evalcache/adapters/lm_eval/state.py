"""What evalcache notes about each lm-eval model object, and which parts of a model are keyed."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from evalcache.adapters.models import HarnessCode
from evalcache.identity.attributes import Attributes
from evalcache.identity.config import EXECUTION, OPERATIONAL, Policy
from evalcache.identity.mapped import MappedFiles

# Where lm-eval keeps the code that shapes a model's answers.
CODE = HarnessCode(
    "lm_eval",
    ("lm_eval.models.utils", "lm_eval.models.utils_hf"),
    unrelated="decontamination|filters|loggers|tasks",
    helper_modules=re.compile(r"lm_eval\.utils"),
)
# The settings that are not keyed: those that change no answer, and those that only change how it
# is computed.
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
    """Return the attributes that may shape a model's answers."""
    return Attributes.of(lm, _NOT_THE_MODEL)


@dataclasses.dataclass
class State:
    """evalcache's notes on one model, which are kept in an attribute of that model."""

    # The constructor's arguments, and the ids of the files that they name. They are set only if the
    # constructor ran under evalcache.
    arguments: dict[str, Any] | None = None
    checkpoints: dict[str, str] = dataclasses.field(default_factory=dict)
    mapped_files: MappedFiles | None = None
    # Whether it is a built-in backend that was given only settings and the names of files.
    is_built_from_files: bool = False
    # Such a model's attributes when it was built. Set if other code can reach it and change them.
    as_built: dict[str, Any] | None = None
    # Loads the weights. It is set only while they are not loaded yet.
    load: Callable[[], None] | None = None

    @staticmethod
    def of(lm: Any) -> "State":
        """Return a model's state, which is made on first use."""
        if _SLOT not in vars(lm):
            vars(lm)[_SLOT] = State()
        state: State = vars(lm)[_SLOT]
        return state
