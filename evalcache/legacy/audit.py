"""Checks one file of lighteval's own ("stock") cache, alone or against the command's docs.

`read` examines each row, and `report` turns that into findings. A doc is named by its index in
`Task.docs`, and a row by its index in the file.
"""

import bisect
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from evalcache.adapters.lighteval.evidence import PromptBuilder
from evalcache.legacy import stock
from evalcache.legacy.matching import Match, Matcher
from evalcache.legacy.stock import CacheFile
from evalcache.store.segment import UNPARSED
from evalcache.terminal import plural

# How many wrong answers a report shows for each file.
EXAMPLES = 3
VERDICTS = ("right", "rebound", "stale", "unprovable")


@dataclasses.dataclass(frozen=True)
class Finding:
    """One kind of trouble in a file, how often it occurs, and a sentence about it."""

    kind: str
    count: int
    detail: str


class Task:
    """All the docs of one task, of which the user's command evaluates the first `selected`."""

    def __init__(self, prompter: PromptBuilder, docs: Sequence[Any], selected: int | None) -> None:
        self.prompter = prompter
        self.docs = docs
        self.selected = selected
        self.matcher = Matcher(prompter, docs, selected)
        # A doc's id is its row number, which starts again in each split.
        self.by_id: dict[str, list[int]] = defaultdict(list)
        for number, doc in enumerate(docs):
            self.by_id[doc.id].append(number)
        self.shares_ids = len(self.by_id) < len(docs)


@dataclasses.dataclass
class Reading:
    """What was found in one file. Each list has an item for each row.

    A row has no match if it is malformed or failed, or if there are no docs to compare it with.
    """

    ids: list[str | None] = dataclasses.field(default_factory=list)
    defects: list[str | None] = dataclasses.field(default_factory=list)
    matches: list[Match | None] = dataclasses.field(default_factory=list)
    # The prompts of the first few stale rows, by row.
    stale_prompts: dict[int, str] = dataclasses.field(default_factory=dict)
    # How many rows stock lighteval would leave out.
    dropped: int = 0
    # Why the file cannot be read, if it cannot.
    error: str | None = None

    def why_unused(self, row: int) -> str:
        """Return why `assign_docs` gave this row no doc."""
        match = self.matches[row]
        if match is None:
            return str(self.defects[row])
        if match.why_unprovable:
            return "unprovable"
        return "surplus" if match.docs else "stale"

    def repeated_ids(self) -> list[str]:
        """Return the ids that several rows have. Stock lighteval crashes on these."""
        counts = Counter(row_id for row_id in self.ids if row_id is not None)
        return [row_id for row_id, count in counts.items() if count > 1]


def read(file: CacheFile, task: Task | None) -> Reading:
    """Examine each row of a file, and match it to the docs of `task`, if that is given."""
    reading = Reading()
    rows = stock.read_rows(file.path)
    while True:
        try:
            row = next(rows)
        except StopIteration:
            return reading
        except UNPARSED as error:
            return Reading(error=getattr(error, "strerror", None) or "cut short, or not parquet")
        defect = stock.defect(row)
        match = task.matcher.match(row["sample"], file.method) if task and not defect else None
        if task and match and match.is_stale and len(reading.stale_prompts) < EXAMPLES:
            reading.stale_prompts[len(reading.ids)] = task.prompter.prompt_of(row["sample"])
        reading.ids.append(row["sample_id"] if isinstance(row.get("sample_id"), str) else None)
        reading.defects.append(defect)
        reading.matches.append(match)
        if not defect and stock.is_dropped(row["sample"], file.method):
            reading.dropped += 1


def assign_docs(reading: Reading, task: Task) -> dict[int, int]:
    """Pair the proved rows with the docs that they answer, one to one. Return the doc by row.

    Of several identical docs, a row gets the one with its own id if it can.
    """
    taken: set[int] = set()
    assigned: dict[int, int] = {}
    proved = [(row, m.docs) for row, m in enumerate(reading.matches) if m and m.docs]
    for row, docs in proved:
        for doc in task.by_id.get(reading.ids[row] or "", ()):
            if doc not in taken and _is_among(doc, docs):
                taken.add(assigned.setdefault(row, doc))
    # One iterator for each set of identical docs, so that many repeats cost linear time.
    free = {id(docs): iter(docs) for _, docs in proved}
    for row, docs in proved:
        if row not in assigned:
            spare = next((doc for doc in free[id(docs)] if doc not in taken), None)
            if spare is not None:
                taken.add(assigned.setdefault(row, spare))
    return assigned


def report(file: CacheFile, reading: Reading, task: Task | None) -> dict[str, Any]:
    """Return a file's entry in the audit. Its rows get verdicts only if `task` is given."""
    findings = _findings_without_docs(reading)
    verdicts, examples = None, []
    if task and not reading.error:
        judged = _judge_rows(reading, task)
        verdicts, examples = judged.verdicts, judged.examples
        detail = f"{plural(judged.wrong, 'row')} would be served for another question."
        findings.append(Finding("wrong_answers", judged.wrong, detail))
        for reason, count in judged.unprovable.items():
            detail = f"{plural(count, 'row')} unprovable: {reason}."
            findings.append(Finding("unprovable_rows", count, detail))
    if task:
        collisions = _coming_collisions(reading, task)
        detail = f"The next run would store {plural(collisions, 'id')} twice, and crash."
        findings.append(Finding("colliding_ids", collisions, detail))
    return {
        "path": str(file.path),
        "task": file.task,
        "method": file.method,
        "rows": len(reading.ids),
        "verdicts": verdicts,
        "findings": as_json(findings),
        "examples": examples,
    }


def as_json(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    """Return findings in their JSON form, without those whose count is zero."""
    return [dataclasses.asdict(finding) for finding in findings if finding.count]


def _findings_without_docs(reading: Reading) -> list[Finding]:
    if reading.error:
        return [Finding("unreadable", 1, f"The file cannot be read: {reading.error}.")]
    repeated, dropped = len(reading.repeated_ids()), reading.dropped
    malformed, failed = reading.defects.count("malformed"), reading.defects.count("failed")
    return [
        Finding(
            "duplicate_ids",
            repeated,
            f"{plural(repeated, 'id')} repeated; stock lighteval crashes.",
        ),
        Finding("malformed_rows", malformed, f"{plural(malformed, 'row')} malformed."),
        Finding("failed_rows", failed, f"{plural(failed, 'row')} from failed API calls."),
        Finding(
            "dropped_rows",
            dropped,
            f"Stock lighteval drops {plural(dropped, 'row')}, and shifts the later ones.",
        ),
    ]


@dataclasses.dataclass
class _JudgedRows:
    # How many rows got each verdict.
    verdicts: dict[str, int]
    # How many rows would be served for another question, and the first few of them.
    wrong: int = 0
    examples: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # How many rows are unprovable, by reason.
    unprovable: Counter[str] = dataclasses.field(default_factory=Counter)


def _judge_rows(reading: Reading, task: Task) -> _JudgedRows:
    """Compare the docs that each row answers with those that stock lighteval serves it for."""
    judged = _JudgedRows(dict.fromkeys(VERDICTS, 0))
    for row, match in enumerate(reading.matches):
        if match is None:
            continue
        served_for = task.by_id.get(reading.ids[row] or "", [])
        wrongly_served = [doc for doc in served_for if not _is_among(doc, match.docs)]
        verdict = _verdict(match, is_served_rightly=bool(served_for and not wrongly_served))
        judged.verdicts[verdict] += 1
        if match.why_unprovable:
            judged.unprovable[match.why_unprovable] += 1
        elif wrongly_served:
            judged.wrong += 1
            if len(judged.examples) < EXAMPLES:
                asked = _question(task.docs[wrongly_served[0]])
                if match.docs:
                    answered = _question(task.docs[match.docs[0]])
                else:
                    answered = {"split": None, "query": reading.stale_prompts.get(row)}
                judged.examples.append({"verdict": verdict, "asked": asked, "answered": answered})
    return judged


def _question(doc: Any) -> dict[str, Any]:
    return {"split": getattr(doc.id, "split_name", None), "query": doc.query}


def _verdict(match: Match, *, is_served_rightly: bool) -> str:
    if match.why_unprovable:
        return "unprovable"
    if not match.docs:
        return "stale"
    return "right" if is_served_rightly else "rebound"


def _coming_collisions(reading: Reading, task: Task) -> int:
    """Count the ids that several selected docs share, and that the file does not hold yet."""
    stored = set(reading.ids)
    missing = Counter(doc.id for doc in task.docs[: task.selected] if doc.id not in stored)
    return sum(count > 1 for count in missing.values())


def _is_among(doc: int, docs: Sequence[int]) -> bool:
    """Search sorted docs by bisection, since a task may repeat one question many times."""
    at = bisect.bisect_left(docs, doc)
    return at < len(docs) and docs[at] == doc
