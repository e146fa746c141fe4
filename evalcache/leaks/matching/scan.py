"""Checks training data against the eval items. Any process can do that."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from evalcache.leaks.excerpts import Excerpt
from evalcache.leaks.garbage import without_collection
from evalcache.leaks.inputs import fields, storage
from evalcache.leaks.inputs.blocks import Block
from evalcache.leaks.inputs.items import Items, show_tokens
from evalcache.leaks.inputs.parts import Parts, Reader
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.matching.copies import Copies
from evalcache.leaks.matching.found import Cause, Found, Leak
from evalcache.leaks.matching.near import Near
from evalcache.leaks.matching.pieces import Pieces
from evalcache.leaks.matching.targets import Targets
from evalcache.leaks.matching.texts import Texts
from evalcache.leaks.options import Options
from evalcache.leaks.words import GRAM, SHORTEST_TOKENS

_STUB_TOKENS = 3


class _Notes:
    """The leaks of one block. Its first rows may belong to the block before."""

    def __init__(self, found: Found, file: str, earlier: int, removing: Collection[str]) -> None:
        self._found, self._file, self._earlier, self._removing = found, file, earlier, removing
        self.rows: dict[Cause, set[int]] = defaultdict(set)

    def note(
        self,
        cause: Cause,
        rows: Collection[int],
        evidence: Callable[[], Excerpt],
        similarity: float | None = None,
        is_a_copy: Callable[[], bool] = lambda: True,
    ) -> None:
        """The functions are costly, and only some rows need them."""
        if max(rows) < self._earlier:
            return
        self.rows[cause].add(min(rows))
        row, leaks = min(rows) - self._earlier, self._found.leaks
        known = leaks.get(cause)
        if not known or (similarity or 0, -row) > (known.similarity or 0, -known.row):
            known = Leak(self._file, row, evidence(), None, similarity)
        leaks[cause] = known if similarity else known._replace(rows=len(self.rows[cause]))
        if self._removing and (cause[0] in self._removing or is_a_copy()):
            for number in rows:
                self._found.remove(number - self._earlier, cause)
        elif self._removing:
            self._found.spared.update(number - self._earlier for number in rows)


class Scanner:
    @without_collection()
    def __init__(self, items: Items, options: Options, reader: Reader) -> None:
        self.reader = reader
        self._shared_fields, self._tag_field = options.shared_fields, options.tag_field
        # What blocks must go, so that the clean data passes.
        self._removing = {"exact", *options.blocking} if options.write_clean else set()
        self._tokens = None
        if items.tokens:
            self._tokens = Copies(items.tokens, SHORTEST_TOKENS), items.tokens.values.dtype
            sizes = np.diff(items.tokens.bounds)
            self.too_short = set(np.flatnonzero(sizes < SHORTEST_TOKENS).tolist())
            self.unchecked = set(np.flatnonzero(sizes < _STUB_TOKENS).tolist())
            self.originals, spelled = [], items.tokens.texts()
            for each in items.sets:
                firsts: dict[bytes, int] = {}
                self.originals += [
                    firsts.setdefault(spelled[n], n) if sizes[n] else n for n in each.items
                ]
        else:
            targets = Targets(items)
            self._pieces = Pieces(targets)
            self._near = Near(targets, [each.items for each in items.sets])
            self.too_short, self.unchecked = targets.too_short, targets.unchecked
            self.originals = targets.originals
        self._labelled: dict[str, dict[str, list[int]]] = {}
        for kind, labels in items.labels.items():
            self._labelled[kind] = defaultdict(list)
            for item, own in enumerate(labels):
                for label in own:
                    self._labelled[kind][label].append(item)

    def scan_file(self, source: Source) -> Found | None:
        """None if this machine does not see the file that was listed."""
        if not storage.is_seen(source.location, source.stamp):
            return None
        found = Found()
        for block in self.reader.blocks(source):
            found.extend(self.scan(block))
        return found

    @without_collection()
    def scan(self, block: Block) -> Found:
        if self._tokens:
            return self._scan_tokens(block, *self._tokens)
        parts = self.reader.parts(block)
        texts, found = Texts(parts), Found()
        notes = _Notes(found, block.source.path, parts.earlier, self._removing)
        if not block.is_rest:
            sizes = np.diff(texts.rows[parts.earlier :])
            found.rows, found.blank_rows = len(sizes), int((sizes == 0).sum())
            found.present, found.used = set(parts.present), set(parts.used)
            self._scan_labels(parts, found, notes)
        self._scan_copies(texts, notes)
        self._scan_near(texts, notes)
        return found

    def _scan_copies(self, texts: Texts, notes: _Notes) -> None:
        for item, kind, spans, is_a_copy in self._pieces.find(texts):
            rows = {
                row for a, b in spans for row in range(texts.row_of(a), texts.row_of(b - 1) + 1)
            }
            evidence = functools.partial(texts.excerpt, min(spans)[0])
            similarity = 1.0 if kind == "near" else None
            notes.note((kind, item), rows, evidence, similarity, functools.partial(bool, is_a_copy))

    def _scan_near(self, texts: Texts, notes: _Notes) -> None:
        for found in self._near.candidates(texts):
            start = int(found.places[0])
            items = [i for i in found.view.items if not self._is_copied(i, start, texts, notes)]
            if items and self._near.is_near(found, texts):
                words = (found.places[:, None] + np.arange(GRAM)).ravel()
                rows = set((texts.rows.searchsorted(words, "right") - 1).tolist())
                evidence = functools.partial(texts.excerpt, start)
                similarity = max(round(found.share, 3), 0.001)
                is_a_copy = functools.partial(self._near.is_a_copy, found, texts)
                for item in items:
                    notes.note((found.view.kind, item), rows, evidence, similarity, is_a_copy)

    def _is_copied(self, item: int, place: int, texts: Texts, notes: _Notes) -> bool:
        """Whether a verbatim copy makes a weaker finding at this place needless."""
        copies = [notes.rows.get((kind, item), ()) for kind in ("exact", "contained")]
        if not self._removing:
            return any(copies)
        return not texts.flows and any(texts.row_of(place) in rows for rows in copies)

    def _scan_tokens(self, block: Block, copies: Copies, dtype: Any) -> Found:
        tokens, (starts, sizes) = block.data.tokens, block.data.own()
        if tokens.dtype != dtype:
            tokens = np.minimum(tokens.astype(np.uint32), np.iinfo(dtype).max).astype(dtype)
        found = Found(len(starts))
        notes = _Notes(found, block.source.path, 0, self._removing)
        whole = copies.equal(tokens, starts, sizes)
        spans = [(int(starts[row]), int(starts[row] + sizes[row]), items) for row, items in whole]
        for start, end, items in [*spans, *copies.within(tokens)]:
            first, last = (block.data.bounds.searchsorted([start, end - 1], "right") - 1).tolist()
            kind = "exact" if (start, end - start) == (starts[first], sizes[first]) else "contained"
            for item in (item for item in items if item not in self.unchecked):
                evidence = functools.partial(show_tokens, tokens[start:end])
                notes.note((kind, item), range(first, last + 1), evidence)
        return found

    def _scan_labels(self, parts: Parts, found: Found, notes: _Notes) -> None:
        def values(name: str) -> list[Any]:
            return fields.column(parts.rows, name, found.present) or []

        for kind, (name, _) in self._shared_fields.items():
            labels = list(map(fields.labels_in, values(name)))
            found.used |= {name} if any(labels) else set()
            for row, label in ((row, label) for row, own in enumerate(labels) for label in own):
                for item in self._labelled[kind].get(label, ()):
                    notes.note(
                        (kind, item), [row], functools.partial(Excerpt, f"{name} is {label}")
                    )
        if self._tag_field:
            tags = list(filter(None, map(fields.tags_in, values(self._tag_field))))
            found.tags, found.tagged_rows = Counter(itertools.chain(*tags)), len(tags)
            found.used |= {self._tag_field} if tags else set()
