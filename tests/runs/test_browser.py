"""The page in a real browser, on runs of the real harnesses."""

import json
from pathlib import Path

import pytest

import evalcache
from tests.support.browser import visiting
from tests.support.openai_server import prompt_of
from tests.support.reports import PAGE, record, write_page

pytestmark = pytest.mark.slow

MARKUP = (
    '</script><!--<script><img src=x onerror="alert(1)"><script>alert(2)</script>'
    '<a href="javascript:alert(3)">x</a><style>*{display:none}</style>{{ 7 * 7 }}'
)
QUESTIONS = ["what is one", "what is two", "what is three", f"what is {MARKUP}"]


def with_lm_eval(tag, server, questions):
    from lm_eval.loggers import EvaluationTracker

    from tests.support import lm_eval_runs

    tracker = EvaluationTracker(output_path=tag)
    model = lm_eval_runs.chat_api(server.url, model=tag)
    with evalcache.session(tag=tag):
        task = lm_eval_runs.task(questions, name="my_task")
        results = lm_eval_runs.simple_evaluate(model, task, evaluation_tracker=tracker)
        # These are the calls with which lm-eval's own command ends.
        samples = results.pop("samples")
        tracker.save_results_aggregated(results=results, samples=samples)
        tracker.save_results_samples(task_name="my_task", samples=samples["my_task"])


def with_inspect(tag, server, questions):
    from tests.support import inspect_runs

    model, task = inspect_runs.chat_api(server.url, tag), inspect_runs.task(questions, "my_task")
    inspect_runs.evaluate(model, task, tag=tag, arguments={"log_dir": tag})


def with_lighteval(tag, server, questions):
    from tests.support import harness

    model = harness.Echo()
    model.respond = lambda doc: harness.ModelResponse(text=[server.answer({"prompt": doc.query})])
    task = harness.task({"test": questions}, "my_task")
    harness.evaluate(model, task, tag=tag, details=True, model_version=tag)


def shown(page):
    return page.locator(".row button .excerpt").all_inner_texts()


@pytest.mark.parametrize("evaluate", [with_lm_eval, with_inspect, with_lighteval])
def test_a_sweep_is_followed_from_its_scores_to_a_changed_word(evaluate, api_server):
    api_server.answer = lambda body: prompt_of(body).upper().replace("IS ONE", "IS 1")
    evaluate("old", api_server, QUESTIONS)
    api_server.answer = lambda body: prompt_of(body).upper().replace(" T", " X")
    evaluate("new", api_server, QUESTIONS[::-1])
    write_page("old", "new")

    with visiting(PAGE) as page:
        assert page.locator("#summary tbody a").inner_text() == "3"
        page.get_by_role("link", name="Scores").click()
        chart = page.locator(".chart").first
        chart.wait_for()
        assert chart.locator("td b").all_inner_texts() == ["0.750", "0.500", "-0.250"]
        chart.get_by_role("link", name="2 worse").click()
        page.locator(".row").first.wait_for()
        assert shown(page) == ["what is three", "what is two"]

        page.get_by_label("Show").select_option("better")
        assert shown(page) == ["what is one"]
        page.locator(".row").click()
        assert page.locator(".prompt .text").inner_text() == "what is one"
        assert page.locator(".reply del, .reply ins").all_inner_texts() == ["1", "ONE"]

        page.get_by_label("Show").select_option("")
        page.get_by_label("Search").fill("ONERROR")
        page.locator(".row").click()
        assert page.locator(".prompt .text").inner_text() == QUESTIONS[-1]
        assert page.locator(".reply .text").all_inner_texts() == [QUESTIONS[-1].upper()] * 2
        assert page.locator("img, main style, .detail a").count() == 0


def test_choices_open_to_their_logprobs(tiny_checkpoint):
    from tests.support import lm_eval_runs

    task = lm_eval_runs.task(["first", "second"], "multiple_choice")
    outcome = lm_eval_runs.evaluate(lm_eval_runs.hf(tiny_checkpoint), task)
    logprobs = [response[0][0] for response in outcome.responses["multiple_choice"][0]]
    expected = dict(zip([" yes", " no", " n"], logprobs, strict=True))
    write_page()
    with visiting(PAGE, "view=answers&row=0") as page:
        assert shown(page) == ["first", "second"]
        choices = page.locator(".detail tbody th").all_text_contents()
        values = map(float, page.locator(".detail tbody td").all_inner_texts())
        assert dict(zip(choices, values, strict=True)) == pytest.approx(expected, abs=0.001)
        best = page.locator(".row td .excerpt").first.text_content()
        assert best == max(expected, key=expected.get)


def test_a_script_s_conversation_and_its_refusal_are_shown(api_server):
    import openai

    turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi"), ("user", "A secret?")]
    api_server.answer = lambda body: (
        {"content": None, "refusal": "I cannot say."} if "secret" in prompt_of(body) else "Hi"
    )
    with evalcache.session(), openai.OpenAI(base_url=api_server.url, api_key="sk-dummy") as client:
        for length in (2, 4):
            messages = [{"role": role, "content": text} for role, text in turns[:length]]
            client.chat.completions.create(model="m", messages=messages)
    write_page()
    assert "sk-dummy" not in Path(PAGE).read_text()
    with visiting(PAGE, "view=answers&show=refused") as page:
        assert shown(page) == ["A secret?"]
        page.locator(".row").click()
        assert page.locator(".prompt > *").all_inner_texts() == [x for turn in turns for x in turn]
        assert page.locator(".reply .text").inner_text() == "I cannot say."


def test_markup_in_any_name_does_nothing_and_the_policy_lets_nothing_load():
    name = '"><img src=x onerror=alert(1)></title></script>'
    for tag in (name, "other"):
        record(tag, {f"{MARKUP}\ud800": MARKUP + tag}, task=name, config={name: tag})
    Path("s.jsonl").write_text(json.dumps({"question": "onerror", name: 1}))
    write_page(name, "other", "--scores", "s.jsonl", "s.jsonl")
    with visiting(PAGE, "view=answers&row=0&run=<img>&page=-1", color_scheme="dark") as page:
        assert page.title() == f"{name}, other \u00b7 evalcache"
        assert page.locator(".reply .text").first.inner_text() == MARKUP + name
        page.get_by_label("Task").first.select_option(name)
        assert (page.locator(".row").count(), page.locator("img").count()) == (1, 0)
        policy = page.locator("meta[http-equiv=Content-Security-Policy]").get_attribute("content")
        assert policy.startswith("default-src 'none';") and "unsafe" not in policy


def test_the_keyboard_reaches_a_row_and_the_fragment_keeps_the_view():
    answers = {f"question {number:03}": "the cat sat on the mat" for number in range(250)}
    record("a", answers)
    record("b", answers | {"question 217": "the big cat sat on a mat"})
    write_page("a", "b")
    with visiting(PAGE) as page:
        for key in ("Tab", "Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        page.locator(".row").first.wait_for()
        page.get_by_role("button", name="Next").press("Enter")
        assert (shown(page)[0], len(shown(page))) == ("question 100", 100)

        page.keyboard.press("/")
        page.keyboard.type("n 21")
        for key in ["ArrowDown"] * 9 + ["ArrowUp", "Enter"]:
            page.keyboard.press(key)
        assert page.url.endswith("#view=answers&search=n+21&row=217")
        page.reload()
        assert len(shown(page)) == 10
        assert page.locator(".reply ins").all_text_contents() == ["big ", "a"]
        assert page.locator(".reply del").all_text_contents() == ["the"]

        page.go_back()
        page.locator("#summary").wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
