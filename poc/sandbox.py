"""Keeps the cases off the network and inside a temporary folder."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile

_FOLDER_VARIABLES = (
    "HF_HOME", "HF_DATASETS_CACHE", "XDG_CACHE_HOME", "XDG_DATA_HOME", "NLTK_DATA",
    "LM_HARNESS_CACHE_PATH", "INSPECT_CACHE_DIR",
)  # fmt: skip


@functools.cache
def _root():
    """The libraries read these variables when imported, so the folder lasts until exit."""
    root = tempfile.mkdtemp(prefix="poc-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for name in _FOLDER_VARIABLES:
        os.environ[name] = os.path.join(root, name.lower())  # noqa: PTH118
    os.environ.update(
        HF_HUB_OFFLINE="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
    )
    return root


@contextlib.contextmanager
def scratch_folder():
    before = os.getcwd()  # noqa: PTH109
    os.chdir(tempfile.mkdtemp(dir=_root()))
    try:
        yield
    finally:
        os.chdir(before)
