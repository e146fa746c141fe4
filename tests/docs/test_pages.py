import re

import pytest

from tests.support.commands import ROOT

PATTERNS = ("README.md", "CHANGELOG.md", "docs/**/*.md", "patches/*.md", "poc/*.md")
PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def anchor_of(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


EXAMPLES = [
    pytest.param(code, id=name_of(page))
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code):
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text(errors="replace")  # It may be a PNG.
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in map(anchor_of, headings)


def test_every_unkeyed_setting_is_listed():
    from evalcache.identity.config import EXECUTION, OPERATIONAL

    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference/keys.md").read_text()))
    assert listed >= OPERATIONAL | EXECUTION


def test_every_setting_that_an_adapter_leaves_unkeyed_is_listed():
    from evalcache.adapters.inspect_ai import identity, requests
    from evalcache.adapters.lm_eval import state

    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference/keys.md").read_text()))
    assert listed >= state.POLICY.operational | state.POLICY.execution
    assert listed >= identity.POLICY.operational | identity.POLICY.execution
    in_guide = re.findall(r"`(\w+)`", (ROOT / "docs/guides/inspect.md").read_text())
    assert set(in_guide) >= requests.OPERATIONAL


def test_every_unkeyed_header_is_listed():
    from evalcache.owner.http.requests import UNKEYED_HEADERS

    listed = re.findall(r"`([\w*-]+)`", (ROOT / "docs/reference/http.md").read_text())
    assert set(listed) >= set(UNKEYED_HEADERS)
