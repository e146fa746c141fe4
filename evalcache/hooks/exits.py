"""How an expected failure ends the command that `evalcache run` started."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from evalcache.errors import EvalcacheError
from evalcache.hooks.messages import IsFirstToTell
from evalcache.hooks.sessions import current
from evalcache.hooks.stderr import say


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """If one of our errors ends a command, it does so as a sentence, with exit status 2."""
    try:
        yield
    except EvalcacheError as error:
        run = current()
        if run and run.command_line:
            _explain_if_uncaught(error)
        raise


def _explain_if_uncaught(expected: EvalcacheError) -> None:
    # Set as late as this because a harness's command line installs a hook of its own.
    fallback = sys.excepthook

    def explain(kind: Any, error: BaseException, traceback: Any) -> None:
        if error is not expected or not (run := current()):
            fallback(kind, error, traceback)
            return
        run.note({"error": str(error)})
        if run.ask(IsFirstToTell(str(error))):
            say(f"ERROR: {error}")
        raise SystemExit(2)

    sys.excepthook = explain
