"""Asks one question through each of many SDKs and routes, and prints the answers as JSON.

It runs in `.tools/sdks`, which has those SDKs and no evalcache. All clients point at loopback.
"""

import asyncio
import json
import os
import sys
import urllib.request

ROOT, KEY = sys.argv[1], "dummy-secret-key"
ASKED = [{"role": "user", "content": "question"}]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", DSPY_CACHEDIR="dspy-cache", DO_NOT_TRACK="1")


def post(path, body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(ROOT + path, json.dumps(body).encode(), headers)
    return urllib.request.urlopen(request)


def with_boto3():
    import boto3
    from botocore.config import Config

    login = {"aws_access_key_id": "dummy", "aws_secret_access_key": KEY, "region_name": "us-east-1"}
    config = Config(retries={"max_attempts": 0})
    client = boto3.client("bedrock-runtime", endpoint_url=ROOT, config=config, **login)
    chat = {"modelId": "lab.m-v1:0", "messages": [{"role": "user", "content": [{"text": "q"}]}]}
    raw = {"modelId": "lab.m-v1:0", "body": json.dumps({"prompt": "question"})}
    yield lambda: client.converse(**chat)["output"]
    yield lambda: list(client.converse_stream(**chat)["stream"])

    def invoke():
        body = client.invoke_model(**raw)["body"]
        body.set_socket_timeout(30)
        return json.load(body)

    yield invoke
    yield lambda: list(client.invoke_model_with_response_stream(**raw)["body"])


def with_cohere():
    import cohere

    client = cohere.ClientV2(KEY, base_url=ROOT)
    once = {"model": "m", "request_options": {"max_retries": 0}}
    yield lambda: client.chat(messages=ASKED, **once).message
    yield lambda: list(client.chat_stream(messages=ASKED, **once))
    yield lambda: client.embed(texts=["q"], input_type="search_query", **once).embeddings
    yield lambda: client.rerank(query="q", documents=["a"], **once).results


def with_dspy():
    import dspy

    model = dspy.LM("openai/m", api_base=f"{ROOT}/v1", api_key=KEY, cache=False, num_retries=0)
    yield lambda: model("question")
    yield lambda: asyncio.run(model.acall("question"))


def with_mistral():
    from mistralai.client import Mistral

    client = Mistral(api_key=KEY, server_url=ROOT)
    yield lambda: [part.data.choices for part in client.chat.stream(model="m", messages=ASKED)]


def with_openai():
    import openai

    client = openai.OpenAI(base_url=f"{ROOT}/v1", api_key=KEY, max_retries=0)
    sound = (f"clip-{os.getpid()}.wav", b"RIFF\r\n--\x00\xff")
    yield lambda: client.moderations.create(model="m", input="q").results[0].category_scores.hate
    yield lambda: client.audio.transcriptions.create(model="m", file=sound).text
    yield lambda: client.audio.speech.create(model="m", voice="alloy", input="q").content


def with_google():
    from google import genai

    gemini = genai.Client(api_key=KEY, vertexai=False, http_options={"base_url": ROOT})
    yield lambda: gemini.models.embed_content(model="m", contents="q").embeddings
    vertex = genai.Client(api_key=KEY, vertexai=True, http_options={"base_url": ROOT})
    yield lambda: vertex.models.embed_content(model="text-embedding-005", contents="q").embeddings


def with_anthropic_on_vertex():
    import anthropic

    where = {"region": "us-east5", "project_id": "p", "base_url": f"{ROOT}/v1"}
    client = anthropic.AnthropicVertex(access_token=KEY, max_retries=0, **where)
    yield lambda: client.messages.create(model="m", max_tokens=9, messages=ASKED).content


def with_ollama():
    import ollama

    client = ollama.Client(ROOT)
    yield lambda: client.embed("m", "q").embeddings
    yield lambda: client.embeddings("m", "q").embedding


def with_urllib():
    chat = {"model": "m", "messages": ASKED}
    yield lambda: json.load(post("/tgi/generate", {"inputs": "q"}))
    yield lambda: post("/sglang/generate", {"text": "q"}).read(9999)
    yield lambda: list(post("/v1/chat/completions", chat | {"stream": True}))


def with_urllib3():
    import urllib3

    pool, url, chat = urllib3.PoolManager(), f"{ROOT}/v1/chat/completions", {"messages": ASKED}
    yield lambda: pool.request("POST", url, json=chat, retries=False).json()
    yield lambda: pool.request("POST", url, json=chat, retries=False, preload_content=False).data


answers = []
for name in sys.argv[2:]:
    for ask in globals()[f"with_{name}"]():
        try:
            answers.append(repr(ask()))
        except Exception as error:
            answers.append(f"failed: {type(error).__name__}: {error}")
print(json.dumps(answers))
