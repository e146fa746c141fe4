from lighteval.metrics.metrics import Metrics
from lighteval.models.endpoints.litellm_model import LiteLLMModelConfig
from lighteval.models.model_input import GenerationParameters
from lighteval.tasks.requests import Doc

from tests.support.harness import local_model, make_pipeline, task


def run(job):
    def to_doc(row, task_name):
        query, images = job.template.format(row["q"]), job.image and [job.image]
        return Doc(query, [row["q"].upper()], 0, images=images, specific={"q": row["q"]})

    parameters = GenerationParameters(temperature=job.temperature)
    if job.is_local:
        model = local_model(job.model, generation_parameters=parameters)
    else:
        model = LiteLLMModelConfig(
            model_name=f"openai/{job.model_name}",
            base_url=job.model,
            api_key=job.api_key,
            api_max_retry=1,
            api_retry_sleep=0,
            max_model_length=2048,
            generation_parameters=parameters,
        )
    splits = {"test": job.questions * job.repeats, "validation": job.validation}
    tasks = [
        task(
            {name: rows for name, rows in splits.items() if rows},
            name,
            prompt_function=to_doc,
            metrics=[Metrics.exact_match, Metrics.f1_score][: job.metrics],
            generation_size=size,
            stop_sequence=[job.stop],
        )
        for name, size in ((job.task, job.max_tokens), ("other", job.other_max_tokens))
        if size
    ]
    pipeline = make_pipeline(model, *tasks, max_samples=job.limit)
    pipeline.evaluate()
    details = [row for rows in pipeline.get_details().values() for row in rows]
    return [(row.doc.specific["q"], row.model_response.text[0]) for row in details]
