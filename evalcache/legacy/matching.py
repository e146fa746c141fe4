"""Finds which of a task's docs a response in a stock cache answers."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from evalcache.adapters.lighteval.evidence import Evidence, NoEvidence, PromptBuilder, Recorded


class Match(NamedTuple):
    """Which docs a response answers. With no `docs`, it is either unprovable or stale."""

    # The indices, in order, of the docs that give the model exactly the recorded input. There are
    # several if docs are identical.
    docs: Sequence[int] = ()
    # Why the response does not show what it answers, as a clause for a message.
    why_unprovable: str | None = None
    # The number of tokens that the prompt was cut to, if it was cut.
    cut: int | None = None

    @property
    def is_stale(self) -> bool:
        """Whether the response shows its question, and that is none of the docs."""
        return not self.docs and not self.why_unprovable


class Matcher:
    """An index of a task's docs by the fingerprints of their prompts.

    `selected` is how many of the docs the user's command evaluates, or None for all.
    """

    def __init__(
        self, prompter: PromptBuilder, docs: Sequence[Any], selected: int | None = None
    ) -> None:
        self._prompter = prompter
        self._docs = docs
        self._selected = selected
        self._indexes: dict[Recorded, dict[bytes, list[int]]] = {}
        self._sorted_prompts: list[bytes] = []
        self._cuts: set[int] = set()

    def match(self, response: dict[str, Any], method: str) -> Match:
        """Find the docs that a response answers. `method` is as in its file's name."""
        evidence = self._prompter.evidence(response, method)
        if isinstance(evidence, NoEvidence):
            return Match(why_unprovable=evidence.reason)
        if docs := self._index(evidence.kind).get(evidence.fingerprint):
            if self._docs[docs[0]].images:
                return Match(why_unprovable="it does not record its images")
            lacks_choices = evidence.kind is Recorded.TOKENS_AND_FIRST_CHOICES
            if lacks_choices and self._unrecorded_choices_vary(docs[0], evidence.width):
                return Match(why_unprovable="it does not record all its choices")
            return Match(docs)
        if self._prompter.is_guess:
            return Match(why_unprovable="a custom model may build its prompts in another way")
        return self._match_cut(evidence) if evidence.kind is Recorded.TOKENS else Match()

    def _unrecorded_choices_vary(self, doc: int, recorded: int) -> bool:
        """Return whether a choice after the first `recorded` ones differs between docs.

        An unrecorded choice is taken as unchanged only if all docs share it, as they may share "
        D".
        """
        return any(
            position in self._varying_positions
            for position in range(recorded, len(self._docs[doc].choices))
        )

    @functools.cached_property
    def _varying_positions(self) -> set[int]:
        """The positions at which not all docs have the same choice."""
        first: dict[int, Any] = {}
        return {
            position
            for doc in self._docs
            for position, choice in enumerate(doc.choices)
            if first.setdefault(position, choice) != choice
        }

    def _index(self, kind: Recorded) -> dict[bytes, list[int]]:
        if kind not in self._indexes:
            index = self._indexes[kind] = defaultdict(list)
            for number, fingerprint in enumerate(self._prompter.fingerprints(kind, self._docs)):
                index[fingerprint].append(number)
            if kind is Recorded.TOKENS:
                self._sorted_prompts = sorted(index)
                self._cuts = self._prompter.known_cuts(self._docs, self._selected)
        return self._indexes[kind]

    def _match_cut(self, evidence: Evidence) -> Match:
        """Match a prompt whose start may have been cut off.

        Fingerprints of tokens run backwards, so that of a cut prompt is a prefix of its doc's.
        """
        start = bisect.bisect_left(self._sorted_prompts, evidence.without_bos)
        fits = [
            fingerprint
            for fingerprint in self._sorted_prompts[start : start + 2]
            if fingerprint.startswith(evidence.without_bos)
        ]
        # A cut prompt is the longest of its batch, and so has no padding.
        if not fits or evidence.is_padded:
            return Match()
        if len(fits) > 1:
            return Match(why_unprovable="its prompt was cut, and the rest fits several questions")
        if evidence.width not in self._cuts:
            return Match(why_unprovable="its prompt was either cut, or edited at the start")
        return Match(self._indexes[Recorded.TOKENS][fits[0]], cut=evidence.width)
