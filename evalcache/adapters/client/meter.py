"""Tells the owner what a plan's calls have cost, and asks it whether more of them may start."""

import threading
from collections import Counter
from collections.abc import Collection
from typing import Any

from evalcache import tokens
from evalcache.hooks.messages import CountTokens, MayCall
from evalcache.hooks.run import Run
from evalcache.keys import ModelIdentity
from evalcache.tokens import Tokens


class Meter:
    """Most responses hold their tokens. For the others, an adapter reports each call to `add`."""

    def __init__(self, run: Run, model: ModelIdentity) -> None:
        self._run, self._model = run, model
        self._is_fed_by_adapter = False
        self._since_last_answers: Counter[str] = Counter()
        self._lock = threading.Lock()

    def require_budget(self) -> None:
        """Raise if --max-dollars lets no further call start."""
        if self._run.has_dollar_budget:
            self._run.ask(MayCall(self._model))

    def add(self, spent: Tokens, calls: int = 1) -> None:
        """Count calls whose responses will not hold their tokens."""
        with self._lock:
            self._is_fed_by_adapter = True
            self._since_last_answers.update(spent)
        self._run.ask(CountTokens("spent", self._model, spent, calls))

    def settle(self, responses: Collection[Any], answers: int) -> Tokens:
        """Count new responses. Return the tokens to store beside them, as they hold none."""
        with self._lock:
            # With calls side by side, one answer may get the tokens of several. The names stay, so
            # that the others are stored with zeros, and the average over a task comes out right.
            beside = dict(self._since_last_answers)
            self._since_last_answers.subtract(beside)
        # A failed call that names no tokens was not paid for.
        if not self._is_fed_by_adapter and ((spent := tokens.in_responses(responses)) or answers):
            self._run.ask(CountTokens("spent", self._model, spent, len(responses)))
        return beside


def count_hits(run: Run, model: ModelIdentity, hits: Collection[Any]) -> None:
    if saved := tokens.in_responses(hits):
        run.ask(CountTokens("saved", model, saved, len(hits)))
