"""The same cases as regression tests: `pytest poc`."""

import pytest

from poc.suite import CASES, ERROR, SAFE, SKIPPED, run


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def result(request):
    """Run in a fixture, so that pytest too tells a broken case from a failed one."""
    result = run(request.param)
    if result.verdict == SKIPPED:
        pytest.skip(result.evidence[0])
    if result.verdict == ERROR:
        raise RuntimeError("\n".join(result.evidence))
    return result


def test_the_cache_behaves(result):
    assert result.verdict == SAFE, "\n".join([result.title, *result.evidence])
