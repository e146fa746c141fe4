"""lighteval's real transformers backend, on a tiny model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from lighteval.metrics.metrics import Metrics
from lighteval.models.transformers.delta_model import DeltaModelConfig
from lighteval.models.transformers.transformers_model import TransformersModel
from lighteval.tasks.prompt_manager import PromptManager
from transformers import AutoModelForCausalLM

import evalcache
from tests.support.checkpoints import CONTEXT, change_one_weight, save_tiny_model
from tests.support.harness import call, doc, evaluate, local_model, make_pipeline, task

ROWS = {"test": ["one", "two two", "three three three"]}


class Shouting(PromptManager):
    def prepare_prompt(self, doc):
        return super().prepare_prompt(doc).upper()


@pytest.fixture
def checkpoint(tiny_checkpoint):
    return Path(shutil.copytree(tiny_checkpoint, "checkpoint")).absolute()


@pytest.mark.parametrize(
    "metric", [Metrics.exact_match, Metrics.loglikelihood_acc, Metrics.byte_perplexity]
)
def test_off_cold_and_warm_give_identical_responses(checkpoint, metric):
    def text_as_choice(row, task_name):
        return doc(
            "" if metric is Metrics.byte_perplexity else row["q"],
            choices=[row["q"]],
            original_query=row["q"],
        )

    rows = task(ROWS, metrics=[metric], prompt_function=text_as_choice)
    off, cold, warm = (evaluate(local_model(checkpoint), rows, off=o) for o in (True, False, False))
    assert off.responses == cold.responses == warm.responses
    assert warm.counts == (3, 0)
    assert warm.report["models"][0]["verified"]


def test_a_warm_run_loads_no_weights_and_writes_the_same_results(checkpoint, capfd):
    def results():
        shutil.rmtree("out", ignore_errors=True)
        evaluate(local_model(checkpoint), rows)
        saved = json.loads(next(Path("out").rglob("results_*.json")).read_text())
        for field in ("start_time", "end_time", "total_evaluation_time_secondes"):
            del saved["config_general"][field]
        return {key: value for key, value in saved.items() if key != "config_tasks"}

    rows = task(ROWS)
    assert results() == results()
    with pytest.raises(evalcache.ReplayMissError):
        evaluate(local_model(checkpoint), task({"test": ["new"]}), replay=True)
    assert capfd.readouterr().err.count("Loading weights:   0%") == 1


def test_identity_follows_the_weights_not_the_path_or_batch_size(checkpoint):
    evaluate(local_model(checkpoint), task(ROWS))
    moved = checkpoint.rename("moved").absolute()
    assert evaluate(local_model(moved, batch_size=3), task(ROWS)).counts == (3, 0)
    change_one_weight(moved)
    assert evaluate(local_model(moved), task(ROWS)).counts == (0, 3)


def test_strict_keys_the_batch_size(checkpoint):
    runs = [
        evaluate(local_model(checkpoint, batch_size=n), task(ROWS), strict=True) for n in (2, 2, 3)
    ]
    assert [run.counts for run in runs] == [(0, 3), (3, 0), (0, 3)]


@pytest.mark.parametrize(
    "change",
    [
        {"generation_parameters": {"temperature": 0.5}},
        {"generation_parameters": {"max_new_tokens": 50}},
        {"system_prompt": "Be brief."},
        {"dtype": "bfloat16"},
        {"model_loading_kwargs": {"attn_implementation": "eager"}},
    ],
)
def test_a_changed_setting_misses(checkpoint, change):
    evaluate(local_model(checkpoint), task(ROWS))
    assert evaluate(local_model(checkpoint, **change), task(ROWS)).counts == (0, 3)


def test_a_separate_tokenizer_is_followed(checkpoint):
    tokenizer = Path(shutil.copytree(checkpoint, "tokenizer")).absolute()
    config = local_model(checkpoint, tokenizer=str(tokenizer))
    evaluate(config, task(ROWS))
    (tokenizer / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert evaluate(config, task(ROWS)).counts == (0, 3)


def test_a_lora_adapter_in_memory_counts_until_it_is_switched_off(checkpoint):
    import peft

    lora = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    network = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoint), lora)

    def counts():
        return evaluate(local_model(checkpoint), task(ROWS), network=network).counts

    assert (counts(), counts()) == ((0, 3), (3, 0))
    with network.disable_adapter():
        assert counts() == (0, 3)


def test_a_delta_model_is_its_base_plus_its_overlay(checkpoint):
    base = Path(shutil.copytree(checkpoint, "base")).absolute()

    def model_id():
        # lighteval cannot load this kind of model, but its identity needs no loading.
        config = DeltaModelConfig(model_name=str(checkpoint), base_model=str(base))
        with evalcache.session(replay=True) as session, pytest.raises(evalcache.ReplayMissError):
            make_pipeline(config, task(ROWS)).evaluate()
        return session.report["models"][0]["id"]

    ids = [model_id(), model_id()]
    for folder in (base, checkpoint):
        change_one_weight(folder)
        ids.append(model_id())
    assert ids[0] == ids[1]
    assert len(set(ids)) == 3


def test_a_training_loop_gets_the_answers_of_each_step(checkpoint):
    network = AutoModelForCausalLM.from_pretrained(checkpoint)

    def step(**options):
        return evaluate(local_model(checkpoint), task(ROWS), network=network, **options)

    first = step()
    assert step().counts == (3, 0)
    network.transformer.wte.weight.data.neg_()
    assert step().answers == step(off=True).answers != first.answers


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.transformer.wte.weight.data[0, 0].add_(1),
        lambda model: model.generation_config_dict.update(repetition_penalty=5.0),
        lambda model: setattr(model.prompt_manager, "system_prompt", "Be brief."),
        lambda model: setattr(model.prompt_manager, "__class__", Shouting),
        lambda model: setattr(model.model.lm_head, "steering", torch.ones(2)),
        lambda model: model.tokenizer.add_tokens(["new token"]),
        lambda model: setattr(model.model.generation_config, "no_repeat_ngram_size", 1),
    ],
)
def test_a_loaded_model_shares_its_files_answers_until_it_is_changed(checkpoint, change):
    evaluate(local_model(checkpoint), task(ROWS))
    with evalcache.session():
        model = TransformersModel(local_model(checkpoint))
        assert model.model.num_parameters()
        assert evaluate(model, task(ROWS)).counts == (3, 0)
        pipeline = make_pipeline(local_model(checkpoint), task(ROWS))
        change(pipeline.model)
        assert evaluate(pipeline.model, task(ROWS)).report["hits"] == 0


def test_a_model_keeps_its_identity_while_it_works(checkpoint):
    model = TransformersModel(local_model(checkpoint))
    for method in ("greedy_until", "loglikelihood"):
        assert [call(model, [doc("q")], method)[1] for _ in range(2)] == [(0, 1), (1, 0)]


def test_a_hooked_model_is_not_cached_unless_vouched_for(checkpoint, capsys):
    model = TransformersModel(local_model(checkpoint))
    model.model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    assert [call(model, [doc("q")])[1] for _ in range(2)] == [(0, 0), (0, 0)]
    assert "forward hook" in capsys.readouterr().err
    assert [call(model, [doc("q")], model_version="v")[1] for _ in range(2)] == [(0, 1), (1, 0)]


def test_a_checkpoint_may_go_away_once_the_pipeline_is_built(checkpoint):
    expected = evaluate(local_model(checkpoint), task(ROWS), off=True).scores
    with evalcache.session():
        pipeline = make_pipeline(local_model(checkpoint), task(ROWS))
        shutil.rmtree(checkpoint)
        pipeline.evaluate()
    assert pipeline.get_results()["results"]["all"] == expected


def test_a_checkpoint_replaced_before_it_loads_is_an_error(checkpoint):
    evaluate(local_model(checkpoint), task(ROWS))
    with evalcache.session():
        pipeline = make_pipeline(local_model(checkpoint), task(ROWS))
        save_tiny_model(checkpoint, seed=1)
        with pytest.raises(evalcache.EvalcacheError, match="files changed"):
            pipeline.model.greedy_until([doc("new")])


def logprob(model, **options):
    return call(model, [doc("q")], "loglikelihood", **options)[0][0].logprobs


def test_copying_over_a_loaded_checkpoint_does_not_poison_its_key(checkpoint, tiny_checkpoint):
    newer = save_tiny_model(Path("newer"), seed=1)
    with evalcache.session():
        loaded = TransformersModel(local_model(checkpoint))
        shutil.copyfile(newer / "model.safetensors", checkpoint / "model.safetensors")
        assert logprob(loaded) == logprob(loaded, off=True)
        original = TransformersModel(local_model(tiny_checkpoint))
        assert logprob(original) == logprob(original, off=True)


def test_copying_over_a_checkpoint_in_mid_run_stores_nothing_more(checkpoint, monkeypatch):
    newer = save_tiny_model(Path("newer"), seed=1)
    generate = TransformersModel._padded_greedy_until

    def overwrite_then_generate(self, docs):
        shutil.copyfile(newer / "model.safetensors", checkpoint / "model.safetensors")
        return generate(self, docs)

    monkeypatch.setattr(TransformersModel, "_padded_greedy_until", overwrite_then_generate)
    with pytest.raises(evalcache.EvalcacheError, match="overwritten in place"):
        evaluate(local_model(checkpoint), task(ROWS), model_version="patched")
    assert not list(Path("store").rglob("*.parquet"))


def test_an_edited_config_does_not_pass_for_the_one_a_model_was_built_with(checkpoint):
    with evalcache.session():
        edited = TransformersModel(local_model(checkpoint))
        edited.config.system_prompt = "Be brief."
        built = TransformersModel(local_model(checkpoint, system_prompt="Be brief."))
        assert logprob(edited) != logprob(built) == logprob(built, off=True)


def test_a_waiting_model_loads_with_the_config_that_it_was_given(checkpoint):
    evaluate(local_model(checkpoint, system_prompt="first"), task(ROWS))
    with evalcache.session():
        config = local_model(checkpoint, system_prompt="first")
        pipeline = make_pipeline(config, task(ROWS))
        config.system_prompt = "second"
        first = TransformersModel(local_model(checkpoint, system_prompt="first"))
        assert logprob(pipeline.model) == logprob(first, off=True)


def test_autocast_is_keyed(checkpoint):
    model = TransformersModel(local_model(checkpoint))
    with torch.autocast("cpu", torch.bfloat16):
        rough = logprob(model)
    assert logprob(model) == logprob(model, off=True) != rough


def test_prompts_are_cut_where_stock_lighteval_cuts_them_whatever_is_cached(checkpoint):
    # Few characters and many tokens: lighteval cuts it if a longer query is present.
    dense, longest = "字" * 8, "a" * 10

    def answers(queries, **options):
        config = local_model(checkpoint, batch_size=1, cache_dir=f"stock-{len(queries)}")
        outcome = evaluate(config, task({"test": queries}), **options)
        return {
            d.doc.query: (d.model_response.input_tokens, d.model_response.text)
            for d in outcome.details
        }

    alone, together = answers([dense], stock=True), answers([dense, longest], stock=True)
    assert alone[dense] != together[dense]
    answers([longest])
    assert answers([dense, longest]) == together
    assert answers([dense]) == alone
    assert answers([dense, longest], off=True, checkpoint_every=1) == together


def test_a_prompt_that_fills_the_context_does_not_shorten_its_neighbour_s_answer(checkpoint):
    evaluate(local_model(checkpoint), task({"test": ["short", "x" * (CONTEXT - 1)]}))
    warm, off = (
        evaluate(local_model(checkpoint), task({"test": ["short"]}), off=o) for o in (0, 1)
    )
    assert (warm.counts, warm.answers) == ((1, 0), off.answers)


def test_new_draws_of_a_seeded_script_are_not_copies_of_the_stored_ones(checkpoint):
    def draws(number):
        config = local_model(checkpoint, batch_size=1, generation_parameters={"temperature": 2})
        with evalcache.session():
            model = TransformersModel(config)
            model.model.generation_config.do_sample = True
            torch.manual_seed(0)
            responses = model.greedy_until([doc("q", generation_size=8)] * number)
        return [str(response.output_tokens) for response in responses]

    three, six = draws(3), draws(6)
    assert six[:3] == three
    assert len(set(six)) == 6
