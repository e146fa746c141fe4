"""What a model runs on."""

import functools
import importlib.metadata
import sys
from typing import Any


@functools.cache
def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def hardware(device: Any) -> str:
    is_gpu = device.type == "cuda"
    return str(sys.modules["torch"].cuda.get_device_name(device) if is_gpu else device.type)
