"""The rows that a recorded run used."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

from evalcache.canonical import as_name, decode
from evalcache.errors import StoreError
from evalcache.store import layout, runs
from evalcache.store.files import Files
from evalcache.store.inspection import inspections, restorer_of
from evalcache.store.records import Placed
from evalcache.store.rows import Row, key_prefixes
from evalcache.terminal import plural


def rows_of(
    record: runs.Record, stores: Sequence[Files], used: runs.Used
) -> Iterator[tuple[str, bytes, Row]]:
    """Yield each row that is in `used`, with its partition and that partition's `about`."""
    missing = 0
    for folder, wanted in used.items():
        left = set(wanted)
        for files in stores:
            restorer = restorer_of(files, folder)
            with layout.in_use(files):
                # Upkeep may move rows to a segment that the first listing lacks, so look twice.
                for _ in range(2):
                    for about, row in _take(files, folder, left):
                        yield folder, about, restorer.restored(row)
        missing += len(left)
    if missing:
        raise StoreError(
            f"{stores[0].location} lacks {plural(missing, 'response')} that run {record['run']} "
            "used. They were removed, never stored, or stored otherwise by another job. Run its "
            "command again, and use the new run."
        )


def _take(files: Files, folder: str, uses: set[bytes]) -> Iterator[tuple[bytes, Row]]:
    """Yield the rows that are among `uses`, and take each out of that set."""
    if not uses:
        return
    prefixes = set(key_prefixes(uses))
    for found in inspections(files, folder):
        listed = found.footer and found.footer.prefixes
        if uses and listed and found.about and not prefixes.isdisjoint(listed):
            for row in found:
                if row.request and (use := row.key + row.checksum) in uses:
                    uses.remove(use)
                    yield found.about, row


def placed_rows(rows: Iterable[tuple[str, bytes, Row]]) -> Iterator[Placed]:
    """Group what `rows_of` yields by model and task."""
    for encoded, members in itertools.groupby(rows, operator.itemgetter(1)):
        about = decode(encoded)
        task = str(as_name(about["task"]))
        yield Placed(str(about["model_id"]), task, (row for *_, row in members))
