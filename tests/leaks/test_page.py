"""`--html` writes every finding to one page, on which no text from the data can run."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from evalcache.leaks.text.excerpts import highlight_shared
from tests.support.corpora import leaks, sentences, write_rows
from tests.support.stores import command

ITEMS, OTHERS = sentences(300), sentences(20, seed=1)
MARKUP = '</script><img src=x onerror="document.title=1"><script>document.title=1</script>\ud800'


def cards():
    [data] = re.findall(r'type="application/json">(.*?)</script>', Path("page.html").read_text())
    return json.loads(data)


def test_every_finding_is_on_the_page_with_its_match_marked():
    train = [f"{OTHERS[0]} {item} {OTHERS[1]}" for item in ITEMS]
    report = leaks(train, [*ITEMS, ITEMS[0]], "--html", "page.html")
    assert [card["kind"] for card in cards()] == [f["kind"] for f in report["findings"]]
    before, match, after = cards()[7]["evidence"]
    assert (match, after) == (ITEMS[7], f" {OTHERS[1]}")
    assert before.endswith(f"{OTHERS[0][-50:]} ")
    assert cards()[7]["where"] == "train.jsonl, row 7"


@pytest.mark.parametrize(
    ("item", "copy", "expected"),
    [
        ("A cat sat on my red mat now", "a cat sat on a red mat now", "a cat sat on|red mat now"),
        ("Which is red?\nMars", "Q: Which is red? A. Mars", "Which is red|Mars"),
        ("Caf\u00e9 at noon", "<p>CAF&Eacute; <b>at</b> noon.</p>", "CAF&Eacute; <b>at</b> noon"),
        ("水獭为什么牵手", "问\uff1a水獭为什么牵手\uff1f", "水獭为什么牵手"),
        ("Nothing alike at all", "Other words", ""),
    ],
)  # fmt: skip
def test_the_marks_lose_no_text(item, copy, expected):
    ours, theirs = highlight_shared(item, copy)
    assert ("".join(ours), "".join(theirs), "|".join(theirs[1::2])) == (item, copy, expected)


def test_sets_draws_and_tags_have_their_figures():
    train = [{"text": text, "tag": "common"} for text in [*OTHERS, *ITEMS[:5]]]
    evals = [{"text": text, "tag": ["common", "rare"][n % 2]} for n, text in enumerate(ITEMS[:20])]
    Path("draw.txt").write_text("0 1 2 19")
    leaks(train, evals, "--tag-field", "tag", "--draw", "draw.txt", "--html", "page.html")
    text = " ".join(re.sub("<.*?>", " ", Path("page.html").read_text()).split())
    assert "eval.jsonl read from: text 20 5 (25.0%) 5 (25.0%)" in text
    assert "draw draw.txt 4 3 (75.0%) 3 (75.0%)" in text
    assert "rare skewed 10 (50.0%) 0 (0.0%) one side only" in text


@pytest.mark.parametrize("target", ["eval.jsonl", "data/page.html", "data", "out/page.html"])
def test_the_page_replaces_no_input_and_joins_no_training_data(target):
    write_rows("data/a.jsonl", OTHERS)
    sides = ["--train", "data", "--eval", write_rows("eval.jsonl", ITEMS), "--write-clean", "out"]
    status, output = command("leaks", *sides, "--html", target)
    assert (status, "--html" in output) == (2, True)


@pytest.mark.slow
def test_a_browser_shows_markup_as_text():
    if not (browser := shutil.which("chromium")):
        pytest.skip("the page's test needs `chromium` on PATH")
    rows = [{"id": MARKUP, "text": f"{ITEMS[0]} {MARKUP}", "tag": MARKUP}]
    leaks(rows, rows, "--tag-field", "tag", "--html", "page.html")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    flags += ["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    ended = subprocess.run(
        [browser, *flags, "--user-data-dir=profile", "--dump-dom", Path("page.html").resolve()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (shown := ended.stdout), ended.stderr
    assert "<title>Leak check: blocked" in shown and "<img" not in shown
    assert f"Item {html.escape(MARKUP[:-1], quote=False)}" in shown
    assert f"<mark>{ITEMS[0]}" in shown
    assert "default-src 'none'" in shown
