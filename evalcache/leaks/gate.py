"""Runs `evalcache leaks` from start to end, and returns its report.

The scan of the training data may take hours, so every input that can be checked quickly is read and
checked before it.
"""

from typing import Any

from evalcache.errors import InputError
from evalcache.leaks import parallel
from evalcache.leaks.inputs.decoding import Decoder
from evalcache.leaks.inputs.draws import read_draws
from evalcache.leaks.inputs.eval_sets import EvalItems, find_sets, load_items
from evalcache.leaks.inputs.shards import Shard
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.inputs.training_texts import TrainingReader
from evalcache.leaks.matching.corpus import CorpusResult, TrainingFiles
from evalcache.leaks.matching.scan import Scanner
from evalcache.leaks.options import Options
from evalcache.leaks.paraphrase.classifier import ParaphraseSearch
from evalcache.leaks.report import clean, findings, page
from evalcache.leaks.report.clean_folder import CleanFolder
from evalcache.leaks.report.scores import read_scores
from evalcache.leaks.report.verdict import Verdict
from evalcache.terminal import plural


def check(options: Options) -> dict[str, Any]:
    """Search the training data for the eval items, and return the report that `--json` prints.

    This also writes the clean data and the HTML page, if the options ask for them.
    """
    options.check()
    warnings: list[str] = []
    decoder = None
    if options.tokenizer:
        decoder = Decoder(options.tokenizer, is_trusted=options.trust_tokenizer)
    training = TrainingFiles(options, decoder, warnings)
    sets = find_sets(options, decoder, warnings)
    eval_sources = [source for each in sets for source in each.sources]
    _check_sources(training.sources, eval_sources, options, warnings)
    inputs = [
        *(s.path for s in [*training.sources, *eval_sources]),
        *options.draws,
        *options.scores,
    ]
    target = _clean_target(options, training, inputs)
    if options.html:
        folders = [*options.train, *filter(None, [options.write_clean])]
        page.check_target(options.html, inputs, folders)
    items = load_items(sets, options, decoder, warnings)
    draws = read_draws(items, options, warnings)
    scores = read_scores(items, options, warnings)
    paraphrases = None
    if options.paraphrase_model:
        paraphrases = ParaphraseSearch(items, options.paraphrase_model)
    reader = _training_reader(items, options, decoder)
    scanner = Scanner(items, options, reader)
    _report_unchecked_items(items, scanner, options, warnings)

    corpus_result = parallel.scan_corpus(scanner, training.sources, options)
    corpus_result.check(training, options, warnings)
    if paraphrases:
        paraphrases.find(reader, corpus_result, removing=bool(target))

    leaks = findings.leaks_by_item(corpus_result)
    verdict = Verdict(items, options, corpus_result, leaks)
    evals = []
    for eval_set in sets:
        own_draws = [draw for draw in draws if draw.eval_set is eval_set]
        entry = verdict.add_eval_set(eval_set, own_draws, scanner.originals)
        entry["too_short"] = len(scanner.too_short.intersection(eval_set.items))
        entry["unchecked"] = len(scanner.unchecked.intersection(eval_set.items))
        evals.append(entry)
    verdict.add(findings.family_findings(options))
    written = None
    if target:
        written = _write_clean(target, reader, corpus_result, items, options, warnings)
    used = set().union(*(file.used_fields for file in corpus_result.files.values()))
    report = {
        "passed": not any(finding["blocking"] for finding in verdict.findings),
        "fail_on": options.blocking,
        "train": {
            "files": len(training.sources),
            "rows": sum(file.rows for file in corpus_result.files.values()),
            "fields": sorted(used - set(options.train_labels)),
        },
        "evals": evals,
        "draws": verdict.draws,
        "families": findings.model_families(options),
        "scores": [each.split(items, leaks.keys()) for each in scores],
        "clean": written,
        "warnings": list(dict.fromkeys(warnings)),
        "findings": verdict.findings,
    }
    if options.html:
        page.write(options.html, report, items, leaks)
    return report


def _training_reader(items: EvalItems, options: Options, decoder: Decoder | None) -> TrainingReader:
    expected = [name for each in items.sets for name in each.fields]
    # Blocks of running text overlap by eight times the longest item, so that a copy lies whole in
    # one block however it is spaced, wrapped and marked up.
    longest = max((sum(map(len, each.prompt)) for each in items.text_items), default=0)
    return TrainingReader(
        options.train_fields, options.train_labels, expected, 8 * longest, decoder
    )


def _check_sources(
    train: list[Source], evals: list[Source], options: Options, warnings: list[str]
) -> None:
    """Refuse token shards that cannot be compared, and warn of a file that is on both sides."""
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
        _check_bos_token(shards[0], shards[len(train)])
    trained_on = {source.location for source in train}
    for source in evals:
        if source.location in trained_on:
            warnings.append(f"{source.path} is among the training files too.")


def _check_bos_token(train: Shard, evals: Shard) -> None:
    """Refuse a `--bos` token that the shards' first and last tokens contradict.

    The wrong token would cut the streams at random, into scraps so short that they match by chance.
    """
    if not all(shard.separator is not None and shard.file.count for shard in (train, evals)):
        return
    first_tokens = {train.file.token(0), evals.file.token(0)}
    last_tokens = {train.file.token(-1), evals.file.token(-1)}
    if {train.separator} in (first_tokens, last_tokens):
        return
    for verb, tokens in (("begin", first_tokens), ("end", last_tokens)):
        if len(tokens) == 1:
            [token] = tokens
            raise InputError(
                f"Both {train.path} and {evals.path} {verb} with token {token}, not "
                f"{train.separator}. If that {verb}s each document, give: --bos {token}"
            )


def _report_unchecked_items(
    items: EvalItems, scanner: Scanner, options: Options, warnings: list[str]
) -> None:
    """Warn of items that are too short to check, and refuse a set that has no others."""
    for eval_set in items.sets:
        unchecked = len(scanner.unchecked.intersection(eval_set.items))
        if unchecked == len(eval_set.items) and not options.shared_fields:
            raise InputError(
                f"{eval_set.name} has no rows with text of more than a word or two, so nothing "
                "could be checked. If its items are in other fields, name those with: "
                "--eval-field A,B"
            )
        if unchecked:
            rows = plural(unchecked, "row")
            warnings.append(f"Not checked, for lack of text: {rows} of {eval_set.name}.")


def _clean_target(
    options: Options, training: TrainingFiles, inputs: list[str]
) -> Source | CleanFolder | None:
    """Return the file or folder that `--write-clean` names, once it is known to be usable."""
    if not options.write_clean:
        return None
    if clean.is_folder(options.write_clean):
        return CleanFolder.plan(options.write_clean, training)
    return clean.check_target(options.write_clean, training.sources, inputs)


def _write_clean(
    target: Source | CleanFolder,
    reader: TrainingReader,
    corpus_result: CorpusResult,
    items: EvalItems,
    options: Options,
    warnings: list[str],
) -> dict[str, Any]:
    """Write the rows without leaks, and return the report's `clean` entry."""
    files = corpus_result.files.values()
    # A leak in a JSON object's other members has the number after the last row, and is no row.
    removed = sum(row < file.rows for file in files for row in file.removed)
    written = {
        "file": target.path,
        "rows": sum(f.rows for f in files) - removed,
        "removed": removed,
    }
    if kept := sum(len(file.kept_with_warning - file.removed.keys()) for file in files):
        warnings.append(
            f"Kept, as they may only quote a part of an item: {plural(kept, 'row')}. To leave "
            "out every row with a warning, add: --fail-on answer"
        )
    if isinstance(target, CleanFolder):
        return written | {"list": target.write(reader, corpus_result, items, options.jobs)}
    clean.write_file(target, reader, corpus_result.files)
    return written
