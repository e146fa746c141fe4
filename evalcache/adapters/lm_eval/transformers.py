"""Special handling for lm-eval's transformers backend, `HFLM`.

It is built without its weights until a miss needs them, and its search for a batch size is not
repeated for every chunk.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from evalcache.adapters.client.ranks import Ranks
from evalcache.adapters.hooks import replaced
from evalcache.adapters.lm_eval import backends
from evalcache.hooks.run import Run
from evalcache.identity.checkpoints import stand_in

# The arguments with which a model can be built without weights. With any other, only the loaded
# model can say what lm-eval's results file will hold.
_ARGUMENTS_WITHOUT_WEIGHTS = frozenset({
    "add_bos_token", "attn_implementation", "backend", "batch_size", "chat_template_args", "device",
    "dtype", "enable_thinking", "logits_cache", "max_batch_size", "max_length", "parallelize",
    "mixed_precision_dtype", "prefix_token_id", "pretrained", "revision", "softmax_dtype",
    "subfolder", "think_end_token", "tokenizer", "truncation", "trust_remote_code",
    "use_fast_tokenizer",
})  # fmt: skip
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def build_without_weights(
    lm: Any, construct: Callable[[], None], arguments: dict[str, Any], run: Run
) -> bool:
    """Run HFLM's constructor with a network on the meta device. Return whether that worked."""
    is_from_pack = bool(stand_in(run, str(arguments.get("pretrained"))))
    if type(lm).__name__ != "HFLM":
        return False
    if not (is_from_pack or _ARGUMENTS_WITHOUT_WEIGHTS.issuperset(arguments)):
        return False
    import torch

    def create(pretrained: str, dtype: Any, **options: Any) -> None:
        if getattr(lm.config, "quantization_config", None) is not None and not is_from_pack:
            raise NotImplementedError  # A quantized model is loaded for real.
        if dtype in ("auto", None):
            dtype = getattr(lm.config, "dtype", None)
            dtype = dtype or ("float32" if is_from_pack else _stored_dtype(pretrained, options))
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
    """Return the dtype of the first floating-point tensor in a checkpoint's file."""
    from safetensors import safe_open
    from transformers.utils import cached_file

    where = {name: options[name] for name in ("revision", "subfolder") if name in options}
    path = cached_file(pretrained, "model.safetensors", local_files_only=True, **where)
    with safe_open(path, "pt") as file:
        kinds = (file.get_slice(name).get_dtype() for name in file.keys())  # noqa: SIM118
        return next(_FLOATS[kind] for kind in kinds if kind in _FLOATS)


def starts_with_bos(lm: Any, instance: Any) -> bool:
    """Return whether a generation's prompt already starts with the BOS token.

    HFLM decides from the first prompt of a batch whether to add that token to all of them, so the
    two kinds of prompt must not share a call.
    """
    if not backends.extends(type(lm), "HFLM") or instance.request_type != "generate_until":
        return False
    token, context = getattr(lm.tokenizer, "bos_token", None), instance.args[0]
    return bool(token and isinstance(context, str) and context.startswith(token))


@contextlib.contextmanager
def reusing_batch_sizes(lm: Any, ranks: Ranks) -> Iterator[None]:
    """Within this block, reuse any batch size that HFLM found for inputs at least as long."""
    if not backends.extends(type(lm), "HFLM"):
        yield
        return
    probe = lm._detect_batch_size
    batch_size_by_length: dict[int, int] = {}
    # `auto:N` asks for larger batches as inputs get shorter, so search again when they have halved.
    slack = 2 if lm.batch_schedule > 1 else lm.max_length

    def detect(requests: Any = None, pos: int = 0) -> Any:
        on_this_rank = sum(map(len, requests[pos][1:])) if requests else lm.max_length
        needed = min(max(ranks.each(lambda: on_this_rank)), lm.max_length)
        if not any(needed <= length <= needed * slack for length in batch_size_by_length):
            batch_size_by_length[needed] = probe(requests, pos)
        return max(size for length, size in batch_size_by_length.items() if length >= needed)

    with replaced(lm, "_detect_batch_size", detect), replaced(lm, "batch_schedule", 1):
        yield
