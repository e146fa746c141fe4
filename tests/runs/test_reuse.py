"""--reuse-across: one kind of change does not matter, on the user's word."""

from pathlib import Path

import pytest

import evalcache
from evalcache import Model, Request, Store
from evalcache.errors import RecheckError
from evalcache.hooks.messages import Put
from evalcache.keys import ModelIdentity, make_entry
from evalcache.owner.borrowing import compatible_models
from evalcache.store.layout import open_store
from evalcache.store.partition import Partitions
from tests.adapters.contract.job import CLIENTS, Job
from tests.adapters.contract.job import run as run_with
from tests.support.commands import counts
from tests.support.openai_server import serving
from tests.support.stores import another_job, as_json, command

BUILT_IN = {"harness": "lm-eval 1", "source": ["h1"], "weights": "w", "config.strict": 1}
CUSTOM = BUILT_IN | {"source": ["h1", "own"]}


def ask(url, questions, **options):
    def compute(asked):
        return [f"{url} {request.query} {at}" for at, request in enumerate(asked)]

    with evalcache.session(**options) as session:
        model = Model("m", config={"base_url": url})
        answers = Store().get_or_compute(model, map(Request, questions), compute)
    return answers, session.report


@pytest.mark.parametrize(
    ("own", "change", "across"),
    [
        (BUILT_IN, {"harness": "lm-eval 2", "source": ["h2"]}, ["harness"]),
        (CUSTOM, {"source": ["h2", "own"]}, ["harness"]),
        (CUSTOM, {"source": ["edited", "h1"]}, ["code"]),
        (CUSTOM, {"harness": "lm-eval 2", "source": ["edited", "h2"]}, ["code", "harness"]),
        (BUILT_IN, {"source": ["h1", "a patch"]}, None),
        (BUILT_IN, {"harness": "lighteval 1"}, None),
        (BUILT_IN, {"harness": "lm-eval 2", "weights": "other"}, None),
        (BUILT_IN, {"harness": "lm-eval 2", "config.strict": True}, None),
        (BUILT_IN, {"harness": "lm-eval 2", "model_version": "2"}, None),
    ],
)
def test_each_change_needs_its_own_word_and_all_else_must_be_equal(own, change, across):
    stored = ModelIdentity("m", own | change, {}, True)
    another_job().ask(Put(stored, [(make_entry(stored.id, Request("q")), b"\xa1a")]))
    stores = [Partitions(open_store("store"))]
    model = ModelIdentity("m", own, {}, True, harness_code=frozenset({"h1"}))
    found = [lender.across for lender in compatible_models(stores, model, "", ())]
    assert found == [across] * bool(across)


@pytest.mark.parametrize("client", CLIENTS)
def test_another_address_hits_with_the_flag_and_is_offered_without(client, api_server, capsys):
    first = run_with(client, Job(api_server.url))
    with serving() as other:
        borrowed = run_with(client, Job(other.url), reuse_across=["url"])
        assert (borrowed.answers, borrowed.counts, other.requests) == (first.answers, (3, 0), [])
        [lender] = borrowed.report["borrowed"]
        assert (lender["id"], lender["hits"]) == (first.report["models"][0]["id"], 3)
        assert run_with(client, Job(other.url), reuse_across=["harness", "code"]).counts == (0, 3)
    assert capsys.readouterr().err.count("add: --reuse-across url") == 1


def test_the_oldest_lender_wins_and_no_draw_is_served_twice():
    ask("http://b", "q")
    ask("http://a", "qq")
    answers = ask("http://c", "qqq", reuse_across="url")[0]
    assert answers == ["http://b q 0", "http://a q 1", "http://c q 0"]
    ask("http://0", "qqq")
    assert ask("http://c", "qqq", reuse_across="url")[0] == answers


def test_a_recheck_takes_borrowed_hits_first():
    ask("http://a", "x")
    for question in "bcdefghijk":
        ask("http://b", question)
    with pytest.raises(RecheckError, match="http://a x"):
        ask("http://b", "bcdefghijkx", reuse_across="url", recheck=1)


def test_borrowed_answers_are_kept_by_a_tag_and_replay_from_a_pack():
    ask("http://a", "xy")
    answers, report = ask("http://b", "xyz", reuse_across="url", tag="paper")
    assert as_json("rm", "--model", "m")["kept"] == 3
    assert "--reuse-across url" in command("pack", "paper", "p.zip")[1]
    assert as_json("diff", "paper", "paper")["paired"] == 3
    options = {"store": "empty", "sources": "p.zip", "replay": True, "reuse_across": "url"}
    again, replayed = ask("http://b", "xyz", **options)
    assert (again, replayed["receipt"]) == (answers, report["receipt"])


@pytest.mark.parametrize("line", ['reuse-across = ["url"]', 'reuse_across = "URL, code"'])
def test_it_can_stand_in_the_project_s_file(line):
    ask("http://a", "x")
    Path("evalcache.toml").write_text(line)
    assert counts(ask("http://b", "x")[1]) == (1, 0)


def test_an_unknown_word_is_refused():
    with pytest.raises(evalcache.EvalcacheError, match="cannot be 'weights'"):
        ask("http://a", "x", reuse_across=["weights"])
