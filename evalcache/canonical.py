"""The one encoding of values: MessagePack, with extension types for what it lacks.

Keys and payloads share it. A payload must decode to what went in, so it takes plain data only.
A key is never turned back into objects, so it may also describe images, arrays and the like.
"""

import base64
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import math
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import msgspec
from blake3 import blake3
from msgspec.msgpack import Ext

from evalcache.errors import EncodingError

# The most levels of nesting. Code that walks deeper data could run out of stack.
DEEPEST = 200

_TUPLE, _SURROGATE_TEXT, _BIG_INT, _PAIRS, _DESCRIBED = 1, 2, 3, 4, 5
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, msgspec.Raw})
_TEXT = frozenset({str})
_TEXTUAL = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction)
_EXIF_ORIENTATION = 0x0112

_pack = msgspec.msgpack.Encoder().encode


@dataclasses.dataclass(frozen=True)
class Described:
    """The stand-in, in a key, for an object that is not plain data."""

    kind: str
    value: Any


def as_name(stored: Any) -> Any:
    """Return the name of a model, task, split or method, which may have been an enum's member."""
    return stored.value if type(stored) is Described else stored


class _Unencodable(Exception):
    def __init__(self, value: object) -> None:
        self.kind = type(value).__qualname__
        self.path = ""


def store_and_load(value: object) -> tuple[bytes, Any]:
    """Return a response's payload, and the response as it is read back: tensors become lists."""
    payload, as_it_is = _encode(value, "response", _as_plain_data, DEEPEST)
    return payload, value if as_it_is else decode(payload)


def encode_key(value: object, name: str, deepest: int = sys.maxsize) -> bytes:
    """Encode a value so that different values never give the same bytes.

    `name` is what an error calls the value, and `deepest` the most levels that it may have.
    """
    return _encode(value, name, describe, deepest)[0]


def as_stored(value: Any, name: str) -> Any:
    """Return a value as a store would give it back. That has the same key, and needs no class."""
    return value if type(value) is str else decode(encode_key(value, name))


def encoded_once(value: object, name: str) -> object:
    """Return a stand-in for a value that many keys share. It encodes to the same bytes, faster."""
    return msgspec.Raw(encode_key(value, name))


def hasher(purpose: str) -> blake3:
    """Return a BLAKE3 hasher that is tagged with the key version and the digest's purpose."""
    return blake3(f"evalcache/1/{purpose}\0".encode())


def digest(purpose: str, value: object) -> str:
    """Return the hex digest of a value's encoding."""
    return hasher(purpose).update(encode_key(value, purpose)).hexdigest()


def map_text(value: Any, change: Callable[[str], Any], *, in_names: bool = False) -> Any:
    """Return a copy of plain or decoded data with each text changed, if asked in names too."""
    if type(value) is str:
        return change(value)
    if type(value) is dict:
        names = map_text(list(value), change) if in_names else value
        members = (map_text(member, change, in_names=in_names) for member in value.values())
        return dict(zip(names, members, strict=True))
    if type(value) in (list, tuple):
        return type(value)([map_text(member, change, in_names=in_names) for member in value])
    if type(value) is Described:
        return Described(value.kind, map_text(value.value, change, in_names=in_names))
    return value


def is_too_deep(value: Any) -> bool:
    """Return whether plain data has more levels than `DEEPEST`."""
    level = [value]
    for _ in range(DEEPEST + 1):
        members = (each.values() if type(each) is dict else each for each in level)
        level = [m for each in members for m in each if type(m) in (dict, list)]
        if not level:
            return False
    return True


def jsonable(value: Any) -> Any:
    """Return a decoded value as strict JSON. Bytes become base64, and NaN becomes "NaN"."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Described):
        return {value.kind: jsonable(value.value)}
    if isinstance(value, dict):
        return {str(key): jsonable(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    return value


def _encode(
    value: object, name: str, convert: Callable[[Any], Any], deepest: int
) -> tuple[bytes, bool]:
    """Return the bytes, and whether the value was plain data that needed no change."""
    try:
        try:
            lowered = _lower(value, convert, _ATOMS, deepest)
            return _pack(lowered), lowered is value
        except (UnicodeEncodeError, OverflowError, TypeError):
            # Lone surrogates and huge integers are rare, so only this second pass looks for them.
            return _pack(_lower(value, convert, _ATOMS - {str, int}, deepest)), False
    except _Unencodable as error:
        raise EncodingError(
            f"{name}{error.path} holds a {error.kind}, which has no stable encoding. "
            "Use plain data there: text, numbers, bytes, lists, tuples or dicts."
        ) from None
    except RecursionError:
        raise EncodingError(
            f"{name} contains itself, or is nested more than {DEEPEST} levels deep."
        ) from None


def _lower(
    value: Any, convert: Callable[[Any], Any], atoms: frozenset[type], levels_left: int
) -> Any:
    """Rewrite a value in MessagePack's own types, if need be. msgspec alone would blur ours."""
    kind = type(value)
    if kind in atoms:
        return value
    if kind is list:
        if atoms.issuperset(map(type, value)):
            return value
        return _lower_members(value, enumerate(value), convert, atoms, levels_left)
    if kind is dict:
        members = _lower_members(value, value.items(), convert, atoms, levels_left)
        if _TEXT.issuperset(map(type, value)) and (str in atoms or all(map(_is_utf8, value))):
            return members
        pairs = [
            [_lower(key, convert, atoms, levels_left), member] for key, member in members.items()
        ]
        return Ext(_PAIRS, _pack(pairs))
    if kind is tuple:
        return Ext(_TUPLE, _pack(_lower(list(value), convert, atoms, levels_left)))
    if kind is str:
        if _is_utf8(value):
            return value
        return Ext(_SURROGATE_TEXT, value.encode("utf-8", "surrogatepass"))
    if kind is int:
        if -(2**63) <= value < 2**64:
            return value
        return Ext(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))
    if kind is Described and convert is describe:
        return Ext(
            _DESCRIBED, _pack([value.kind, _lower(value.value, convert, atoms, levels_left)])
        )
    return _lower(convert(value), convert, atoms, levels_left)


def _lower_members(
    container: Any,
    members: Iterable[tuple[Any, Any]],
    convert: Callable[[Any], Any],
    atoms: frozenset[type],
    levels_left: int,
) -> Any:
    if levels_left <= 0:
        raise RecursionError
    result = container
    for key, member in members:
        kind = type(member)
        if kind in atoms or (kind is list and (not member or _is_flat(member, convert, atoms))):
            continue
        try:
            lowered = _lower(member, convert, atoms, levels_left - 1)
        except _Unencodable as error:
            error.path = (f".{key}" if type(key) is str else f"[{key}]") + error.path
            raise
        if lowered is not member:
            if result is container:
                result = container.copy()
            result[key] = lowered
    return result


def _is_flat(members: list[Any], convert: Callable[[Any], Any], atoms: frozenset[type]) -> bool:
    # Most of a response is token ids, and adding them up shows their type four times as fast.
    # An IntEnum among them would pass as its value, which only a key may not let it do.
    if type(members[0]) is int and convert is _as_plain_data and atoms is _ATOMS:
        try:
            if type(sum(members)) is int:
                return True
        except (TypeError, ArithmeticError):
            pass
    return atoms.issuperset(map(type, members))


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _is_instance(value: object, module: str, name: str) -> bool:
    """Do as `isinstance` for an optional library. If that is not loaded, it made no such value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: object) -> bool:
    return _is_instance(value, "numpy", "ndarray") or _is_instance(value, "torch", "Tensor")


def _as_plain_data(value: Any) -> Any:
    if is_array(value) or _is_instance(value, "numpy", "generic"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise _Unencodable(value)


def describe(value: Any) -> Any:
    """Return what stands in a key for a value that is not plain data."""
    kind = type(value).__qualname__
    if isinstance(value, enum.Enum):
        return Described(kind, value.value)
    if is_array(value):
        return Described("array", [str(value.dtype), list(value.shape), value.tolist()])
    if _is_instance(value, "PIL.Image", "Image"):
        return _describe_image(value)
    if _is_instance(value, "pydantic", "BaseModel"):
        return Described(kind, dict(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return Described(kind, {f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if isinstance(value, set | frozenset):
        return Described("set", sorted(encode_key(member, "a set member") for member in value))
    if isinstance(value, PurePath):
        return Described("path", value.as_posix())
    if isinstance(value, (*_TEXTUAL, uuid.UUID)) or any(
        _is_instance(value, "torch", name) for name in ("dtype", "device")
    ):
        return Described(kind, str(value))
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, list | tuple):
        return Described(kind, list(value))
    return _as_plain_data(value)


def _describe_image(image: Any) -> Described:
    pixels = hasher("pixels").update(image.tobytes()).hexdigest()
    # The last three change what a processor sees once it converts or uprights the image.
    return Described(
        "image",
        {
            "mode": image.mode,
            "size": list(image.size),
            "pixels": pixels,
            "palette": image.getpalette(None),
            "transparency": image.info.get("transparency"),
            "orientation": image.getexif().get(_EXIF_ORIENTATION),
        },
    )


def _raise_extension(code: int, data: memoryview) -> Any:
    if code == _TUPLE:
        return tuple(decode(data))
    if code == _SURROGATE_TEXT:
        return bytes(data).decode("utf-8", "surrogatepass")
    if code == _BIG_INT:
        return int.from_bytes(data, "big", signed=True)
    if code == _PAIRS:
        return dict(decode(data))
    if code == _DESCRIBED:
        return Described(*decode(data))
    raise msgspec.DecodeError(f"unknown extension type {code}")


decode: Callable[[bytes | memoryview], Any] = msgspec.msgpack.Decoder(
    ext_hook=_raise_extension
).decode
