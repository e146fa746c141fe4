"""Identifies the code that a model runs, and decides whether the model may be cached.

A built-in backend is known by its weights, settings and code. The user's own code could read
anything, so a model that runs some is cached only if the user names its state, with a `cache_key()`
method or with --model-version. Any other model passes through: it answers uncached. All three
adapters share these rules.
"""

import argparse
import dataclasses
import inspect
import platform
import re
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from evalcache.adapters.client.ranks import world_size
from evalcache.canonical import digest, encode_key
from evalcache.errors import IdentityError
from evalcache.hooks.run import Run
from evalcache.identity import memory
from evalcache.identity.attributes import Attributes, brief
from evalcache.identity.config import config_fields
from evalcache.identity.patches import find_patches
from evalcache.identity.runtime import hardware, version_of, version_of_module
from evalcache.identity.secrets import cleaned_options, cleaned_setting
from evalcache.identity.source import class_sources, edited_source, harness_sources, package_of
from evalcache.identity.values import is_setting, settings_among
from evalcache.keys import ModelIdentity

# Why a model whose class the user wrote is not cached.
USER_CLASS = "it is a model of your own"

# The libraries that compute a local model's answers, and the parts of them that never do.
_LIBRARIES = ("transformers", "peft")
_UNRELATED_IN_LIBRARIES = r"cli|commands|data|optimization.*|pipelines|testing_utils.*|train.*"
_LIBRARY_MODULE = re.compile(
    rf"torch(\.nn(\.functional|\.modules\..*)?)?|vllm\.model_executor\..*|({'|'.join(_LIBRARIES)})"
    rf"\.(?!({_UNRELATED_IN_LIBRARIES}|integrations\.integration_utils|utils\.logging)(\.|$)).*"
)
_SDK_MODULE = re.compile(
    r"litellm(\.main)?|(openai|anthropic)\.resources\.(chat|completions|messages|responses).*"
)


@dataclasses.dataclass(frozen=True)
class HarnessCode:
    """Where a harness keeps the code that shapes a model's answers."""

    package: str
    # The modules that every backend uses, beside those of its own class.
    shared_modules: tuple[str, ...]
    # Matches the top-level folders and files that only make requests or score answers.
    unrelated: str
    # Matches the other modules that backends call into.
    helper_modules: re.Pattern[str]

    def own_sources(self, cls: type) -> set[str]:
        """Return digests of the files that define a class and its bases.

        The files of the harness, of evalcache and of torch are left out.
        """
        return class_sources(cls, {self.package, "evalcache", "torch"})


@dataclasses.dataclass(frozen=True)
class ModelCode:
    """What is known of the code that one model runs."""

    # What goes into the model's key.
    facts: dict[str, Any]
    # The keyed source digests that come from the harness's files, and not from the user's.
    harness_sources: set[str]
    # Why it counts as the user's own model, as a clause for a message. None if it does not.
    why_user_code: str | None


def identify_code(
    cls: type, harness: HarnessCode, attributes: Attributes, *, is_local: bool, is_built_in: bool
) -> ModelCode:
    """Identify the code that a model of class `cls` runs, with any edits and monkey patches.

    That is the code of its class and of the harness's helpers. A local model also runs that of
    libraries such as transformers, and an API client that of its SDK.
    """
    harness_digests = harness_sources(cls, harness.package, harness.shared_modules)
    bases = [base.__module__ for base in cls.__mro__]
    names = {name for name in bases if package_of(name) == harness.package}
    names |= {*harness.shared_modules, *filter(harness.helper_modules.fullmatch, list(sys.modules))}
    packages = {harness.package: harness.unrelated}
    if is_local:
        names |= set(filter(_LIBRARY_MODULE.fullmatch, list(sys.modules)))
        packages |= dict.fromkeys(_LIBRARIES, _UNRELATED_IN_LIBRARIES)
    else:
        names |= set(filter(_SDK_MODULE.fullmatch, list(sys.modules)))
    modules = list(filter(None, map(sys.modules.get, sorted(names))))
    # What a model of the user's class holds is covered by its cache_key() or --model-version.
    patches = find_patches(modules, attributes if is_built_in else Attributes(), harness.package)

    sources = harness_digests | harness.own_sources(cls) | patches.user_sources
    facts: dict[str, Any] = {"source": sorted(source[:16] for source in sources)}
    for package, patched in patches.of_packages.items():
        facts[f"patched_by.{package}"] = [version_of_module(package), *sorted(patched)]
    for package, unrelated in packages.items():
        if edits := edited_source(package, unrelated):
            facts[f"source_of.{package}"] = edits
    why_user_code = None if is_built_in else USER_CLASS
    if patches.rearranged:
        facts["rearranged"] = dict(sorted(patches.rearranged.items()))
    if patches.of_user:
        facts["patches"] = sorted(patches.of_user)
        why_user_code = why_user_code or f"it runs code of your own, as {min(patches.of_user)}"
    return ModelCode(facts, harness_digests, why_user_code)


def has_cache_key(cls: type) -> bool:
    """Return whether objects of this class have a `cache_key()` that takes no arguments."""
    method = getattr(cls, "cache_key", None)
    if not callable(method):
        return False
    is_bound = not inspect.isfunction(inspect.getattr_static(cls, "cache_key"))
    try:
        inspect.signature(method).bind(*([] if is_bound else [None]))
    except TypeError:
        return False
    return True


def declared_key(model: Any) -> dict[str, Any]:
    """Return the result of a model's `cache_key()`, as a setting for its identity.

    The dict is empty if the model has no such method, or if that returns None.
    """
    declared = cleaned_setting(model.cache_key()) if has_cache_key(type(model)) else None
    if declared is None:
        return {}
    encode_key(declared, f"{type(model).__name__}.cache_key()")
    return {"declared": brief(declared) if is_setting(declared) else digest("declared", declared)}


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the plain data among the arguments of a user's model class.

    Config objects, namespaces and dicts are opened, so that the plain data inside them counts too.
    """
    opened = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, argparse.Namespace | SimpleNamespace | dict) and not is_setting(value):
            members = value if isinstance(value, dict) else vars(value)
            opened |= {f"{name}.{key}": member for key, member in members.items()}
    return settings_among(config_fields(opened))


def runs_user_code(model: ModelIdentity, *, is_built_in: bool) -> bool:
    """Return whether a model is of the user's class, or has been patched by the user's code.

    Such code may read any part of a request, so the whole request must be keyed.
    """
    return not is_built_in or "patches" in model.keyed


def unidentified(name: str, why_uncached: str | None = None) -> ModelIdentity:
    """Return an identity that only names a model which is not cached."""
    name = cleaned_options(cleaned_setting(name))
    return ModelIdentity(name, {"name": name}, {}, verified=False, why_uncached=why_uncached)


def let_pass_through(run: Run, model: ModelIdentity) -> None:
    """Warn that a model is about to answer uncached.

    Raises IdentityError under a guard, such as --replay, which could not stop that model's calls.
    """
    remedy = "give its class a cache_key() method, or name its state with: --model-version NAME"
    if guard := run.guard:
        message = (
            f"{model.name} cannot run under {guard}, because it is not cached: "
            f"{model.why_uncached}. To cache it, {remedy}"
        )
        run.note({"error": message, "refused": IdentityError.__name__})
        raise IdentityError(message)
    run.warn(
        f"Not caching {model.name}: {model.why_uncached}. Only its calls to an API or to a "
        f"built-in model are cached. To cache it too, {remedy}",
        in_summary=False,  # The summary names the model in a line of its own.
    )
    run.note({"uncached_model": model.name})


def local_runtime(device: Any, *engines: str) -> dict[str, Any]:
    """Return the package versions, the number of ranks and the hardware that run a local model."""
    versions = {name: version_of(name) for name in ("torch", "transformers", *engines)}
    where = hardware(device) if hasattr(device, "type") else None
    return versions | {"ranks": world_size(), "machine": platform.machine(), "hardware": where}


def autocast_facts() -> dict[str, Any]:
    """Return the active `torch.autocast` settings as facts for an identity, if there are any."""
    settings = memory.autocast()
    return {"autocast": settings} if settings else {}
