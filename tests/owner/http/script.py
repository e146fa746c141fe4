"""An evaluation as people write them: 10 questions, 4 repeats and a judge."""

import json
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import openai


def ask(text):
    with openai.OpenAI() as client:
        messages = [{"role": "user", "content": text}]
        reply = client.chat.completions.create(model="m", messages=messages, temperature=1)
    return reply.choices[0].message.content


def graded(question):
    answer = ask(question)
    return question, answer, ask(f"Grade this: {answer}")


if __name__ == "__main__":
    questions = [f"question {number}" for number in range(10) for _ in range(4)]
    way = sys.argv[1]
    with (
        ThreadPoolExecutor(8)
        if way == "threads"
        else multiprocessing.get_context(way).Pool(3) as pool
    ):
        print(json.dumps(sorted(pool.map(graded, questions))))
