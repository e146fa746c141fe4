import atexit
import os
import runpy
import sys
import warnings

import pytest
from hypothesis import HealthCheck, settings

from tests.support import extended
from tests.support.commands import OFFLINE

runpy.run_path(str(OFFLINE / "sitecustomize.py"))
# Two test processes share two cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    extended.mark(items)


def pytest_sessionfinish():
    # LiteLLM warns in its exit handlers, when pytest's filters are gone. The last one runs first.
    atexit.register(warnings.simplefilter, "ignore")


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    """Each test runs in an empty folder, with its default store there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVALCACHE_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / "inspect-traces"))
    return tmp_path


@pytest.fixture(scope="session", autouse=True)
def datasets_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    os.environ["HF_DATASETS_CACHE"] = str(folder)
    if datasets := sys.modules.get("datasets"):  # It has read the variable already.
        datasets.config.HF_DATASETS_CACHE = folder


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    from tests.support.checkpoints import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.s3_server import serving

    with serving(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_store(s3_server, monkeypatch, scratch):
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3_server.bucket}/{scratch.name}"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def any_store(request, monkeypatch):
    """Makes the default store each kind in turn."""
    if request.param == "s3":
        monkeypatch.setenv("EVALCACHE_STORE", request.getfixturevalue("s3_store"))
    return os.environ["EVALCACHE_STORE"]


@pytest.fixture
def api_server():
    from tests.support.openai_server import serving

    with serving() as server:
        yield server


@pytest.fixture
def server():
    from tests.support.model_server import serving

    with serving() as server:
        yield server


@pytest.fixture
def scripted():
    from tests.support.scripted_server import serving

    with serving() as server:
        yield server
