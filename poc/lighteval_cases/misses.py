"""Nothing that decides the answer changes, and the run pays again or crashes."""

from inspect_ai.solver import generate
from lighteval.metrics.metrics import Metrics
from lighteval.models.abstract_model import ModelConfig

from poc.lighteval_cases.world import Oracle, describe, evaluate, new_config, publish, sums, task


def _free(evidence, run):
    evidence.append(f"second run: {run}")
    return run.score == 1 and run.calls == 0


def new_api_key(evidence):
    class ApiConfig(ModelConfig):
        api_key: str = "old"
        batch_size: int = 1
        concurrent_requests: int = 10

    publish(test=sums(1, 3))
    config, all_free = new_config(kind=ApiConfig), True
    evaluate(Oracle(config))
    for field, value in {"api_key": "new", "batch_size": 2, "concurrent_requests": 60}.items():
        run = evaluate(Oracle(config.model_copy(update={field: value})))
        evidence.append(f"new {field}: {run}")
        all_free &= run.score == 1 and run.calls == 0
    return all_free


def new_metric(evidence):
    publish(test=sums(1, 3))
    config = new_config()
    evaluate(Oracle(config))
    both = task(metrics=[Metrics.exact_match, Metrics.f1_score])
    return _free(evidence, evaluate(Oracle(config), both))


def unstable_task_hash(evidence):
    """Defining the task twice gives its solver two addresses, as two processes would."""
    publish(test=sums(1, 3))
    config = new_config()
    first, second = task(solver=[generate()]), task(solver=[generate()])
    evaluate(Oracle(config), first)
    return _free(evidence, evaluate(Oracle(config), second))


def odd_model_name(evidence):
    publish(test=sums(1, 3))
    all_free = True
    for name in ("model[v2]", "ft:model::id"):
        config = new_config(name)
        model = Oracle(config)
        try:
            evaluate(model)
        except (KeyError, ValueError, FileNotFoundError) as error:
            if not model.asked:
                raise
            evidence.append(f"{name}: {type(error).__name__} after {len(model.asked)} model calls")
            all_free = False
        else:
            all_free &= _free(evidence, evaluate(Oracle(config)))
    return all_free


def odd_task_name(evidence):
    publish(test=sums(1, 3))
    config = new_config()
    evaluate(Oracle(config), task("team/sums"))
    return _free(evidence, evaluate(Oracle(config), task("team/sums")))


def model_without_cache(evidence):
    class Plain(Oracle):
        def __init__(self, config):
            self.config = config
            self.asked = []

    publish(test=sums(1, 3))
    try:
        run = evaluate(Plain(new_config()))
    except AttributeError as error:
        if "_cache" not in str(error):
            raise
        evidence.append(describe(error))
        return False
    evidence.append(str(run))
    return run.score == 1
