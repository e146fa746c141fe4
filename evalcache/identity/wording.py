"""Says in words what the digests in a model's identity or in a request stand for.

A digest tells a reader nothing. So `evalcache show` and `diff` print these words in its place, and
only their JSON has the digest itself.
"""

import re
from typing import Any

from evalcache.terminal import plural

# What each of these fields is a digest of.
_SUBJECTS = {
    "source": "the model's source code",
    "grader_code": "the places of the grader's random code in the prompt",
    "links.run": "the run's id, as what the request links to may change",
    "server.arguments": "the server's command line",
    "server.chat_template": "the server's chat template",
    "server.listing": "the model's entry in the server's list of models",
    "server.parameters": "the server's parameters",
    "server.posts": "what else the run posted to the server",
    "server.probe": "the server's log-probabilities for a few fixed prompts",
    "server.process": "the server's process",
    "server.run": "the run's id, as nothing shows that the server stays the same",
    "server.settings": "the server's settings",
    "server.weights_name": "the path of the server's weights",
}
_EDITED_PACKAGE = "source_of."
# A digest starts with "#" wherever it stands for a value that could have been text.
_MARKED_DIGEST = re.compile(r"#[0-9a-f]{16,}")
_ANY_DIGEST = re.compile(r"#?[0-9a-f]{16,}")


def describe_digest(field: str, value: Any) -> str | None:
    """Return words to show in place of a field's value, or None if that is not a digest."""
    if not _is_digest(field, value):
        return None
    if field == "source" and isinstance(value, list):
        return f"(a digest of the model's source code, in {plural(len(value), 'part')})"
    subject = _subject(field)
    return f"(a digest of {subject})" if subject else "(stored only as a digest)"


def describe_change(field: str, first: Any, second: Any) -> str | None:
    """Return a line on how a field differs between two runs, or None if its values say it better.

    A value is None where a run lacks the field.
    """
    if field.rpartition(".")[2] in ("weights", "files"):
        return f"{field} differ"
    if not all(value is None or _is_digest(field, value) for value in (first, second)):
        return None
    if first is None and second is None:
        return None
    subject = _subject(field) or "its value is stored only as a digest"
    if first is None:
        return f"{field} is only in the second run ({subject})"
    if second is None:
        return f"{field} is only in the first run ({subject})"
    return f"{field} differs ({subject})"


def _subject(field: str) -> str | None:
    if field.startswith(_EDITED_PACKAGE):
        return f"the edited files of {field.removeprefix(_EDITED_PACKAGE)}"
    return _SUBJECTS.get(field)


def _is_digest(field: str, value: Any) -> bool:
    """Return whether a value is a digest, or a list of nothing else."""
    if field in ("query", "choices"):  # These are the user's own texts, whatever they look like.
        return False
    pattern = _ANY_DIGEST if _subject(field) else _MARKED_DIGEST
    values = value if isinstance(value, list) and value else [value]
    return all(isinstance(each, str) and pattern.fullmatch(each) for each in values)
