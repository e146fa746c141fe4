"""Asks one question through each HTTP client, whole and streamed. It runs in Python 3.9."""

import asyncio
import json
import ssl
import sys

import aiohttp
import httpx
import requests

URL = sys.argv[1] + "/chat/completions"
BODY = {"model": "m", "messages": [{"role": "user", "content": "q"}]}


async def with_aiohttp(body):
    async with aiohttp.ClientSession(raise_for_status=True) as session:  # noqa: SIM117
        async with session.post(URL, json=body) as reply:
            return await reply.text()


async def with_async_httpx(body):
    async with httpx.AsyncClient(verify=ssl.create_default_context()) as client:
        return (await client.post(URL, json=body)).text


replies = []
for body in (BODY, {**BODY, "stream": True}):
    replies += [requests.post(URL, json=body).content.decode(), httpx.post(URL, json=body).text]
    replies += [asyncio.run(with_aiohttp(body)), asyncio.run(with_async_httpx(body))]
print(json.dumps(replies))
