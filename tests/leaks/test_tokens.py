"""Token shards of every kind, against shards or, with a tokenizer, against text."""

import struct
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from evalcache.leaks.inputs import blocks
from tests.support.corpora import found, leaks, sentences, token_documents, write_rows, write_shards
from tests.support.stores import command

ITEMS, OTHERS = sentences(10), sentences(40, seed=1)
TRAIN = [*OTHERS[:20], ITEMS[1], f"Read:{ITEMS[4]} Go on", ITEMS[7].partition(" ")[2], *OTHERS[20:]]
END = 0


def tokenizer(name, texts, size):
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    options = {
        "special_tokens": ["<|end|>"],
        "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
    }
    made.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    )
    Path(name).mkdir()
    made.save(f"{name}/tokenizer.json")
    return made


@pytest.fixture
def documents():
    return [np.array(each.ids) for each in tokenizer("ours", OTHERS, 900).encode_batch(TRAIN)]


def stream(folder, documents, dtype):
    tokens = np.concatenate([[*document, END] for document in documents]).astype(dtype)
    for number, part in enumerate(np.array_split(tokens, 5)):
        np.save(f"{folder}/part-{number}.npy", part)


def padded(folder, documents, dtype):
    np.save(
        f"{folder}/rows.npy", np.array([np.pad(d, (0, 200 - len(d))) for d in documents], dtype)
    )


def megatron(folder, documents, dtype):
    """Each document is two sequences, as when it was split into sentences."""
    sequences = [part.astype(dtype) for d in documents for part in (d[:9], np.append(d[9:], END))]
    sizes = np.array(list(map(len, sequences)), "<i4")
    starts = np.cumsum([0, *(each.nbytes for each in sequences)][:-1], dtype="<i8")
    firsts = np.arange(0, len(sequences) + 1, 2, dtype="<i8")
    head = struct.pack("<QBQQ", 1, {"uint16": 8, "int32": 4}[dtype], len(sizes), len(firsts))
    arrays = b"".join(array.tobytes() for array in (sizes, starts, firsts))
    Path(folder, "text_document.idx").write_bytes(b"MMIDIDX\0\0" + head + arrays)
    Path(folder, "text_document.bin").write_bytes(b"".join(each.tobytes() for each in sequences))


def llmc(folder, documents, dtype):
    tokens = np.concatenate([[END, *document] for document in documents])
    header = np.zeros(256, "<i4")
    header[:3] = *((20240520, 1) if dtype == "uint16" else (20240801, 7)), len(tokens)
    Path(folder, "train.bin").write_bytes(header.tobytes() + tokens.astype(dtype).tobytes())


def written(writer, folder, documents, dtype):
    Path(folder).mkdir()
    writer(folder, documents, dtype)
    return folder


def tokens_in(folder):
    files = sorted(Path(folder).iterdir())
    return b"".join(np.load(f).tobytes() if f.suffix == ".npy" else f.read_bytes() for f in files)


@pytest.mark.parametrize("size", [1 << 20, 50])
@pytest.mark.parametrize("dtype", ["uint16", "int32"])
@pytest.mark.parametrize("writer", [stream, padded, megatron, llmc])
def test_shards_are_checked_against_text_and_cleaned(writer, dtype, size, documents, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    written(writer, "train", documents, dtype)
    report = leaks("train", ITEMS, "--tokenizer", "ours", "--write-clean", "out")
    assert [each[:2] for each in found(report)] == [("exact", 1), ("contained", 4), ("near", 7)]
    assert (report["train"]["rows"], report["clean"]["removed"]) == (43, 3)
    Path("out/.removed.jsonl").unlink()
    assert tokens_in("out") == tokens_in(
        written(writer, "rest", documents[:20] + documents[23:], dtype)
    )


@pytest.mark.parametrize("writer", [stream, megatron, llmc])
def test_shards_of_32_bits_are_checked_against_shards_of_16(writer):
    documents = token_documents(30)
    written(writer, "train", [documents[0] + 65536, *documents[10:]], "int32")
    write_shards("val", documents[:12], bos=END)
    assert found(leaks("train", "val_000000.bin", "--bos", END)) == [
        ("exact", 10, 1),
        ("exact", 11, 2),
    ]


def test_rows_of_token_ids_are_decoded(documents):
    rows = [{"input_ids": each.tolist(), "source": "some web crawl"} for each in documents]
    assert found(leaks(rows, ITEMS, "--tokenizer", "ours"))[0] == ("exact", 1, 20)
    status, output = command("leaks", "--train", "train.jsonl", "--eval", "eval.jsonl")
    assert (status, "--tokenizer" in output) == (2, True)


def test_tokens_that_cannot_be_read_as_text_are_an_error(documents):
    tokenizer("smaller", OTHERS, 300)
    tokenizer("larger", sentences(2000, seed=5), 5000)
    written(megatron, "train", documents, "uint16")
    written(megatron, "cut", documents, "uint16")
    Path("cut/text_document.idx").write_bytes(Path("train/text_document.idx").read_bytes()[:-8])
    np.save("floats.npy", np.zeros((3, 4)))
    np.save("objects.npy", np.array([{}, []], object))
    Path("bare.npy").write_bytes(documents[0].tobytes())
    for train, name, cause in [
        ("train", "smaller", "it has token"),
        ("train", "larger", "other tokens"),
        ("train", "train", "Cannot load"),
        ("cut", "ours", "not a whole Megatron index"),
        ("floats.npy", "ours", "float64"),
        ("objects.npy", "ours", "object"),
        ("bare.npy", "ours", "numpy.save"),
    ]:
        sides = ["--train", train, "--eval", write_rows("eval.jsonl", ITEMS)]
        status, output = command("leaks", *sides, "--tokenizer", name)
        assert (status, cause in output) == (2, True), output


def test_tokens_that_were_split_in_another_way_need_trust(documents):
    ours = Tokenizer.from_file("ours/tokenizer.json")
    by_letter = [np.concatenate([each.ids for each in ours.encode_batch(list(t))]) for t in TRAIN]
    sides = ["--train", written(stream, "train", by_letter, "uint16")]
    sides += ["--eval", write_rows("eval.jsonl", ITEMS), "--tokenizer", "ours"]
    status, output = command("leaks", *sides)
    assert (status, "--trust-tokenizer" in output) == (2, True)
    assert "1 exact, 1 contained" in command("leaks", *sides, "--trust-tokenizer")[1]
