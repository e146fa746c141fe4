"""The real `simple_evaluate`, with its own caches turned on."""

import uuid
from unittest import mock

import datasets
import lm_eval
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from poc.server import serving

ROWS = [{"q": f"1 + {right}", "a": str(1 + right)} for right in range(4)]


def solve(question):
    return str(sum(map(int, question.split("+"))))


class Adder(LM):
    """Answers a sum, and is off by `error`."""

    def __init__(self, name, error=0):
        super().__init__()
        self.name = name
        self.error = error

    def cache_key(self):
        """evalcache caches a model of the user's only if it has this. lm-eval ignores it."""
        return self.name

    def generate_until(self, requests):
        return [str(int(solve(request.args[0])) + self.error) for request in requests]

    def loglikelihood(self, requests):
        raise NotImplementedError

    loglikelihood_rolling = loglikelihood


class Sampler(Adder):
    def generate_until(self, requests):
        return [uuid.uuid4().hex for _ in requests]


def unique():
    """A name that no cache has met before."""
    return uuid.uuid4().hex


def evaluate(model, task=None, **options):
    config = {
        "task": "sums",
        "custom_dataset": lambda **metadata: {"test": datasets.Dataset.from_list(ROWS)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "q",
        "doc_to_target": "a",
        **(task or {}),
    }
    manager = TaskManager(include_defaults=False)
    with mock.patch("lm_eval.evaluator.add_env_info"):  # It takes seconds.
        results = lm_eval.simple_evaluate(
            model, tasks=[config], task_manager=manager, bootstrap_iters=0, **options
        )
    name = config["task"]
    return results["results"][name]["exact_match,none"], results["samples"][name]


def other_model(evidence):
    name = unique()
    right, _ = evaluate(Adder(name), use_cache="cache")
    wrong, _ = evaluate(Adder(name, error=1), use_cache="cache")
    evidence.append(f"a model that is always right: score {right:.2f}")
    evidence.append(f"a model that is always wrong: score {wrong:.2f}")
    return (right, wrong) == (1, 0)


def copied_repeats(evidence):
    name, task = unique(), {"repeats": 5, "generation_kwargs": {"temperature": 1.0}}
    distinct = []
    for run in ("first run", "rerun"):
        _, samples = evaluate(Sampler(name), task, use_cache="cache")
        distinct.append(len(set(samples[0]["resps"][0])))
        evidence.append(f"{run}: {distinct[-1]} different answers in 5 repeats")
    return distinct == [5, 5]


def stale_requests(evidence):
    name = unique()
    task = {"task": name, "doc_to_text": "{{q}} + 1"}
    before, _ = evaluate(Adder(name), task, cache_requests=True)
    after, samples = evaluate(Adder(name), task | {"doc_to_text": "q"}, cache_requests=True)
    evidence.append(f"with a mistake in the prompt: score {before:.2f}")
    evidence.append(
        f"mended: score {after:.2f}, and it was asked {samples[0]['arguments'][0][0]!r}"
    )
    return after == 1


def stored_null(evidence):
    failing = {"1 + 2"}
    with serving(lambda question: None if question in failing else solve(question)) as url:
        model = {"model": unique(), "base_url": f"{url}/chat/completions", "max_retries": 1}
        options = {"model_args": model, "apply_chat_template": True, "use_cache": "cache"}
        with mock.patch.dict("os.environ", OPENAI_API_KEY="dummy"):
            score, _ = evaluate("local-chat-completions", **options)
            evidence.append(f"one reply has null content: score {score:.2f}")
            failing.clear()
            score, _ = evaluate("local-chat-completions", **options)
    evidence.append(f"the provider has recovered: score {score:.2f}")
    return score == 1
