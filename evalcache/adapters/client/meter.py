"""Reports the tokens of a model's calls to the run's owner, which enforces the budget."""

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
    """Counts the tokens that one plan spends.

    Most responses hold their own token counts, which `settle` reads. Where they do not, the adapter
    reports each call to `add`.
    """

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
        """Count the tokens of calls whose responses will not hold them."""
        with self._lock:
            self._is_fed_by_adapter = True
            self._since_last_answers.update(spent)
        self._run.ask(CountTokens("spent", self._model, spent, calls))

    def settle(self, responses: Collection[Any], answers: int) -> Tokens:
        """Count the tokens in new responses, of which `answers` did not fail.

        Returns the tokens that were given to `add` since the last time, which the caller stores
        beside the answers.
        """
        with self._lock:
            # With concurrent calls, one answer may get the tokens of several. The names stay in the
            # counter, so that the others are stored with zeros and a task's average is right.
            added = dict(self._since_last_answers)
            self._since_last_answers.subtract(added)
        if not self._is_fed_by_adapter:
            spent = tokens.in_responses(responses)
            if spent or answers:  # A failed call that names no tokens was not paid for.
                self._run.ask(CountTokens("spent", self._model, spent, len(responses)))
        return added


def count_hits(run: Run, model: ModelIdentity, hits: Collection[Any]) -> None:
    """Report the tokens that these cached responses have saved."""
    if saved := tokens.in_responses(hits):
        run.ask(CountTokens("saved", model, saved, len(hits)))
