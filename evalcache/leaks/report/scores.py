"""`--scores`: gives a run's mean score on all items, on clean items and on leaked items."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from evalcache.errors import InputError
from evalcache.leaks.inputs.draws import items_by_id
from evalcache.leaks.inputs.eval_sets import EvalItems, EvalSet
from evalcache.leaks.inputs.results import NamedColumns, Result, read_sample_scores
from evalcache.leaks.options import Options
from evalcache.leaks.text.words import split_words
from evalcache.terminal import plural


class Scores(NamedTuple):
    """The per-sample scores of one file, matched to the items of one eval set."""

    file: str
    eval_set: EvalSet
    # Each entry is an item's number and its score for each metric.
    rows: list[tuple[int, dict[str, float]]]
    unmatched: int

    def split(self, items: EvalItems, leaked: Collection[int]) -> dict[str, Any]:
        """Return this file's entry in the report's `scores`."""
        by_metric: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for item, metrics in self.rows:
            for name, value in metrics.items():
                by_metric[name].append((item, value))
        return {
            "file": self.file,
            "eval": self.eval_set.name,
            "rows": len(self.rows),
            "unmatched": self.unmatched,
            "metrics": {
                name: _means(values, leaked) | {"by_tag": _by_tag(values, items, leaked)}
                for name, values in by_metric.items()
            },
        }


def _means(values: list[tuple[int, float]], leaked: Collection[int]) -> dict[str, Any]:
    groups = {
        "all": [value for _, value in values],
        "clean": [value for item, value in values if item not in leaked],
        "leaked": [value for item, value in values if item in leaked],
    }
    return {
        name: {"score": math.fsum(group) / len(group) if group else None, "rows": len(group)}
        for name, group in groups.items()
    }


def _by_tag(values: list[tuple[int, float]], items: EvalItems, leaked: Collection[int]) -> Any:
    if not items.tags:
        return {}
    tagged = defaultdict(list)
    for item, value in values:
        for tag in items.tags[item]:
            tagged[tag].append((item, value))
    return {tag: _means(tagged[tag], leaked) for tag in sorted(tagged)}


def read_scores(items: EvalItems, options: Options, warnings: list[str]) -> list[Scores]:
    """Read the files after `--scores`, and match each to the eval set that it scores."""
    if not options.scores:
        return []
    finders = [_ItemFinder(items, eval_set) for eval_set in items.sets]
    found = []
    named = NamedColumns(options.eval_ids, options.eval_fields, options.eval_labels)
    for path in options.scores:
        files = read_sample_scores(path, warnings, named, options.exclude)
        found += [_match_to_set(file, scored, finders) for file, scored in files.items()]
    for scores in found:
        if scores.unmatched:
            rows = plural(scores.unmatched, "row")
            warnings.append(f"Left out, as they match no eval item: {rows} of {scores.file}.")
    return found


def _match_to_set(file: str, scored: list[Result], finders: list["_ItemFinder"]) -> Scores:
    """Match a file's rows to each eval set, and return the one that fits best."""
    joined = []
    for finder in finders:
        pairs = [(finder.match(row), row.metrics) for row in scored]
        rows = [(item, metrics) for item, metrics in pairs if item is not None]
        joined.append(Scores(file, finder.eval_set, rows, len(scored) - len(rows)))
    best, *others = sorted(joined, key=lambda scores: scores.unmatched)
    if not best.rows:
        raise InputError(f"No row of {file} has the id or the text of an eval item.")
    if others and others[0].unmatched == best.unmatched:
        raise InputError(f"{file} fits two eval sets alike. Give only the one it scores.")
    return best


def _normalised(text: str) -> str:
    """Return a text's words with a space around each, so that `in` matches only whole words."""
    return f" {' '.join(split_words(text))} "


class _ItemFinder:
    """Finds the item of an eval set that a scored row is about."""

    def __init__(self, items: EvalItems, eval_set: EvalSet) -> None:
        self.eval_set = eval_set
        self._by_id = items_by_id(items, eval_set)
        named = items.identifying_texts(eval_set)
        words = {item: split_words("\n".join(texts)) for item, texts in named.items()}
        self._texts = {item: set(map(_normalised, texts)) for item, texts in named.items()}
        counts = Counter(word for each in words.values() for word in set(each))
        self._by_rarest_word = defaultdict(list)
        for item, each in words.items():
            self._by_rarest_word[min(each, key=counts.__getitem__, default="")].append(item)

    def match(self, row: Result) -> int | None:
        """Return the row's item, or None. A row with text goes by that, and its id breaks ties."""
        if not row.texts:
            found = self._by_id.get(row.id, [])
            if len(found) > 1:
                raise InputError(
                    f"Two rows of {self.eval_set.name} have the id {row.id!r}. Rename one."
                )
            return found[0] if found else None
        texts = set(map(_normalised, row.texts))
        row_text = "".join(texts)
        candidates = [
            i for word in set(row_text.split()) for i in self._by_rarest_word.get(word, ())
        ]

        def fit(item: int) -> tuple[bool, bool, int, int]:
            row_number = item - self.eval_set.items.start
            is_named = item in self._by_id.get(row.id, ()) or row.id == str(row_number)
            return self._texts[item] <= texts, is_named, sum(map(len, self._texts[item])), -item

        contained = (item for item in candidates if all(p in row_text for p in self._texts[item]))
        return max(contained, key=fit, default=None)
