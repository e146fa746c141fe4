"""--ignore-text and --ignore-field, over HTTP."""

import shlex
import uuid
from pathlib import Path

import pytest
import requests

import evalcache
from tests.support.commands import counts
from tests.support.scripted_server import completion
from tests.support.stores import command, replay_of


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def with_tool(name, output):
    call = turn("assistant", None, tool_calls=[{"id": name, "function": {"name": "pwd"}}])
    return [turn("user", "Where?"), call, turn("tool", output, tool_call_id=name)]


# Each gives what is sent in run n, beside a plain question.
VARYING = {
    "clock": lambda n: {"messages": [turn("system", f"2026-01-0{n}T10:0{n}"), turn("user", "q")]},
    "clock in the question": lambda n: {"messages": [turn("user", f"It is 10:00:0{n}. Late?")]},
    "uuid": lambda n: {"messages": [turn("user", f"Open {uuid.UUID(int=n)} now.")]},
    "path": lambda n: {"messages": with_tool("call", f"/tmp/tmpab_cd12{n}/work")},
    "call id": lambda n: {"messages": with_tool(f"call_{n}", "here")},
    "label": lambda n: {"metadata": {"session_id": f"Session-{n}", "team": "a"}},
    "header": lambda n: {"headers": {"X-Session-Id": f"Session-{n}"}},
}


@pytest.fixture
def post(scripted):
    def post(headers=None, **fields):
        body = {"model": "m", "messages": [turn("user", "q")], **fields}
        requests.post(f"{scripted.url}/chat/completions", json=body, headers=headers)
        return body

    return post


@pytest.mark.parametrize("name", VARYING)
def test_the_option_that_explain_prints_makes_it_hit_and_replay(post, scripted, capsys, name):
    for number in (1, 2):
        with evalcache.session() as session:
            post(**VARYING[name](number))
    assert counts(session.report) == (0, 1)
    words = shlex.split(command("explain")[1].splitlines()[-1])
    rules = {"ignore_text": [], "ignore_field": []}
    for option, value in zip(words[::2], words[1::2], strict=True):
        rules[option[2:].replace("-", "_")].append(value)

    # The rules are keyed, so the first run with them misses.
    for number, expected in ((3, (0, 1)), (4, (1, 0))):
        with evalcache.session(tag="run", **rules) as session:
            sent = post(**VARYING[name](number))
        assert counts(session.report) == expected
        assert (scripted.bodies[-1] == sent) or number == 4
    assert f"left out of the keys: {shlex.join(words)}" in capsys.readouterr().err
    Path("evalcache.toml").write_text("ignore-text = 'of the reviewer'")
    with replay_of("run"):
        post(**VARYING[name](5))


def test_a_hit_repeats_the_ignored_field_of_its_own_request(scripted):
    scripted.respond = lambda path, body: completion("a") | {"metadata": body["metadata"]}
    for label in ("The first session", "The second session"):
        body = {"model": "m", "messages": [turn("user", "q")], "metadata": {"label": label}}
        with evalcache.session(ignore_field="metadata.label"):
            reply = requests.post(f"{scripted.url}/chat/completions", json=body).json()
    assert (reply["metadata"], scripted.take_count()) == ({"label": label}, 1)


def test_explain_suggests_nothing_where_the_words_have_changed_too(post):
    for text in ("At 10:00:01 say yes to all of this.", "At 10:00:02 say no to all of this."):
        with evalcache.session():
            post(messages=[turn("user", text)])
    shown = command("explain")[1]
    assert ("prompt changed" in shown, "--ignore" in shown) == (True, False)


def test_the_config_s_rules_leave_out_no_more_than_they_name(post):
    Path("evalcache.toml").write_text("ignore_text = ['run-\\d+']\nignore-field = 'metadata.run'")

    def hits(text, **metadata):
        with evalcache.session() as session:
            post(messages=[turn("user", text)], metadata=metadata)
        return session.report["hits"]

    assert hits("a run-1", run=1, team=1) == 0
    assert hits("a run-2", run=2, team=1) == 1
    assert hits("b run-1", run=1, team=1) == hits("a run-1", run=1, team=2) == 0


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--ignore-text", "(", "no regular expression"),
        ("--ignore-text", "", "takes a pattern"),
        ("--ignore-field", "a..b", "takes a name"),
        ("--ignore-field", "messages", "would share one answer"),
    ],
)
def test_a_bad_rule_is_refused_in_one_sentence(option, value, cause):
    status, output = command("run", option, value, "--", "true")
    assert (status, cause in output) == (2, True)
