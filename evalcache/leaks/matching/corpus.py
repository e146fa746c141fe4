"""The list of training files, and the results of scanning all of them."""

import dataclasses
from collections import Counter

from evalcache.errors import InputError
from evalcache.leaks.inputs.decoding import Decoder
from evalcache.leaks.inputs.fields import no_such_field, no_text
from evalcache.leaks.inputs.shards import with_shards
from evalcache.leaks.inputs.sources import Source, list_files
from evalcache.leaks.matching.scan_result import Cause, Leak, ScanResult, add_leaks, add_tags
from evalcache.leaks.options import Options
from evalcache.terminal import plural


class TrainingFiles:
    """The files behind `--train`.

    `listings` has them by the path that was given, and `sources` has each file once.
    """

    def __init__(self, options: Options, decoder: Decoder | None, warnings: list[str]) -> None:
        self.listings = {
            path: list_files(path, warnings, options.exclude, takes_code=True)
            for path in options.train
        }
        found = {s.location: s for listing in self.listings.values() for s in listing.sources}
        self.sources = with_shards(
            found.values(), options.bos, decoder.special if decoder else None
        )
        if not self.sources:
            raise _no_rows(options.train[0])


class CorpusResult:
    """The results of all training files. `files` has each file's counts and rows to remove."""

    def __init__(self) -> None:
        self.files: dict[Source, ScanResult] = {}
        self.leaks: dict[Cause, Leak] = {}
        self.tags: Counter[str] = Counter()
        self.tagged_rows = 0

    def add(self, source: Source, found: ScanResult) -> None:
        """Add the result of a whole file."""
        add_leaks(self.leaks, found.leaks)
        add_tags(self.tags, found.tags)
        self.tagged_rows += found.tagged_rows
        self.files[source] = dataclasses.replace(found, leaks={}, tags=Counter())

    def check(self, training: TrainingFiles, options: Options, warnings: list[str]) -> None:
        """Raise an error for a path or file that had no rows, no text, or not a named field.

        Finding no leak in such a file would pass for a clean result.
        """
        read = {source.location for source, file in self.files.items() if file.rows}
        for path, listing in training.listings.items():
            is_left_out = listing.is_one_file and not listing.sources
            if read.isdisjoint(source.location for source in listing.sources) and not is_left_out:
                raise _no_rows(path)
        # Every repository has empty source files.
        data = [source for source in training.sources if source.format != "code"]
        if empty := [source.path for source in data if source.location not in read]:
            warnings.append(f"No row begins in {plural(len(empty), 'file')}, such as {empty[0]}.")
        for source, file in self.files.items():
            if file.rows and source.format != "tokens":
                _check_fields(source, file, options, warnings)


def _no_rows(path: str) -> InputError:
    return InputError(f"{path} has no rows, so nothing could be checked against it.")


def _check_fields(source: Source, file: ScanResult, options: Options, warnings: list[str]) -> None:
    named = [] if source.format in ("text", "code") else list(options.train_fields)
    for name in named + options.train_labels:
        if name not in file.used_fields:
            raise no_such_field(source.path, name, file.present_fields)
    if source.format == "code":
        return
    has_only_answers = not named and file.used_fields - set(options.train_labels) <= {"answer"}
    if file.blank_rows == file.rows or has_only_answers:
        raise no_text(source.path, file.present_fields)
    if file.blank_rows and source.format != "text":
        rows = plural(file.blank_rows, "row")
        warnings.append(f"Not checked, for lack of text: {rows} of {source.path}.")
