"""Something that decides the answer changes, and the old answer is served."""

from pathlib import Path

import torch
from lighteval.models.model_output import ModelResponse

from poc.lighteval_cases import world
from poc.lighteval_cases.world import Oracle, evaluate, new_config, publish, solve, sums, task


def _still_right(evidence, run):
    evidence += [f"afterwards: {run}", *run.table(only_wrong=True)]
    return run.score == 1


def reordered_rows(evidence):
    config = new_config()
    publish(test=["1 + 1", "2 + 2", "3 + 3", "4 + 4"])
    evaluate(Oracle(config))
    publish(test=["2 + 2", "1 + 1", "3 + 3", "4 + 5"])
    return _still_right(evidence, evaluate(Oracle(config)))


def edited_prompt(evidence):
    def adding(extra):
        def prompt(row, task_name):
            question = f"{row['q']} + {extra}"
            return world.prompt({**row, "q": question, "a": solve(question)}, task_name)

        return task(prompt_function=prompt)

    config = new_config()
    publish(test=sums(1, 2))
    evaluate(Oracle(config), adding(0))
    return _still_right(evidence, evaluate(Oracle(config), adding(5)))


def changed_few_shots(evidence):
    class Imitator(Oracle):
        def respond(self, doc):
            return ModelResponse(text=[doc.fewshot_samples[0].query])

    config = new_config()
    for example in ("1 + 1", "2 + 2"):
        publish(test=["5 + 5"], train=[example])
        [(doc, response)] = evaluate(Imitator(config), shots=1).served
    evidence.append(f"the prompt's example is {doc.fewshot_samples[0].query!r}")
    evidence.append(f"the answer was made with {response.text[0]!r}")
    return response.text == ["2 + 2"]


def overwritten_checkpoint(evidence):
    class Loaded(Oracle):
        def respond(self, doc):
            error = int(Path(self.config.model_name, "model.bin").read_text())
            return ModelResponse(text=[solve(f"{doc.query} + {error}")])

    config = new_config("checkpoint")
    Path(config.model_name).mkdir()
    publish(test=sums(1, 2))
    for error in ("7", "0"):
        Path(config.model_name, "model.bin").write_text(error)
        run = evaluate(Loaded(config))
    return _still_right(evidence, run)


def changed_in_memory(evidence):
    class Learner(Oracle):
        cache_key = None  # Nobody vouches for a model that is being trained.

        def __init__(self, config, network):
            super().__init__(config)
            self.network = network

        def respond(self, doc):
            return ModelResponse(text=[solve(f"{doc.query} + {int(self.network.weight)}")])

    config, network = new_config(), torch.nn.Linear(1, 1, bias=False)
    publish(test=sums(1, 2))
    for error in (7, 0):
        network.weight.data.fill_(error)
        run = evaluate(Learner(config, network))
    return _still_right(evidence, run)
