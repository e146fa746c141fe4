"""Judges one stock cache file: by itself, or against the docs of the user's command."""

import bisect
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from evalcache.adapters.lighteval.evidence import Prompter
from evalcache.legacy import stock
from evalcache.legacy.matching import Match, Matcher
from evalcache.legacy.stock import CacheFile
from evalcache.store.segment import UNPARSED
from evalcache.terminal import plural

EXAMPLES = 3
VERDICTS = ("right", "rebound", "stale", "unprovable")


class Task:
    """All docs of one task. The command selects the first `selected` of them."""

    def __init__(self, prompter: Prompter, docs: Sequence[Any], selected: int | None) -> None:
        self.prompter = prompter
        self.docs = docs
        self.selected = selected
        self.matcher = Matcher(prompter, docs, selected)
        self.by_id: dict[str, list[int]] = defaultdict(list)
        for number, doc in enumerate(docs):
            self.by_id[doc.id].append(number)
        self.shares_ids = len(self.by_id) < len(docs)


@dataclasses.dataclass
class Reading:
    """One entry in each list for each row. A malformed or failed row has no match."""

    ids: list[str | None] = dataclasses.field(default_factory=list)
    defects: list[str | None] = dataclasses.field(default_factory=list)
    matches: list[Match | None] = dataclasses.field(default_factory=list)
    # What a stale row was asked, for the first few.
    stale_prompts: dict[int, str] = dataclasses.field(default_factory=dict)
    dropped: int = 0
    error: str | None = None

    def why_unused(self, row: int) -> str:
        """Why a row was given no doc."""
        match = self.matches[row]
        if match is None:
            return str(self.defects[row])
        return "unprovable" if match.doubt else "surplus" if match.owners else "stale"

    def repeated_ids(self) -> list[str]:
        counts = Counter(row_id for row_id in self.ids if row_id is not None)
        return [row_id for row_id, count in counts.items() if count > 1]


def read(file: CacheFile, task: Task | None) -> Reading:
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
        if task and match == Match() and len(reading.stale_prompts) < EXAMPLES:
            reading.stale_prompts[len(reading.ids)] = task.prompter.prompt_of(row["sample"])
        reading.ids.append(row["sample_id"] if isinstance(row.get("sample_id"), str) else None)
        reading.defects.append(defect)
        reading.matches.append(match)
        reading.dropped += not defect and stock.is_dropped(row["sample"], file.method)


def assign(reading: Reading, task: Task) -> dict[int, int]:
    """A doc for each proved row that can have one to itself, its own id's doc if possible."""
    taken: set[int] = set()
    assigned: dict[int, int] = {}
    proved = [(row, m.owners) for row, m in enumerate(reading.matches) if m and m.owners]
    for row, owners in proved:
        for doc in task.by_id.get(reading.ids[row] or "", ()):
            if doc not in taken and _is_among(doc, owners):
                taken.add(assigned.setdefault(row, doc))
    # One iterator for each set of identical docs, so that many repeats cost linear time.
    free = {id(owners): iter(owners) for _, owners in proved}
    for row, owners in proved:
        if row not in assigned:
            spare = next((doc for doc in free[id(owners)] if doc not in taken), None)
            if spare is not None:
                taken.add(assigned.setdefault(row, spare))
    return assigned


def report(file: CacheFile, reading: Reading, task: Task | None) -> dict[str, Any]:
    findings = []

    def found(kind: str, count: int, detail: str) -> None:
        if count:
            findings.append({"kind": kind, "count": count, "detail": detail})

    defects, repeated = Counter(reading.defects), len(reading.repeated_ids())
    found("unreadable", bool(reading.error), f"The file cannot be read: {reading.error}.")
    found("duplicate_ids", repeated, f"{plural(repeated, 'id')} repeated; stock lighteval crashes.")
    for defect, detail in (("malformed", "malformed"), ("failed", "from failed API calls")):
        found(f"{defect}_rows", defects[defect], f"{plural(defects[defect], 'row')} {detail}.")
    dropped = f"Stock lighteval drops {plural(reading.dropped, 'row')}, and shifts the later ones."
    found("dropped_rows", reading.dropped, dropped)

    verdicts = None
    examples: list[dict[str, Any]] = []
    if task and not reading.error:
        verdicts = dict.fromkeys(VERDICTS, 0)
        wrong, doubts = 0, Counter[str]()
        for row, match in enumerate(reading.matches):
            if match is None:
                continue
            served_to = task.by_id.get(reading.ids[row] or "", [])
            misled = [doc for doc in served_to if not _is_among(doc, match.owners)]
            verdict = _verdict(match, bool(served_to and not misled))
            verdicts[verdict] += 1
            if match.doubt:
                doubts[match.doubt] += 1
            elif misled:
                wrong += 1
                if len(examples) < EXAMPLES:
                    answered = question(task.docs[match.owners[0]]) if match.owners else None
                    stale = {"split": None, "query": reading.stale_prompts.get(row)}
                    asked = question(task.docs[misled[0]])
                    examples.append(
                        {"verdict": verdict, "asked": asked, "answered": answered or stale}
                    )
        found(
            "wrong_answers", wrong, f"{plural(wrong, 'row')} would be served for another question."
        )
        for doubt, count in doubts.items():
            found("unprovable_rows", count, f"{plural(count, 'row')} unprovable: {doubt}.")
    if task and (clashes := _coming_clashes(reading, task)):
        found(
            "colliding_ids",
            clashes,
            f"The next run would store {plural(clashes, 'id')} twice, and crash.",
        )
    return {
        "path": str(file.path),
        "task": file.task,
        "method": file.method,
        "rows": len(reading.ids),
        "verdicts": verdicts,
        "findings": findings,
        "examples": examples,
    }


def question(doc: Any) -> dict[str, Any]:
    return {"split": getattr(doc.id, "split_name", None), "query": doc.query}


def _verdict(match: Match, serves_its_own: bool) -> str:
    if match.doubt:
        return "unprovable"
    if not match.owners:
        return "stale"
    return "right" if serves_its_own else "rebound"


def _coming_clashes(reading: Reading, task: Task) -> int:
    stored = set(reading.ids)
    missing = Counter(doc.id for doc in task.docs[: task.selected] if doc.id not in stored)
    return sum(count > 1 for count in missing.values())


def _is_among(doc: int, owners: Sequence[int]) -> bool:
    at = bisect.bisect_left(owners, doc)
    return at < len(owners) and owners[at] == doc
