"""Starts evalcache's hooks in every Python of a run, which puts this folder on PYTHONPATH.

The hooks come from the same copy of evalcache as this file, so nothing need be installed.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_package = os.path.dirname(os.path.dirname(_here))


def _forget_other_copy():  # type: () -> None
    """Unload a copy that this environment has installed, as the run's owner may not speak to it."""
    loaded = sys.modules.get("evalcache")
    if loaded and not os.path.samefile(loaded.__path__[0], _package):
        sys.meta_path[:] = [each for each in sys.meta_path if "evalcache" not in each.__module__]
        for name in list(sys.modules):
            if name.partition(".")[0] == "evalcache":
                del sys.modules[name]


if sys.version_info >= (3, 6) and "EVALCACHE_RUN" in os.environ:
    _forget_other_copy()
    # The folder around the package holds other libraries, which the program must not see.
    sys.path.insert(0, os.path.dirname(_package))
    try:
        __import__("evalcache")
    finally:
        del sys.path[0]
    __import__("evalcache.hooks.start")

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
