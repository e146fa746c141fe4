"""What is dropped from a key, what is keyed and hidden, and what is neither."""

import dataclasses
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import evalcache
from evalcache import Model, Request, Store
from evalcache.hooks.messages import Put
from evalcache.identity.commands import command_without_secrets
from evalcache.keys import make_entry
from evalcache.store.segment import Segment
from tests.support.commands import tree
from tests.support.stores import another_job

FIRST, SECOND = "sk-first-value", "sk-second-value"


@dataclasses.dataclass
class Client:
    api_key: str


def in_config(options):
    return Model("m", config=options), Request("q")


def in_params(options):
    return Model("m"), Request("q", params=options)


def hits_after(place, first, second):
    for options in (first, second):
        model, request = place(options)
        with evalcache.session(report="report.json") as session:
            Store().get_or_compute(model, [request], lambda _: ["a"])
    return session.report["hits"] == 1


def all_that_was_written(capsys):
    parts = [*tree(".").values(), capsys.readouterr().err.encode()]
    for path in Path("store").rglob("*.parquet"):
        parts += [Segment(path).footer.about, str(pq.read_table(path).to_pylist()).encode()]
    return b"".join(parts).decode("latin-1")


@pytest.mark.parametrize("place", [in_config, in_params])
@pytest.mark.parametrize(
    "holding",
    [
        lambda it: {"api_key": it},
        lambda it: {"options": [{"apiKey": it}], "accessToken": it},
        lambda it: {"header": {"X-Auth": it[3:], "token": it[3:]}},
        lambda it: {"client": Client(it)},
        lambda it: {"extra_headers": {"Authorization": f"Bearer {it}", "x-api-key": it}},
        lambda it: {"headers": {"Cookie": f"id={it}", "x-tenant": "a"}},
        lambda it: {"provider": {"name": "p", "key": it}},
        lambda it: {"url": f"https://user:{it}@127.0.0.1/v1"},
        lambda it: {"url": f"https://user:a/{it}@127.0.0.1/v1"},
        lambda it: {"url": f"https://user:{it}#b?c@127.0.0.1/v1"},
        lambda it: {"url": f"https://user:[{it}@127.0.0.1/v1"},
        lambda it: {"urls": [f"https://127.0.0.1/v1?api-key={it}&a=b"]},
    ],
)
def test_a_credential_is_dropped_so_that_a_new_one_hits(place, holding, capsys):
    assert hits_after(place, holding(FIRST), holding(SECOND))
    assert "-value" not in all_that_was_written(capsys)


@pytest.mark.parametrize("place", [in_config, in_params])
@pytest.mark.parametrize(
    "holding",
    [
        lambda it: {"logit_bias": [{"token": it}]},
        lambda it: {"game": {"password": f"#{it}"}},
        lambda it: {"chat_template_kwargs": {"secret": it}},
        lambda it: {"provider": {"key": it}},
        lambda it: {"headers": {"x-unusual": it}},
        lambda it: {"images": {"first": f"https://127.0.0.1/get?key={it}"}},
        lambda it: {"url": f"https://user:80/{it}@127.0.0.1/v1"},
        lambda it: {"url": f"https://user:a@b/{it}@127.0.0.1/v1"},
        lambda it: {"tool_state": {"authorization": it, "secret_key": it}},
        lambda it: {"api_keys": [it], "cookies": {"id": it}},
        lambda it: {"request": {"header": f"Authorization: {it}", "proxy": f"me:{it}@host"}},
        lambda it: {"note": f"https://me:{it}@127.0.0.1/v1\n"},
        lambda it: {"image": f"https://127.0.0.1/a?X-Amz-Signature={it}"},
        lambda it: {"vendor_key": f"{it}-0123456789abcdef"},
    ],
)
def test_what_may_be_a_secret_is_keyed_and_hidden(place, holding, capsys):
    assert not hits_after(place, holding("first-value"), holding("second-value"))
    assert "-value" not in all_that_was_written(capsys)


@pytest.mark.parametrize("place", [in_config, in_params])
@pytest.mark.parametrize(
    "holding",
    [
        lambda it: {"reward_proxy": it},
        lambda it: {"proxy": it},
        lambda it: {"require_authorization": it == 1, "show_headers": False},
        lambda it: {"data_url": f"abfss://container{it}@account/a"},
        lambda it: {"chat_template_kwargs": {"verbose": it}},
        lambda it: {"tool_kwargs": {"timeout": it}},
        lambda it: {"retriever_kwargs": {"batch_size": it}},
        lambda it: {"auth_kwargs": {"token": it}},
        lambda it: {"model_key": f"hf_model-{it}"},
        lambda it: {"url": f"https://127.0.0.1:8000/@org/{it}"},
        lambda it: {"schema": {"api_key": {"type": "string", "maxLength": it}}},
    ],
)
def test_a_name_alone_does_not_drop_a_nested_field(place, holding):
    assert not hits_after(place, holding(1), holding(2))


def test_a_secret_that_the_first_release_stored_is_not_shown_as_a_reason(capsys):
    model, request = in_params({"api_key": FIRST})
    identity = evalcache._api._identify(model, run := another_job())
    entry = make_entry(identity.id, request)
    run.ask(Put(identity, [(entry, b"\xa3old")]))
    assert not hits_after(in_params, {"api_key": SECOND}, {"api_key": SECOND, "top_p": 1})
    assert FIRST not in capsys.readouterr().err + Path("report.json").read_text()


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        (["--api-key", "s3cr3t", "--limit", "5"], "--limit 5"),
        (["--hf_token=s3cr3t", "--max-tokens", "9"], "--max-tokens 9"),
        (["model_name=m,api_key=s3cr3t,eos_token=x"], "model_name=m,api_key=***,eos_token=x"),
        (["--model_args", '{"model": "m", "auth_token": "s3cr3t x"}'], '"model": "m"'),
        (["base_url=https://me:s3/cr3t@127.0.0.1/v1?key=s3cr3t&a=1"], "127.0.0.1/v1"),
        (["sh", "-c", "OPENAI_API_KEY=s3cr3t python a.py --password s3cr3t"], "python a.py"),
        (["curl", "-H", "Authorization: Bearer s3cr3t", "-u", "me:s3cr3t"], "curl"),
        (["--openai-key", "s3cr3t", "--judge-token=s3cr3t", "--api-keys", "s3cr3t"], "--api-keys"),
        (["curl", "-H", "Authorization: Token s3cr3t", "--eos-token", "x"], "--eos-token x"),
        (["run.py", "-k", "s3cr3t", "-n", "5", "-j", "4"], "-k *** -n 5 -j 4"),
        (["sh", "-c", "curl -u me:s3cr3t x && a -k s3cr3t --api-key \\\n  s3cr3t y"], "*** y"),
        (["sh", "-c", "a --api-key\ns3cr3t --password 'a s3cr3t' --limit 5"], "--limit 5"),
        (["--store", "Name=a;AccountKey=s3cr3t==;Suffix=b"], "Suffix=b"),
        (["--args", '{"a": "{\\"api_key\\": \\"s3cr3t\\"}", "b": 1}'], '"b": 1'),
        (["--mcp", "https://127.0.0.1/s/Zx8s3cr3tQ1pL0vB7/mcp"], "/s/***/mcp"),
        (["pretrained=org/Meta-Llama-3.1-8B-Instruct-AWQ-INT4@main"], "3.1-8B-Instruct-AWQ-INT4@"),
        (["--tasks", "mmlu_high_school_european_history|5"], "european_history|5"),
        (["x" * 200_000, "a:" * 100_000, "a=" * 100_000, " " * 200_000 + "end"], "end"),
        (
            ["curl", "-sSu", "me:s3cr3t", "-ume:s3cr3t", "-H", "X-Own: s3cr3t", "--pw", "s3cr3t"],
            "-H",
        ),
        (["a", "--api-keys", "x", "s3cr3t", "--key=x,s3cr3t,limit=5"], "limit=5"),
        (["-c", "os.environ['MY_API_KEY']='s3cr3t'; get(u, auth=('me', 's3cr3t'))"], "get(u,"),
        (["--token-limit", "5", "trust_remote_code=True"], "5 trust_remote_code=True"),
        (["--backend-token", "s3cr3t", "--api-tokens", "s3cr3t", "max_new_tokens=9"], "tokens=9"),
        (["run.py", "sk-proj-s3cr3t", "task-names"], "task-names"),
    ],
)
def test_a_recorded_command_has_no_secret(words, kept):
    command = " ".join(command_without_secrets(words))
    assert ("cr3t" in command, kept in command) == (False, True)
