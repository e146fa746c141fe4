"""Decides which findings block, which makes the command exit 1, and sums them up in a line."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from evalcache.leaks.inputs.draws import Draw
from evalcache.leaks.inputs.eval_sets import EvalItems, EvalSet
from evalcache.leaks.matching.corpus import CorpusResult
from evalcache.leaks.matching.scan_result import Leak
from evalcache.leaks.options import Options
from evalcache.leaks.report import findings
from evalcache.terminal import plural


class Verdict:
    """Collects the report's `findings` and `draws`, and marks each finding as blocking or not."""

    def __init__(
        self,
        items: EvalItems,
        options: Options,
        corpus_result: CorpusResult,
        leaks: dict[int, dict[str, Leak]],
    ) -> None:
        self._items = items
        self._options = options
        self._tally = corpus_result
        self._leaks = leaks
        self._blocking = options.blocking
        self.findings: list[findings.Finding] = []
        self.draws: list[dict[str, Any]] = []

    def add(self, found: Iterator[findings.Finding], gated: Collection[int] | None = None) -> None:
        """Add findings. With `gated`, only a finding about one of those eval rows may block."""
        for finding in found:
            may_block = gated is None or finding.get("eval_row") in gated
            is_blocking = may_block and finding["kind"] in self._blocking
            self.findings.append(finding | {"blocking": is_blocking})

    def add_eval_set(
        self, eval_set: EvalSet, draws: list[Draw], originals: list[int]
    ) -> dict[str, Any]:
        """Add the findings about one eval set, and return its entry in the report's `evals`.

        Leaks block only where they exceed `--max-overlap`. A draw is a subset that will be scored,
        so if there are draws, they decide that in place of the whole set.
        """
        start, limit = eval_set.items.start, self._options.max_overlap
        whole = self._measure(
            eval_set.items, {"eval": eval_set.name, "draw": None}, gated=not draws
        )
        failing: list[int] = []
        if not draws and whole["overlap"] > limit:
            failing += eval_set.items
        for draw in draws:
            where = {"eval": eval_set.name, "draw": draw.name}
            measured = self._measure(draw.items, where, gated=True)
            self.draws.append({"name": draw.name, "eval": eval_set.name, **measured})
            if measured["overlap"] > limit:
                failing += draw.items
        failing_rows = {item - start for item in failing}
        self.add(findings.leak_findings(self._items, eval_set, self._leaks), failing_rows)
        drawn_rows = {item - start for draw in draws for item in draw.items}
        self.add(findings.duplicates(self._items, eval_set, originals), drawn_rows or None)
        ranges = findings.leaked_ranges(eval_set, self._leaks)
        return {"name": eval_set.name, "fields": eval_set.fields, **whole, "ranges": ranges}

    def _measure(self, members: Any, where: dict[str, Any], *, gated: bool) -> dict[str, Any]:
        """Return these items' leak rates and tag table, and add their findings of tag skew."""
        tags = findings.tag_table(self._items, members, self._tally, self._options.max_skew)
        self.add(findings.tag_findings(tags, where), None if gated else ())
        return findings.rates(members, self._leaks, self._blocking) | {"tags": tags}


def summary(report: dict[str, Any]) -> str:
    """Say what blocks, what only warns, and how many items were not fully checked."""

    def counted(blocking: bool) -> str:
        counts = Counter(f["kind"] for f in report["findings"] if f["blocking"] == blocking)
        return ", ".join(f"{count:,} {kind}" for kind, count in counts.items())

    sentences = [f"{counted(True) or 'No blocking finding'}."]
    if others := counted(False):
        sentences.append(f"Not blocking: {others}.")
    items = sum(each["items"] for each in report["evals"])
    short = sum(each["too_short"] for each in report["evals"])
    unchecked = sum(each["unchecked"] for each in report["evals"])
    counts = {"not checked": unchecked, "checked only in part": short - unchecked}
    if gaps := [f"{count:,} {how}" for how, count in counts.items() if count]:
        sentences.append(f"Of {plural(items, 'item')}, {' and '.join(gaps)}.")
    return " ".join(sentences)
