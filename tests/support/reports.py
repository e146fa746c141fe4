"""Records small runs through the Python API, and reads the page that `report` makes of them."""

import html
import json
import re
from pathlib import Path

import evalcache
from evalcache import Model, Request, Store
from tests.support.stores import command

PAGE = "page.html"


def record(tag, answers, task="t", model=None, config=None, **options):
    """Record a run in which a model, named after the tag, gives these answers to these queries."""
    with evalcache.session(tag=tag, **options) as session:
        asked = [Request(query, task=task) for query in answers]
        Store().get_or_compute(
            Model(model or tag, config=config or {}),
            asked,
            lambda some: [answers[request.query] for request in some],
        )
    return session.report


def edit_record(report, **fields):
    file = Path("store/format-1/runs", f"{report['run']}.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def write_page(*words):
    status, output = command("report", *words, "--out", PAGE)
    assert status == 0, output
    return output


def data():
    pattern = r'type="application/json">(.*?)</script>'
    return json.loads(re.search(pattern, Path(PAGE).read_text())[1])


def rows():
    """Return the page's rows, with each prompt as a list of roles and texts."""
    page = data()

    def text_at(places):
        return "\n\n".join(page["paragraphs"][place] for place in places)

    return [
        row | {"prompts": [[(role, text_at(at)) for role, at in each] for each in row["prompts"]]}
        for row in page["rows"]
    ]


def text():
    """Return what the page says without its script, on one line."""
    markup = re.sub(r"<(script|style)\b.*?</\1>", "", Path(PAGE).read_text(), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup)).split())
