"""Describes a model's server, and sends it evalcache's own requests, such as for its models."""

import dataclasses
import functools
import json
import re
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from evalcache.hooks.fetch import Connection, Fetched, Question, fetch
from evalcache.identity.hosted import is_provider_host
from evalcache.identity.secrets import cleaned_setting

_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 0.5
_API_PATH = re.compile(r"(/v1|/api)?(/chat/completions|/completions|/generate|/chat|/messages)?/?$")
# These headers describe the run's own call, and would be wrong on a request of ours.
_NOT_FORWARDED = re.compile(
    r"accept.*|connection|content-.*|expect|idempotency-key|transfer-encoding|x-evalcache-.*", re.I
)
# Besides server errors, these statuses mean that a request may succeed another time.
_TEMPORARY_STATUSES = (407, 408, 425, 429)
_NOT_IMPLEMENTED = 501


class ServerQueryFailed(Exception):
    """A server failed to answer one of evalcache's own requests, so what it serves is not known.

    A server that merely lacks the route does not raise this. `status` is None if no reply came.
    """

    def __init__(self, status: int | None = None) -> None:
        super().__init__(f"it answered with status {status}" if status else "it did not answer")
        self.status = status

    @property
    def is_down(self) -> bool:
        """Whether the server has stopped, as far as we or a proxy before it can tell."""
        return self.status in (None, 502, 503, 504)


# Some servers can be reached only with the TLS context of the user's client, which lives in another
# process. Under that process's id, this holds a function that has it send a request for us.
couriers: dict[int, Callable[[Question], Fetched]] = {}


@dataclasses.dataclass(frozen=True)
class Server:
    """One model at one server, and how the user's client reaches it."""

    # The address before the API's own paths. It is empty if the client does not show it.
    root: str
    # The name under which the run asks for its model, and the SGLang adapters that it picks.
    model: str
    adapters: tuple[str, ...] = ()
    # A Host header, which can choose among the servers behind one address.
    virtual_host: str | None = None
    # False if the run sends bare text, which does not pass through the chat template.
    applies_template: bool = True
    connection: Connection = dataclasses.field(default=Connection(), compare=False)
    # Whether it has described itself before. Then a 401 or 403 is a failure, and no missing route.
    has_disclosed: bool = dataclasses.field(default=False, compare=False)

    @staticmethod
    def at(url: str, model: str, connection: Connection, **details: Any) -> "Server":
        """Return the server behind an API's base URL or endpoint. `details` sets other fields."""
        try:
            parts = urlsplit(cleaned_setting(url))
        except ValueError:
            parts = urlsplit("")
        root = f"{parts.scheme}://{parts.netloc}{_API_PATH.sub('', parts.path, count=1)}"
        return Server(root if parts.scheme else "", model, connection=connection, **details)

    def after_disclosure(self) -> "Server":
        """Return a copy for a server that is known to describe itself when it is asked."""
        return dataclasses.replace(self, has_disclosed=True)

    @property
    def origin(self) -> str:
        """Its scheme, host and port, such as http://localhost:8000."""
        return "://".join(urlsplit(self.root)[:2])

    @property
    def is_hosted(self) -> bool:
        """Whether it is the API of a known provider, such as OpenAI."""
        return is_provider_host(urlsplit(self.root).hostname or "")

    def ask(self, path: str, body: Any = None, timeout: float = _TIMEOUT_SECONDS) -> Any:
        """GET a path below `root`, or POST `body` to it, and try once more after an error status.

        Return the reply's JSON, else its text, or an empty dict if there is no such route.
        """
        # Our requests have urllib's user agent, so that a server's log tells them from the run's.
        headers = {k: v for k, v in self.connection.headers.items() if k.lower() != "user-agent"}
        send = functools.partial(self.send, self.root + path, body, headers, timeout)
        try:
            text = send()
        except ServerQueryFailed as failure:
            if failure.status is None:
                raise
            time.sleep(_RETRY_SECONDS)
            text = send()
        try:
            return json.loads(text or "{}")
        except ValueError:
            return text

    def send(self, url: str, body: Any, headers: Mapping[str, str], timeout: float) -> str:
        """Send one request over the client's connection, and return the reply's text.

        Return "" if the server turns down this kind of request. Any other failure raises
        ServerQueryFailed.
        """
        headers = {k: v for k, v in headers.items() if not _NOT_FORWARDED.fullmatch(k)}
        data = None if body is None else json.dumps(body).encode()
        url = re.sub(r"(?<=://)[^/]*@", "", url, count=1)  # Its password is among the headers.
        url = url.replace(f"+unix://{self.connection.unix_socket}/", "://", 1)
        question = Question(url, data, headers | {"Content-Type": "application/json"}, timeout)
        courier = couriers.get(self.connection.courier or 0)
        status, text = courier(question) if courier else fetch(self.connection, question)
        if status is None or self._is_failure(status):
            raise ServerQueryFailed(status)
        return text

    def _is_failure(self, status: int) -> bool:
        if status in (401, 403):
            return self.has_disclosed
        return status in _TEMPORARY_STATUSES or (status >= 500 and status != _NOT_IMPLEMENTED)
