"""The hosts that --allow lets through a guard."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from evalcache.errors import InputError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def allowed_hosts(given: Sequence[str], where: str = "--allow") -> list[str]:
    """Return each as HOST or HOST:PORT. People also paste a URL, or list several in one word."""
    texts = [given] if isinstance(given, str) else given
    words = [word for text in texts for word in text.replace(",", " ").split()]
    hosts = []
    for word in words:
        try:
            host, port = host_and_port(word)
        except ValueError:
            host, port = "", None
        if not host or "*" in host:  # The word is not repeated, as a URL may hold a password.
            raise InputError(f"{where} takes HOST or HOST:PORT, such as api.wandb.ai.")
        hosts.append((f"[{host}]" if ":" in host else host) + (f":{port}" if port else ""))
    return sorted(set(hosts))


def is_among(allowed: Iterable[str], host: str, port: int | None) -> bool:
    names = _LOOPBACK if host in _LOOPBACK else [host.rstrip(".")]
    return any(name in names and at in (None, port) for name, at in map(host_and_port, allowed))


def host_and_port(word: str) -> tuple[str, int | None]:
    parts = urlsplit(word if "://" in word else f"//{word}")
    return (parts.hostname or "").rstrip("."), parts.port
