"""Turns a client's exception into plain data, and back into an exception for a replay."""

from __future__ import annotations

import sys
from typing import NamedTuple

_LONGEST_TEXT = 4000


class Raised(NamedTuple):
    """An exception that ended a call."""

    module: str
    name: str
    text: str
    representation: str
    # The exception's attributes, such as `reason`, which libraries read. Only numbers are kept.
    attributes: dict[str, int | None]

    @classmethod
    def of(cls, error: BaseException) -> Raised:
        text, representation = (each[:_LONGEST_TEXT] for each in (str(error), repr(error)))
        numbers = {
            k: v if type(v) is int else None for k, v in vars(error).items() if k[:2] != "__"
        }
        return cls(type(error).__module__, type(error).__name__, text, representation, numbers)

    @property
    def is_cancellation(self) -> bool:
        """Whether the program gave up waiting, as asyncio and trio say it."""
        return self.name in ("CancelledError", "Cancelled")

    def rebuilt(self) -> Exception:
        """Return an exception that the same `except` clauses catch, and that prints the same.

        A stranger's pack names the class, so no module is imported and no constructor is called.
        """
        kind = vars(sys.modules.get(self.module, sys)).get(self.name)
        base = kind if isinstance(kind, type) and issubclass(kind, Exception) else Exception
        members = {
            "__init__": lambda error, *args: None,
            "__str__": lambda error: self.text,
            "__repr__": lambda error: self.representation,
        }
        error: Exception = type(base.__name__, (base,), members)(self.text)
        vars(error).update(self.attributes)
        return error
