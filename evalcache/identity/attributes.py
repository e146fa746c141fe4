"""Reads the attributes of a harness's model object: its settings, networks and tokenizers.

The results go into the model's identity. There, a value that starts with "#" is a digest.
"""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from evalcache.canonical import digest, is_array
from evalcache.identity import memory
from evalcache.identity.config import config_fields, is_config
from evalcache.identity.secrets import cleaned_setting
from evalcache.identity.values import detached, is_scalar, is_setting

# A longer list or dict is keyed by its digest, so that it does not fill the store's description.
_LONGEST_READABLE = 64


@dataclasses.dataclass(frozen=True)
class Attributes:
    """The instance attributes of a model object, and the parts of an identity that they give."""

    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The object that has these attributes.
    owner: Any = None

    @staticmethod
    def of(model: Any, ignored: Collection[str]) -> "Attributes":
        """Read a model's attributes, except the `ignored` ones and those of cached properties.

        A name loses its leading underscores, unless another attribute has the name that is left.
        """
        members, values = object.__getattribute__(model, "__dict__"), {}
        for name, value in list(members.items()):
            bare, declared = name.lstrip("_"), getattr(type(model), name, None)
            is_derived = isinstance(declared, functools.cached_property)
            if not (name.startswith("__") or bare in ignored or is_derived):
                values[name if bare in members else bare] = value
        return Attributes(values, model)

    @property
    def modules(self) -> dict[str, Any]:
        """The attributes that are torch modules, each under the first name that holds it."""
        found: dict[str, Any] = {}
        for name, value in self.values.items():
            if memory.is_module(value) and not any(value is each for each in found.values()):
                found[name] = value
        return found

    @property
    def why_unhashable(self) -> str | None:
        """The reason why `weights` could miss a change of the model, or None if there is none."""
        return next(filter(None, map(memory.why_unhashable, self.modules.values())), None)

    def objects(self) -> dict[str, Any]:
        """Return everything that could be the user's code, by name.

        That is each attribute, each member of one that is a list, tuple or dict, and the class of
        each layer, tokenizer and processor.
        """
        found = dict(self.values)
        for name, value in self.values.items():
            if type(value) in (dict, list, tuple):
                members = value.items() if type(value) is dict else enumerate(value)
                found |= {f"{name}.{key}": each for key, each in members if not is_scalar(each)}
        for _, part in self._parts():
            found[f"{type(part).__module__}.{type(part).__qualname__}"] = type(part)
        return found

    def replaced_methods(self) -> dict[str, Any]:
        """Return each callable that was assigned over a method of the model or of a part of it."""
        found = {}
        for path, part in [("", self.owner), *self._parts()]:
            if part is None:
                continue
            for name, value in object.__getattribute__(part, "__dict__").items():
                if callable(value) and inspect.isfunction(getattr(type(part), name, None)):
                    found[f"{path.rstrip('.')}.{name}".lstrip(".")] = value
        return found

    def _parts(self) -> Iterator[tuple[str, Any]]:
        """Yield each layer, tokenizer and processor, with its dotted path."""
        for name, value in self.values.items():
            if memory.is_module(value):
                yield from ((f"{name}.{path}", layer) for path, layer in value.named_modules())
            elif memory.is_tokenizer(value) or memory.is_processor(value):
                yield name, value

    def settings(self) -> dict[str, Any]:
        """Return the attributes that are plain data or configs. Unlike `digests`, this is cheap."""
        return dict(pair for name, value in self.values.items() for pair in _settings(name, value))

    def weights(self) -> dict[str, str]:
        """Return a digest of each torch module. This reads every tensor."""
        modules = self.modules.items()
        return {f"{name}.weights": f"#{memory.module_digest(each)}" for name, each in modules}

    def digests(self) -> dict[str, str]:
        """Return a digest of each torch module, tokenizer, processor and array."""
        found = self.weights()
        for name, value in self.values.items():
            if memory.is_tokenizer(value):
                found[f"{name}.rules"] = f"#{memory.tokenizer_digest(value)}"
            elif memory.is_processor(value):
                found[name] = f"#{digest('processor', value.to_json_string())}"
            elif is_array(value):
                found[name] = f"#{memory.array_digest(value)}"
        return found


def brief(value: Any) -> Any:
    """Return a copy of a setting, or its digest if it is long."""
    if is_scalar(value) or len(value) <= _LONGEST_READABLE:
        return detached(value)
    return "#" + digest("setting", cleaned_setting(value))


def _settings(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the settings that one attribute gives, each with its name. Most objects give none."""
    if is_setting(value):
        if is_scalar(value) or len(value):
            yield name, brief(value)
    elif memory.is_transformers_config(value):
        yield name, f"#{digest('config', memory.config_text(value))}"
    elif isinstance(value, type) or inspect.isroutine(value):
        yield f"{name}.code", getattr(value, "__qualname__", "")
    elif type(value) is dict or is_config(value):
        fields = config_fields(value).items()
        yield from ((f"{name}.{key}", brief(each)) for key, each in fields if is_setting(each))
    elif inspect.getattr_static(value, "base_url", None) is not None:
        yield f"{name}.base_url", str(value.base_url)
