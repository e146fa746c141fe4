"""`--tokenizer`: decodes token ids to text, so that shards can be checked like any other data.

Comparing the ids would miss copies, as the same words get other tokens in another context.
"""

import itertools
from pathlib import Path

import numpy as np

from evalcache.errors import EvalcacheError, InputError
from evalcache.leaks.inputs.shards import Documents

_PAIRS_TRIED = 10_000
_FEWEST_TO_JUDGE = 500
# With the right tokenizer, decoded text encodes to the same pairs of tokens again, except where it
# was joined or cut. The wrong one gives nonsense, in which more neighbouring tokens merge.
_LEAST_AGREEMENT = 0.98


class Decoder:
    """A Hugging Face tokenizer, by its Hub name or path. `special` has its special tokens' ids."""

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
        except Exception as error:  # tokenizers raises bare exceptions, and the Hub client's.
            raise EvalcacheError(
                f"Cannot load the tokenizer {name} ({type(error).__name__}). Name a Hub model or "
                "a folder that has a tokenizer.json."
            ) from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._name, self._tokenizer, self._is_trusted = name, tokenizer, is_trusted
        self._vocabulary_size = max(tokenizer.get_vocab().values()) + 1
        added = tokenizer.get_added_tokens_decoder()
        self.special = [number for number, token in added.items() if token.special]

    def texts(self, documents: Documents, path: str) -> list[list[str]]:
        """Return each document's texts between special tokens, such as a chat's turns."""
        texts: list[list[str]] = [[] for _ in documents.bounds[1:]]
        for document, tokens in self._runs(documents, path):
            texts[document].append(self._tokenizer.decode(tokens))
        return texts

    def check(self, documents: Documents, path: str) -> None:
        """Refuse documents that this tokenizer did not write, unless the user trusts it.

        They would decode to nonsense, in which no item is ever found.
        """
        if self._is_trusted:
            return
        tried = same = 0
        for _, tokens in self._runs(documents, path):
            tokens = tokens[:_PAIRS_TRIED]
            again = self._tokenizer.encode(self._tokenizer.decode(tokens), add_special_tokens=False)
            pairs_again = set(itertools.pairwise(again.ids))
            same += sum(pair in pairs_again for pair in itertools.pairwise(tokens))
            tried += len(tokens) - 1
            if tried >= _PAIRS_TRIED:
                break
        if tried >= _FEWEST_TO_JUDGE and same < _LEAST_AGREEMENT * tried:
            raise InputError(
                f"{path} does not seem to be written with the tokenizer {self._name}: its text "
                "encodes to other tokens. Name the right one, or add: --trust-tokenizer"
            )

    def _runs(self, documents: Documents, path: str) -> list[tuple[int, list[int]]]:
        """Return each run of ordinary tokens, with the number of its document."""
        tokens, bounds, separator = documents
        # Negative numbers pad a row, or mask it from the loss.
        is_gap = np.isin(tokens, self.special) | (tokens < 0) | (tokens == separator)
        if (highest := int(tokens[~is_gap].max(initial=0))) >= self._vocabulary_size:
            raise InputError(
                f"{path} was not written with the tokenizer {self._name}: it has token "
                f"{highest:,}, of {self._vocabulary_size:,}. Name the right one with: "
                "--tokenizer NAME"
            )
        cuts = np.union1d(bounds, np.flatnonzero(is_gap[1:] != is_gap[:-1]) + 1)
        owners = (bounds.searchsorted(cuts[:-1], "right") - 1).tolist()
        return [
            (owner, tokens[start:end].tolist())
            for owner, (start, end) in zip(owners, itertools.pairwise(cuts.tolist()), strict=True)
            if not is_gap[start]
        ]
