"""A script of one's own, on the openai SDK."""

import base64
import contextlib
import io

import openai


def content(job, question):
    text = job.template.format(question)
    if not job.image:
        return text
    job.image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]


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
