"""Fixes the date that a chat template prints, and makes it part of the model's identity.

Some templates put today's date into every prompt, through transformers' `strftime_now`. A run uses
one date from start to end, and a replay uses the date of the stored run.
"""

import datetime
import functools
import re
import sys
from typing import Any

from evalcache.adapters.hooks import patch_on_import, wrap
from evalcache.hooks.messages import TemplateDate
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import current
from evalcache.identity.commands import command_without_secrets

_TEMPLATE_MODULE = "transformers.utils.chat_template_utils"
_STRFTIME_CALL = re.compile(r"""strftime_now\((?:\s*(["'])(.*?)\1\s*\))?""")


@functools.cache
def attach() -> None:
    """Patch transformers, so that its templates get the date from the current run."""
    patch_on_import(
        {_TEMPLATE_MODULE: lambda module: wrap(module, "_compile_jinja_template", _compile)}
    )


def date_facts(run: Run, templates: Any) -> dict[str, Any]:
    """Return the dates that chat templates print in this run, as facts for a model's identity.

    `templates` is a tokenizer's `chat_template`: one template, a dict of them, or None. The result
    is empty if none prints a date.
    """
    printed = {
        # A format that the template works out for itself is taken to show the day.
        _time_of_run(run, template).strftime(call[2] or "%Y-%m-%d")
        for template in (templates.values() if isinstance(templates, dict) else [templates])
        for call in _STRFTIME_CALL.finditer(str(template))
    }
    return {"date": sorted(printed)} if printed else {}


def _compile(real: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Compile a template as transformers does, and replace its `strftime_now`."""
    compiled, template = real(*args, **kwargs), args[0] if args else kwargs["chat_template"]

    def strftime_now(pattern: str) -> str:
        run = current()
        return (_time_of_run(run, template) if run and not run.off else _clock()).strftime(pattern)

    compiled.globals["strftime_now"] = strftime_now
    return compiled


@functools.lru_cache(maxsize=64)
def _time_of_run(run: Run, template: str) -> datetime.datetime:
    """Ask the run's owner which time this template prints."""
    asked = TemplateDate(f"{template}", command_without_secrets(sys.argv[1:]), _clock().isoformat())
    return datetime.datetime.fromisoformat(run.ask(asked))


def _clock() -> datetime.datetime:
    """Read the clock that transformers itself would."""
    now: datetime.datetime = getattr(
        sys.modules.get(_TEMPLATE_MODULE), "datetime", datetime.datetime
    ).now()
    return now
