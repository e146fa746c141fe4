"""--ignore-text and --ignore-field: the parts of a request that the user leaves out of its key."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evalcache.canonical import map_text
from evalcache.errors import InputError
from evalcache.hooks import credentials

# Without one of these, every question or every model would get the same answers.
_ESSENTIAL_FIELDS = ("model", "messages", "input", "inputs", "contents", "prompt")
_LONGEST_RULE = 1000


@dataclasses.dataclass(frozen=True)
class IgnoreRules:
    """The rules of one run. Their order does not count."""

    # Regular expressions, which apply to every text in the request.
    texts: Sequence[str] = ()
    # Names of headers, or of fields in the body, with dots for nesting.
    fields: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.texts or self.fields)

    @property
    def params(self) -> dict[str, Any]:
        """What a request's key gains, so that no run with other rules gets its answer."""
        rules = {"text": sorted(set(self.texts)), "fields": sorted(set(self.fields))}
        return {"ignored by rule": rules} if self else {}

    @property
    def options(self) -> list[str]:
        """The words that give these rules to `evalcache run`."""
        pairs = [("--ignore-text", text) for text in self.texts]
        pairs += [("--ignore-field", field) for field in self.fields]
        return [word for pair in pairs for word in pair]

    def applied_to(self, body: Any) -> Any:
        """Return a copy of a body without what the rules name."""
        if self.fields:
            body = _without_fields(body, "", self.fields)
        return map_text(body, self.without_text) if self.texts else body

    def applied_to_headers(self, headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        names = {field.lower() for field in self.fields}
        return [(k, self.without_text(v)) for k, v in headers if k.lower() not in names]

    def without_text(self, text: str) -> str:
        """Return a text without the matches of the patterns, which apply in sorted order."""
        if not self.texts:
            return text
        # A pattern must not cut into a credential, whose rest nobody would then recognise.
        text = credentials.mask(text)
        for pattern in sorted(set(self.texts)):
            text = re.sub(pattern, "", text)
        return text


def checked_patterns(given: Sequence[str], where: str = "--ignore-text") -> list[str]:
    """Return the patterns if they are valid. `where` names their source in an error."""
    patterns = [given] if isinstance(given, str) else list(given)
    for pattern in patterns:
        if not 0 < len(pattern) <= _LONGEST_RULE:
            raise InputError(f"{where} takes a pattern of 1 to {_LONGEST_RULE:,} characters.")
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"{where} {pattern!r} is no regular expression: {error}.") from None
    return patterns


def checked_fields(given: Sequence[str], where: str = "--ignore-field") -> list[str]:
    """Return the names. People also list several in one word, or mark a list with `[]` or `*`."""
    words = [given] if isinstance(given, str) else given
    names = [
        re.sub(r"\[\*?\]|\.\*(?=\.)", "", n.strip()) for word in words for n in word.split(",")
    ]
    for name in names:
        if not all(name.split(".")) or len(name) > _LONGEST_RULE:
            raise InputError(f"{where} takes a name such as user or metadata.session_id.")
        if name in _ESSENTIAL_FIELDS:
            raise InputError(
                f"{where} cannot be {name}, or different requests would share one answer. Name a "
                "field inside it, or use --ignore-text."
            )
    return names


def _without_fields(value: Any, path: str, names: Sequence[str]) -> Any:
    """Drop the named fields below `path`. A name reaches into each member of a list."""
    if not any(name.startswith(path) for name in names):
        return value
    if isinstance(value, list):
        return [_without_fields(member, path, names) for member in value]
    if not isinstance(value, Mapping):
        return value
    return {
        name: _without_fields(member, f"{path}{name}.", names)
        for name, member in value.items()
        if f"{path}{name}" not in names
    }
