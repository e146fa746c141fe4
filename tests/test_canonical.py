import dataclasses
import datetime
import enum
import struct

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from evalcache.canonical import decode, encode_key, encoded_once, store_and_load
from evalcache.errors import EncodingError

texts = st.text(st.characters(exclude_categories=[]))
floats = st.binary(min_size=8, max_size=8).map(lambda raw: struct.unpack("d", raw)[0]) | st.floats()
atoms = st.none() | st.booleans() | st.integers() | floats | texts | st.binary()
values = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(texts | st.integers() | st.tuples(st.integers()), inner)
    ),
    max_leaves=12,
)


def exact(value):
    """A form in which equality also means equal types, order and float bits."""
    if isinstance(value, float):
        return "float", struct.pack("d", value)
    if isinstance(value, list | tuple | dict):
        members = value.items() if isinstance(value, dict) else value
        return type(value).__name__, [exact(member) for member in members]
    return type(value).__name__, value


@given(values)
@example([float("nan"), float("-inf"), -0.0, 2**64, -(2**63) - 1, "\ud83d\ude00", {"\udc80": "\0"}])
def test_a_payload_comes_back_bit_for_bit(value):
    payload, fresh = store_and_load(value)
    assert exact(decode(payload)) == exact(fresh) == exact(value)


@given(values)
def test_a_shared_part_encodes_as_it_would_in_place(value):
    assert encode_key([encoded_once(value, "v"), "\ud800"], "v") == encode_key(
        [value, "\ud800"], "v"
    )


def test_look_alikes_have_different_keys():
    class Colour(str, enum.Enum):
        RED = "1"

    @dataclasses.dataclass
    class Box:
        a: int = 1

    alikes = [
        *(1, 1.0, True, "1", b"1", [1], (1,), {1}, Colour.RED, np.array([1]), np.array([1.0])),
        *(0.0, -0.0, None, "None", "", [], (), {}, ["a", "b"], ["ab"], ["a,b"], [["a"], "b"]),
        *("\u00e9", "e\u0301", "a", "a ", "A", {"a": 1}, Box(), {1: 1}, {"1": 1}),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, datetime.date(2020, 1, 2), "2020-01-02"),
    ]
    assert len({encode_key(value, "v") for value in alikes}) == len(alikes)


def test_tensors_come_back_as_lists():
    value = {
        "ids": torch.tensor([[1, -1]]),
        "logit": np.float32(0.1),
        "half": torch.ones(1).bfloat16(),
    }
    expected = {"ids": [[1, -1]], "logit": float(np.float32(0.1)), "half": [1.0]}
    assert exact(store_and_load(value)[1]) == exact(expected)


def test_an_image_is_keyed_by_what_it_shows():
    image = Image.new("P", (4, 4))
    image.putpalette([1, 2, 3])
    repainted, recoloured = image.copy(), image.copy()
    repainted.putpixel((3, 3), 1)
    recoloured.putpalette([9, 2, 3])
    keys = [encode_key(each, "v") for each in (image, image.copy(), repainted, recoloured)]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


@pytest.mark.parametrize("encode", [lambda value: encode_key(value, "response"), store_and_load])
def test_an_unencodable_value_is_named(encode):
    with pytest.raises(EncodingError, match=r"response\.tools\[1\]\.run holds a function"):
        encode({"tools": [1, {"run": lambda: None}]})


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(EncodingError, match="contains itself"):
        encode_key(cycle, "v")
