from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser, ContentImage, ContentText, GenerateConfig, get_model
from inspect_ai.scorer import exact, f1

from tests.support import inspect_runs


def content(job, question):
    text = job.template.format(question)
    if not job.image:
        return text
    image = ContentImage(image=job.image_url)
    return [ChatMessageUser(content=[image, ContentText(text=text)])]


def run(job):
    if job.is_local:
        arguments = {
            "model_path": str(job.model),
            "device": "cpu",
            "do_sample": job.temperature > 0,
        }
        model = get_model("hf/local", memoize=False, **arguments)
    else:
        model = inspect_runs.chat_api(job.model, job.model_name, job.api_key)
    tasks = [
        inspect_runs.task(
            [
                Sample(content(job, question), target=question.upper(), metadata={"q": question})
                for question in job.questions + job.validation
            ],
            name,
            scorer=[exact(), f1()][: job.metrics],
            epochs=job.repeats,
            config=GenerateConfig(
                temperature=job.temperature,
                stop_seqs=None if job.is_local else [job.stop],
                max_tokens=size,
            ),
        )
        for name, size in ((job.task, job.max_tokens), ("other", job.other_max_tokens))
        if size
    ]
    logs = inspect_runs.run(model, *tasks, limit=job.limit, fail_on_error=False, max_connections=4)
    return [(row.metadata["q"], row.output.completion) for log in logs for row in log.samples]
