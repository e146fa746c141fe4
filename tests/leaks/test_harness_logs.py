"""The questions that a harness really asked, without its examples and instructions."""

import json
from pathlib import Path

import pytest

from evalcache.leaks.gate import check
from evalcache.leaks.inputs.harness_logs import items_in_records
from evalcache.leaks.options import Options
from tests.leaks.layouts import exam, random_samples
from tests.support.corpora import leaks, sentences, write_rows
from tests.support.stores import command

ITEMS, SHOTS, SAMPLES = sentences(12), sentences(200, seed=1), random_samples(12)
INSTRUCTION = "Solve each of the following problems, and put the result on a line by itself."


def record(query, **fields):
    return {"task": "t", "method": "generate_until", "query": query, "params": {}} | fields


def questions(records):
    return [text for _, item in items_in_records(records) for text in item.question]


def shots(number):
    return SHOTS[5 * number : 5 * number + 5]


@pytest.mark.parametrize(
    ("example", "last"),
    [
        ("Question: {}\nAnswer: 7\n\n", "Question: {}\nAnswer:"),
        ("Q: {}\nA: Let's think. It is 7.\n\nSo: 7.\n\n", "Q: {}\nA: Let's think."),
        ("Problem:\n{}\n\nSolution:\nIt is 7.\n\nDone.\n\n", "Problem:\n{}\n\nSolution:"),
        ("{}\nAnswer: 7\n\n", "{}\nAnswer:"),
        ("Q: {}\nA: 7\n", "Q: {}\nA:"),
        ("{} 7\n\n", "{}"),
        ("", "{}\n\nRemember to show all of your work."),
    ],
)
@pytest.mark.parametrize("are_fixed", [True, False])
def test_examples_and_instructions_are_left_out(example, last, are_fixed):
    examples = ["".join(map(example.format, shots(0 if are_fixed else n))) for n in range(12)]
    prompts = [f"{INSTRUCTION}\n\n{examples[n]}{last.format(ITEMS[n])}" for n in range(12)]
    assert questions(map(record, prompts)) == ITEMS


def test_a_run_of_one_question_loses_its_examples_too():
    assert questions([record(f"Q: {SHOTS[0]}\nA: 7\n\nQ: {ITEMS[0]}\nA:")]) == ITEMS[:1]


def test_a_question_counts_once_for_all_its_options_draws_and_models():
    records = [
        record(
            f"{exam(SHOTS[0], 'wxyz')}\n\n{exam(s.short, s.words)[:-2]}",
            method="loglikelihood",
            choices=[f" {letter}"],
            model_id=model,
        )
        for model in "mn"
        for s in SAMPLES
        for letter in "ABCD"
    ]
    asked = [(list(item.question), list(item.options)) for _, item in items_in_records(records)]
    assert asked == [([s.short], s.words) for s in SAMPLES]


def test_a_chat_asks_what_its_user_said_last():
    def chat(item):
        turns = [("system", INSTRUCTION), ("user", SHOTS[0]), ("assistant", "7"), ("user", item)]
        messages = [{"role": role, "content": text} for role, text in turns]
        return record("The answer is", params={"messages": [*messages, {"role": "assistant"}]})

    assert questions(map(chat, ITEMS)) == ITEMS


def test_records_are_an_eval_set_of_their_own():
    records = (record(f"Q: {item}\nA:", sample_id=f"s{n}") for n, item in enumerate(ITEMS))
    report = check(Options([write_rows("train.jsonl", ITEMS[3:4])], [], eval_runs={"run": records}))
    assert [(f["kind"], f["eval"], f["eval_id"]) for f in report["findings"]] == [
        ("exact", "run", "s3")
    ]


def test_the_samples_of_two_tasks_in_one_file_all_count_and_two_filters_count_once():
    rows = [
        {"doc_id": n % 6, "doc": {"question": item}, "arguments": {}, "filter": name}
        for n, item in enumerate(ITEMS)
        for name in ("strict", "loose")
    ]
    each = leaks(ITEMS, rows)["evals"][0]
    assert (each["items"], each["blocking"]) == (12, 12)


def assert_only_the_questions_count(path):
    assert leaks([INSTRUCTION, *SHOTS], path, status=0)["findings"] == []
    each = leaks([f"So: {item}" for item in ITEMS], path)["evals"][0]
    assert (each["items"], each["kinds"]) == (12, {"contained": 12})


def assert_only_the_questions_count_in_every_export():
    for name in ("asked.jsonl", "asked.csv", "asked.parquet"):
        assert command("export", name)[0] == 0
        assert_only_the_questions_count(name)


def test_lm_eval_with_examples(api_server):
    import datasets
    from lm_eval.loggers import EvaluationTracker

    from tests.support.lm_eval_runs import chat_api, evaluate, task

    splits = {"test": ITEMS, "train": SHOTS}
    data = datasets.DatasetDict(
        {n: datasets.Dataset.from_dict({"q": q}) for n, q in splits.items()}
    )
    config = task(
        ITEMS,
        custom_dataset=lambda **metadata: data,
        fewshot_split="train",
        description=f"{INSTRUCTION}\n\n",
        doc_to_text="Question: {{q}}\nAnswer:",
        doc_to_target="{{q | length}}",
    )
    tracker = EvaluationTracker("out")
    arguments = {"num_fewshot": 5, "fewshot_as_multiturn": False, "evaluation_tracker": tracker}
    results = evaluate(chat_api(api_server.url), config, arguments=arguments).results
    samples = results.pop("samples")
    tracker.save_results_aggregated(results)
    tracker.save_results_samples("generate_until", samples["generate_until"])
    assert_only_the_questions_count("out/*/samples_*")
    assert_only_the_questions_count_in_every_export()
    first = json.loads(Path("asked.jsonl").read_text().splitlines()[0])
    assert first["query"].count("Question:") == 6


def test_lighteval_with_examples():
    from tests.support.harness import Doc, Echo, evaluate, task

    def to_doc(row, task_name):
        query = f"{INSTRUCTION}\nQuestion: {row['q']}\nAnswer:"
        return Doc(query, ["7"], 0, instruction=INSTRUCTION, task_name=task_name)

    config = task({"test": ITEMS, "train": SHOTS}, prompt_function=to_doc, few_shots_split="train")
    evaluate(Echo, config, shots=3, details=True)
    assert_only_the_questions_count("out/**/details_*.parquet")
    assert_only_the_questions_count_in_every_export()


def test_inspect_with_a_template(api_server):
    from inspect_ai.solver import generate, prompt_template, system_message

    from tests.support.inspect_runs import chat_api, evaluate, task

    template = prompt_template(f"{INSTRUCTION}\n\n{{prompt}}\n\nEnd with: ANSWER")
    solver = [system_message("\n\n".join(SHOTS[:3])), template, generate()]
    evaluate(chat_api(api_server.url), task(ITEMS, solver=solver), arguments={"epochs": 2})
    assert_only_the_questions_count_in_every_export()
