"""A home-made evaluation. It knows nothing of evalcache."""

from openai import OpenAI

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Australia": "Canberra"}
client, right = OpenAI(), 0
for country, capital in CAPITALS.items():
    messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
    reply = client.chat.completions.create(model="demo", messages=messages, temperature=0)
    right += capital in reply.choices[0].message.content
print(f"accuracy {right / len(CAPITALS):.2f}")
