"""Which of today's docs a stored response answers."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from evalcache.adapters.lighteval.evidence import (
    TOKENS,
    TOKENS_AND_FIRST_CHOICES,
    Evidence,
    Prompter,
)


class Match(NamedTuple):
    # The docs for which the model would be given exactly this input. Several may be identical.
    owners: Sequence[int] = ()
    # Why there is no telling. A match with neither owners nor doubt is stale.
    doubt: str | None = None
    # The length to which the prompt was cut, if it was.
    cut: int | None = None


class Matcher:
    """Looks evidence up among a list of docs, in logarithmic time."""

    def __init__(
        self, prompter: Prompter, docs: Sequence[Any], selected: int | None = None
    ) -> None:
        self._prompter = prompter
        self._docs = docs
        self._selected = selected
        self._indexes: dict[str, dict[bytes, list[int]]] = {}
        self._sorted: list[bytes] = []
        self._cuts: set[int] = set()

    def match(self, response: dict[str, Any], method: str) -> Match:
        evidence = self._prompter.evidence(response, method)
        if isinstance(evidence, str):
            return Match(doubt=evidence)
        if owners := self._index(evidence.kind).get(evidence.mark):
            if self._docs[owners[0]].images:
                return Match(doubt="it does not record its images")
            if evidence.kind == TOKENS_AND_FIRST_CHOICES and self._varies(
                owners[0], evidence.width
            ):
                return Match(doubt="it does not record all its choices")
            return Match(owners)
        if self._prompter.is_guess:
            return Match(doubt="a custom model may build its prompts in another way")
        return self._match_cut(evidence) if evidence.kind == TOKENS else Match()

    def _varies(self, doc: int, recorded: int) -> bool:
        """An unrecorded choice is taken on trust only if all docs share it, as they share " D"."""
        return any(
            place in self._varying for place in range(recorded, len(self._docs[doc].choices))
        )

    @functools.cached_property
    def _varying(self) -> set[int]:
        first: dict[int, Any] = {}
        return {
            place
            for doc in self._docs
            for place, choice in enumerate(doc.choices)
            if first.setdefault(place, choice) != choice
        }

    def _index(self, kind: str) -> dict[bytes, list[int]]:
        if kind not in self._indexes:
            index = self._indexes[kind] = defaultdict(list)
            for number, mark in enumerate(self._prompter.marks(kind, self._docs)):
                index[mark].append(number)
            if kind == TOKENS:
                self._sorted = sorted(index)
                self._cuts = self._prompter.known_cuts(self._docs, self._selected)
        return self._indexes[kind]

    def _match_cut(self, evidence: Evidence) -> Match:
        """Token marks run backwards, so a prompt that lost its start is a prefix of its doc's."""
        start = bisect.bisect_left(self._sorted, evidence.tail)
        fits = [mark for mark in self._sorted[start : start + 2] if mark.startswith(evidence.tail)]
        # A cut prompt is the longest of its batch, and so has no padding.
        if not fits or evidence.is_padded:
            return Match()
        if len(fits) > 1:
            return Match(doubt="its prompt was cut, and the rest fits several questions")
        if evidence.width not in self._cuts:
            return Match(doubt="its prompt was either cut, or edited at the start")
        return Match(self._indexes[TOKENS][fits[0]], cut=evidence.width)
