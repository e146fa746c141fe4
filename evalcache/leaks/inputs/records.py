"""The questions in what a harness logged, and in the records that `evalcache export` gives."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

from evalcache.leaks.inputs import fields, prompts
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.layout import Item

_COLUMNS = {"task", "method", "sample_id", "query", "choices", "params"}


def are_records(rows: list[Row]) -> bool:
    return fields.names_in(rows) >= _COLUMNS


def as_records(rows: list[Row]) -> list[Row]:
    """lighteval's details hold a doc, and a doc holds a prompt as a record does."""
    if not (fields.names_in(rows) >= {"doc", "metric"} and _have_docs(rows)):
        return rows
    return [
        {
            "task": doc.get("task_name"),
            "method": " ".join(map(str, doc.get("sampling_methods") or ())).lower(),
            "sample_id": doc.get("id"),
            "query": doc.get("query"),
            "choices": doc.get("choices"),
            "params": {"instruction": doc.get("instruction")},
        }
        for doc in (row["doc"] for row in rows)
    ]


def logged_docs(rows: list[Row]) -> list[Row] | None:
    """lm-eval's samples hold each item as it is in its data set, once for each filter."""
    if not (fields.names_in(rows) >= {"doc", "doc_id", "arguments"} and _have_docs(rows)):
        return None
    docs = ({"id": row.get("doc_id")} | row["doc"] for row in rows)
    return list({repr(doc): doc for doc in docs}.values())


def _have_docs(rows: list[Row]) -> bool:
    return all(isinstance(row.get("doc"), dict) for row in rows)


def asked_in(records: Iterable[Row]) -> list[tuple[Row, Item]]:
    """Each question once, with its first record, however many options, draws or models it had."""
    tasks: dict[tuple[str, str], list[tuple[Row, str]]] = defaultdict(list)
    for record in records:
        # A grader has its own template, in the task that it grades.
        tasks[str(record.get("task")), str(record.get("model_id"))].append(
            (record, _prompt(record))
        )
    found: dict[tuple[str, ...], tuple[Row, Item]] = {}
    for (task, _), members in tasks.items():
        distinct = list(dict.fromkeys(prompt for _, prompt in members))
        items = dict(zip(distinct, prompts.taken_apart(distinct), strict=True))
        for record, prompt in members:
            item, choices = items[prompt], fields.texts_in(fields.decoded(record.get("choices")))
            if not prompt.strip():  # The likelihood of a whole text was asked for.
                item, choices = Item(choices), []
            # lm-eval asks for each option apart. A list is one item's, and sets it apart.
            key = (task, *item.posed, *(choices if choices[1:] else ()))
            first, known = found.get(key) or (record | {"id": record.get("sample_id")}, item)
            found[key] = first, _with_choices(known, choices, "log" in str(record.get("method")))
    return list(found.values())


def _with_choices(item: Item, choices: list[str], are_options: bool) -> Item:
    """Where a text is generated, they are right answers. A letter only names an option."""
    new = [text for text in map(str.strip, choices) if text[1:] or text.isdigit()]
    if are_options:
        return dataclasses.replace(item, options=list(dict.fromkeys([*item.options, *new])))
    return dataclasses.replace(item, answers=list(dict.fromkeys([*item.answers, *new])))


def _prompt(record: Row) -> str:
    """What the user said last. The message that lacks its content is the record's query."""
    params = fields.decoded(record.get("params"))
    params = params if isinstance(params, dict) else {}
    query = record.get("query")
    if "url path" in params:  # An HTTP call's query is the user's last message already.
        params = {}
    messages = [{"content": query} | m for m in params.get("messages") or () if fields.role(m)]
    said = fields.user_turns(messages) or fields.user_turns(fields.parsed(query)) or [query]
    last = said[-1].get("content", said[-1]) if isinstance(said[-1], dict) else said[-1]
    instruction = params.get("instruction")
    text = "\n".join(fields.texts_in(last))
    return text.removeprefix(instruction) if isinstance(instruction, str) else text
