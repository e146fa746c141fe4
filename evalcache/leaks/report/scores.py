"""A run's score on all, clean and leaked items."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from evalcache.errors import InputError
from evalcache.leaks.inputs.draws import items_by_id
from evalcache.leaks.inputs.items import EvalSet, Items
from evalcache.leaks.inputs.results import Columns, Result, read_results
from evalcache.leaks.options import Options
from evalcache.leaks.words import words_of
from evalcache.terminal import plural


class Scores(NamedTuple):
    file: str
    pool: EvalSet
    rows: list[tuple[int, dict[str, float]]]
    unmatched: int

    def split(self, items: Items, leaked: Collection[int]) -> dict[str, Any]:
        by_metric: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for item, metrics in self.rows:
            for name, value in metrics.items():
                by_metric[name].append((item, value))
        return {
            "file": self.file,
            "eval": self.pool.name,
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


def _by_tag(values: list[tuple[int, float]], items: Items, leaked: Collection[int]) -> Any:
    tagged = defaultdict(list)
    for item, value in values if items.tags else ():
        for tag in items.tags[item]:
            tagged[tag].append((item, value))
    return {tag: _means(tagged[tag], leaked) for tag in sorted(tagged)}


def read_scores(items: Items, options: Options, warnings: list[str]) -> list[Scores]:
    matchers = [_Matcher(items, pool) for pool in items.sets] if options.scores else []
    found = []
    named = Columns(options.eval_ids, options.eval_fields, options.eval_labels)
    for path in options.scores:
        files = read_results(path, warnings, named, options.exclude)
        found += [_join(file, scored, matchers) for file, scored in files.items()]
    for scores in (scores for scores in found if scores.unmatched):
        rows = plural(scores.unmatched, "row")
        warnings.append(f"Left out, as they match no eval item: {rows} of {scores.file}.")
    return found


def _join(file: str, scored: list[Result], matchers: list["_Matcher"]) -> Scores:
    joined = []
    for matcher in matchers:
        pairs = [(matcher.match(row), row.metrics) for row in scored]
        rows = [(item, metrics) for item, metrics in pairs if item is not None]
        joined.append(Scores(file, matcher.pool, rows, len(scored) - len(rows)))
    best, *others = sorted(joined, key=lambda scores: scores.unmatched)
    if not best.rows:
        raise InputError(f"No row of {file} has the id or the text of an eval item.")
    if others and others[0].unmatched == best.unmatched:
        raise InputError(f"{file} fits two eval sets alike. Give only the one it scores.")
    return best


def _spelled(text: str) -> str:
    return f" {' '.join(words_of(text))} "


class _Matcher:
    """Where a row has a text, its id or number counts only if the text bears it out."""

    def __init__(self, items: Items, pool: EvalSet) -> None:
        self.pool = pool
        self._by_id = items_by_id(items, pool)
        named = items.naming(pool)
        words = {item: words_of("\n".join(texts)) for item, texts in named.items()}
        self._spelled = {item: set(map(_spelled, texts)) for item, texts in named.items()}
        counts = Counter(word for each in words.values() for word in set(each))
        self._by_rarest_word = defaultdict(list)
        for item, each in words.items():
            self._by_rarest_word[min(each, key=counts.__getitem__, default="")].append(item)

    def match(self, row: Result) -> int | None:
        if not row.texts:
            found = self._by_id.get(row.id, [])
            if found[1:]:
                raise InputError(
                    f"Two rows of {self.pool.name} have the id {row.id!r}. Rename one."
                )
            return found[0] if found else None
        texts = set(map(_spelled, row.texts))
        spelled = "".join(texts)
        candidates = [
            i for word in set(spelled.split()) for i in self._by_rarest_word.get(word, ())
        ]

        def fit(item: int) -> tuple[bool, bool, int, int]:
            is_named = item in self._by_id.get(row.id, ()) or row.id == str(
                item - self.pool.items.start
            )
            return self._spelled[item] <= texts, is_named, sum(map(len, self._spelled[item])), -item

        held = (item for item in candidates if all(p in spelled for p in self._spelled[item]))
        return max(held, key=fit, default=None)
