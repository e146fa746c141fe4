"""Run as a script, with the patched lighteval first on the path."""

import itertools
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from poc import sandbox

with sandbox.scratch_folder():
    from lighteval.models.model_output import ModelResponse
    from lighteval.tasks.requests import SamplingMethod

    from poc.lighteval_cases.world import Oracle, docs_for, evaluate, new_config, publish

    counter = itertools.count()

    class Sampler(Oracle):
        def respond(self, doc):
            return ModelResponse(text=[str(next(counter))])

    # Identical rows get independent answers, and the same ones again.
    publish(test=["1 + 1"] * 3)
    config = new_config()
    cold, warm = (evaluate(Sampler(config)) for _ in range(2))
    assert [response.text for _, response in warm.served] == [["0"], ["1"], ["2"]]
    assert (cold.calls, warm.calls) == (3, 0)

    # A file with an id twice is named in the error.
    [file] = Path("cache").rglob("*.parquet")
    with file.open("rb") as opened:
        rows = pq.read_table(opened)
    pq.write_table(pa.concat_tables([rows, rows]), file)
    with pytest.raises(ValueError, match=r"several responses for '1 \+ 1'.*GENERATIVE\.parquet"):
        evaluate(Sampler(config))

    # Such a file cannot be written.
    model = Sampler(new_config())
    twins, method = docs_for(model)[:1] * 2, SamplingMethod.GENERATIVE
    task_id = model._cache.get_task_id(twins[0].task_name, method)
    with pytest.raises(ValueError, match="share a task and an id"):
        model._cache.cache_samples(twins, [ModelResponse()] * 2, [task_id], method)
    assert list(Path("cache").rglob("*.parquet")) == [file]
