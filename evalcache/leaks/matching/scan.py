"""Scans blocks of training data for the eval items.

The main process builds one `Scanner`, and each worker gets a copy of it.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from evalcache.leaks.inputs import fields, storage
from evalcache.leaks.inputs.blocks import Block
from evalcache.leaks.inputs.eval_sets import EvalItems, EvalSet, show_tokens
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.inputs.training_texts import RowTexts, TrainingReader
from evalcache.leaks.matching.block_words import BlockWords
from evalcache.leaks.matching.exact_search import ExactSearch
from evalcache.leaks.matching.near import NearMatcher
from evalcache.leaks.matching.scan_result import Cause, Leak, ScanResult
from evalcache.leaks.matching.targets import Targets
from evalcache.leaks.matching.verbatim import VerbatimMatcher
from evalcache.leaks.options import Options
from evalcache.leaks.text.excerpts import Excerpt
from evalcache.leaks.text.words import NGRAM_WORDS, SHORTEST_TOKENS

# An eval document of fewer tokens is not checked.
_STUB_TOKENS = 3


class _Recorder:
    """Records the matches of one block in its `ScanResult`.

    Rows count from the start of the block, whose first `overlap_rows` rows repeat the end of the
    block before. `removing` has the kinds of finding that always remove a row, and is empty without
    `--write-clean`.
    """

    def __init__(
        self, result: ScanResult, file: str, overlap_rows: int, removing: Collection[str]
    ) -> None:
        self._result = result
        self._file = file
        self._overlap_rows = overlap_rows
        self._removing = removing
        # For each cause, the rows in which its matches start.
        self.rows: dict[Cause, set[int]] = defaultdict(set)

    def record(
        self,
        cause: Cause,
        rows: Collection[int],
        evidence: Callable[[], Excerpt],
        similarity: float | None = None,
        is_copy: Callable[[], bool] = lambda: True,
    ) -> None:
        """Record a match that spans `rows`. The two functions are slow, so they run on demand."""
        if max(rows) < self._overlap_rows:
            return
        self.rows[cause].add(min(rows))
        row = min(rows) - self._overlap_rows
        best = self._result.leaks.get(cause)
        if not best or (similarity or 0, -row) > (best.similarity or 0, -best.row):
            best = Leak(self._file, row, evidence(), None, similarity)
        if not similarity:
            best = best._replace(rows=len(self.rows[cause]))
        self._result.leaks[cause] = best
        if not self._removing:
            return
        if cause.kind in self._removing or is_copy():
            for number in rows:
                self._result.remove(number - self._overlap_rows, cause)
        else:
            self._result.kept_with_warning.update(number - self._overlap_rows for number in rows)


class Scanner:
    """An index of the eval items, against which blocks and files of training data are checked.

    It also tells what it can check. `too_short` has the items that are not found by themselves
    inside a longer text, and `unchecked` those whose text is never found. `originals` has, for each
    item, the first one of its set with the same text.
    """

    def __init__(self, items: EvalItems, options: Options, reader: TrainingReader) -> None:
        self.reader = reader
        self._shared_fields, self._tag_field = options.shared_fields, options.tag_field
        # Every row that blocks must be removed, or the clean data would not pass.
        self._removing = {"exact", *options.blocking} if options.write_clean else set()
        self._tokens = None
        if items.tokens:
            self._tokens = ExactSearch(items.tokens, SHORTEST_TOKENS), items.tokens.values.dtype
            sizes = np.diff(items.tokens.bounds)
            self.too_short = set(np.flatnonzero(sizes < SHORTEST_TOKENS).tolist())
            self.unchecked = set(np.flatnonzero(sizes < _STUB_TOKENS).tolist())
            self.originals = _first_equal_documents(items.tokens.texts(), items.sets)
        else:
            targets = Targets(items)
            self._verbatim = VerbatimMatcher(targets)
            self._near = NearMatcher(targets, [each.items for each in items.sets])
            self.too_short, self.unchecked = targets.too_short, targets.unchecked
            self.originals = targets.originals
        # For "shared_id" and "shared_source": the items that have each value.
        self._items_by_label: dict[str, dict[str, list[int]]] = {}
        for kind, labels in items.labels.items():
            self._items_by_label[kind] = defaultdict(list)
            for item, own in enumerate(labels):
                for label in own:
                    self._items_by_label[kind][label].append(item)

    def scan_file(self, source: Source) -> ScanResult | None:
        """Scan a whole file. Return None if this machine does not see the file that was listed."""
        if not storage.is_visible(source.location, source.stamp):
            return None
        result = ScanResult()
        for block in self.reader.blocks(source):
            result.extend(self.scan(block))
        return result

    def scan(self, block: Block) -> ScanResult:
        """Scan one block."""
        if self._tokens:
            return self._scan_tokens(block, *self._tokens)
        row_texts = self.reader.row_texts(block)
        texts, result = BlockWords(row_texts), ScanResult()
        recorder = _Recorder(result, block.source.path, row_texts.overlap_rows, self._removing)
        if not block.is_json_wrapper:
            sizes = np.diff(texts.row_starts[row_texts.overlap_rows :])
            result.rows, result.blank_rows = len(sizes), int((sizes == 0).sum())
            result.present_fields = set(row_texts.present_fields)
            result.used_fields = set(row_texts.used_fields)
            self._scan_labels(row_texts, result, recorder)
        self._scan_verbatim(texts, recorder)
        self._scan_near(texts, recorder)
        return result

    def _scan_verbatim(self, texts: BlockWords, recorder: _Recorder) -> None:
        for item, kind, spans, is_copy in self._verbatim.find(texts):
            rows: set[int] = set()
            for start, end in spans:
                rows.update(range(texts.row_of(start), texts.row_of(end - 1) + 1))
            evidence = functools.partial(texts.excerpt, min(spans)[0])
            similarity = 1.0 if kind == "near" else None
            recorder.record(
                Cause(kind, item), rows, evidence, similarity, functools.partial(bool, is_copy)
            )

    def _scan_near(self, texts: BlockWords, recorder: _Recorder) -> None:
        for candidate in self._near.index.candidates(texts):
            start = int(candidate.places[0])
            items = [
                i for i in candidate.target.items if not self._is_copied(i, start, texts, recorder)
            ]
            if items and self._near.is_near(candidate, texts):
                words = (candidate.places[:, None] + np.arange(NGRAM_WORDS)).ravel()
                rows = set((texts.row_starts.searchsorted(words, "right") - 1).tolist())
                evidence = functools.partial(texts.excerpt, start)
                similarity = max(round(candidate.share, 3), 0.001)
                is_copy = functools.partial(self._near.is_copy, candidate, texts)
                for item in items:
                    recorder.record(
                        Cause(candidate.target.kind, item), rows, evidence, similarity, is_copy
                    )

    def _is_copied(self, item: int, position: int, texts: BlockWords, recorder: _Recorder) -> bool:
        """Return whether a verbatim copy makes a weaker finding at this position needless."""
        copies = [recorder.rows.get(Cause(kind, item), ()) for kind in ("exact", "contained")]
        if not self._removing:
            return any(copies)
        # With --write-clean, every other row that leaks the item must be found too.
        return not texts.is_running_text and any(texts.row_of(position) in rows for rows in copies)

    def _scan_tokens(self, block: Block, search: ExactSearch, dtype: Any) -> ScanResult:
        tokens, (starts, sizes) = block.data.tokens, block.data.without_separators()
        if tokens.dtype != dtype:  # A token that does not fit becomes a value that no item has.
            tokens = np.minimum(tokens.astype(np.uint32), np.iinfo(dtype).max).astype(dtype)
        result = ScanResult(len(starts))
        recorder = _Recorder(result, block.source.path, 0, self._removing)
        whole = search.equal(tokens, starts, sizes)
        spans = [(int(starts[row]), int(starts[row] + sizes[row]), items) for row, items in whole]
        for start, end, items in [*spans, *search.within(tokens)]:
            first, last = (block.data.bounds.searchsorted([start, end - 1], "right") - 1).tolist()
            kind = "exact" if (start, end - start) == (starts[first], sizes[first]) else "contained"
            evidence = functools.partial(show_tokens, tokens[start:end])
            for item in items:
                if item not in self.unchecked:
                    recorder.record(Cause(kind, item), range(first, last + 1), evidence)
        return result

    def _scan_labels(self, row_texts: RowTexts, result: ScanResult, recorder: _Recorder) -> None:
        """Find the ids and sources that rows share with items, and count the rows' tags."""

        def values(name: str) -> list[Any]:
            return fields.column(row_texts.rows, name, result.present_fields) or []

        for kind, (name, _) in self._shared_fields.items():
            labels = list(map(fields.labels_in, values(name)))
            if any(labels):
                result.used_fields.add(name)
            for row, row_labels in enumerate(labels):
                for label in row_labels:
                    for item in self._items_by_label[kind].get(label, ()):
                        evidence = functools.partial(Excerpt, f"{name} is {label}")
                        recorder.record(Cause(kind, item), [row], evidence)
        if self._tag_field:
            tags = list(filter(None, map(fields.tags_in, values(self._tag_field))))
            result.tags, result.tagged_rows = Counter(itertools.chain(*tags)), len(tags)
            if tags:
                result.used_fields.add(self._tag_field)


def _first_equal_documents(documents: list[bytes], sets: list[EvalSet]) -> list[int]:
    """Return, for each document, the first one of its set that has the same tokens."""
    originals = []
    for eval_set in sets:
        firsts: dict[bytes, int] = {}
        for item in eval_set.items:
            originals.append(firsts.setdefault(documents[item], item) if documents[item] else item)
    return originals
