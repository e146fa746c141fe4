"""Turns tokens back into text. The same words are other tokens in another place."""

import itertools
from pathlib import Path

import numpy as np

from evalcache.errors import EvalcacheError, InputError
from evalcache.leaks.inputs.shards import Documents

_PAIRS_TRIED = 10_000
_FEWEST_TO_JUDGE = 500
# The right tokenizer encodes its own text as before, but where that was joined or cut. Another
# gives nonsense, in which more neighbouring tokens merge.
_LEAST_AGREEMENT = 0.98


class Decoder:
    def __init__(self, name: str, *, is_trusted: bool) -> None:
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
        self._name, self._tokenizer, self._is_trusted = name, tokenizer, is_trusted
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
        for _, tokens in () if self._is_trusted else self._stretches(documents, path):
            tokens = tokens[:_PAIRS_TRIED]
            again = self._tokenizer.encode(self._tokenizer.decode(tokens), add_special_tokens=False)
            same += sum(
                map(set(itertools.pairwise(again.ids)).__contains__, itertools.pairwise(tokens))
            )
            if (tried := tried + len(tokens) - 1) >= _PAIRS_TRIED:
                break
        if tried >= _FEWEST_TO_JUDGE and same < _LEAST_AGREEMENT * tried:
            raise InputError(
                f"{path} does not seem to be written with the tokenizer {self._name}: its text "
                "encodes to other tokens. Name the right one, or add: --trust-tokenizer"
            )

    def _stretches(self, documents: Documents, path: str) -> list[tuple[int, list[int]]]:
        tokens, bounds, marker = documents
        # Negative numbers pad a row, or mask it from the loss.
        is_gap = np.isin(tokens, self.special) | (tokens < 0) | (tokens == marker)
        if (highest := int(tokens[~is_gap].max(initial=0))) >= self._size:
            raise InputError(
                f"{path} was not written with the tokenizer {self._name}: it has token "
                f"{highest:,}, of {self._size:,}. Name the right one with: --tokenizer NAME"
            )
        cuts = np.union1d(bounds, np.flatnonzero(is_gap[1:] != is_gap[:-1]) + 1)
        owners = (bounds.searchsorted(cuts[:-1], "right") - 1).tolist()
        return [
            (owner, tokens[start:end].tolist())
            for owner, (start, end) in zip(owners, itertools.pairwise(cuts.tolist()), strict=True)
            if not is_gap[start]
        ]
