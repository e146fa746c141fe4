"""Notices when a run posts to another route of a server, as it would to load other weights."""

import re

from evalcache.canonical import digest
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import AfterOtherPost, BeginCall
from evalcache.identity.secrets import cleaned_setting
from evalcache.identity.servers import Server
from evalcache.owner.state import RunState

# A POST to one of these routes only uses the served model. Any other POST may load new weights.
_HARMLESS = re.compile(
    r"[/:]((de)?tokenize|count_?tokens|apply-template|api/show|embed(dings?)?|rerank(ing)?|score"
    r"|classify|pooling|(stream)?generate(_stream|Content)?|completions?|infill|chat|messages|responses"
    r"|transcriptions|moderations)/?$",
    re.IGNORECASE,
)


def before(state: RunState, call: BeginCall) -> AfterOtherPost | None:
    """Store the answers that wait, while their server still has its model.

    Return the message that the client must send once the call is made, if it may change a model.
    """
    if state.run.off or call.method != "POST" or _HARMLESS.search(call.url.partition("?")[0]):
        return None
    origin = Server.at(call.url, "", Connection()).origin
    if origin in state.shared.disclosing_origins:
        for member in list(state.shared.members):
            member.flush()
    # A body that we cannot read may be another in every run.
    body = (call.digest or state.run.id) if call.content is None else call.content
    return AfterOtherPost(origin, digest("post", [cleaned_setting(call.url), body])[:16].encode())
