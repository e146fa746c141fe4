"""Turns tokens back into text. The same words are other tokens in another place."""

import itertools
from pathlib import Path

import numpy as np

from evalcache.errors import EvalcacheError, InputError
from evalcache.leaks.inputs.shards import Documents

_TOKENS_TRIED = 4000
_FEWEST_TO_JUDGE = 200
# The right tokenizer encodes its own text as it did before, but where the text was joined or cut.
_LEAST_AGREEMENT = 0.9


class Decoder:
    def __init__(self, name: str) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise EvalcacheError(
                "--tokenizer needs the extra `tokens`. Run: pip install tokenizers"
            ) from error
        path = Path(name).expanduser()
        try:
            if path.exists():
                tokenizer = Tokenizer.from_file(
                    str(path / "tokenizer.json" if path.is_dir() else path)
                )
            else:
                tokenizer = Tokenizer.from_pretrained(name)
        except Exception as error:  # It raises bare exceptions, and those of the Hub's client.
            raise EvalcacheError(
                f"Cannot load the tokenizer {name} ({type(error).__name__}). Name a Hub model or "
                "a folder that has a tokenizer.json."
            ) from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._name, self._tokenizer = name, tokenizer
        self._size = max(tokenizer.get_vocab().values()) + 1
        added = tokenizer.get_added_tokens_decoder()
        self.special = [number for number, token in added.items() if token.special]

    def texts(self, documents: Documents, path: str) -> list[list[str]]:
        """For each document, the texts between its special tokens, such as a chat's turns."""
        texts: list[list[str]] = [[] for _ in documents.bounds[1:]]
        for document, tokens in self._stretches(documents, path):
            texts[document].append(self._tokenizer.decode(tokens))
        return texts

    def check(self, documents: Documents, path: str) -> None:
        """Another tokenizer would give nonsense, in which no item is ever found."""
        tried = same = 0
        for _, tokens in self._stretches(documents, path):
            tokens = tokens[: _TOKENS_TRIED - tried]
            again = self._tokenizer.encode(self._tokenizer.decode(tokens), add_special_tokens=False)
            same += int(np.isin(tokens, again.ids).sum())
            if (tried := tried + len(tokens)) >= _TOKENS_TRIED:
                break
        if tried >= _FEWEST_TO_JUDGE and same < _LEAST_AGREEMENT * tried:
            raise self._mismatch(path, "its text encodes to other tokens")

    def _stretches(self, documents: Documents, path: str) -> list[tuple[int, list[int]]]:
        tokens, bounds, marker = documents
        # Negative numbers pad a row, or mask it from the loss.
        is_gap = np.isin(tokens, self.special) | (tokens < 0) | (tokens == marker)
        if (highest := int(tokens[~is_gap].max(initial=0))) >= self._size:
            raise self._mismatch(path, f"it has token {highest:,}, of {self._size:,}")
        cuts = np.union1d(bounds, np.flatnonzero(is_gap[1:] != is_gap[:-1]) + 1)
        owners = (bounds.searchsorted(cuts[:-1], "right") - 1).tolist()
        return [
            (owner, tokens[start:end].tolist())
            for owner, (start, end) in zip(owners, itertools.pairwise(cuts.tolist()), strict=True)
            if not is_gap[start]
        ]

    def _mismatch(self, path: str, why: str) -> InputError:
        return InputError(
            f"{path} was not written with the tokenizer {self._name}: {why}. Name the right one "
            "with: --tokenizer NAME"
        )
