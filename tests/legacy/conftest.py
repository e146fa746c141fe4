import pytest

from tests.legacy import in_process


@pytest.fixture
def usual_command(monkeypatch):
    """Stands for `-- COMMAND`. Starting a process for each would cost 15 s of imports."""
    return in_process.Commands(monkeypatch)
