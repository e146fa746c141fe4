"""Notices when a run posts to another route of a server, as it would to load other weights."""

import re
from typing import Literal

from evalcache.canonical import digest
from evalcache.hooks.fetch import Connection
from evalcache.identity.secrets import without_secrets
from evalcache.identity.servers import Server
from evalcache.owner.http.routes import may_reach_a_model
from evalcache.owner.state import RunState

# These routes only use a model. Any other may change it.
_HARMLESS = re.compile(
    r"[/:]((de)?tokenize|count_?tokens|apply-template|api/show|embed(dings?)?|rerank(ing)?|score"
    r"|classify|pooling|(stream)?generate(_stream|Content)?|completions?|infill|chat|messages|responses"
    r"|transcriptions|moderations)/?$",
    re.IGNORECASE,
)


def kind_of_route(url: str) -> Literal["model", "harmless", "other"]:
    if may_reach_a_model("POST", url):
        return "model"
    return "harmless" if _HARMLESS.search(url.partition("?")[0]) else "other"


def before(state: RunState, url: str) -> None:
    """Check and store the answers that wait, while the server still has their model."""
    if _origin(state, url) in state.shared.disclosing_origins:
        for member in list(state.shared.members):
            member.flush()


def after(state: RunState, url: str, body: bytes | str | None) -> None:
    # A body that we cannot read may be another in every run.
    sent = [without_secrets(state.run.behind_proxies(url)), state.run.id if body is None else body]
    state.shared.posts[_origin(state, url)].extend(digest("post", sent)[:16].encode())


def _origin(state: RunState, url: str) -> str:
    return Server.at(state.run.behind_proxies(url), "", Connection()).origin
