"""What a stored lighteval response shows of its question, and the same for a doc."""

import dataclasses
from array import array
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from evalcache.canonical import encode_key, hasher
from evalcache.errors import EvalcacheError

MESSAGES, TEXT, TOKENS = "messages", "text", "tokens"
TEXT_AND_CHOICES, TOKENS_AND_CHOICES = "text and choices", "tokens and choices"
# The transformers backend records only as many choices as the longest one has tokens.
TOKENS_AND_FIRST_CHOICES = "tokens and first choices"
_TOKENIZER_BATCH = 1024
_NO_EVIDENCE = "it records nothing of its question"


class Evidence(NamedTuple):
    kind: str
    mark: bytes
    # For TOKENS: the mark without a leading special token, and the row's length with padding.
    # For choices, `width` is how many are recorded.
    tail: bytes = b""
    width: int = 0
    is_padded: bool = False


@dataclasses.dataclass
class Prompter:
    """Builds a doc's prompt as the model does, with none of its weights."""

    prompts: Any
    tokenizer: Any = None
    add_special_tokens: bool = True
    pairwise: bool = False
    max_length: int | None = None
    max_new_tokens: int | None = None
    # True for a custom model, whose prompts are only assumed to be lighteval's.
    is_guess: bool = False

    def evidence(self, response: Mapping[str, Any], method: str) -> Evidence | str:
        """Or, as text, why the response proves nothing."""
        given, tokens = response.get("input"), response.get("input_tokens")
        try:
            if method == "GENERATIVE" and isinstance(given, list):
                return Evidence(MESSAGES, _mark([[m["role"], m["content"]] for m in given]))
            if method == "GENERATIVE" and isinstance(given, str):
                return Evidence(TEXT, _mark(given))
            if not tokens:
                return _NO_EVIDENCE
            if self.tokenizer is None:
                return "its tokens need the model's tokenizer"
            if method == "GENERATIVE":
                bare = self._unpadded(tokens)
                tail = bare[1:] if bare[:1] == [self.tokenizer.bos_token_id] else bare
                # A tokenizer may start with the padding token, so one of those is not padding.
                is_padded = tokens[:2] == [self.tokenizer.pad_token_id] * 2
                marks = _backwards(bare), _backwards(tail)
                return Evidence(TOKENS, *marks, len(tokens), is_padded) if tail else _NO_EVIDENCE
            choices = [[t for t in choice if t != -1] for choice in response["output_tokens"]]
            if isinstance(given, str):
                return Evidence(TEXT_AND_CHOICES, _mark([given, choices]))
            count = len(response["logprobs"])
            kind = TOKENS_AND_CHOICES if len(choices) == count else TOKENS_AND_FIRST_CHOICES
            return Evidence(kind, _mark([tokens, count, choices]), width=len(choices))
        except (TypeError, KeyError, OverflowError):
            return "its record of the question has an unknown form"

    def marks(self, kind: str, docs: Sequence[Any]) -> Iterator[bytes]:
        if kind == TOKENS:
            for start in range(0, len(docs), _TOKENIZER_BATCH):
                texts = list(
                    map(self.prompts.prepare_prompt, docs[start : start + _TOKENIZER_BATCH])
                )
                encoded = self.tokenizer(
                    texts, add_special_tokens=self.add_special_tokens, verbose=False
                )
                yield from (_backwards(self._unpadded(tokens)) for tokens in encoded["input_ids"])
            return
        for doc in docs:
            if kind == MESSAGES:
                messages = self.prompts.prepare_prompt_api(doc)
                yield _mark([[message["role"], message["content"]] for message in messages])
                continue
            multimodal = doc.images and self.prompts.use_chat_template
            prompt = (
                self.prompts.prepare_prompt_multimodal
                if multimodal
                else self.prompts.prepare_prompt
            )(doc)
            if kind == TEXT:
                yield _mark(prompt)
            elif kind == TEXT_AND_CHOICES:
                yield _mark([prompt, self._encode_pair(prompt, doc.choices, self.pairwise)[1]])
            else:
                contexts, choices = self._encode_pair(prompt, doc.choices, pairwise=True)
                count = len(choices)
                if kind == TOKENS_AND_FIRST_CHOICES:
                    choices = choices[: max(map(len, choices), default=0)]
                yield _mark([contexts[0] if contexts else None, count, choices])

    def known_cuts(self, docs: Sequence[Any], selected: int | None) -> set[int]:
        """The lengths to which the transformers backend cuts these docs' prompts."""
        cuts = {self.max_length, self.max_new_tokens}
        for part in (docs, docs[:selected]):
            longest = max(part, key=lambda doc: len(doc.query))
            if longest.generation_size is not None:
                tokens = self.tokenizer(self.prompts.prepare_prompt(longest), verbose=False)
                cuts.add(len(tokens["input_ids"]) + longest.generation_size)
        return {cut for cut in cuts if cut}

    def prompt_of(self, response: Mapping[str, Any]) -> str:
        given = response.get("input")
        if given:
            return str(given[-1]["content"] if isinstance(given, list) else given)
        tokens = [token for token in response["input_tokens"] if 0 <= token < len(self.tokenizer)]
        return str(self.tokenizer.decode(self._unpadded(tokens)))

    def _unpadded(self, tokens: list[int]) -> list[int]:
        pad, start, end = self.tokenizer.pad_token_id, 0, len(tokens)
        while start < end and tokens[start] == pad:
            start += 1
        while start < end and tokens[end - 1] == pad:
            end -= 1
        return tokens[start:end]

    def _encode_pair(self, prompt: str, choices: Any, pairwise: bool) -> Any:
        from lighteval.models.abstract_model import LightevalModel

        model = SimpleNamespace(
            tokenizer=self.tokenizer, add_special_tokens=self.add_special_tokens
        )
        model.tok_encode = LightevalModel.tok_encode.__get__(model)
        return LightevalModel.tok_encode_pair(model, prompt, choices or [], pairwise=pairwise)


def prompter_from_config(config: Mapping[str, Any], *, may_run_code: bool = False) -> Prompter:
    """For a model that is known only by its config, as in a results file."""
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
        return Prompter(PromptManager(False, None, system_prompt), is_guess=not is_api)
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
    chat = config["override_chat_template"]
    return Prompter(
        PromptManager(
            tokenizer.chat_template is not None if chat is None else chat, tokenizer, system_prompt
        ),
        tokenizer,
        config.get("add_special_tokens", True),
        config.get("pairwise_tokenization", False),
        config.get("max_length") or getattr(text_config, "max_position_embeddings", None),
        config.get("generation_parameters", {}).get("max_new_tokens"),
    )


def doc_from_details(fields: dict[str, Any]) -> Any:
    from lighteval.tasks.requests import Doc

    known = {name: value for name, value in fields.items() if name in Doc.__dataclass_fields__}
    shots = [doc_from_details(shot) for shot in fields.get("fewshot_samples") or ()]
    return Doc(**known | {"fewshot_samples": shots})


def _mark(value: Any) -> bytes:
    return hasher("evidence").update(encode_key(value, "A prompt")).digest(16)


def _backwards(tokens: list[int]) -> bytes:
    return array("i", reversed(tokens)).tobytes()
