"""Which fields of a doc are keyed, through direct calls."""

import asyncio
import dataclasses
import itertools
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from lighteval.models.abstract_model import ModelConfig
from lighteval.models.dummy.dummy_model import DummyModel, DummyModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.tasks.requests import Doc, SamplingMethod
from PIL import Image

import evalcache
from tests.support.harness import Echo, call, doc

SHOTS = [doc("first"), doc("second")]
REACH_EVERY_MODEL = {
    "query": "q ",
    "choices": ["b", "a"],
    "instruction": "Be brief.",
    "images": [Image.new("RGB", (2, 2))],
    "unconditioned_query": "Answer:",
    "task_name": "other",
    "fewshot_samples": SHOTS[::-1],
    "generation_size": 5,
    "stop_sequences": ["."],
    "use_logits": True,
    "num_samples": 2,
    "generation_grammar": {"type": "regex", "value": "a+"},
}
REACH_A_CUSTOM_MODEL = {
    "gold_index": 1,
    "specific": {"hint": 1},
    "original_query": "o",
    "fewshot_sorting_class": "c",
}
REACH_NO_MODEL = {"id": "7", "sampling_methods": [SamplingMethod.LOGPROBS]}
CHANGES = REACH_EVERY_MODEL | REACH_A_CUSTOM_MODEL | REACH_NO_MODEL


def dummy():
    return DummyModel(DummyModelConfig(cache_dir="stock-cache"))


def hits(model, first, second):
    call(model, [first])
    return call(model, [second])[1] == (1, 0)


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Doc)])
def test_a_field_is_keyed_if_it_can_reach_the_model(field):
    first = doc("q", choices=["a", "b"], fewshot_samples=SHOTS)
    second = dataclasses.replace(first, **{field: CHANGES[field]})
    assert hits(dummy(), first, second) == (field not in REACH_EVERY_MODEL)
    assert hits(Echo(), first, second) == (field in REACH_NO_MODEL)


@pytest.mark.parametrize("field", REACH_EVERY_MODEL | REACH_A_CUSTOM_MODEL)
def test_the_reason_for_a_miss_names_the_field(field):
    first = doc("q", choices=["a", "b"], fewshot_samples=SHOTS)
    call(Echo(), [first])
    with evalcache.session() as session:
        Echo().greedy_until([dataclasses.replace(first, **{field: CHANGES[field]})])
    [reason] = session.report["reasons"]
    name = {"query": "prompt", "fewshot_samples": "few-shots", "task_name": "task"}.get(
        field, field
    )
    assert re.fullmatch(rf"{name}( changed|: .* -> .*)", reason)


@pytest.mark.parametrize(
    ("change", "hit"),
    [({"gold_index": 1}, False), ({"instruction": "x"}, False), ({"id": "9"}, True)],
)
def test_a_few_shot_example_counts_by_its_question_and_answer(change, hit):
    shot = doc("example", choices=["a", "b"])
    first, second = (
        doc("q", fewshot_samples=[s]) for s in (shot, dataclasses.replace(shot, **change))
    )
    assert hits(dummy(), first, second) == hits(Echo(), first, second) == hit


def test_an_equal_image_hits_and_one_changed_pixel_misses():
    image = Image.new("RGB", (8, 8))
    assert hits(dummy(), doc("q", images=[image]), doc("q", images=[image.copy()]))
    image.putpixel((7, 7), (0, 0, 1))
    assert call(dummy(), [doc("q", images=[image])])[1] == (0, 1)


def test_an_image_given_by_path_counts_by_its_file():
    for shade in (0, 1):
        Image.new("L", (2, 2), shade).save("image.png")
        assert call(Echo(), [doc("q", images=["image.png"])])[1] == (0, 1)


def test_the_three_methods_do_not_share_answers():
    for method in ("greedy_until", "loglikelihood", "loglikelihood_rolling"):
        assert [call(dummy(), [doc("q")], method)[1] for _ in range(2)] == [(0, 1), (1, 0)]


def test_an_unencodable_field_is_named():
    with pytest.raises(evalcache.EvalcacheError, match=r"specific\.check holds a function"):
        call(Echo(), [doc("q", specific={"check": lambda: 1})])


def test_asking_a_sampling_model_again_is_a_new_draw():
    counter = itertools.count()

    class Sampler(Echo):
        def respond(self, doc):
            return ModelResponse(text=[str(next(counter))])

    def script(temperature):
        config = ModelConfig(model_name="s", generation_parameters={"temperature": temperature})
        with evalcache.session():
            model = Sampler(config)
            return [model.greedy_until([doc("q")])[0].text[0] for _ in range(3)]

    assert script(1) == script(1) == ["0", "1", "2"]
    assert script(0) == ["3", "3", "3"]


def test_extra_arguments_are_keyed_and_passed_on():
    class Suffixing(Echo):
        def greedy_until(self, requests, suffix=""):
            return [ModelResponse(text=[each.query + suffix]) for each in requests]

    with evalcache.session():
        model = Suffixing()
        assert model.greedy_until(requests=[doc("q")], suffix="1")[0].text == ["q1"]
        assert model.greedy_until([doc("q")], suffix="2")[0].text == ["q2"]
        assert model.greedy_until(doc("q"))[0].text == ["q"]


def test_a_parent_s_method_in_a_worker_thread_does_not_take_the_child_s_key():
    class Exclaiming(Echo):
        def greedy_until(self, docs):
            with ThreadPoolExecutor() as pool:
                inner = pool.submit(super().greedy_until, docs).result()
            return [ModelResponse(text=[response.text[0] + "!"]) for response in inner]

    assert [call(Exclaiming(), [doc("q")])[0][0].text for _ in range(2)] == [["Q!"], ["Q!"]]


def test_async_calls_can_overlap():
    class Slow(Echo):
        async def greedy_until(self, docs):
            await asyncio.sleep(0)
            return super().greedy_until(docs)

    async def ask(model):
        return await asyncio.gather(*(model.greedy_until([doc(query)]) for query in "ab"))

    for expected_hits in (0, 2):
        with evalcache.session() as session:
            assert [reply[0].text for reply in asyncio.run(ask(Slow()))] == [["A"], ["B"]]
        assert session.report["hits"] == expected_hits


def test_a_response_keeps_its_class_and_added_fields():
    @dataclasses.dataclass
    class Priced(ModelResponse):
        cost: float = 0

    class Billing(Echo):
        def respond(self, doc):
            return Priced(text=["a"], cost=0.5)

    assert [call(Billing(), [doc("q")]) for _ in range(2)][1] == (
        [Priced(text=["a"], cost=0.5)],
        (1, 0),
    )


def test_threads_that_ask_a_sampling_model_get_a_draw_each():
    barrier, counter = threading.Barrier(8), itertools.count()

    class Sampler(Echo):
        def respond(self, doc):
            return ModelResponse(text=[str(next(counter))])

    def ask(model):
        barrier.wait()
        return model.greedy_until([doc("q")])[0].text[0]

    with evalcache.session(), ThreadPoolExecutor(8) as pool:
        model = Sampler(ModelConfig(model_name="s", generation_parameters={"temperature": 1}))
        assert len(set(pool.map(ask, [model] * 8))) == 8


def test_a_model_that_fans_out_to_itself_keeps_its_draws_apart():
    counter = itertools.count()

    class Fanning(Echo):
        def greedy_until(self, docs):
            if len(docs) == 1:
                return [ModelResponse(text=[str(next(counter))])]
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda each: self.greedy_until([each])[0], docs))

    responses, counts = call(Fanning(), [doc("q")] * 4)
    assert (len({response.text[0] for response in responses}), counts) == (4, (0, 4))


def test_a_method_can_be_pickled_for_another_process():
    with evalcache.session() as session:
        method = pickle.loads(pickle.dumps(Echo().greedy_until))
        assert method([doc("q")])[0].text == ["Q"]
    assert session.report["stored"] == 1
