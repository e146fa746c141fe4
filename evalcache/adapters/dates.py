"""The date that a chat template prints: one for the whole run, and the stored run's in a replay."""

import datetime
import functools
import re
import sys
from typing import Any

from evalcache.adapters.hooks import patch_on_import, wrap
from evalcache.engine.fingerprints import last_seen, note_name, remember
from evalcache.identity.secrets import command_without_secrets
from evalcache.run.agreements import Agreement
from evalcache.run.state import Run, current

_SEAM = "transformers.utils.chat_template_utils"
_CALL = re.compile(r"""strftime_now\((?:\s*(["'])(.*?)\1\s*\))?""")


@functools.cache
def attach() -> None:
    patch_on_import({_SEAM: lambda module: wrap(module, "_compile_jinja_template", _compile)})


def date_facts(run: Run, templates: Any) -> dict[str, Any]:
    """Return what a tokenizer's template, or each in its dict of them, prints of the date."""
    printed = {
        # A format that the template works out for itself is taken to show the day.
        _now(run, template).strftime(call[2] or "%Y-%m-%d")
        for template in (templates.values() if isinstance(templates, dict) else [templates])
        for call in _CALL.finditer(str(template))
    }
    return {"date": sorted(printed)} if printed else {}


def _compile(real: Any, _: Any, args: Any, kwargs: Any) -> Any:
    compiled, template = real(*args, **kwargs), args[0] if args else kwargs["chat_template"]

    def strftime_now(pattern: str) -> str:
        run = current()
        return (_now(run, template) if run and not run.off else _clock()).strftime(pattern)

    compiled.globals["strftime_now"] = strftime_now
    return compiled


def _now(run: Run, template: str) -> datetime.datetime:
    return run.held(_time_for, template)


def _time_for(run: Run, template: str) -> datetime.datetime:
    # Many models share a template, so a note for this very command counts before a general one.
    command = command_without_secrets(sys.argv[1:])
    names = [note_name("date", [template, command]), note_name("date", [template])]
    stored = [last_seen(run, name, str) for name in names] if run.replay else []
    now = next(filter(None, stored), None)
    now = now or Agreement(run, "now").decide(lambda: _clock().isoformat())
    for name in names:
        remember(run, name, now)
    return datetime.datetime.fromisoformat(str(now))


def _clock() -> datetime.datetime:
    """Read the clock that transformers itself would."""
    now: datetime.datetime = getattr(sys.modules.get(_SEAM), "datetime", datetime.datetime).now()
    return now
