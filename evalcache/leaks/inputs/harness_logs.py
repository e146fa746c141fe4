"""Recovers eval items from a harness's log, or from evalcache's records.

A *record* is one request to a model, as `evalcache export` writes it.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

from evalcache.leaks.inputs import fields, prompts
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.item import Item

_COLUMNS = {"task", "method", "sample_id", "query", "choices", "params"}


def are_records(rows: list[Row]) -> bool:
    """Return whether these rows have the columns of records."""
    return fields.names_in(rows) >= _COLUMNS


def lighteval_as_records(rows: list[Row]) -> list[Row]:
    """Turn lighteval's details into records. Return any other rows as they are."""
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


def lm_eval_docs(rows: list[Row]) -> list[Row] | None:
    """Return the data set's rows from lm-eval's samples, or None for any other rows.

    lm-eval logs each doc once for each filter, so repeats are dropped.
    """
    if not (fields.names_in(rows) >= {"doc", "doc_id", "arguments"} and _have_docs(rows)):
        return None
    docs = ({"id": row.get("doc_id")} | row["doc"] for row in rows)
    return list({repr(doc): doc for doc in docs}.values())


def _have_docs(rows: list[Row]) -> bool:
    return all(isinstance(row.get("doc"), dict) for row in rows)


def items_in_records(records: Iterable[Row]) -> list[tuple[Row, Item]]:
    """Return each question once, with its first record, whatever its options, draws or models."""
    tasks: dict[tuple[str, str], list[tuple[Row, str]]] = defaultdict(list)
    for record in records:
        # A grader model has a template of its own, in the task that it grades.
        task_and_model = str(record.get("task")), str(record.get("model_id"))
        tasks[task_and_model].append((record, _prompt(record)))
    found: dict[tuple[str, ...], tuple[Row, Item]] = {}
    for (task, _), members in tasks.items():
        distinct = list(dict.fromkeys(prompt for _, prompt in members))
        items = dict(zip(distinct, prompts.split_prompts(distinct), strict=True))
        for record, prompt in members:
            item, choices = items[prompt], fields.texts_in(fields.parse_json(record.get("choices")))
            if not prompt.strip():  # The likelihood of a whole text was asked for.
                item, choices = Item(choices), []
            # lm-eval makes a request for each option, and those are merged. A request that lists
            # several options has them all, so they tell its item from others with that prompt.
            key = (task, *item.prompt)
            if len(choices) > 1:
                key += tuple(choices)
            first, known = found.get(key) or (record | {"id": record.get("sample_id")}, item)
            is_loglikelihood = "log" in str(record.get("method"))
            found[key] = first, _with_choices(known, choices, are_options=is_loglikelihood)
    return list(found.values())


def _with_choices(item: Item, choices: list[str], are_options: bool) -> Item:
    """Add a request's choices to its item: as options, or for a generation as right answers.

    A single letter is left out, as it only names an option.
    """
    new = [text for text in map(str.strip, choices) if len(text) > 1 or text.isdigit()]
    if are_options:
        return dataclasses.replace(item, options=list(dict.fromkeys([*item.options, *new])))
    return dataclasses.replace(item, answers=list(dict.fromkeys([*item.answers, *new])))


def _prompt(record: Row) -> str:
    """Return what the user said last. A message without content stands for the record's query."""
    params = fields.parse_json(record.get("params"))
    params = params if isinstance(params, dict) else {}
    query = record.get("query")
    if "url path" in params:  # An HTTP call's query is the user's last message already.
        params = {}
    messages = [{"content": query} | m for m in params.get("messages") or () if fields.role(m)]
    turns = fields.user_turns(messages) or fields.user_turns(fields.parse_nested(query)) or [query]
    last = turns[-1].get("content", turns[-1]) if isinstance(turns[-1], dict) else turns[-1]
    instruction = params.get("instruction")
    text = "\n".join(fields.texts_in(last))
    return text.removeprefix(instruction) if isinstance(instruction, str) else text
