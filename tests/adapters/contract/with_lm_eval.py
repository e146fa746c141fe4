import os
from unittest import mock

import requests

from tests.support.lm_eval_runs import chat_api, hf, simple_evaluate, task


def run(job):
    parts = [
        (job.task, "test", job.questions, job.max_tokens),
        (f"{job.task}_validation", "validation", job.validation, job.max_tokens),
        ("other", "test", job.questions, job.other_max_tokens),
    ]
    metrics = [{"metric": "exact_match"}, {"metric": "chrf"}][: job.metrics]
    images = {"doc_to_image": lambda doc: [job.image]} if job.image else {}
    tasks = [
        task(
            rows,
            name=name,
            split=split,
            doc_to_text=job.template.format("{{q}}"),
            repeats=job.repeats,
            metric_list=metrics,
            generation_kwargs={
                "until": [job.stop],
                "max_gen_toks": size,
                "temperature": job.temperature,
            },
            **images,
        )
        for name, split, rows, size in parts
        if rows and size
    ]
    model = hf(job.model) if job.is_local else chat_api(job.model, model=job.model_name)
    try:
        with mock.patch.dict(os.environ, OPENAI_API_KEY=job.api_key):
            results = simple_evaluate(model, *tasks, limit=job.limit)
    except requests.HTTPError:
        return None
    rows = [row for rows in results["samples"].values() for row in rows]
    return [(row["doc"]["q"], answer) for row in rows for answer in row["resps"][0]]
