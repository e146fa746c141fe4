"""No byte of a store, a report or a pack holds a secret of the run."""

import json
import random
import string
import sys
from base64 import b64encode
from pathlib import Path

import openai
import pytest
import requests

import evalcache
from evalcache import Model, Request, Store
from tests.support.commands import counts, run_ok
from tests.support.scripted_server import Response, completion, stream
from tests.support.stores import all_stored_bytes, command, replay_of

# These are credentials, so they are masked even where the model reads or says them.
HELD = [
    lambda it: {"env": {"OPENAI_API_KEY": it}},
    lambda it: {"env": {"DB_PASSWORD": it}},
    lambda it: {"env": {"DATABASE_URL": f"postgres://me:{it}@127.0.0.1/db"}},
    lambda it: {"env": {"STORAGE": f"AccountName=a;AccountKey={it};Suffix=b"}},
    lambda it: {"env": {"HF_TOKEN_WRITE": it}},
    lambda it: {"env": {"OPENAI_API_KEYS": f"first-key-1,{it}"}},
    lambda it: {"env": {"CUSTOM_HEADERS": f"x-api-key: {it}"}},
    lambda it: {"env": {"REMOTE": f"https://{it}@127.0.0.1/a.git"}},
    lambda it: {"headers": {"Cookie": f"a=1; session={it}; b=2"}},
    lambda it: {"headers": {"Authorization": f"Basic {b64encode(f'me:{it}'.encode()).decode()}"}},
    lambda it: {"headers": {"Authorization": f"Bearer {it}"}},
    lambda it: {"headers": {"x-gateway-virtual-key": it}},
]
IN_PROMPTS = [
    lambda it: {"messages": [{"role": "user", "content": f"Use {it} now."}]},
    lambda it: {"messages": [{"role": "user", "content": "q"}, {"role": "tool", "content": it}]},
    lambda it: {"messages": [{"role": "user", "content": json.dumps({"a": json.dumps(it)})}]},
    lambda it: {"tools": [{"type": "function", "function": {"description": it}}]},
]
# Nobody has called these secrets, so only their place keeps them out.
IN_OPTIONS = [
    lambda it: {"tools": [{"type": "mcp", "server_url": f"https://127.0.0.1/s/{it}/mcp"}]},
    lambda it: {"tools": [{"type": "mcp", "server_url": f"https://127.0.0.1/mcp?t={it}"}]},
    lambda it: {"tools": [{"type": "mcp", "authorization": it[::-1]}]},
    lambda it: {"data": {"connection": f"AccountName=a;AccountKey={it}"}},
    lambda it: {"extra": json.dumps({"api_key": it})},
    lambda it: {"prompt_cache_key": it},
    lambda it: {"never_heard_of": [[{"x": it}]]},
]


def new_secret(rng):
    return "".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(16, 40))) + "7"


def echo(path, body):
    """Repeat the prompt as the answer, and the options beside it. A seed makes the call fail."""
    if "seed" in body:
        return Response({"error": {"message": f"Bad request: {json.dumps(body)}"}}, 400)
    return completion(json.dumps(body["messages"])) | {"request": body}


@pytest.mark.parametrize("seed", range(12))
def test_a_secret_at_random_places_is_in_no_stored_byte(scripted, monkeypatch, capsys, seed):
    rng, scripted.respond = random.Random(seed), echo
    held, unknown = new_secret(rng), new_secret(rng)
    holder = HELD[seed % len(HELD)](held)
    for name, value in holder.get("env", {}).items():
        monkeypatch.setenv(name, value)
    flag = rng.choice([["-k"], ["--api-key"], ["--whatever"], []])
    monkeypatch.setattr(sys, "argv", ["script.py", *flag, unknown, f"note={held}"])
    plain = {"model": "m", "messages": [{"role": "user", "content": "q"}]}
    bodies = [plain | rng.choice(IN_PROMPTS)(held) for _ in range(3)]
    bodies += [plain | rng.choice(IN_OPTIONS)(rng.choice([held, unknown])) for _ in range(5)]
    bodies += [rng.choice(bodies[:3]) | {"seed": 1}, rng.choice(bodies[3:]) | {"seed": 1}]

    def script(**changed):
        url, headers = f"{scripted.url}/chat/completions", holder.get("headers")
        return [requests.post(url, json=each | changed, headers=headers).text for each in bodies]

    vouched = {"reuse_across": ["links"]}  # An MCP server's answers may change unseen.
    with evalcache.session(report="cold.json", **vouched):
        cold = script()
    with evalcache.session(tag="run", **vouched) as warm:
        assert script() == cold
    assert counts(warm.report) == (8, 2)
    with evalcache.session(report="changed.json"):
        script(top_p=0.5)
        model = Model("own", config={"system_prompt": held, "other": unknown})
        Store().put(model, [Request(held, params={"other": unknown})], [{"said": held}])
    with replay_of("run", **vouched):
        assert script() == cold
    assert command("export", "rows.jsonl")[0] == 0
    written = all_stored_bytes() + capsys.readouterr().err.encode()
    secrets = [held, unknown, held[::-1], unknown[::-1]]
    assert (b'"q"' in written, [each for each in secrets if each.encode() in written]) == (True, [])


def test_a_key_that_only_a_child_holds_is_masked_and_a_stranger_replays_without_it(scripted):
    scripted.respond, secret = echo, new_secret(random.Random(100))
    script = f"""if True:
        import os, sys, urllib.request, json
        os.environ.setdefault("TOOL_TOKEN", sys.stdin.read())
        body = {{"model": "m", "messages": [{{"content": os.environ["TOOL_TOKEN"]}}]}}
        reply = urllib.request.urlopen("{scripted.url}/chat/completions", json.dumps(body).encode())
        assert os.environ["TOOL_TOKEN"] in reply.read().decode()
    """
    run_ok(sys.executable, "-c", script, flags=["--tag", "run"], input=secret)
    assert command("pack", "run", "run.zip")[0] == 0
    assert secret.encode() not in all_stored_bytes()
    flags = ["--store", "empty", "--from", "run.zip", "--replay"]
    report = run_ok(sys.executable, "-c", script, flags=flags, input="another-token-1")
    assert report["packs"][0]["matches"]


def test_a_reply_with_a_credential_that_the_run_lacks_is_not_served_masked(monkeypatch):
    def answer():
        return Store().get_or_compute(Model("m"), [Request("q")], lambda _: ["is Hunter-22"])

    monkeypatch.setenv("DB_PASSWORD", "Hunter-22")
    assert (answer(), b"Hunter" in all_stored_bytes()) == (["is Hunter-22"], False)
    monkeypatch.delenv("DB_PASSWORD")
    assert answer() == ["is Hunter-22"]


def test_a_stream_that_spreads_a_key_over_its_events_is_masked_and_hits(scripted, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "Left-half+Right-half")
    texts = ("It is Left-half", "+Right", "-half, twice: Left-", "half+Right-half.")
    parts = [{"choices": [{"delta": {"content": text}}]} for text in texts]
    scripted.respond = lambda path, body: stream(*parts, "[DONE]")
    for expected in ((0, 1), (1, 0)):
        with evalcache.session() as session:
            client = openai.OpenAI(base_url=scripted.url, api_key="dummy")
            chunks = client.chat.completions.create(model="m", messages=[{}], stream=True)
            said = "".join(chunk.choices[0].delta.content for chunk in chunks)
        assert (counts(session.report), said) == (expected, "".join(texts))
    assert b"half" not in all_stored_bytes()


@pytest.mark.parametrize(
    ("name", "value"), [("SORT_KEY", "created_at"), ("EOS_TOKEN", "<|im_end|>")]
)
def test_a_variable_that_only_has_a_credential_s_name_is_not_masked(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    Store().put(Model("m"), [Request(value)], [value])
    monkeypatch.delenv(name)
    assert Store().get(Model("m"), [Request(value)]) == [value]


def test_pack_checks_again_for_a_credential_that_the_run_did_not_hold(monkeypatch):
    with evalcache.session(tag="run"):
        Store().get_or_compute(Model("m"), [Request("use Late-Token-71")], lambda _: ["a"])
    monkeypatch.setenv("SERVICE_TOKEN", "Late-Token-71")
    status, output = command("pack", "run", "run.zip")
    assert (status, "SERVICE_TOKEN" in output, Path("run.zip").exists()) == (2, True, False)


def test_a_password_that_is_part_of_a_placeholder_leaves_that_whole(monkeypatch):
    def answer():
        return Store().get_or_compute(Model("m"), [Request("q")], lambda _: ["is Hunter-22"])

    monkeypatch.setenv("DB_PASSWORD", "Hunter-22")
    monkeypatch.setenv("OTHER_PASSWORD", "e-secret")
    for expected in ((0, 1), (1, 0)):
        with evalcache.session(tag="run") as session:
            assert answer() == ["is Hunter-22"]
        assert counts(session.report) == expected
    with replay_of("run"):
        assert answer() == ["is Hunter-22"]


def test_a_lasting_key_stays_masked_beside_a_new_token_for_every_call(scripted):
    scripted.respond = echo
    script = f"""if True:
        import json, urllib.request
        for number in range(600):
            text = "Use Lasting-Key-7 or Signed-Token-350" if number == 599 else str(number)
            body = {{"model": "m", "messages": [{{"content": text}}], "api_key": "Lasting-Key-7"}}
            request = urllib.request.Request(
                "{scripted.url}/chat/completions",
                json.dumps(body).encode(),
                {{"Authorization": f"Bearer Signed-Token-{{number:03}}"}},
            )
            urllib.request.urlopen(request).read()
    """
    assert counts(run_ok(sys.executable, "-", input=script)) == (0, 600)
    assert b"Lasting-Key-7" not in all_stored_bytes()
    assert b"Signed-Token-350" not in all_stored_bytes()


def test_a_reply_may_repeat_the_name_and_description_of_a_tool_s_password(scripted):
    scripted.respond = echo
    schema = {"properties": {"password": {"description": "The password of the account"}}}
    tool = {"type": "function", "function": {"name": "log_in", "parameters": schema}}
    body = {"messages": [{"content": "q"}], "tools": [tool]}
    for expected in ((0, 1), (1, 0)):
        with evalcache.session() as session:
            reply = requests.post(f"{scripted.url}/chat/completions", json=body).json()
        assert (counts(session.report), reply["request"]) == (expected, body)


@pytest.mark.parametrize("choice", [["--task", "t"], ["--older-than", "0s"], ["--max-size", "0"]])
def test_rm_takes_a_prompt_out_of_the_records_too(choice):
    for text in ("A private matter of mine.", "A private matter of yours."):
        with evalcache.session():
            asked = [Request(text, task="t"), Request("Private, and failed.", task="t")]
            Store().get_or_compute(Model("m"), asked, lambda missing: ["a", None])
    assert b"private matter" in all_stored_bytes("store/format-1/runs")
    assert command("rm", *choice)[0] == 0
    assert b"rivate" not in all_stored_bytes()
