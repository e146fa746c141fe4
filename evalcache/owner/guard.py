"""Decides about a call that the cache cannot serve: it is let through, counted or refused.

A list here can only grant trust. Under a guard, whatever is on none of them is refused or counted.
"""

import dataclasses
import itertools
import os
import re
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from evalcache.errors import EvalcacheError, ReplayMissError
from evalcache.hooks.allowed_hosts import is_among
from evalcache.hooks.messages import EndOfDryRun, Pass

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

# These POSTs ask no model for an answer: they list a Hub repository's files, handle text or log in.
_ASKS_NO_MODEL = re.compile(
    r".*(/api/(datasets|models|spaces)/.+/paths-info/.+"
    r"|[/:]((de)?tokenize|count[_-]?tokens|apply-template|api/show)"
    r"|//oauth2\.googleapis\.com/token|/oauth2/(v[\d.]+/)?token|/latest/api/token"
    r"|/git-upload-pack|/info/lfs/objects/batch)/?",
    re.IGNORECASE,
)
# Of native code's HTTPS only the host can be seen, and these hosts serve files but no models.
_DOWNLOAD_HOSTS = re.compile(
    r"huggingface\.co|hf\.co|cdn-lfs[\w-]*\.(huggingface|hf)\.co|[\w.-]+\.(xethub|cdn)\.hf\.co"
    r"|pypi\.org|files\.pythonhosted\.org|(codeload\.)?github\.com|[\w-]+\.githubusercontent\.com"
)
_WORD = re.compile(r"[A-Z]?[a-z]{1,14}([A-Z][a-z]{1,14}){0,3}|v\d{1,2}[a-z]*\d?|\d{1,3}[a-z]?")
_UNSPEAKABLE = re.compile(r"[^aeiouy\d]{5}", re.IGNORECASE)
_BEFORE_A_TOKEN = re.compile(r"((web)?hook|key|secret|token)s?", re.IGNORECASE)
_LONGEST_PATH = 12
_USUAL_PORTS = (None, 80, 443)
_MOST_REFUSALS_NAMED = 10


@dataclasses.dataclass(frozen=True)
class UncachedCall:
    """A request or a connection that the cache cannot answer."""

    url: str
    # Why a call that is known to be a model's is not cached, in words that follow "a model call".
    why_not_cached: str | None = None
    looks_like_model_call: bool = False
    # False for a connection, which could carry any number of calls.
    is_one_request: bool = True
    # A sentence that says how the call could be cached.
    advice: str = ""


def admit(state: "RunState", call: UncachedCall) -> Pass | EndOfDryRun:
    """Count the call and let it pass, or raise the error that it is refused with."""
    run, (host, port, path) = state.run, _parts(call.url)
    shown_host = host if port in _USUAL_PORTS else f"{host}:{port}"
    shown_path = _without_secrets(path) if call.is_one_request else ""
    if _is_always_allowed(state, call, host, port):
        return Pass()
    if run.guard and is_among(run.allow, host, port):
        state.count_call("allowed", shown_host, shown_path, is_shown=True)
    elif run.guard:
        what = "a request" if call.is_one_request else "a connection"
        what = f"a model call {call.why_not_cached}," if call.why_not_cached else what
        subject = f"{what} to {shown_host}{shown_path}"
        remedy = f"{call.advice}To let it through, add: --allow {shown_host}"
        if run.dry_run:
            state.warn(f"The dry run stopped at {subject}, which is not cached. {remedy}")
            state.note({"stopped": True})
            return EndOfDryRun()
        if run.replay:
            raise ReplayMissError(
                f"A replay cannot make {subject}, as that is not cached. {remedy}"
            )
        if run.has_dollar_budget or not call.is_one_request:
            raise EvalcacheError(f"{run.guard} cannot tell the cost of {subject}. {remedy}")
        try:
            state.spend(1)
        except EvalcacheError as error:
            budget = str(error).partition(". ")[0]
            raise EvalcacheError(f"{budget}. The last is {subject}. {remedy}") from None
    if call.is_one_request:
        is_shown = bool(call.why_not_cached or call.looks_like_model_call)
        state.count_call("uncached", shown_host, shown_path, is_shown=is_shown)
    return Pass()


def refuse(state: "RunState", error: EvalcacheError) -> str:
    """Note a refusal in the run, since a script may swallow it, and return its text."""
    state.refusal = state.refusal or str(error)
    noted = [event["error"] for event in state.ledger.events("refused")]
    # Each host that needs --allow is named, so that one more attempt is enough.
    is_news = "--allow" in str(error) and str(error)[-40:] not in {text[-40:] for text in noted}
    if not noted or (is_news and len(noted) < _MOST_REFUSALS_NAMED):
        state.note({"error": str(error), "refused": type(error).__name__})
    return str(error)


def _is_always_allowed(state: "RunState", call: UncachedCall, host: str, port: int | None) -> bool:
    if call.is_one_request:
        asks_no_model = _ASKS_NO_MODEL.fullmatch(call.url.partition("?")[0])
        # The run's own proxy checks each request that comes to it.
        return bool(asks_no_model) or state.run.behind_proxies(call.url) != call.url
    own = [*state.run.proxies, state.run.guard_proxy]
    mirror = _parts(os.environ.get("HF_ENDPOINT", ""))[0]
    is_download_host = port == 443 and (_DOWNLOAD_HOSTS.fullmatch(host) or host == mirror)
    return bool(is_download_host) or (host, port) in [_parts(url)[:2] for url in own]


def _parts(url: str) -> tuple[str, int | None, str]:
    """Return the host, port and path. The query and any password are dropped."""
    try:
        parts = urlsplit(
            re.sub(r"\+unix://.*?(?=/[^/]*(/v\d|/api/|$))", "://localhost", url, count=1)
        )
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
        return parts.hostname or "", port, parts.path
    except ValueError:
        return "", None, ""


def _without_secrets(path: str) -> str:
    """Keep the steps that are plain words. Any other may be a token, as in a webhook's address."""

    def is_plain(before: str, step: str) -> bool:
        words = re.split(r"[-_.:]", unquote(step))
        if _BEFORE_A_TOKEN.fullmatch(before) or any(map(_UNSPEAKABLE.search, words)):
            return False
        return len(words) <= 5 and all(not word or _WORD.fullmatch(word) for word in words)

    steps = path.split("/")[: _LONGEST_PATH + 1]
    pairs = itertools.pairwise(["", *steps])
    return "/".join(step if is_plain(before, step) else "*" for before, step in pairs)
