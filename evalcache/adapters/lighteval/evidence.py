"""Works out which question a response in lighteval's own cache was an answer to.

A response records some of its input: messages, text or tokens, depending on the backend.
`PromptBuilder` makes a fingerprint of that record, and the same kind of a doc. If they are equal,
the response answers that doc.
"""

import dataclasses
import enum
from array import array
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from evalcache.canonical import encode_key, hasher
from evalcache.errors import EvalcacheError

_TOKENIZER_BATCH = 1024


class Recorded(enum.Enum):
    """What a response has recorded of its input. The first three are for generations."""

    MESSAGES = enum.auto()
    TEXT = enum.auto()
    TOKENS = enum.auto()
    TEXT_AND_CHOICES = enum.auto()
    TOKENS_AND_CHOICES = enum.auto()
    # The transformers backend records only as many choices as the longest one has tokens.
    TOKENS_AND_FIRST_CHOICES = enum.auto()


class Evidence(NamedTuple):
    """What a response shows of its question."""

    kind: Recorded
    # For TOKENS, the tokens in reverse order, so that a prompt that lost its start is a prefix of
    # the whole one. For the other kinds, a digest.
    fingerprint: bytes
    # For TOKENS, the fingerprint without a leading BOS token.
    without_bos: bytes = b""
    # For TOKENS, the prompt's length with its padding. For tokens and choices, how many choices
    # are recorded.
    width: int = 0
    is_padded: bool = False


class NoEvidence(NamedTuple):
    """A response that does not show its question, and the reason as a clause for a message."""

    reason: str


_NOTHING_RECORDED = NoEvidence("it records nothing of its question")


@dataclasses.dataclass
class PromptBuilder:
    """Builds a doc's prompt as the model does, with none of its weights."""

    # lighteval's PromptManager.
    prompts: Any
    tokenizer: Any = None
    add_special_tokens: bool = True
    pairwise: bool = False
    max_length: int | None = None
    max_new_tokens: int | None = None
    # True for a custom model, whose prompts are only assumed to be lighteval's.
    is_guess: bool = False

    def evidence(self, response: Mapping[str, Any], method: str) -> Evidence | NoEvidence:
        """Return what a stored response shows of its question. `method` is as in its file name."""
        given, tokens = response.get("input"), response.get("input_tokens")
        try:
            if method == "GENERATIVE" and isinstance(given, list):
                return Evidence(Recorded.MESSAGES, _digest_of_messages(given))
            if method == "GENERATIVE" and isinstance(given, str):
                return Evidence(Recorded.TEXT, _digest(given))
            if not tokens:
                return _NOTHING_RECORDED
            if self.tokenizer is None:
                return NoEvidence("its tokens need the model's tokenizer")
            if method == "GENERATIVE":
                return self._evidence_of_tokens(tokens)
            choices = [[t for t in choice if t != -1] for choice in response["output_tokens"]]
            if isinstance(given, str):
                return Evidence(Recorded.TEXT_AND_CHOICES, _digest([given, choices]))
            count = len(response["logprobs"])
            has_all = len(choices) == count
            kind = Recorded.TOKENS_AND_CHOICES if has_all else Recorded.TOKENS_AND_FIRST_CHOICES
            return Evidence(kind, _digest([tokens, count, choices]), width=len(choices))
        except (TypeError, KeyError, OverflowError):
            return NoEvidence("its record of the question has an unknown form")

    def fingerprints(self, kind: Recorded, docs: Sequence[Any]) -> Iterator[bytes]:
        """Yield, for each doc, the fingerprint that a response to it would show."""
        if kind is not Recorded.TOKENS:
            yield from (self._digest_of_doc(kind, doc) for doc in docs)
            return
        for start in range(0, len(docs), _TOKENIZER_BATCH):
            batch = docs[start : start + _TOKENIZER_BATCH]
            texts = [self.prompts.prepare_prompt(doc) for doc in batch]
            encoded = self.tokenizer(
                texts, add_special_tokens=self.add_special_tokens, verbose=False
            )
            yield from (_backwards(self._unpadded(tokens)) for tokens in encoded["input_ids"])

    def known_cuts(self, docs: Sequence[Any], selected: int | None) -> set[int]:
        """Return the lengths to which the transformers backend could cut these docs' prompts.

        That depends on the longest doc, so this tries all the docs and only the first `selected`.
        """
        cuts = {self.max_length, self.max_new_tokens}
        for part in (docs, docs[:selected]):
            longest = max(part, key=lambda doc: len(doc.query))
            if longest.generation_size is not None:
                tokens = self.tokenizer(self.prompts.prepare_prompt(longest), verbose=False)
                cuts.add(len(tokens["input_ids"]) + longest.generation_size)
        return {cut for cut in cuts if cut}

    def prompt_of(self, response: Mapping[str, Any]) -> str:
        """Return the prompt that a response has recorded, or its last message, as text."""
        given = response.get("input")
        if given:
            return str(given[-1]["content"] if isinstance(given, list) else given)
        tokens = [token for token in response["input_tokens"] if 0 <= token < len(self.tokenizer)]
        return str(self.tokenizer.decode(self._unpadded(tokens)))

    def _evidence_of_tokens(self, tokens: list[int]) -> Evidence | NoEvidence:
        bare = self._unpadded(tokens)
        without_bos = bare[1:] if bare[:1] == [self.tokenizer.bos_token_id] else bare
        if not without_bos:
            return _NOTHING_RECORDED
        # A tokenizer may start every prompt with the padding token, so one of those is not padding.
        is_padded = tokens[:2] == [self.tokenizer.pad_token_id] * 2
        return Evidence(
            Recorded.TOKENS, _backwards(bare), _backwards(without_bos), len(tokens), is_padded
        )

    def _digest_of_doc(self, kind: Recorded, doc: Any) -> bytes:
        if kind is Recorded.MESSAGES:
            return _digest_of_messages(self.prompts.prepare_prompt_api(doc))
        if doc.images and self.prompts.use_chat_template:
            prompt = self.prompts.prepare_prompt_multimodal(doc)
        else:
            prompt = self.prompts.prepare_prompt(doc)
        if kind is Recorded.TEXT:
            return _digest(prompt)
        if kind is Recorded.TEXT_AND_CHOICES:
            return _digest([prompt, self._encode_pair(prompt, doc.choices, self.pairwise)[1]])
        contexts, choices = self._encode_pair(prompt, doc.choices, pairwise=True)
        count = len(choices)
        if kind is Recorded.TOKENS_AND_FIRST_CHOICES:
            choices = choices[: max(map(len, choices), default=0)]
        return _digest([contexts[0] if contexts else None, count, choices])

    def _unpadded(self, tokens: list[int]) -> list[int]:
        pad, start, end = self.tokenizer.pad_token_id, 0, len(tokens)
        while start < end and tokens[start] == pad:
            start += 1
        while start < end and tokens[end - 1] == pad:
            end -= 1
        return tokens[start:end]

    def _encode_pair(self, prompt: str, choices: Any, pairwise: bool) -> Any:
        """Tokenize a prompt and its choices with lighteval's own code, on a stand-in model."""
        from lighteval.models.abstract_model import LightevalModel

        model = SimpleNamespace(
            tokenizer=self.tokenizer, add_special_tokens=self.add_special_tokens
        )
        model.tok_encode = LightevalModel.tok_encode.__get__(model)
        return LightevalModel.tok_encode_pair(model, prompt, choices or [], pairwise=pairwise)


def prompter_from_config(config: Mapping[str, Any], *, may_run_code: bool = False) -> PromptBuilder:
    """Return a prompter for a model that is known only by its config, as in a results file.

    The config's `trust_remote_code` counts only with `may_run_code`, since a stranger may have
    written that file.
    """
    if not config:
        raise EvalcacheError("Its results file is missing. Add your lighteval command after --.")
    try:
        from lighteval.tasks.prompt_manager import PromptManager
        from transformers import AutoConfig, AutoTokenizer
    except ImportError as error:
        raise EvalcacheError("Checking its prompts needs lighteval to be installed.") from error

    system_prompt = config.get("system_prompt")
    if "override_chat_template" not in config:  # Only the local backends have a tokenizer.
        is_api = "provider" in config
        return PromptBuilder(PromptManager(False, None, system_prompt), is_guess=not is_api)
    options = {
        "revision": config.get("revision", "main"),
        "trust_remote_code": may_run_code and config.get("trust_remote_code", False),
    }
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            config.get("tokenizer") or config["model_name"], **options
        )
        text_config = AutoConfig.from_pretrained(config["model_name"], **options).get_text_config()
    except (OSError, ValueError) as error:
        raise EvalcacheError(
            f"The tokenizer of {config['model_name']} cannot be loaded from here. "
            "Add your lighteval command after --."
        ) from error
    tokenizer.pad_token = tokenizer.eos_token
    uses_chat_template = config["override_chat_template"]
    if uses_chat_template is None:
        uses_chat_template = tokenizer.chat_template is not None
    return PromptBuilder(
        PromptManager(uses_chat_template, tokenizer, system_prompt),
        tokenizer,
        config.get("add_special_tokens", True),
        config.get("pairwise_tokenization", False),
        config.get("max_length") or getattr(text_config, "max_position_embeddings", None),
        config.get("generation_parameters", {}).get("max_new_tokens"),
    )


def doc_from_details(fields: dict[str, Any]) -> Any:
    """Rebuild a `Doc` from the `doc` column of a details file."""
    from lighteval.tasks.requests import Doc

    known = {name: value for name, value in fields.items() if name in Doc.__dataclass_fields__}
    shots = [doc_from_details(shot) for shot in fields.get("fewshot_samples") or ()]
    return Doc(**known | {"fewshot_samples": shots})


def _digest_of_messages(messages: list[Any]) -> bytes:
    return _digest([[message["role"], message["content"]] for message in messages])


def _digest(value: Any) -> bytes:
    return hasher("evidence").update(encode_key(value, "A prompt")).digest(16)


def _backwards(tokens: list[int]) -> bytes:
    return array("i", reversed(tokens)).tobytes()
