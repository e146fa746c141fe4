"""Waits for an HTTP client or a harness to be imported, and then patches it.

Every Python process of a run loads this file, so it imports the rest only when that is needed. It
also runs on Python 3.6, to say that such a Python is too old.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "EVALCACHE_RUN"
COMPUTING = "EVALCACHE_COMPUTING"
GUARDED = "EVALCACHE_GUARDED"

_HTTPX = {
    "HTTPTransport.handle_request": "with_httpx.send",
    "AsyncHTTPTransport.handle_async_request": "with_httpx.send_async",
}
# By module: each function that sends a request or starts a process, and our stub for it.
SEAMS = {
    "aiohttp.client": {"ClientSession._request": "with_aiohttp.request"},
    "dspy._vendor.lm15.transports._async": {
        "StdlibAsyncTransport._do_stream": "with_dspy.stream_async"
    },
    "dspy._vendor.lm15.transports._sync": {"StdlibTransport.stream": "with_dspy.stream"},
    "http.client": {"HTTPConnection.endheaders": "with_sockets.end_headers"},
    "httpx._transports.default": _HTTPX,
    "httpx2._transports.default": _HTTPX,
    "os": dict.fromkeys(("execve", "posix_spawn", "posix_spawnp"), "with_processes.execute"),
    "socket": {
        "getaddrinfo": "with_sockets.getaddrinfo",
        "socket.connect": "with_sockets.connect",
        "socket.connect_ex": "with_sockets.connect_ex",
    },
    "subprocess": {"Popen.__init__": "with_processes.popen"},
    "urllib.request": {"AbstractHTTPHandler.do_open": "with_urllib.do_open"},
    "urllib3.connectionpool": {"HTTPConnectionPool.urlopen": "with_urllib3.urlopen"},
}
HARNESSES = ("inspect_ai", "lighteval", "lm_eval")
# The adapters and the Python API import these. The first two are built for one version of Python.
LENT_LIBRARIES = (
    "blake3", "msgspec", "cachetools", "packaging", "platformdirs", "rich", "tomli",
    "typing_extensions", "wrapt",
)  # fmt: skip

_IS_NEW_ENOUGH = sys.version_info >= (3, 9)
_TOO_OLD = "is older than Python 3.9, so its model calls are not cached."

# A script that rebuilds its environment must not fall back to the harness's own cache.
inherited_settings = os.environ.get(VARIABLE)
started_by_a_model = COMPUTING in os.environ


def run_settings() -> "str | None":
    """Return the JSON of the run that a process started now would belong to."""
    return os.environ.get(VARIABLE) or inherited_settings


class ImportWatch:
    """An import finder that finds nothing itself, and only sees what is asked for."""

    def __init__(self) -> None:
        self._waiting = set(HARNESSES)
        self._finding: "set[str]" = set()  # noqa: UP037

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        """Attach to a harness, or have a module with a seam patched once it has loaded."""
        package, dot, _ = name.partition(".")
        # Asking whether a harness is installed is no use of it, so we wait for a submodule.
        if dot and package in self._waiting and run_settings():
            self.attach(package)
            # The search under way is past the adapter's finder, and this may be one of its seams.
            return _find_spec(name, path, target)
        if name not in SEAMS or name in self._finding:
            return None
        if not _IS_NEW_ENOUGH:  # Under a guard, its clients follow the proxy variables.
            if package in ("aiohttp", "httpx", "urllib3"):
                sys.stderr.write(f"evalcache: WARNING: {sys.executable} {_TOO_OLD}\n")
            return None
        self._finding.add(name)
        try:
            spec = _find_spec(name, path, target)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader)
        return spec

    def attach(self, harness: str) -> None:
        """Load a harness's adapter and let it patch the harness, once."""
        if harness in self._waiting:
            _import_adapter(harness).attach()
            self._waiting.discard(harness)


def _find_spec(name: str, path: "Any", target: "Any") -> "Any":
    for finder in sys.meta_path:
        spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
        if spec:
            return spec
    return None


class _PatchingLoader:
    """Stands in for the loader of a module with a seam, and patches the module once it has run."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch(module)


def _patch(module: "Any") -> None:
    for path, stub in SEAMS[module.__name__].items():
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        real = getattr(owner, name, None)
        if real and not hasattr(real, "evalcache_stub"):
            setattr(owner, name, _with_stub(real, stub))


def _with_stub(real: "Any", stub: str) -> "Any":
    """Many programs import a client and never use it, so the stub loads with the first call."""
    file, _, function = stub.partition(".")

    def patched(*args: "Any", **kwargs: "Any") -> "Any":
        if not run_settings():
            return real(*args, **kwargs)
        module = __import__("evalcache.hooks." + file, fromlist=[function])
        return getattr(module, function)(real, *args, **kwargs)

    # functools would do this, but to import it costs every Python more than all of this file.
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(patched, name, getattr(real, name, getattr(patched, name)))
    vars(patched).update(__wrapped__=real, evalcache_stub=stub)
    return patched


class _LibraryLender:
    """The last import finder. It finds in the owner's environment what this one lacks."""

    def __init__(self, folders: "list[str]") -> None:
        self._folders = folders

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, self._folders) if name in LENT_LIBRARIES else None


def lend_libraries() -> None:
    """Let the rest of evalcache import here, though its libraries may not be installed."""
    if run_settings() and not any(isinstance(each, _LibraryLender) for each in sys.meta_path):
        sys.meta_path.append(_LibraryLender(_settings()["library_folders"]))


def _import_adapter(harness: str) -> "Any":
    problem = f"{sys.executable} uses {harness}, but cannot import evalcache's adapter"
    if sys.version_info < (3, 10):
        _exit(f"{problem}, which needs Python 3.10 or later.")
    lend_libraries()
    try:
        return __import__(f"evalcache.adapters.{harness}.attach", fromlist=["attach"])
    except ImportError as error:
        _exit(f"{problem} ({error}). Run: {sys.executable} -m pip install blake3 msgspec")


def _settings() -> "Any":
    import json

    return json.loads(run_settings() or "{}")


def _exit(message: str) -> None:
    sys.stderr.write(f"evalcache: ERROR: {message}\n")
    raise SystemExit(2)


_watch = ImportWatch()


def is_installed() -> bool:
    return _watch in sys.meta_path


def install() -> None:
    """Start to watch imports, and patch what has been imported already."""
    if not is_installed():
        sys.meta_path.insert(0, _watch)
    if _IS_NEW_ENOUGH:
        for name in SEAMS.keys() & sys.modules.keys():
            _patch(sys.modules[name])
    for harness in HARNESSES:
        if harness in sys.modules:
            _watch.attach(harness)


if inherited_settings:
    install()
    if GUARDED in os.environ and _IS_NEW_ENOUGH:
        from evalcache.hooks import environment

        environment.hide_from_python(inherited_settings)
