"""A run's score on all, clean and leaked items."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from evalcache.engine.report import plural
from evalcache.errors import InputError
from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.blocks import read_rows
from evalcache.leaks.inputs.draws import items_by_id
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.items import EvalSet, Items
from evalcache.leaks.inputs.sources import Source, find_sources
from evalcache.leaks.options import Options
from evalcache.leaks.words import words_of

_ID_FIELDS = ("id", "eval_id", "doc_id", "sample_id")
_NOT_METRICS = {
    "",
    "row",
    "index",
    "idx",
    "epoch",
    "seed",
    "unnamed:_0",
    *_ID_FIELDS,
    *fields.ANSWERS,
}
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class _Scored(NamedTuple):
    # A harness gives the row's number and texts. A table gives its id, its text or both.
    id: str
    texts: list[str]
    metrics: dict[str, float]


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
    for path in options.scores:
        if not (sources := find_sources(path, warnings)):
            raise InputError(f"{path} holds no file of scores.")
        found += [_join(source, matchers, options) for source in sources]
    for scores in (scores for scores in found if scores.unmatched):
        rows = plural(scores.unmatched, "row")
        warnings.append(f"Left out, as they match no eval item: {rows} of {scores.file}.")
    return found


def _join(source: Source, matchers: list["_Matcher"], options: Options) -> Scores:
    scored = [row for row in _read(source, options) if row.metrics]
    if not scored:
        raise InputError(f"{source.path} has no rows with a score. Give each a column of numbers.")
    joined = []
    for matcher in matchers:
        pairs = [(matcher.match(row), row.metrics) for row in scored]
        rows = [(item, metrics) for item, metrics in pairs if item is not None]
        joined.append(Scores(source.path, matcher.pool, rows, len(scored) - len(rows)))
    best, *others = sorted(joined, key=lambda scores: scores.unmatched)
    if not best.rows:
        raise InputError(f"No row of {source.path} has the id or the text of an eval item.")
    if others and others[0].unmatched == best.unmatched:
        raise InputError(f"{source.path} fits two eval sets alike. Give only the one it scores.")
    return best


def _read(source: Source, options: Options) -> Iterator[_Scored]:
    names = [*filter(None, [options.id_field]), *_ID_FIELDS]
    rows = read_rows(source, [*names, "score"])
    present = fields.names_in(rows)
    if present >= {"doc", "doc_id", "metrics"}:
        several = len({row.get("filter") for row in rows}) > 1
        for row in rows:
            suffix = f",{row.get('filter')}" if several else ""
            values = {f"{name}{suffix}": row.get(name) for name in row["metrics"]}
            yield _Scored(fields.label(row["doc_id"]), _texts(row["doc"]), _numbers(values))
    elif present >= {"doc", "metric"}:
        for row in rows:
            asked = {name: row["doc"].get(name) for name in ("query", "original_query")}
            yield _Scored(
                fields.label(row["doc"].get("id")), _texts(asked), _numbers(row["metric"])
            )
    else:
        yield from _read_table(source, rows, names, options)


def _read_table(
    source: Source, rows: list[Row], names: list[str], options: Options
) -> Iterator[_Scored]:
    present = fields.names_in(rows)
    ids = next(filter(None, (fields.column(rows, name, present) for name in names)), None)
    questions = (fields.column(rows, n, present) for n in options.eval_fields or fields.QUESTIONS)
    texts = next(filter(None, questions), None)
    if rows and not (ids or texts):
        raise InputError(f"{source.path} does not say which item each row scores. Add an `id`.")
    skipped = _NOT_METRICS | set(map(fields.plain_name, options.label_fields))
    metrics = []
    for name in sorted(name for name in present if fields.plain_name(name) not in skipped):
        cells = [row[name] for row in rows if fields.label(row.get(name))]
        odd = [cell for cell in cells if _number(cell) is None]
        if odd and 2 * len(odd) < len(cells):
            raise InputError(
                f"{source.path} has {odd[0]!r} in {name!r}. Make it a plain number, or empty."
            )
        metrics += [] if odd else [name]
    for n, row in enumerate(rows):
        values = _numbers({fields.plain_name(name): row.get(name) for name in metrics})
        yield _Scored(
            fields.label(ids and ids[n]), fields.question_in(texts[n]) if texts else [], values
        )


def _texts(doc: Any) -> list[str]:
    values = doc.values() if isinstance(doc, dict) else ()
    return [text for value in values for text in fields.question_in(value)]


def _numbers(values: Any) -> dict[str, float]:
    numbers = {name: _number(value) for name, value in dict(values or {}).items()}
    return {name: number for name, number in numbers.items() if number is not None}


def _number(value: Any) -> float | None:
    text = str(value).strip().lower()
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):  # Thousands, or a decimal comma.
        return None
    try:
        number = float(text.removesuffix("%").replace(",", ".")) / (100 if "%" in text else 1)
    except ValueError:
        return _TRUTHS.get(text)
    return number if math.isfinite(number) else None


def _spelled(text: str) -> str:
    return f" {' '.join(words_of(text))} "


class _Matcher:
    """Where a row has a text, its id or number counts only if the text bears it out."""

    def __init__(self, items: Items, pool: EvalSet) -> None:
        self.pool = pool
        self._by_id = items_by_id(items, pool)
        words = {item: words_of(items.texts[item]) for item in pool.items if items.texts}
        self._spelled = {item: set(map(_spelled, items.pieces[item])) for item in words}
        counts = Counter(word for each in words.values() for word in set(each))
        self._by_rarest_word = defaultdict(list)
        for item, each in words.items():
            self._by_rarest_word[min(each, key=counts.__getitem__, default="")].append(item)

    def match(self, row: _Scored) -> int | None:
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
