"""`evalcache leaks` from start to end. All that is quick to refuse is read before the scan."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from evalcache.errors import InputError
from evalcache.leaks.inputs.blocks import Block
from evalcache.leaks.inputs.draws import Draw, read_draws
from evalcache.leaks.inputs.items import EvalSet, Items, find_sets, load_items
from evalcache.leaks.inputs.shards import first_token
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.matching.scan import Scanner
from evalcache.leaks.matching.training import Leak, Tally, Training
from evalcache.leaks.matching.workers import Workers
from evalcache.leaks.options import Options
from evalcache.leaks.paraphrase.judge import Paraphrases
from evalcache.leaks.report import clean, findings
from evalcache.leaks.report.scores import read_scores


def check(options: Options) -> dict[str, Any]:
    """The report, as `--json` prints it."""
    options.check()
    warnings: list[str] = []
    training, sets = Training(options, warnings), find_sets(options.evals, warnings)
    eval_sources = [source for each in sets for source in each.sources]
    _check_sources(training.sources, eval_sources, options, warnings)
    inputs = [*(s.path for s in training.sources + eval_sources), *options.draws, *options.scores]
    target = options.write_clean and clean.check_target(
        options.write_clean, training.sources, inputs
    )
    items = load_items(sets, options, warnings)
    draws, scores = read_draws(items, options, warnings), read_scores(items, options, warnings)
    paraphrases = Paraphrases(items, options.paraphrase_model) if options.paraphrase_model else None

    scanner = Scanner(items, options)
    tally, written = Tally(scanner.near), None
    with contextlib.ExitStack() as stack:
        workers = Workers(scanner, options, stack)
        for job, found in workers.scan(training.jobs(items, "scanning")):
            tally.add(job.block.source, found)
        tally.finish(training, options, warnings)
        for item, leak in (
            paraphrases.find(training.jobs(items, "embedding")) if paraphrases else ()
        ):
            tally.leaks.setdefault(("paraphrase", item), leak)
        if target:
            counts = Counter({"rows": 0, "removed": 0})
            blocks = _without_leaks(workers, training, items, tally, paraphrases, counts)
            clean.write_clean(target, blocks, options.bos)
            written = {"file": target.path, **counts}

    leaks = findings.leaks_by_item(tally)
    report = _Report(items, options, tally, leaks)
    evals = [report.eval_set(each, [d for d in draws if d.pool is each]) for each in sets]
    report.add(findings.family_findings(options))
    used = set().union(*(file.used for file in tally.files.values())) - set(options.label_fields)
    return {
        "passed": not any(finding["blocking"] for finding in report.findings),
        "fail_on": options.blocking,
        "train": {
            "files": len(training.sources),
            "rows": sum(file.rows for file in tally.files.values()),
            "fields": sorted(used),
        },
        "evals": evals,
        "draws": report.draws,
        "families": findings.model_families(options),
        "scores": [each.split(items, leaks.keys()) for each in scores],
        "clean": written,
        "warnings": list(dict.fromkeys(warnings)),
        "findings": report.findings,
    }


def _check_sources(
    train: list[Source], evals: list[Source], options: Options, warnings: list[str]
) -> None:
    shards = [source.path for source in train + evals if source.format == "tokens"]
    texts = [source.path for source in train + evals if source.format != "tokens"]
    if shards and texts:
        raise InputError(
            f"{shards[0]} holds tokens and {texts[0]} text, which cannot be compared. "
            "Give both sides as text, or as shards of one tokenizer."
        )
    if shards and (options.label_fields or options.paraphrase_model):
        raise InputError("Token shards have no fields and no text. Give the rows they came from.")
    if shards:
        _check_bos([train[0], evals[0]], options.bos)
    trained_on = {os.path.realpath(source.path) for source in train}
    for source in (source for source in evals if os.path.realpath(source.path) in trained_on):
        warnings.append(f"{source.path} is among the training files too.")


def _check_bos(firsts: list[Source], bos: int) -> None:
    """With the wrong one, any two tokens between its strays would be a leaked document."""
    [token, *others] = {first_token(source) for source in firsts}
    if not others and token not in (bos, None):
        raise InputError(
            f"Both {firsts[0].path} and {firsts[1].path} begin with token {token}, not {bos}. "
            f"If that begins each document, give: --bos {token}"
        )


def _without_leaks(
    workers: Workers,
    training: Training,
    items: Items,
    tally: Tally,
    paraphrases: Paraphrases | None,
    counts: Counter[str],
) -> Iterator[tuple[Block, list[bool]]]:
    """A second pass, as a list of all leaking rows would grow with the corpus."""
    # A block waits for the next, which may end an item that began in its last lines.
    waiting: list[tuple[Block, list[bool]]] = []

    def released() -> Iterator[tuple[Block, list[bool]]]:
        for block, kept in waiting:
            counts.update(rows=sum(kept), removed=len(kept) - sum(kept))
            yield block, kept

    for job, found in workers.scan(training.jobs(items, "writing")):
        gone = found.leaking | {hit.row for hit in found.near if tally.near_share(hit)}
        gone |= paraphrases.rows_in(job) if paraphrases else set()
        for row in (row for row in gone if row < 0):
            waiting[0][1][row] = False
        yield from released()
        waiting = [(job.block, [row not in gone for row in range(found.rows)])]
    yield from released()


class _Report:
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

    def eval_set(self, pool: EvalSet, draws: list[Draw]) -> dict[str, Any]:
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
        self.add(findings.duplicates(self._items, pool), drawn or None)
        ranges = findings.leaked_ranges(pool, self._leaks)
        return {"name": pool.name, "fields": pool.fields, **whole, "ranges": ranges}

    def _measure(self, members: Any, where: dict[str, Any], *, gated: bool) -> dict[str, Any]:
        tags = findings.tag_table(self._items, members, self._tally, self._options.max_skew)
        self.add(findings.tag_findings(tags, where), None if gated else ())
        return findings.rates(members, self._leaks, self._blocking) | {"tags": tags}
