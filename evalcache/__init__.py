"""A response cache for LLM evaluation harnesses. Only the names in `__all__` are public."""

__version__ = "0.2.0"

__all__ = [
    "AmbiguousEntryError",
    "DuplicateSampleError",
    "EvalcacheError",
    "Model",
    "ReplayMissError",
    "Request",
    "Session",
    "Store",
    "sample_id",
    "session",
]

# Every Python process under `evalcache run` loads this file, so it imports nothing until asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from evalcache._api import Model, Store
    from evalcache._session import Session, session
    from evalcache.errors import (
        AmbiguousEntryError,
        DuplicateSampleError,
        EvalcacheError,
        ReplayMissError,
    )
    from evalcache.keys import Request, sample_id
else:

    def __getattr__(name):
        from importlib import import_module

        if name in __all__:
            import_module("evalcache.hooks.start").lend_libraries()
            for home in ("errors", "keys", "_session", "_api"):
                module = import_module(f"evalcache.{home}")
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module 'evalcache' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
