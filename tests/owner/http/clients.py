"""One question through each real client. Each returns the answer's parts, as they arrived."""

import asyncio
import json

import aiohttp
import anthropic
import httpx
import litellm
import openai
import requests
from google import genai

ASKED = [{"role": "user", "content": "question"}]
KEY = "sk-dummy-secret"


def deltas(chunks):
    return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]


def openai_chat(root, stream, client=None):
    client = client or openai.OpenAI(base_url=f"{root}/v1", api_key=KEY, max_retries=0)
    reply = client.chat.completions.create(model="m", messages=ASKED, stream=stream)
    return deltas(reply) if stream else [reply.choices[0].message.content]


def azure(root, stream):
    options = {"api_key": KEY, "api_version": "2024-10-21", "max_retries": 0}
    return openai_chat(root, stream, openai.AzureOpenAI(azure_endpoint=root, **options))


async def openai_async(root, stream):
    async with openai.AsyncOpenAI(base_url=f"{root}/v1", api_key=KEY, max_retries=0) as client:
        reply = await client.chat.completions.create(model="m", messages=ASKED, stream=stream)
        return deltas([c async for c in reply]) if stream else [reply.choices[0].message.content]


def openai_completions(root, stream):
    client = openai.OpenAI(base_url=f"{root}/v1", api_key=KEY, max_retries=0)
    reply = client.completions.create(model="m", prompt="question", stream=stream)
    return [part.choices[0].text for part in (reply if stream else [reply])]


def openai_responses(root, stream):
    client = openai.OpenAI(base_url=f"{root}/v1", api_key=KEY, max_retries=0)
    reply = client.responses.create(model="m", input="question", stream=stream)
    return [e.delta for e in reply if e.type.endswith("delta")] if stream else [reply.output_text]


def anthropic_messages(root, stream):
    client = anthropic.Anthropic(base_url=root, api_key=KEY, max_retries=0)
    options = {"model": "m", "messages": ASKED, "max_tokens": 9}
    if not stream:
        return [client.messages.create(**options).content[0].text]
    with client.messages.stream(**options) as events:
        return list(events.text_stream)


def google_client(root):
    return genai.Client(api_key=KEY, vertexai=False, http_options={"base_url": root})


def google(root, stream):
    with google_client(root) as client:
        if stream:
            parts = client.models.generate_content_stream(model="m", contents="question")
            return [part.text for part in parts]
        return [client.models.generate_content(model="m", contents="question").text]


async def google_async(root, stream):
    async with google_client(root).aio as client:
        if stream:
            parts = await client.models.generate_content_stream(model="m", contents="question")
            return [part.text async for part in parts]
        return [(await client.models.generate_content(model="m", contents="question")).text]


def litellm_options(root, stream):
    where = {"api_base": f"{root}/v1", "api_key": KEY, "max_retries": 0, "caching": False}
    return {"model": "openai/m", "messages": ASKED, "stream": stream, **where}


def litellm_sync(root, stream):
    reply = litellm.completion(**litellm_options(root, stream))
    return deltas(reply) if stream else [reply.choices[0].message.content]


async def litellm_async(root, stream):
    litellm.in_memory_llm_clients_cache.flush_cache()  # Its clients belong to one event loop.
    reply = await litellm.acompletion(**litellm_options(root, stream))
    return deltas([c async for c in reply]) if stream else [reply.choices[0].message.content]


def requests_to_ollama(root, stream):
    body = {"model": "m", "messages": ASKED, "stream": stream}
    with requests.post(f"{root}/api/chat", json=body, stream=stream) as reply:
        reply.raise_for_status()
        parts = reply.iter_content(None) if stream else [reply.content]
        return [json.loads(part)["message"]["content"] for part in parts]


def httpx_to_ollama(root, stream):
    body = {"model": "m", "prompt": "question", "stream": stream}
    with httpx.stream("POST", f"{root}/api/generate", json=body) as reply:
        return [json.loads(part)["response"] for part in reply.raise_for_status().iter_bytes()]


async def aiohttp_chat(root, stream):
    body = {"model": "m", "messages": ASKED, "stream": stream}
    async with (
        aiohttp.ClientSession(raise_for_status=True) as session,
        session.post(f"{root}/v1/chat/completions", json=body) as reply,
    ):
        if not stream:
            return [(await reply.json())["choices"][0]["message"]["content"]]
        events = [part async for part in reply.content.iter_any()]
        return [json.loads(event[6:])["choices"][0]["text"] for event in events[:-1]]


# The last three take each part for an event, which holds only with no proxy in between.
CLIENTS = [
    *(openai_chat, azure, openai_async, openai_completions, openai_responses, anthropic_messages),
    *(google, google_async, litellm_sync, litellm_async),
    *(requests_to_ollama, httpx_to_ollama, aiohttp_chat),
]


def ask(client, root, stream):
    parts = client(root, stream)
    return asyncio.run(parts) if asyncio.iscoroutine(parts) else parts
