"""Lets lighteval list its tasks without GitHub or NLTK's server. Put this folder on PYTHONPATH.

Two of its task modules download data when imported. The tasks that need that data will not work.
"""

import os.path
import sys


class SkipTaskDownloads:
    def find_spec(self, name, path=None, target=None):
        if name == "lighteval.tasks.tasks":
            import nltk

            nltk.download = lambda *args, **kwargs: False
            is_file = os.path.isfile
            os.path.isfile = lambda path: str(path).endswith("tinyBenchmarks.pkl") or is_file(path)


sys.meta_path.insert(0, SkipTaskDownloads())
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
