"""Finds the versions of installed packages, and the name of the hardware that a model runs on."""

import functools
import importlib.metadata
import sys
from typing import Any


@functools.cache
def version_of(package: str) -> str | None:
    """Return the version of a distribution, or None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def version_of_module(name: str) -> str | None:
    """Return the version of the distribution that installed a top-level module."""
    distributions = importlib.metadata.packages_distributions().get(name, [name])
    return "+".join(filter(None, map(version_of, sorted(set(distributions))))) or None


def hardware(device: Any) -> str:
    """Return the model name of a CUDA device, and the type of any other, such as "cpu"."""
    if device.type == "cuda":
        return str(sys.modules["torch"].cuda.get_device_name(device))
    return str(device.type)
