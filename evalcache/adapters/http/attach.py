"""Every place where evalcache reaches into an HTTP client. Outside a run, they change nothing.

Many programs import a client and call no model, so the rest loads with the first POST.
"""

import functools
import pkgutil
from typing import Any

import wrapt

from evalcache._boot.evalcache_watch import run_settings

# Module, the method that sends a request over a connection, and our stub for it.
SEAMS = (
    ("httpx._transports.default", "HTTPTransport.handle_request", "with_httpx:send"),
    ("httpx._transports.default", "AsyncHTTPTransport.handle_async_request", "with_httpx:asend"),
    ("httpx2._transports.default", "HTTPTransport.handle_request", "with_httpx:send"),
    ("httpx2._transports.default", "AsyncHTTPTransport.handle_async_request", "with_httpx:asend"),
    ("requests.adapters", "HTTPAdapter.send", "with_requests:send"),
    ("aiohttp.client", "ClientSession._request", "with_aiohttp:request"),
    ("urllib.request", "AbstractHTTPHandler.do_open", "other_posts:open_with_urllib"),
)


@functools.cache
def attach() -> None:
    for module, method, stub in SEAMS:
        wrapt.register_post_import_hook(functools.partial(_patch, method, stub), module)


def _patch(method: str, stub: str, module: Any) -> None:
    load = functools.cache(lambda: pkgutil.resolve_name(f"{__package__}.{stub}"))

    def wrapper(real: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        first = args[0] if args else kwargs.get("request", kwargs.get("method"))
        verb = (
            args[1].get_method() if method.endswith("do_open") else getattr(first, "method", first)
        )
        if not run_settings() or str(verb).upper() != "POST":
            return real(*args, **kwargs)
        return load()(real, instance, *args, **kwargs)

    wrapt.wrap_function_wrapper(module, method, wrapper)
