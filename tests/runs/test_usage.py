"""Prices, `spent` and `saved`, and `evalcache usage`."""

import sys
import time
from pathlib import Path

import pytest

import evalcache
from evalcache import Model, Request, Store, tokens
from evalcache.errors import EvalcacheError
from evalcache.identity.served import Served, ServerFingerprint
from evalcache.identity.servers import Server
from evalcache.keys import ModelIdentity
from evalcache.owner import prices
from evalcache.store import runs, upkeep
from evalcache.store.files import LocalFiles
from tests.support.commands import evalcache as evalcache_command
from tests.support.reports import edit_record, text, write_page
from tests.support.stores import as_json, command

USAGE = {"usage": {"prompt_tokens": 1000, "completion_tokens": 100}}


@pytest.fixture(autouse=True)
def price_of_paid(scratch):
    """A call of the model `paid` costs $0.002 for its input and $0.001 for its output."""
    Path("evalcache.toml").write_text('[prices."paid"]\ninput = 2\noutput = 10.0\n')


def ask(model, queries, response=USAGE):
    Store().get_or_compute(Model(model), map(Request, queries), lambda some: [response] * len(some))


def run(*asked, **options):
    with evalcache.session(**options) as session:
        for model, queries in asked:
            ask(model, queries)
    return session.report


def test_the_summary_and_the_page_show_both_amounts(capsys):
    run(("paid", "ab"))
    run(("vendor/PAID", "z"), ("paid", "abc"))
    line = "  spent 2,200 tokens ($0.0060); hits saved 2,200 tokens ($0.0060)"
    assert line in capsys.readouterr().err
    write_page()
    assert "Saved 2,000 input and 200 output tokens, $0.0060" in text()


def test_an_unknown_price_makes_the_total_unknown(capsys):
    report = run(("paid", "a"), ("other", "a"))
    assert [model["spent"]["dollars"] for model in report["models"]] == [0.003, None]
    assert report["spent"] == {"input_tokens": 2000, "output_tokens": 200, "dollars": None}
    assert "spent 2,200 tokens (at least $0.0030)" in capsys.readouterr().err
    assert run(("paid", "b"), ("other", "a"))["spent"]["dollars"] == 0.003


def test_replies_with_no_tokens_have_no_dollars_and_stop_a_budget():
    with (
        pytest.raises(EvalcacheError, match="did not count its tokens"),
        evalcache.session(max_dollars=5) as session,
    ):
        ask("paid", "a", "a bare text")
        ask("paid", "b", "a bare text")
    assert (session.report["stored"], session.report["spent"]["dollars"]) == (1, None)
    assert run(("paid", "a"))["saved"]["dollars"] is None


def test_a_session_cannot_escape_the_budget_of_its_run():
    with evalcache.session(max_dollars=0.006) as outer:
        run(("paid", "a"), max_dollars=9)
        run(("paid", "b"))
        with pytest.raises(EvalcacheError, match=r"has spent \$0\.0060"):
            run(("paid", "c"), max_dollars=9)
    assert outer.report["spent"]["dollars"] == 0.006
    found = as_json("usage")
    assert (found["runs"], found["spent"]["dollars"]) == (1, 0.006)


def test_the_budget_holds_over_the_processes_of_a_command():
    script = (
        "import sys, evalcache as e; "
        f"e.Store().get_or_compute(e.Model('paid'), [e.Request(sys.argv[1])], lambda _: [{USAGE}])"
    )
    Path("ask.py").write_text(script)
    loop = f"for q in a b c; do {sys.executable} ask.py $q || exit; done"
    done = evalcache_command("run", "--max-dollars", "0.005", "--", "sh", "-c", loop)
    assert (done.returncode, "no further call starts" in done.stderr) == (2, True)
    assert as_json("usage")["spent"]["dollars"] == 0.006


def test_usage_adds_up_runs_and_survives_compact_and_rm(monkeypatch):
    edit_record(run(("paid", "ab")), time=time.time() - 3 * 86_400)
    run(("paid", "abc"), ("other", "a"))
    edit_record(run(("paid", "a")), models=[{"name": "paid", "id": "", "verified": False} | OLD])
    before, recent = as_json("usage"), as_json("usage", "--since", "2d")
    assert (before["runs"], before["uncounted_runs"], before["saved"]["dollars"]) == (2, 1, 0.006)
    assert [(m["name"], m["spent"]["dollars"]) for m in before["models"]] == [
        ("other", None),
        ("paid", 0.009),
    ]
    assert (recent["runs"], recent["spent"]["input_tokens"]) == (1, 2000)
    assert "2 runs: spent 4,400 tokens (at least $0.0090)" in command("usage")[1]

    monkeypatch.setattr(runs, "RUNS_KEPT", 2)
    assert command("compact")[0] == 0
    assert (len(as_json("runs")["runs"]), as_json("usage")) == (2, before)
    assert command("rm", "--all")[0] == 0
    assert as_json("usage") == before | {"uncounted_runs": 0}
    assert as_json("usage", "--since", "2d")["spent"] == recent["spent"]

    [archive] = Path("store/format-1/usage").iterdir()
    archive.write_bytes(archive.read_bytes()[:-9])
    status, output = command("usage")
    assert (status, "is damaged" in output) == (2, True)


# The rest of a model's entry in a record of release 0.2.
OLD = dict.fromkeys(("requests", "hits", "misses", "stored", "failed", "rechecked"), 0)
OLD |= {"reasons": {}, "tasks": []}


def test_a_compact_that_is_cut_short_counts_no_run_twice(monkeypatch):
    run(("paid", "a"))
    before = as_json("usage")
    monkeypatch.setattr(LocalFiles, "delete", lambda self, *names: None)
    for _ in range(2):
        upkeep.forget_runs(LocalFiles("store"), keep=0)
    assert len(list(Path("store/format-1/usage").iterdir())) == 2
    assert as_json("usage") == before


@pytest.mark.parametrize(
    "table",
    [
        "[prices.gpt-4.1]\ninput = 1\noutput = 2",
        "[prices.m]\ninput = 1",
        '[prices.m]\ninput = "1,5"\noutput = 2',
        "[prices.m]\ninput = -1\noutput = nan",
        "prices = 'list.csv'",
    ],
)
def test_a_wrong_price_is_named_before_the_run(table):
    Path("evalcache.toml").write_text(table)
    with pytest.raises(EvalcacheError, match=r"evalcache\.toml, (the price of|prices must)"):
        run()


@pytest.mark.parametrize("limit", [-1, float("nan")])
def test_a_limit_must_be_an_amount(limit):
    with pytest.raises(EvalcacheError, match="--max-dollars takes"):
        run(max_dollars=limit)


def served(name, root, snapshot=None, **facts):
    model = ModelIdentity(name, {}, {}, verified=False)
    found = ServerFingerprint(facts, False, "", snapshot=snapshot)
    return ModelIdentity(
        name, {}, {}, False, served=Served(Server(root, name), found, model, False)
    )


def test_list_prices_follow_the_library_s_tiers_and_prompt_cache():
    library = pytest.importorskip("genai_prices")
    price = prices.list_price(served("claude-sonnet-4-5", "https://api.anthropic.com"))
    for size in (10_000, 300_000):
        used = {"input_tokens": size, "output_tokens": 9}
        used |= {"cache_read_tokens": 4000, "cache_write_tokens": 500}
        expected = library.calc_price(library.Usage(**used), "claude-sonnet-4-5").total_price
        assert price.of(used, calls=1) == pytest.approx(float(expected))


def test_only_a_provider_s_model_has_a_list_price():
    pytest.importorskip("genai_prices")
    assert prices.list_price(served("prod", "https://a.openai.azure.com", "gpt-4o-2024-08-06"))
    assert prices.list_price(served("mistral-7b", "http://gateway.test"))
    assert not prices.list_price(served("mistral-7b", "http://gpu.test", backend="vLLM"))
    assert not prices.list_price(ModelIdentity("mistral-7b", {}, {}, verified=True))


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (
            [
                {"message": {"usage": {"input_tokens": 5, "cache_read_input_tokens": 90}}},
                {"usage": {"output_tokens": 7, "input_tokens": None}},
            ],
            {"input_tokens": 95, "output_tokens": 7, "cache_read_tokens": 90},
        ),
        (
            [{"usage": {"prompt_tokens": 95, "total_tokens": 95, "cache_read_input_tokens": 90}}],
            {"input_tokens": 95, "cache_read_tokens": 90},
        ),
        (
            [{"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}}],
            {"input_tokens": 9, "cache_read_tokens": 4},
        ),
        (
            [{"usageMetadata": {"promptTokenCount": 5, "totalTokenCount": 45}}],
            {"input_tokens": 5, "output_tokens": 40},
        ),
        ([{"prompt_eval_count": 5, "eval_count": 2}], {"input_tokens": 5, "output_tokens": 2}),
        ([{"usage": {"prompt_tokens": -5}}, "text", {"usage": "none"}], {}),
    ],
    ids=["Anthropic's stream", "a gateway", "OpenAI", "Gemini's thinking", "ollama", "nonsense"],
)
def test_each_api_s_tokens_are_read_and_read_back(events, expected):
    assert tokens.in_reply(events) == expected
    assert tokens.in_responses([{"usage": expected}]) == expected
