"""The transformers backend without its weights, and without a new probe for each chunk."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from evalcache.adapters.client.ranks import Ranks
from evalcache.adapters.hooks import replaced
from evalcache.adapters.lm_eval import backends
from evalcache.hooks.run import Run
from evalcache.identity.checkpoints import stand_in

# With any other, only the real model can say what the results file will hold.
_HOLLOW_ARGUMENTS = frozenset({
    "add_bos_token", "attn_implementation", "backend", "batch_size", "chat_template_args", "device",
    "dtype", "enable_thinking", "logits_cache", "max_batch_size", "max_length", "parallelize",
    "mixed_precision_dtype", "prefix_token_id", "pretrained", "revision", "softmax_dtype",
    "subfolder", "think_end_token", "tokenizer", "truncation", "trust_remote_code",
    "use_fast_tokenizer",
})  # fmt: skip
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def build_hollow(
    lm: Any, construct: Callable[[], None], arguments: dict[str, Any], run: Run
) -> bool:
    """Run the constructor with a network that has shapes and no values, if that can be done."""
    has_no_weights = bool(stand_in(run, str(arguments.get("pretrained"))))
    if type(lm).__name__ != "HFLM" or not (
        has_no_weights or _HOLLOW_ARGUMENTS.issuperset(arguments)
    ):
        return False
    import torch

    def create(pretrained: str, dtype: Any, **options: Any) -> None:
        if getattr(lm.config, "quantization_config", None) is not None and not has_no_weights:
            raise NotImplementedError
        if dtype in ("auto", None):
            dtype = getattr(lm.config, "dtype", None)
            dtype = dtype or ("float32" if has_no_weights else _stored_dtype(pretrained, options))
        with torch.device("meta"):
            lm._model = lm.AUTO_MODEL_CLASS.from_config(
                lm.config,
                dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype,
                trust_remote_code=options["trust_remote_code"],
            )
        lm._model.to = lambda device: None

    try:
        with replaced(lm, "_create_model", create):
            construct()
    except Exception:  # The real constructor will raise it too, if it matters.
        return False
    return True


def _stored_dtype(pretrained: str, options: dict[str, Any]) -> str:
    from safetensors import safe_open
    from transformers.utils import cached_file

    where = {name: options[name] for name in ("revision", "subfolder") if name in options}
    path = cached_file(pretrained, "model.safetensors", local_files_only=True, **where)
    with safe_open(path, "pt") as file:
        kinds = (file.get_slice(name).get_dtype() for name in file.keys())  # noqa: SIM118
        return next(_FLOATS[kind] for kind in kinds if kind in _FLOATS)


def starts_with_bos(lm: Any, instance: Any) -> bool:
    """The backend looks at a batch's first prompt to decide whether all of them need the token."""
    if not backends.extends(type(lm), "HFLM") or instance.request_type != "generate_until":
        return False
    token, context = getattr(lm.tokenizer, "bos_token", None), instance.args[0]
    return bool(token and isinstance(context, str) and context.startswith(token))


@contextlib.contextmanager
def probing_once(lm: Any, ranks: Ranks) -> Iterator[None]:
    """Reuse a batch size that was found for inputs at least as long."""
    if not backends.extends(type(lm), "HFLM"):
        yield
        return
    probe = lm._detect_batch_size
    found: dict[int, int] = {}
    # `auto:N` asks for larger batches as inputs get shorter. Here: whenever they have halved.
    slack = 2 if lm.batch_schedule > 1 else lm.max_length

    def detect(requests: Any = None, pos: int = 0) -> Any:
        own = sum(map(len, requests[pos][1:])) if requests else lm.max_length
        needed = min(max(ranks.each(lambda: own)), lm.max_length)
        if not any(needed <= length <= needed * slack for length in found):
            found[needed] = probe(requests, pos)
        return max(size for length, size in found.items() if length >= needed)

    with replaced(lm, "_detect_batch_size", detect), replaced(lm, "batch_schedule", 1):
        yield
