"""A script of one's own, on the openai SDK."""

import contextlib

import openai


def content(job, question):
    text = job.template.format(question)
    if not job.image:
        return text
    return [
        {"type": "text", "text": text},
        {"type": "image_url", "image_url": {"url": job.image_url}},
    ]


def run(job):
    answers = []
    with openai.OpenAI(base_url=job.model, api_key=job.api_key) as client:
        for size in filter(None, (job.max_tokens, job.other_max_tokens)):
            for question in (job.questions + job.validation)[: job.limit] * job.repeats:
                with contextlib.suppress(openai.APIStatusError):
                    reply = client.chat.completions.create(
                        model=job.model_name,
                        messages=[{"role": "user", "content": content(job, question)}],
                        temperature=job.temperature,
                        stop=[job.stop],
                        max_tokens=size,
                    )
                    answers.append((question, reply.choices[0].message.content or ""))
    return answers
