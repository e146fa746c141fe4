"""Turns a client's exception into plain data, and back into an exception for a replay."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

_LONGEST_TEXT = 4000


class Raised(NamedTuple):
    """An exception that ended a call."""

    module: str
    name: str
    text: str
    representation: str
    # Libraries read these. Integers and nested errors are kept, and any other value becomes None.
    attributes: dict[str, Any]

    @classmethod
    def of(cls, error: BaseException, *, with_causes: bool = True) -> Raised:
        attributes: dict[str, Any] = {}
        for name, value in vars(error).items():
            if isinstance(value, Exception) and with_causes:
                attributes[name] = list(cls.of(value, with_causes=False))
            elif not name.startswith("__"):
                attributes[name] = value if type(value) is int else None
        text, representation = (each[:_LONGEST_TEXT] for each in (str(error), repr(error)))
        return cls(type(error).__module__, type(error).__name__, text, representation, attributes)

    @property
    def is_cancellation(self) -> bool:
        """Whether the program gave up waiting, as asyncio and trio say it."""
        return self.name in ("CancelledError", "Cancelled")

    def rebuilt(self) -> Exception:
        """Return an exception that the same `except` clauses catch, and that prints the same.

        A stranger's pack names the class, so no module is imported and no constructor is called.
        A plain Exception stands in for a class that is not loaded, or cannot be made like this.
        """
        kind = vars(sys.modules.get(self.module, sys)).get(self.name)
        base = kind if isinstance(kind, type) and issubclass(kind, Exception) else Exception
        members = {
            "__init__": lambda error, *args: None,
            "__str__": lambda error: self.text,
            "__repr__": lambda error: self.representation,
        }
        try:
            error: Exception = type(base.__name__, (base,), members)(self.text)
        except TypeError:  # An ExceptionGroup needs its members, and some classes are final.
            error = type(base.__name__, (Exception,), members)(self.text)
        for name, value in self.attributes.items():
            vars(error)[name] = Raised(*value).rebuilt() if isinstance(value, list) else value
        return error
