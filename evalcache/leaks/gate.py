"""`evalcache leaks` from start to end. All that is quick to refuse is read before the scan."""

from typing import Any

from evalcache.errors import InputError
from evalcache.leaks import workers
from evalcache.leaks.inputs.decoding import Decoder
from evalcache.leaks.inputs.draws import read_draws
from evalcache.leaks.inputs.items import Items, find_sets, load_items
from evalcache.leaks.inputs.parts import Reader
from evalcache.leaks.inputs.shards import Shard
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.matching.scan import Scanner
from evalcache.leaks.matching.training import Tally, Training
from evalcache.leaks.options import Options
from evalcache.leaks.paraphrase.judge import Paraphrases
from evalcache.leaks.report import clean, findings, page
from evalcache.leaks.report.mirror import Mirror
from evalcache.leaks.report.scores import read_scores
from evalcache.leaks.report.verdict import Verdict
from evalcache.terminal import plural


def check(options: Options) -> dict[str, Any]:
    """The report, as `--json` prints it."""
    options.check()
    warnings: list[str] = []
    decoder = None
    if options.tokenizer:
        decoder = Decoder(options.tokenizer, is_trusted=options.trust_tokenizer)
    training, sets = Training(options, decoder, warnings), find_sets(options, decoder, warnings)
    eval_sources = [source for each in sets for source in each.sources]
    _check_sources(training.sources, eval_sources, options, warnings)
    inputs = [
        *(s.path for s in [*training.sources, *eval_sources]),
        *options.draws,
        *options.scores,
    ]
    target = _target(options, training, inputs)
    if options.html:
        folders = [*options.train, *filter(None, [options.write_clean])]
        page.check_target(options.html, inputs, folders)
    items = load_items(sets, options, decoder, warnings)
    draws, scores = read_draws(items, options, warnings), read_scores(items, options, warnings)
    paraphrases = Paraphrases(items, options.paraphrase_model) if options.paraphrase_model else None
    reader = _reader(items, options, decoder)
    scanner, tally = Scanner(items, options, reader), Tally()
    _check_sets(items, scanner, options, warnings)

    with (
        workers.on_ray(scanner, options.ray)
        if options.ray
        else workers.on_cores(scanner, training.sources, options.jobs)
    ) as started:
        for source, found in workers.scan_all(scanner, training.sources, started):
            tally.add(source, found)
    tally.check(training, options, warnings)
    if paraphrases:
        paraphrases.find(reader, tally, removing=bool(target))

    leaks = findings.leaks_by_item(tally)
    verdict = Verdict(items, options, tally, leaks)
    evals = [
        verdict.eval_set(each, [draw for draw in draws if draw.pool is each], scanner.originals)
        | {
            "too_short": len(scanner.too_short.intersection(each.items)),
            "unchecked": len(scanner.unchecked.intersection(each.items)),
        }
        for each in sets
    ]
    verdict.add(findings.family_findings(options))
    used = set().union(*(file.used for file in tally.files.values())) - set(options.train_labels)
    report = {
        "passed": not any(finding["blocking"] for finding in verdict.findings),
        "fail_on": options.blocking,
        "train": {
            "files": len(training.sources),
            "rows": sum(file.rows for file in tally.files.values()),
            "fields": sorted(used),
        },
        "evals": evals,
        "draws": verdict.draws,
        "families": findings.model_families(options),
        "scores": [each.split(items, leaks.keys()) for each in scores],
        "clean": target and _write(target, reader, tally, items, options, warnings),
        "warnings": list(dict.fromkeys(warnings)),
        "findings": verdict.findings,
    }
    if options.html:
        page.write(options.html, report, items, leaks)
    return report


def _reader(items: Items, options: Options, decoder: Decoder | None) -> Reader:
    expected = [name for each in items.sets for name in each.fields]
    # Room for an item's words, however they are spaced, wrapped and marked up.
    longest = max((sum(map(len, each.posed)) for each in items.parts), default=0)
    return Reader(options.train_fields, options.train_labels, expected, 8 * longest, decoder)


def _check_sources(
    train: list[Source], evals: list[Source], options: Options, warnings: list[str]
) -> None:
    shards = [source for source in train + evals if isinstance(source, Shard)]
    texts = [s.path for s in train + evals if s.format != "tokens"] + list(options.eval_runs)
    if shards and texts and not options.tokenizer:
        raise InputError(
            f"{shards[0].path} holds tokens and {texts[0]} text, which cannot be compared as they "
            "are. Add: --tokenizer NAME"
        )
    if shards and (options.train_labels or (options.paraphrase_model and not options.tokenizer)):
        raise InputError("Token shards have no fields and no text. Give the rows they came from.")
    if shards and not options.tokenizer:
        _check_marker(shards[0], shards[len(train)])
    trained_on = {source.location for source in train}
    for source in (source for source in evals if source.location in trained_on):
        warnings.append(f"{source.path} is among the training files too.")


def _check_marker(train: Shard, evals: Shard) -> None:
    """With the wrong one, any two tokens between its strays would be a leaked document."""
    if not all(shard.marker is not None and shard.file.count for shard in (train, evals)):
        return
    ends = [{shard.file.token(place) for shard in (train, evals)} for place in (0, -1)]
    for verb, (token, *others) in zip(("begin", "end"), ends, strict=True):
        if not others and {train.marker} not in ends:
            raise InputError(
                f"Both {train.path} and {evals.path} {verb} with token {token}, not "
                f"{train.marker}. If that {verb}s each document, give: --bos {token}"
            )


def _check_sets(items: Items, scanner: Scanner, options: Options, warnings: list[str]) -> None:
    for pool in items.sets:
        unchecked = len(scanner.unchecked.intersection(pool.items))
        if unchecked == len(pool.items) and not options.shared_fields:
            raise InputError(
                f"{pool.name} has no rows with text of more than a word or two, so nothing could "
                "be checked. If its items are in other fields, name those with: --eval-field A,B"
            )
        if unchecked:
            rows = plural(unchecked, "row")
            warnings.append(f"Not checked, for lack of text: {rows} of {pool.name}.")


def _target(options: Options, training: Training, inputs: list[str]) -> Source | Mirror | None:
    if not options.write_clean:
        return None
    if clean.is_folder(options.write_clean):
        return Mirror.plan(options.write_clean, training)
    return clean.check_target(options.write_clean, training.sources, inputs)


def _write(
    target: Source | Mirror,
    reader: Reader,
    tally: Tally,
    items: Items,
    options: Options,
    warnings: list[str],
) -> dict[str, Any]:
    files = tally.files.values()
    removed = sum(row < file.rows for file in files for row in file.removed)
    written = {
        "file": target.path,
        "rows": sum(f.rows for f in files) - removed,
        "removed": removed,
    }
    if spared := sum(len(file.spared - file.removed.keys()) for file in files):
        warnings.append(
            f"Kept, as they may only quote a part of an item: {plural(spared, 'row')}. To leave "
            "out every row with a warning, add: --fail-on answer"
        )
    if isinstance(target, Mirror):
        return written | {"list": target.write(reader, tally, items, options.jobs)}
    clean.write_file(target, reader, tally.files)
    return written
