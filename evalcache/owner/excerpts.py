"""Cuts long values down for a run's record, which must not hold a whole image or a huge prompt."""

import json
from typing import Any

_LONGEST = 2000
# How much of what two texts share is kept on each side of their change.
_CONTEXT = 200
_MOST_MEMBERS = 4
_GAP = "\u2026"


def of_value(value: Any) -> Any:
    """Return JSON data as it is if it is short, and else the start and the end of its text."""
    if _is_short(value):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[: _LONGEST // 4] + _GAP + text[-_LONGEST // 4 :]


def of_change(old: Any, new: Any) -> tuple[Any, Any]:
    """Return two pieces of JSON data without most of what they share."""
    if _is_short(old) and _is_short(new):
        return old, new
    if isinstance(old, str) and isinstance(new, str):
        start, end = _shared_ends(old, new)
        start, end = max(0, start - _CONTEXT), max(0, end - _CONTEXT)
        head, tail = _GAP if start else "", _GAP if end else ""
        old, new = (head + text[start : len(text) - end] + tail for text in (old, new))
    elif isinstance(old, list) and isinstance(new, list):
        start, end = _shared_ends(old, new)
        old, new = (each[start : len(each) - end][:_MOST_MEMBERS] for each in (old, new))
        pairs = list(map(of_change, old, new))
        old = [pair[0] for pair in pairs] + list(map(of_value, old[len(pairs) :]))
        new = [pair[1] for pair in pairs] + list(map(of_value, new[len(pairs) :]))
        return old, new
    elif isinstance(old, dict) and isinstance(new, dict):
        names = [name for name in old | new if old.get(name) != new.get(name)][:_MOST_MEMBERS]
        cut = {name: of_change(old.get(name), new.get(name)) for name in names}
        return {k: v[0] for k, v in cut.items()}, {k: v[1] for k, v in cut.items()}
    return of_value(old), of_value(new)


def _is_short(value: Any) -> bool:
    return len(value if isinstance(value, str) else json.dumps(value)) <= _LONGEST


def _shared_ends(old: Any, new: Any) -> tuple[int, int]:
    """Return how many items two sequences share at their start, and after those at their end."""
    start = _shared_start(old, new)
    return start, _shared_start(old[start:][::-1], new[start:][::-1])


def _shared_start(old: Any, new: Any) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(old), len(new)))
