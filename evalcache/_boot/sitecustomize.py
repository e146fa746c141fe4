"""`evalcache run` puts this folder on PYTHONPATH, to reach every Python that it starts."""

import os
import sys

if sys.version_info >= (3, 6):  # noqa: UP036
    __import__("evalcache_watch")

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

# Now let the sitecustomize that this one hid run, under its own name.
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
