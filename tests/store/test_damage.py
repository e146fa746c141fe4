import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import evalcache
from evalcache.store.layout import open_store
from evalcache.store.verify import verify
from tests.support.stores import fill, recomputed, segments

ROWS = 200


def flip_a_bit(path, rng):
    data = bytearray(path.read_bytes())
    # The footer is small and does the most harm, so it gets half of the flips.
    footer = int.from_bytes(data[-8:-4], "little") + 8
    data[-rng.randint(1, rng.choice([footer, len(data)]))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


@pytest.mark.slow
def test_a_flipped_bit_is_never_served_and_costs_only_its_own_segment():
    fill("clean", range(ROWS))
    [victim] = segments("clean")
    fill("clean", range(ROWS, ROWS + 10))
    rng, costs = random.Random(1), []
    for trial in range(1000):
        store = shutil.copytree("clean", f"flipped-{trial}")
        flip_a_bit(Path(store, victim.relative_to("clean")), rng)
        assert recomputed(store, range(ROWS, ROWS + 10)) == 0
        costs.append(recomputed(store, range(ROWS)))
        assert recomputed(store, range(ROWS)) == 0
        shutil.rmtree(store)
    assert {0, 1, ROWS} <= set(costs)


@pytest.mark.slow
def test_verify_fix_keeps_every_row_that_a_run_could_use():
    fill("clean", range(ROWS))
    rng = random.Random(2)
    for trial in range(150):
        fixed = shutil.copytree("clean", f"fixed-{trial}")
        flip_a_bit(segments(fixed)[0], rng)
        lost = recomputed(shutil.copytree(fixed, f"unfixed-{trial}"), range(ROWS))
        assert verify(open_store(fixed), fix=True).findings or not lost
        assert not verify(open_store(fixed), fix=False).findings
        assert recomputed(fixed, range(ROWS)) <= lost


def test_rows_whose_payloads_were_swapped_are_recomputed_alone():
    fill("store", range(5))
    [path] = segments("store")
    table = pq.read_table(path)
    swapped = table.column("payload").take([1, 0, 2, 3, 4])
    pq.write_table(table.set_column(2, "payload", swapped), path)
    assert recomputed("store", range(5)) == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-20]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"PAR1 junk PAR1"),
        lambda path: pq.write_table(pa.table({"foreign": [1]}), path),
        lambda path: path.unlink() or path.mkdir(),
        lambda path: path.unlink() or path.symlink_to("nowhere"),
    ],
)
def test_a_ruined_file_gives_a_warning_and_the_run_finishes(spoil):
    fill("store", range(3))
    [path] = segments("store")
    fill("store", range(3, 5))
    spoil(path)
    with evalcache.session() as session:
        assert recomputed("store", range(5)) == 3
    assert path.name in session.report["warnings"][0]
    assert recomputed("store", range(5)) == 0
    assert [found.kind for found in verify(open_store("store"), fix=True).findings] == [
        "unreadable_segment"
    ]
    assert not verify(open_store("store"), fix=False).findings
