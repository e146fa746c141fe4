"""Which findings block."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from evalcache.leaks.inputs.draws import Draw
from evalcache.leaks.inputs.items import EvalSet, Items
from evalcache.leaks.matching.found import Leak
from evalcache.leaks.matching.training import Tally
from evalcache.leaks.options import Options
from evalcache.leaks.report import findings
from evalcache.terminal import plural


class Verdict:
    def __init__(
        self, items: Items, options: Options, tally: Tally, leaks: dict[int, dict[str, Leak]]
    ) -> None:
        self._items = items
        self._options = options
        self._tally = tally
        self._leaks = leaks
        self._blocking = options.blocking
        self.findings: list[findings.Finding] = []
        self.draws: list[dict[str, Any]] = []

    def add(self, found: Iterator[findings.Finding], gated: Collection[int] | None = None) -> None:
        """`gated` holds the rows whose findings may block, if not all may."""
        for finding in found:
            counts = gated is None or finding.get("eval_row") in gated
            self.findings.append(
                finding | {"blocking": counts and finding["kind"] in self._blocking}
            )

    def eval_set(self, pool: EvalSet, draws: list[Draw], originals: list[int]) -> dict[str, Any]:
        """With draws, they are what is scored, and so what is gated."""
        start, limit = pool.items.start, self._options.max_overlap
        whole = self._measure(pool.items, {"eval": pool.name, "draw": None}, gated=not draws)
        failing = [] if draws or whole["overlap"] <= limit else list(pool.items)
        for draw in draws:
            where = {"eval": pool.name, "draw": draw.name}
            measured = self._measure(draw.items, where, gated=True)
            self.draws.append({"name": draw.name, "eval": pool.name, **measured})
            failing += draw.items if measured["overlap"] > limit else []
        self.add(
            findings.leak_findings(self._items, pool, self._leaks), {i - start for i in failing}
        )
        drawn = {item - start for draw in draws for item in draw.items}
        self.add(findings.duplicates(self._items, pool, originals), drawn or None)
        ranges = findings.leaked_ranges(pool, self._leaks)
        return {"name": pool.name, "fields": pool.fields, **whole, "ranges": ranges}

    def _measure(self, members: Any, where: dict[str, Any], *, gated: bool) -> dict[str, Any]:
        tags = findings.tag_table(self._items, members, self._tally, self._options.max_skew)
        self.add(findings.tag_findings(tags, where), None if gated else ())
        return findings.rates(members, self._leaks, self._blocking) | {"tags": tags}


def summary(report: dict[str, Any]) -> str:
    """What blocks, what only warns, and how much of the eval sets the verdict does not cover."""

    def counted(blocking: bool) -> str:
        counts = Counter(f["kind"] for f in report["findings"] if f["blocking"] == blocking)
        return ", ".join(f"{count:,} {kind}" for kind, count in counts.items())

    sentences = [f"{counted(True) or 'No blocking finding'}."]
    if others := counted(False):
        sentences.append(f"Not blocking: {others}.")
    items, short, unchecked = (
        sum(each[name] for each in report["evals"]) for name in ("items", "too_short", "unchecked")
    )
    counts = {"not checked": unchecked, "checked only in part": short - unchecked}
    if gaps := [f"{count:,} {how}" for how, count in counts.items() if count]:
        sentences.append(f"Of {plural(items, 'item')}, {' and '.join(gaps)}.")
    return " ".join(sentences)
