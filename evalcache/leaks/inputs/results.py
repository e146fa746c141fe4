"""Reads per-sample scores: lighteval's details, lm-eval's samples, Inspect's logs or a table."""

import itertools
import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalcache.errors import InputError
from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.blocks import is_one_json_value, read_json_value, read_rows
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.sources import Source, list_files
from evalcache.terminal import plural

if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile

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
_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_INSPECT_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_NUMERIC = re.compile(r"[-+]?\d[\d.,' \u00a0\u202f]*%?")


class Result(NamedTuple):
    """One scored sample: which row of the data set it was, and its value for each metric."""

    # A harness gives the row's id and texts. A table gives its id, its text or both.
    id: str
    texts: list[str]
    metrics: dict[str, float]
    # The whole row of the data set as JSON, where a harness logs it.
    doc: str = ""
    # What the harness asked the model for this row: each prompt, or the last message of each chat.
    prompts: Sequence[str] = ()


class NamedColumns(NamedTuple):
    """The fields of a table that the user has named."""

    ids: Sequence[str] = ()
    texts: Sequence[str] = ()
    labels: Sequence[str] = ()


def read_sample_scores(
    path: str, warnings: list[str], named: NamedColumns | None = None, exclude: Sequence[str] = ()
) -> dict[str, list[Result]]:
    """Return the scored samples in each file behind a path. A repeated sample is listed each time.

    A harness's summary of a run, which lies beside its samples, is skipped.
    """
    found = {}
    for source in list_files(path, warnings, exclude, formats={".eval": "inspect"}).sources:
        if (results := _read(source, named or NamedColumns(), warnings)) is None:
            continue
        if not (scored := [result for result in results if result.metrics]):
            raise InputError(
                f"{source.path} has no rows with a score. Give each a column of numbers."
            )
        if unscored := len(results) - len(scored):
            warnings.append(
                f"Left out, for lack of a score: {plural(unscored, 'row')} of {source.path}."
            )
        found[source.path] = scored
    if not found:
        raise InputError(f"{path} holds no scores of single samples. Let the harness log those.")
    return found


def _read(source: Source, named: NamedColumns, warnings: list[str]) -> list[Result] | None:
    """Detect a file's format and read its samples. Return None for a harness's summary."""
    if source.format == "inspect":
        return list(map(_from_inspect, _zipped_samples(source)))
    value = read_json_value(source)[0] if is_one_json_value(source) else None
    if isinstance(value, dict) and value.keys() >= {"eval", "status"}:
        return list(map(_from_inspect, value.get("samples") or ()))
    if isinstance(value, dict) and value.keys() >= {"results", "versions"}:
        return None
    rows = read_rows(source, [*named.ids, *_ID_FIELDS, "score"])
    present = fields.names_in(rows)
    if present >= {"doc", "doc_id", "metrics"}:
        has_filters = len({row.get("filter") for row in rows}) > 1
        return [_from_lm_eval(row, has_filters) for row in rows]
    if present >= {"doc", "metric"}:
        return list(map(_from_lighteval, rows))
    return list(_from_table(source.path, rows, named, warnings))


def _from_lm_eval(row: Row, has_filters: bool) -> Result:
    suffix = f",{row.get('filter')}" if has_filters else ""
    values = {f"{name}{suffix}": row.get(name) for name in row["metrics"]}
    doc = json.dumps(row["doc"], ensure_ascii=False, sort_keys=True, default=str)
    prompts = list(dict.fromkeys(_lm_eval_prompts(row.get("arguments"))))
    return Result(fields.label(row["doc_id"]), _texts(row["doc"]), _numbers(values), doc, prompts)


def _lm_eval_prompts(arguments: Any) -> Iterator[str]:
    """Yield each request's prompt. lm-eval's command logs them in dicts, and its API in lists."""
    for request in filter(None, map(_members, _members(arguments))):
        context, *rest = request
        if isinstance(context, list):  # A chat is logged as a list that holds its JSON.
            turns = fields.messages_in(list(map(fields.parse_nested, context)))
            context = turns[-1].get("content") if turns else None
        # A text that is scored with no context is known by that text.
        if isinstance(prompt := context or next(iter(rest), None), str):
            yield prompt


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _from_lighteval(row: Row) -> Result:
    asked = {name: row["doc"].get(name) for name in ("query", "original_query")}
    prompts = [asked["query"]] if isinstance(asked["query"], str) else []
    return Result(
        fields.label(row["doc"].get("id")), _texts(asked), _numbers(row["metric"]), prompts=prompts
    )


def _zipped_samples(source: Source) -> Iterator[Row]:
    with source.open() as (file, _):
        try:
            with zipfile.ZipFile(file) as log:
                for name in dict.fromkeys(log.namelist()):
                    if re.fullmatch(r"samples/.+\.json", name):
                        yield json.loads(log.read(name))
        except (zipfile.BadZipFile, ValueError) as error:
            raise InputError(f"{source.path} is not a whole Inspect log: {error}.") from error


def _from_inspect(sample: Row) -> Result:
    values: dict[str, Any] = {}
    for scorer, score in (sample.get("scores") or {}).items():
        value = score.get("value")
        if isinstance(value, dict) and value:
            values |= {f"{scorer}.{name}": each for name, each in value.items()}
        else:
            values[scorer] = value
    grades = {name: _INSPECT_GRADES.get(str(value), value) for name, value in values.items()}
    asked = {name: sample.get(name) for name in ("input", "choices")}
    prompts = _inspect_prompts(sample.get("messages") or [])
    return Result(fields.label(sample.get("id")), _texts(asked), _numbers(grades), prompts=prompts)


def _inspect_prompts(messages: list[Row]) -> list[str]:
    """Return the text of each message that the model answered, and not of few-shot examples."""
    contents = [
        asked["content"]
        for asked, answer in itertools.pairwise(messages)
        if answer.get("role") == "assistant" and answer.get("source") != "input"
    ]
    return [
        content
        if isinstance(content, str)
        else "\n".join(part["text"] for part in content if part.get("type") == "text")
        for content in contents
    ]


def _from_table(
    path: str, rows: list[Row], named: NamedColumns, warnings: list[str]
) -> Iterator[Result]:
    present = fields.names_in(rows)

    ids = fields.first_column(rows, [*named.ids, *_ID_FIELDS], present)
    texts = fields.first_column(rows, named.texts or fields.QUESTIONS, present)
    if rows and not (ids or texts):
        raise InputError(f"{path} does not say which item each row scores. Add an `id`.")
    skipped = _NOT_METRICS | set(map(fields.plain_name, [*named.labels, *fields.QUESTIONS]))
    names = sorted(name for name in present if fields.plain_name(name) not in skipped)
    metrics = [name for name in names if _is_metric(path, name, rows, warnings)]
    for n, row in enumerate(rows):
        values = _numbers({fields.plain_name(name): row.get(name) for name in metrics})
        yield Result(
            fields.label(ids and ids[n]), fields.question_in(texts[n]) if texts else [], values
        )


def _is_metric(path: str, name: str, rows: list[Row], warnings: list[str]) -> bool:
    """Return whether a column is all numbers. One with only some gives an error or a warning."""
    cells = list(filter(None, (fields.label(row.get(name)) for row in rows)))
    unparsed = [cell for cell in cells if _parse_number(cell) is None]
    words = [cell for cell in unparsed if not _NUMERIC.fullmatch(cell)]
    if unparsed and 2 * len(words) < len(cells):
        raise InputError(
            f"{path} has {unparsed[0]!r} in {name!r}. Make it a plain number such as 1200 or 1.2, "
            "or leave it empty."
        )
    if 0 < len(words) < len(cells):
        warnings.append(f"Not taken for a score, as it has {words[0][:40]!r}: {name!r} in {path}.")
    return not unparsed


def _texts(doc: Any) -> list[str]:
    values = doc.values() if isinstance(doc, dict) else ()
    return [text for value in values for text in fields.question_in(value)]


def _numbers(values: Any) -> dict[str, float]:
    numbers = {name: _parse_number(value) for name, value in dict(values or {}).items()}
    return {name: number for name, number in numbers.items() if number is not None}


def _parse_number(value: Any) -> float | None:
    """Parse a score. Return None if it is no number, or if it is ambiguous like `1,200`."""
    text = str(value).strip().lower()
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        return None
    try:
        number = float(text.removesuffix("%").replace(",", ".")) / (100 if "%" in text else 1)
    except ValueError:
        return _BOOLEANS.get(text)
    return number if math.isfinite(number) else None
