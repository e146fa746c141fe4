"""The real `inspect_ai.eval`, with its own cache turned on."""

import uuid
from pathlib import Path
from unittest import mock

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelAPI, ModelOutput, get_model, modelapi
from inspect_ai.scorer import exact
from inspect_ai.solver import generate

from poc.server import serving

SUMS = [f"1 + {right}" for right in range(4)]


def solve(question):
    return sum(map(int, question.split("+")))


@modelapi("adder")
class Adder(ModelAPI):
    """Answers a sum, and is off by the number in its checkpoint."""

    def __init__(self, model_name, checkpoint=None, device=None, **options):
        super().__init__(model_name)
        self.error = int(Path(checkpoint).read_text()) if checkpoint else 0
        self.calls = 0

    def cache_key(self):
        """evalcache caches a provider of the user's only if it has this. Inspect ignores it."""
        return self.model_name

    async def generate(self, input, tools, tool_choice, config):
        self.calls += 1
        answer = uuid.uuid4().hex if config.temperature else solve(input[-1].text) + self.error
        return ModelOutput.from_content(self.model_name, str(answer))


def unique(provider):
    """A name that no cache has met before."""
    return f"{provider}/{uuid.uuid4().hex}"


def evaluate(model, questions=SUMS, **options):
    # A sampled answer is rightly never used twice in one run, and so could show no reuse.
    options.setdefault("temperature", 0)
    samples = [Sample(question, target=str(solve(question))) for question in questions]
    task = inspect_ai.Task(samples, solver=generate(cache=True), scorer=exact(), name="sums")
    [log] = inspect_ai.eval(task, model, display="none", log_dir="logs", **options)
    return log.results.scores[0].metrics["mean"].value, log.samples


def overwritten_weights(evidence):
    name, scores = unique("adder"), []
    for error, kind in (("0", "right"), ("1", "wrong")):
        Path("model.bin").write_text(error)
        scores.append(evaluate(get_model(name, checkpoint="model.bin", memoize=False))[0])
        evidence.append(f"model.bin is always {kind}: score {scores[-1]:.2f}")
    return scores == [1, 0]


def shared_answer(evidence):
    _, samples = evaluate(get_model(unique("adder")), SUMS[:1] * 4, temperature=1, max_samples=1)
    distinct = len({sample.output.completion for sample in samples})
    evidence.append(f"4 samples with one prompt, at temperature 1: {distinct} different answers")
    return distinct == 4


def new_device(evidence):
    name = unique("adder")
    for device in ("cuda:0", "cuda:1"):
        evaluate(model := get_model(name, device=device))
        evidence.append(f"on {device}: {model.api.calls} model calls")
    return model.api.calls == 0


def other_server(evidence):
    name, scores = unique("openai"), []
    with serving(lambda q: str(solve(q))) as right, serving(lambda q: "0") as wrong:
        for url, kind in ((right, "right"), (wrong, "wrong")):
            with mock.patch.dict("os.environ", OPENAI_BASE_URL=url, OPENAI_API_KEY="dummy"):
                scores.append(evaluate(get_model(name, memoize=False, responses_api=False))[0])
            evidence.append(f"a server that is always {kind}: score {scores[-1]:.2f}")
    return scores == [1, 0]
