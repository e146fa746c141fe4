"""Each kind of finding, and what blocks."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcache.leaks.matching.exact_search import ExactSearch
from evalcache.leaks.report.families import families_of
from evalcache.leaks.text.hashing import hash_words
from evalcache.leaks.text.words import split_words
from tests.support.corpora import found, leaks, sentences, token_documents, write_rows, write_shards
from tests.support.stores import as_json, command

ITEMS, OTHERS = sentences(30), sentences(100, seed=1)


def edited(text):
    words = text.split()
    return " ".join([*words[:-2], "changed", words[-1]])


@given(st.lists(st.text("aB é_-9’\nßﬁ語\0\ud800" + "x" * 5, max_size=40), max_size=6))  # noqa: RUF001
def test_two_texts_have_the_same_hashes_exactly_if_they_have_the_same_words(texts):
    hashes = hash_words(texts)
    pairs = {(tuple(split_words(text)), hashes.text(n)) for n, text in enumerate(texts)}
    assert len(pairs) == len(dict(pairs)) == len({code for _, code in pairs})
    assert all(len(code) == 8 * len(words) for words, code in pairs)


@given(st.lists(st.text("ab", min_size=8, max_size=14), min_size=1, max_size=4), st.data())
def test_the_exact_search_misses_no_copy(items, data):
    corpus = "".join(data.draw(st.lists(st.sampled_from([*items, "a", "b"]), max_size=12)))
    copies = ExactSearch(hash_words([" ".join(item) for item in items]), 8)
    spans = copies.within(hash_words([" ".join(corpus)]).values)
    assert {(start, item) for start, _, numbers in spans for item in numbers} == {
        (start, number)
        for number, item in enumerate(items)
        for start in range(len(corpus))
        if corpus.startswith(item, start)
    }


@pytest.mark.parametrize(
    ("item", "copy"),
    [
        ("What's 2 + 2?", "  what\u2019s   2+2"),
        ("Größe des Cafés", "GRÖSSE DES CAFE\u0301S!"),
        ("a ﬁne co\u00adoperation", "A fine cooperation"),
        ("今天天气怎么样?", "今天 天气 怎么样"),
    ],
)
def test_exact_ignores_case_spacing_and_punctuation(item, copy):
    assert found(leaks([*OTHERS, copy], [{"id": "x", "text": item}])) == [("exact", "x", 100)]


def test_other_words_are_another_text():
    long = "a" * 10 + "{}" + "z" * 10
    pairs = [("कम", "काम"), ("2 + 2", "22"), (long.format("b"), long.format("c")), ("a b", "b a")]
    assert found(leaks(*map(list, zip(*pairs, strict=True)), status=0)) == []


def test_contained_in_a_row_a_message_or_across_fields_but_not_across_rows():
    start, end = ITEMS[3].split(" ", 1)
    chinese = "这是一个足够长的测试问题"
    train = [
        f"{OTHERS[0]} {ITEMS[0].upper()} {OTHERS[1]}",
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": f"Solve: {ITEMS[1]}"}]}
            ]
        },
        {"conversations": [{"from": "human", "value": ITEMS[2]}, {"from": "gpt", "value": "4"}]},
        {"instruction": f"So: {start}", "input": end},
        *ITEMS[4].split(" ", 1),
        f"前面的话{chinese}后面的话",
    ]
    report = leaks(train, [*ITEMS, chinese])
    assert [each for each in found(report) if each[0] != "near"] == [
        ("contained", 0, 0),
        ("contained", 1, 1),
        ("exact", 2, 2),
        ("contained", 3, 3),
        ("contained", 30, 6),
    ]
    assert report["findings"][0]["evidence"].startswith(f"... {ITEMS[0].upper()}")


def test_a_stock_phrase_of_under_eight_words_is_not_contained():
    items = [" ".join(item.split()[:size]) for item, size in zip(ITEMS, (7, 8), strict=False)]
    assert found(leaks([f"Well, {item} indeed" for item in items], items)) == [("contained", 1, 1)]


def test_an_item_of_several_fields_is_found_whatever_stands_between_them():
    evals = [{"instruction": "Translate to French.", "input": "Good morning"}]
    evals += [{"instruction": a, "input": b} for a, b in zip(ITEMS[:3], ITEMS[3:6], strict=True)]
    evals += [{"messages": [{"role": "user", "content": text} for text in ITEMS[6:8]]}]
    train = [
        evals[0] | {"output": "Bonjour"},
        f"### Input:\n{ITEMS[3]}\n### Instruction:\n{ITEMS[0]}",
        {"instruction": "Translate to French.", "input": "Good night"},
        {"messages": [{"role": "user", "content": t} for t in (ITEMS[6], OTHERS[0], ITEMS[7])]},
        ITEMS[1],
        ITEMS[4],
    ]
    expected = [("exact", 0, 0), ("contained", 1, 1), ("near", 2, 4), ("exact", 4, 3)]
    assert found(leaks(train, evals)) == expected


@pytest.mark.parametrize(("stem", "rest"), [("instruction", "context"), ("question", "choices")])
def test_a_stem_that_items_share_is_not_the_item(stem, rest):
    evals = [{stem: "Pick the best.", rest: item} for item in ITEMS]
    train = [*({stem: "Pick the best.", rest: other} for other in OTHERS), f"So {ITEMS[2]}"]
    assert found(leaks(train, evals)) == [("contained", 2, 100)]


def test_an_item_is_found_in_a_tool_calls_arguments():
    call = {
        "function": {"name": "run", "arguments": json.dumps({"code": ITEMS[0].replace(" ", "\n")})}
    }
    train = [{"messages": [{"role": "assistant", "tool_calls": [call]}]}]
    assert found(leaks(train, ITEMS)) == [("exact", 0, 0)]


def test_a_greeting_in_a_script_without_spaces_is_a_stock_phrase_too():
    greetings = ["ありがとうございます", "สวัสดีครับ"]
    leaks([f"abc {greeting} def" for greeting in greetings], greetings, status=0)


def test_an_eval_chat_is_its_question():
    turns = {"system": OTHERS[0], "user": ITEMS[0], "assistant": OTHERS[1]}
    chat = {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
    assert found(leaks([*OTHERS, ITEMS[0]], [chat])) == [("exact", 0, 100)]


def test_near_warns_and_a_template_does_not_count():
    [template] = sentences(1, seed=2, words=80)
    train = [f"{template} {text}" for text in [*OTHERS, edited(ITEMS[0])]]
    evals = [f"{template} {item}" for item in ITEMS]
    assert found(leaks(train, evals, status=0)) == [("near", 0, 100)]


def test_many_copies_of_one_near_row_do_not_make_it_boilerplate():
    train = [{"question": edited(ITEMS[0]), "solution": other} for other in OTHERS]
    assert found(leaks(train, ITEMS, status=0)) == [("near", 0, 0)]


def test_ids_and_sources_count_only_when_asked():
    train = [
        {"id": 7.0, "doc": ["a", "b"], "text": OTHERS[0]},
        {"id": 8, "doc": None, "text": OTHERS[1]},
    ]
    evals = [{"id": "7", "doc": "", "text": ITEMS[0]}, {"id": "x", "doc": "a", "text": ITEMS[1]}]
    assert found(leaks(train, evals, status=0)) == []
    report = leaks(train, evals, "--id-field", "id", "--source-field", "doc")
    assert found(report) == [("shared_id", "7", 0), ("shared_source", "x", 0)]


def test_ids_and_sources_may_have_other_names_on_each_side():
    train = [{"uid": 7, "url": "a", "text": OTHERS[0]}, {"uid": 8, "url": "b", "text": OTHERS[1]}]
    evals = [{"key": "8", "doc": "c", "text": ITEMS[0]}, {"key": "9", "doc": "a", "text": ITEMS[1]}]
    ids = "--train-id-field", "uid", "--eval-id-field", "key"
    sources = "--source-field", "doc", "--train-source-field", "url"
    Path("draw.txt").write_text("9")
    report = leaks(train, evals, *ids, *sources, "--draw", "draw.txt")
    assert found(report) == [("shared_id", 0, 1), ("shared_source", 1, 0)]
    assert report["draws"][0]["kinds"] == {"shared_source": 1}
    status, output = command("leaks", "--train", "train.jsonl", "--eval", "eval.jsonl", *ids[:2])
    assert (status, "Add: --eval-id-field" in output) == (2, True)


def test_tags_are_flagged_either_way_and_only_over_the_limit():
    def rows(texts, **counts):
        tags = [tag for tag, count in counts.items() for _ in range(count)]
        return [
            {"text": text, "tags": [tag, "All"]} for text, tag in zip(texts, tags, strict=False)
        ]

    sides = rows(OTHERS, a=10, b=30, c=20, d=40), rows(ITEMS, a=3, b=1, c=4, e=2)

    def skewed(*options):
        report = leaks(*sides, "--tag-field", "tags", *options, status=0)
        return {finding["tag"]: finding["ratio"] for finding in report["findings"]}

    assert skewed() == {"a": 3, "b": 3, "d": None, "e": None}
    assert skewed("--max-skew", "1.5").keys() == set("abcde")


@pytest.mark.parametrize(
    ("model", "families"),
    [
        ("openai/gpt-4o-2024-08-06", ["GPT"]),
        ("o3-mini", ["GPT"]),
        ("EleutherAI/gpt-neox-20b", ["Pythia"]),
        ("us.anthropic.claude-3-5-sonnet", ["Claude"]),
        ("openai/Meta-Llama-3-8B-GPTQ", ["Llama"]),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", ["Qwen", "DeepSeek"]),
        ("dolphin-philosophy-7b", []),
    ],
)
def test_families(model, families):
    assert families_of(model) == families


def test_a_judge_of_the_teachers_family_warns_and_an_unknown_one_is_said_to_be():
    report = leaks(OTHERS, ITEMS, "--teacher", "gpt-4", "--judge", "o1", "ours-7b", status=0)
    assert [(f["kind"], f["judge"]) for f in report["findings"]] == [("same_family", "o1")]
    assert report["families"][-1] == {"model": "ours-7b", "role": "judge", "family": "unknown"}


def test_repeats_are_marked_if_their_answers_differ():
    texts = [ITEMS[0], ITEMS[0].upper(), ITEMS[1], ITEMS[1]]
    evals = [{"text": text, "answer": answer} for text, answer in zip(texts, "YyYN", strict=True)]
    repeats = leaks(OTHERS, evals, status=0)["findings"]
    assert [(f["eval_id"], f["duplicate_of"], f["answers_differ"]) for f in repeats] == [
        (1, 0, False),
        (3, 2, True),
    ]


@pytest.mark.parametrize(
    ("train", "options", "status"),
    [
        (ITEMS[:3], ["--max-overlap", "10%"], 0),
        (ITEMS[:4], ["--max-overlap", "0.1"], 1),
        (ITEMS[:1], ["--fail-on", "none"], 0),
        (ITEMS[:1], ["--fail-on", "near"], 1),
        ([f"So {ITEMS[0]}"], ["--fail-on", "exact"], 0),
        ([edited(ITEMS[0])], ["--fail-on", "exact,near"], 1),
        (OTHERS, ["--fail-on", "same_family", "--teacher", "gpt-4", "--judge", "gpt-5"], 1),
    ],
)
def test_what_blocks(train, options, status):
    assert leaks(train, ITEMS, *options, status=status)["passed"] == (status == 0)


def test_each_eval_set_is_reported_by_itself():
    paths = [write_rows("a.jsonl", ITEMS[:10]), write_rows("b.jsonl", ITEMS[5:])]
    train = write_rows("train.jsonl", ITEMS[:6] * 2)
    report = as_json("leaks", "--train", train, "--eval", *paths, status=1)
    assert [(each["leaked"], each["ranges"]) for each in report["evals"]] == [
        (6, [[0, 5]]),
        (1, []),
    ]
    assert {(f["kind"], f["train_rows"]) for f in report["findings"]} == {("exact", 2)}


def test_row_order_changes_only_which_row_is_named():
    train = [*OTHERS, *ITEMS[:3], *(f"So {item}" for item in ITEMS[2:6]), *map(edited, ITEMS[5:9])]
    evals = [{"id": number, "text": item} for number, item in enumerate(ITEMS)]
    expected = sorted(each[:2] for each in found(leaks(train, evals)))
    assert [kind for kind, _ in expected] == ["contained"] * 3 + ["exact"] * 3 + ["near"] * 3
    for rows in (train, evals):
        random.Random(0).shuffle(rows)
    assert sorted(each[:2] for each in found(leaks(train, evals))) == expected


def test_in_shards_a_cut_document_is_contained_and_the_bos_can_be_named():
    documents = token_documents(40)
    write_shards("train", [*documents[20:], np.concatenate(documents[:2])], 7, bos=50256)
    write_shards(
        "val", [documents[1], documents[5], documents[30][:16], documents[31][:15]], bos=50256
    )
    report = leaks("train_*.bin", "val_000000.bin", "--bos", "50256")
    assert [each[:2] for each in found(report)] == [("contained", 0), ("contained", 2)]


def test_text_from_the_data_cannot_drive_the_terminal():
    hostile = {"id": "\x1b[2J", "text": "[bold]\x1b]0;title\x07 hello", "tag": "\x1b[31m"}
    path = write_rows("rows.jsonl", [hostile])
    status, output = command("leaks", "--train", path, "--eval", Path(path), "--tag-field", "tag")
    assert (status, "\x1b" in output, "\x07" in output) == (1, False, False)
    assert "[bold]" in output
