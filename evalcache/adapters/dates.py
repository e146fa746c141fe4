"""The date that a chat template prints: one for the whole run, and the stored run's in a replay."""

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


@functools.lru_cache(maxsize=64)
def _now(run: Run, template: str) -> datetime.datetime:
    asked = TemplateDate(f"{template}", command_without_secrets(sys.argv[1:]), _clock().isoformat())
    return datetime.datetime.fromisoformat(run.ask(asked))


def _clock() -> datetime.datetime:
    """Read the clock that transformers itself would."""
    now: datetime.datetime = getattr(sys.modules.get(_SEAM), "datetime", datetime.datetime).now()
    return now
