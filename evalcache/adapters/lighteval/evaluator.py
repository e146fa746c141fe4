"""A Pipeline that is asked about its docs and model, and never evaluated."""

import asyncio
import dataclasses
import functools
import hashlib
import inspect
import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from evalcache.adapters.lighteval import backends, requests
from evalcache.adapters.lighteval.call import Call
from evalcache.adapters.lighteval.evidence import Prompter, prompter_from_config
from evalcache.adapters.lighteval.identity import identify
from evalcache.adapters.lighteval.state import State, own
from evalcache.engine.ranks import ALONE
from evalcache.engine.settings import Settings
from evalcache.errors import IdentityError
from evalcache.keys import Entry, ModelIdentity, make_entries

_METHOD_NAMES = {kind: method for method, kind in requests.METHODS.items()}
# Stock lighteval hashes these too, though they change no answer. Try their usual values.
_USUAL_VALUES: dict[str, Sequence[Any]] = {
    "model_parallel": (None, False, True),
    "batch_size": (None, *range(1, 65), 128, 256, 512),
    "cache_dir": ("~/.cache/huggingface/lighteval",),
    "api_key": (None,),
}
_ADDED_IN_0_12 = {
    "LiteLLMModelConfig": (
        "max_model_length", "api_retry_sleep", "api_retry_multiplier", "verbose", "api_max_retry",
        "timeout",
    ),
    "VLLMModelConfig": ("enable_prefix_caching",),
}  # fmt: skip


class Evaluator:
    def __init__(self, pipeline: Any, settings: Settings) -> None:
        self._model = pipeline.model
        self._settings = settings
        self._backend = backends.backend_of(type(self._model))
        self.config = backends.config_of(self._model)
        self.docs: dict[str, list[Any]] = pipeline.documents_dict
        self.prompter = self._prompter()

    def asks_for(self, task: str, kind: str) -> bool:
        return kind in self.docs[task][0].sampling_methods

    def stock_hashes(self) -> set[str]:
        """The folders in which stock lighteval keeps the answers of this model config."""
        fields = self.config.model_dump()
        choices = {
            name: [fields[name], *usual] for name, usual in _USUAL_VALUES.items() if name in fields
        }
        newer = _ADDED_IN_0_12.get(type(self.config).__name__, ())
        older = {name: value for name, value in fields.items() if name not in newer}
        variants = (
            base | dict(zip(choices, values, strict=True))
            for base in (fields, older)
            for values in itertools.product(*choices.values())
        )
        texts = (json.dumps(variant, sort_keys=True, default=str) for variant in variants)
        return {hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts}

    @functools.cached_property
    def identity(self) -> ModelIdentity:
        state = State.of(self._model)
        if state.load and not backends.is_built_in(type(self._model)):
            state.load()  # Only then does a custom model show its weights.
        identity = identify(self._model, self._settings)
        if identity.doubt:
            raise IdentityError(
                f"Cannot identify the model: {identity.doubt}. Add: --model-version NAME"
            )
        return identity

    def entries(
        self, docs: Sequence[Any], kind: str, cuts: Mapping[int, int | None]
    ) -> list[Entry]:
        """The entry of each doc, for prompts that were cut as `cuts` says."""
        extras = [{"prompt_cut_to": cuts[n]} if cuts.get(n) else {} for n in range(len(docs))]
        custom = not backends.is_built_in(type(self._model))
        asked = requests.to_requests(docs, _METHOD_NAMES[kind], extras, custom=custom)
        return make_entries(self.identity.id, asked, Counter(), (doc.id for doc in docs))

    def objection(
        self, doc: Any, response: Mapping[str, Any], kind: str, *, trust: bool
    ) -> str | None:
        """Why a response to this doc's prompt is still not the one that a run would get."""
        if kind != "GENERATIVE":
            return None
        texts, stops = response["text"], doc.stop_sequences or ()
        if (isinstance(texts, list) and len(texts) > doc.num_samples) or 0 < len(
            texts
        ) < doc.num_samples:
            return "other generation settings"
        if self._backend is backends.TRANSFORMERS and doc.generation_size:
            longest = max(map(len, response["output_tokens"]), default=0)
            stopped = not self.prompter.prompts.use_chat_template
            if longest > doc.generation_size or (
                stopped and any(s in t for s in stops for t in texts)
            ):
                return "other generation settings"
            tokens, pad = response["input_tokens"], self.prompter.tokenizer.pad_token_id
            room = (self.prompter.max_length or 0) - len(tokens)
            if tokens[0] == pad and 1 < doc.generation_size > room and longest >= room:
                return "shortened by its batch"
        if not trust and (backends.is_sampled(self.config) or doc.num_samples > 1):
            return "sampled"
        return None

    def can_repeat(self, cut: int | None) -> bool:
        """Whether a doc by itself would have its prompt cut in the same way."""
        return cut in (None, self.prompter.max_length, self.prompter.max_new_tokens)

    def compute(self, doc: Any, kind: str) -> dict[str, Any] | None:
        """A fresh response, or None if the call failed."""
        off = dataclasses.replace(self._settings, off=True, replay=False, journals=())
        identity, state = self.identity, State.of(self._model)
        if state.load:
            state.load()
        method = _METHOD_NAMES[kind]
        call = Call(self._model, method, [doc], {}, off, identity, ALONE, Counter())
        is_async = self._model.is_async or inspect.iscoroutinefunction(
            getattr(type(self._model), method)
        )
        [value] = requests.to_values(asyncio.run(call.run_async()) if is_async else call.run())
        failed = requests.is_failure(value, empty_is_failure=self._backend.empty_is_failure)
        return None if failed else value

    @staticmethod
    def completed(response: dict[str, Any]) -> dict[str, Any]:
        """With the fields that an older lighteval did not have."""
        from lighteval.models.model_output import ModelResponse

        return dict(vars(ModelResponse(**response)))

    def _prompter(self) -> Prompter:
        if self._backend is not backends.TRANSFORMERS:
            return prompter_from_config(self.config.model_dump(), may_run_code=True)
        model = own(State.of(self._model).weightless or self._model)
        return Prompter(
            model["prompt_manager"],
            model["_tokenizer"],
            model["_add_special_tokens"],
            max_length=model["_max_length"],
            max_new_tokens=model["generation_config_dict"].get("max_new_tokens"),
        )
