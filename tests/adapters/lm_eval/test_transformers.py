"""The real transformers backend, by name and as an object."""

import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import evalcache
from evalcache.errors import IdentityError
from tests.support.checkpoints import save_tiny_model
from tests.support.lm_eval_runs import KINDS, evaluate, hf, simple_evaluate, task

QUESTIONS = [f"question {'x' * n}" for n in range(6)]
SAMPLED = {"do_sample": True, "temperature": 2.0, "max_gen_toks": 12, "until": ["never"]}


def all_kinds(questions=QUESTIONS):
    return [task(questions, kind) for kind in KINDS]


def test_all_three_methods_answer_as_without_a_cache_cold_half_warm_and_warm(tiny_checkpoint):
    model = hf(tiny_checkpoint)
    stock = evaluate(model, *all_kinds(), stock=True)
    cold = evaluate(model, *all_kinds(), store="other", checkpoint_every=4)
    evaluate(model, *all_kinds(QUESTIONS[1::2]))
    half, warm = evaluate(model, *all_kinds()), evaluate(model, *all_kinds())
    assert (cold.counts, half.counts, warm.counts) == ((0, 30), (15, 15), (30, 0))
    for outcome in (cold, half, warm):
        # By repr, since a list is not a tuple to a metric, nor 1 a True.
        assert repr(outcome.responses) == repr(stock.responses)
        assert outcome.results["results"] == stock.results["results"]


@pytest.mark.parametrize("dtype_in_config", [True, False])
def test_a_warm_run_loads_no_weights_and_reports_the_same(tiny_checkpoint, dtype_in_config, capfd):
    AutoModelForCausalLM.from_pretrained(tiny_checkpoint).bfloat16().save_pretrained("half")
    AutoTokenizer.from_pretrained(tiny_checkpoint).save_pretrained("half")
    if not dtype_in_config:
        config = Path("half/config.json")
        config.write_text(config.read_text().replace('"dtype": "bfloat16",', ""))
    capfd.readouterr()
    cold = evaluate(hf("half"), *all_kinds())
    assert "Loading weights" in capfd.readouterr().err
    warm = evaluate(hf("half", dtype="auto"), *all_kinds(), arguments={"batch_size": 3})
    assert (warm.counts, "Loading weights" in capfd.readouterr().err) == ((30, 0), False)
    for name in ("model_num_parameters", "model_dtype"):
        assert warm.results["config"][name] == cold.results["config"][name]
    assert warm.results["max_length"] == cold.results["max_length"]


def test_a_setting_misses_and_strict_keys_the_batch_size(tiny_checkpoint):
    rows = task(QUESTIONS, "multiple_choice")
    evaluate(hf(tiny_checkpoint), rows)
    assert evaluate(hf(tiny_checkpoint, max_length=8), rows).report["reasons"] == {
        "max_length: None -> 8": 18
    }
    evaluate(hf(tiny_checkpoint), rows, strict=True)
    assert evaluate(hf(tiny_checkpoint, batch_size=2), rows, strict=True).counts == (0, 18)


def test_an_object_shares_with_its_name_until_it_is_changed(tiny_checkpoint):
    rows = task(QUESTIONS, "multiple_choice")
    evaluate(hf(tiny_checkpoint), rows)
    with evalcache.session():
        lm = HFLM(str(tiny_checkpoint), device="cpu")
    assert evaluate(lm, rows).counts == (18, 0)

    def train():
        next(lm.model.parameters()).data += 0.1

    changes = [train, lambda: setattr(lm, "_max_length", 8), lambda: lm.tokenizer.add_tokens("xx")]
    for change in changes:
        change()
        changed = evaluate(lm, task(QUESTIONS[:2], "multiple_choice"))
        assert changed.counts == (0, 6)
    assert evaluate(lm, task(QUESTIONS[:2], "multiple_choice")).counts == (6, 0)


def test_a_network_in_memory_is_known_by_its_tensors(tiny_checkpoint):
    def wrap(network):
        return HFLM(network, tokenizer=AutoTokenizer.from_pretrained(tiny_checkpoint))

    rows = all_kinds(QUESTIONS[:2])
    first, second = (AutoModelForCausalLM.from_pretrained(tiny_checkpoint) for _ in "12")
    evaluate(wrap(first), *rows)
    assert evaluate(wrap(second), *rows).counts == (10, 0)
    with torch.no_grad():
        second.lm_head.weight[1, 1] += 1
    assert evaluate(wrap(second), *rows).report["reasons"] == {"weights changed": 10}

    second.register_forward_hook(lambda *args: None)
    assert "forward hook" in evaluate(wrap(second), *rows).report["warnings"][0]


def test_an_adapter_counts_with_its_base(tiny_checkpoint):
    from peft import LoraConfig, get_peft_model

    def save_adapter():
        base = AutoModelForCausalLM.from_pretrained(tiny_checkpoint)
        config = LoraConfig(init_lora_weights=False, target_modules=["c_attn"])
        torch.manual_seed(random.SystemRandom().getrandbits(32))
        get_peft_model(base, config).save_pretrained("lora")

    rows, model = task(QUESTIONS[:1], "multiple_choice"), hf(tiny_checkpoint, peft="lora")
    save_adapter()
    first = evaluate(model, rows)
    assert evaluate(model, rows).counts == (3, 0)
    save_adapter()
    assert evaluate(model, rows).responses != first.responses


def test_a_chat_template_reaches_the_key_through_the_prompt(tiny_checkpoint):
    shutil.copytree(tiny_checkpoint, "chat")
    Path("chat/chat_template.jinja").write_text(
        "{% for m in messages %}<{{m.content}}>{% endfor %}"
    )
    rows, chat = task(QUESTIONS), {"apply_chat_template": True}
    evaluate(hf("chat"), rows)
    cold = evaluate(hf("chat"), rows, arguments=chat)
    assert cold.counts == (0, 6)
    assert cold.responses == evaluate(hf("chat"), rows, arguments=chat, stock=True).responses
    assert evaluate(hf("chat"), rows, arguments=chat).counts == (6, 0)


def test_more_repeats_are_new_samples_and_so_is_a_new_seed(tiny_checkpoint):
    def sample(repeats, **arguments):
        rows = task(["q"], repeats=repeats, generation_kwargs=SAMPLED)
        outcome = evaluate(hf(tiny_checkpoint), rows, arguments=arguments)
        return outcome.responses["generate_until"][0][0]

    five, eight = sample(5), sample(8)
    assert eight[:5] == five
    assert len(set(eight)) == 8
    assert set(sample(5, torch_random_seed=7)).isdisjoint(five)


def test_an_automatic_batch_size_is_probed_once_even_for_one_miss(tiny_checkpoint):
    with (
        mock.patch.object(HFLM, "_detect_batch_size", return_value=2) as probe,
        evalcache.session(model_version="patched"),
    ):
        rows = task(QUESTIONS, "multiple_choice")
        evaluate(hf(tiny_checkpoint, batch_size="auto"), rows, checkpoint_every=3)
        assert probe.call_count == 1
        rows = task([*QUESTIONS, "new"], "multiple_choice", doc_to_choice=["yes"])
        assert evaluate(hf(tiny_checkpoint, batch_size="auto:4"), rows).counts == (6, 1)


def test_a_checkpoint_that_is_overwritten_mid_run_stops_it(tiny_checkpoint):
    shutil.copytree(tiny_checkpoint, "live")
    other, generate = save_tiny_model(Path("other"), seed=1), HFLM.generate_until

    def overwrite_first(self, requests):
        shutil.copyfile(other / "model.safetensors", "live/model.safetensors")
        return generate(self, requests)

    with (
        mock.patch.object(HFLM, "generate_until", overwrite_first),
        evalcache.session(model_version="patched") as session,
        pytest.raises(IdentityError, match="overwritten"),
    ):
        simple_evaluate(hf("live"), task(QUESTIONS))
    assert session.report["stored"] == 0


def test_a_patched_method_neither_reads_nor_poisons_the_stock_models_responses(tiny_checkpoint):
    rows, real = task(["q"], "multiple_choice"), HFLM._model_call
    with mock.patch.object(HFLM, "_model_call", lambda *args: real(*args) * 4):
        patched = evaluate(hf(tiny_checkpoint), rows)
    plain = evaluate(hf(tiny_checkpoint), rows)
    assert (plain.counts, patched.report["stored"]) == ((0, 3), 0)
    assert plain.responses != patched.responses
