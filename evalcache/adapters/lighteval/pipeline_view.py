"""What `audit`, `repair` and `migrate` need to know of the Pipeline of the user's command.

They check the files of lighteval's own ("stock") cache against its docs and its model. The Pipeline
is never evaluated. Here a `kind` is the name of a lighteval `SamplingMethod`, such as "GENERATIVE".
"""

import asyncio
import functools
import hashlib
import inspect
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from evalcache.adapters.client.ranks import ALONE
from evalcache.adapters.lighteval import backends, requests, responses, transformers
from evalcache.adapters.lighteval.call import Call
from evalcache.adapters.lighteval.evidence import PromptBuilder, prompter_from_config
from evalcache.adapters.lighteval.identity import identify
from evalcache.adapters.lighteval.state import State, raw_attributes
from evalcache.adapters.models import runs_user_code
from evalcache.errors import IdentityError
from evalcache.hooks.messages import WithoutCache
from evalcache.hooks.run import Run
from evalcache.keys import Entry, ModelIdentity, make_entries

_OTHER_SETTINGS = "other generation settings"
_METHOD_NAMES = {kind: method for method, kind in requests.METHODS.items()}
# Stock lighteval hashes these too, though they change no answer. Try their usual values.
_USUAL_VALUES: dict[str, Sequence[Any]] = {
    "model_parallel": (None, False, True),
    "batch_size": (None, *range(1, 65), 128, 256, 512),
    "cache_dir": ("~/.cache/huggingface/lighteval",),
    "api_key": (None,),
}
# The config fields that a hash made by lighteval 0.11 lacks, by config class.
_ADDED_IN_0_12 = {
    "LiteLLMModelConfig": (
        "max_model_length", "api_retry_sleep", "api_retry_multiplier", "verbose", "api_max_retry",
        "timeout",
    ),
    "VLLMModelConfig": ("enable_prefix_caching",),
}  # fmt: skip


class PipelineView:
    """A built Pipeline: its model's `config`, its `docs` by task, and a `prompter` for them."""

    def __init__(self, pipeline: Any, run: Run) -> None:
        self._model = pipeline.model
        self._registry = pipeline.registry
        self._run = run
        self._backend = backends.backend_of(type(self._model))
        self.config = backends.config_of(self._model)
        self.docs: dict[str, list[Any]] = pipeline.documents_dict
        self.prompter = self._prompter()

    def asks_for(self, task: str, kind: str) -> bool:
        """Return whether one of the Pipeline's tasks makes requests of this kind."""
        return kind in self.docs[task][0].sampling_methods

    def stock_hashes(self, *, with_variants: bool) -> set[str]:
        """Return the hashes that name this model's folders in a stock cache.

        `with_variants` adds those of configs that give the same answers, such as with another batch
        size.
        """
        fields = self.config.model_dump()
        varied = _USUAL_VALUES if with_variants else ["model_parallel"]  # The backend edits it.
        choices = {name: [fields[name], *_USUAL_VALUES[name]] for name in varied if name in fields}
        newer = _ADDED_IN_0_12.get(type(self.config).__name__, ())
        older = {name: value for name, value in fields.items() if name not in newer}
        variants = (
            base | dict(zip(choices, values, strict=True))
            for base in (fields, older)
            for values in itertools.product(*choices.values())
        )
        texts = (json.dumps(variant, sort_keys=True, default=str) for variant in variants)
        return {hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts}

    def stock_task_hash(self, task: str) -> str | None:
        """Return the hash that names a task's folder in a stock cache.

        It is None if the hashed text holds memory addresses, and so differs in every process.
        """
        from lighteval.utils.cache_management import SampleCache

        configs = self._registry.task_to_configs[task.rpartition("|")[0]]
        if any(re.search(r" at 0x[0-9a-fA-F]+", config.__str__(lite=True)) for config in configs):
            return None
        cache = SimpleNamespace(registry=self._registry, _task_hashes={})
        return str(SampleCache._get_task_hash(cache, task))

    def load_if_custom(self) -> None:
        """Construct a custom model now, since its constructor may edit its config."""
        state = State.of(self._model)
        if state.load and not backends.is_built_in(type(self._model)):
            state.load()

    @functools.cached_property
    def identity(self) -> ModelIdentity:
        """The model's identity in evalcache. Raises IdentityError if it cannot be cached."""
        identity = identify(self._model, self._run)
        if identity.why_uncached:
            raise IdentityError(
                f"Cannot identify the model: {identity.why_uncached}. Add: --model-version NAME"
            )
        return identity

    def entries(
        self, docs: Sequence[Any], kind: str, cuts: Mapping[int, int | None]
    ) -> list[Entry]:
        """Return the entry that a run would look up for each doc.

        `cuts` holds, by a doc's index, the number of tokens that its prompt was cut to.
        """
        extras = [{"prompt_cut_to": cuts[n]} if cuts.get(n) else {} for n in range(len(docs))]
        custom = runs_user_code(self.identity, is_built_in=backends.is_built_in(type(self._model)))
        asked = requests.to_requests(docs, _METHOD_NAMES[kind], extras, custom=custom)
        return make_entries(self.identity.id, asked, Counter(), (doc.id for doc in docs))

    @property
    def rows_show_settings(self) -> bool:
        """Whether each generation records enough to tell how it was ended."""
        return self._backend is backends.TRANSFORMERS

    def is_sampled(self, doc: Any, kind: str) -> bool:
        """Return whether the answer to this doc is a random sample."""
        return kind == "GENERATIVE" and (backends.is_sampled(self.config) or doc.num_samples > 1)

    def why_unusable(self, doc: Any, response: Mapping[str, Any], kind: str) -> str | None:
        """Return why a run would not get this response, though it answers this doc's prompt.

        It may have been generated with other settings, or cut short by its batch. Returns None if
        nothing shows that.
        """
        if kind != "GENERATIVE":
            return None
        if len(response["text"]) not in (0, doc.num_samples):
            return _OTHER_SETTINGS
        if not self.rows_show_settings:
            return None
        tokenizer, prompt = self.prompter.tokenizer, response["input_tokens"]
        room = max(1, (self.prompter.max_length or 0) - len(prompt))
        size = math.inf if doc.generation_size is None else max(1, doc.generation_size)
        stops = [] if self.prompter.prompts.use_chat_template else list(doc.stop_sequences or ())
        for tokens, text in zip(response["output_tokens"], response["text"], strict=False):
            whole = kept = tokenizer.decode(tokens, skip_special_tokens=True)
            for stop in (tokenizer.eos_token, *stops):
                kept = kept.split(stop)[0]
            if kept != text or len(tokens) > size:
                return _OTHER_SETTINGS
            if kept != whole or tokenizer.eos_token_id in tokens or len(tokens) == size:
                continue  # It ended at a stop word, at EOS or at today's limit.
            if len(tokens) < room:
                return _OTHER_SETTINGS
            if prompt[0] == tokenizer.pad_token_id:
                return "shortened by its batch"
        return None

    def compute(self, doc: Any, kind: str, cut: int | None) -> dict[str, Any] | None:
        """Ask the model, with the cache off, and return its response, or None if the call failed.

        `cut` is the number of tokens to cut the prompt to, if the stored row's prompt was cut.
        """
        uncached_run = self._run.ask(WithoutCache())
        identity, state = self.identity, State.of(self._model)
        if state.load:
            state.load()
        method = _METHOD_NAMES[kind]
        call = Call(self._model, method, [doc], {}, uncached_run, identity, ALONE)
        call.cut_prompts_at(cut or self.prompter.max_length or 0)
        is_async = self._model.is_async or inspect.iscoroutinefunction(
            getattr(type(self._model), method)
        )
        [value] = responses.to_values(asyncio.run(call.run_async()) if is_async else call.run())
        failed = responses.is_failure(value, empty_is_failure=self._backend.empty_is_failure)
        return None if failed else value

    @staticmethod
    def with_default_fields(response: dict[str, Any]) -> dict[str, Any]:
        """Return a stored response with defaults for the fields that an older lighteval lacked."""
        from lighteval.models.model_output import ModelResponse

        return dict(vars(ModelResponse(**response)))

    def _prompter(self) -> PromptBuilder:
        if self._backend is not backends.TRANSFORMERS:
            return prompter_from_config(self.config.model_dump(), may_run_code=True)
        holder = State.of(self._model).weightless or self._model
        with State.of(holder).working():
            model, forced_limit = raw_attributes(holder), transformers.forced_limit(holder)
        return PromptBuilder(
            model["prompt_manager"],
            model["_tokenizer"],
            model["_add_special_tokens"],
            max_length=model["_max_length"],
            max_new_tokens=forced_limit,
        )
