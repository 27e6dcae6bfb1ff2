import hashlib
import json

import cbor2
import pytest
import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from exagent._native import canonical, digest, measure
from tests.support import shared


def documents(integers):
    leaves = st.none() | st.booleans() | st.text() | integers
    leaves |= st.floats(allow_nan=False, allow_infinity=False)
    return st.recursive(leaves, lambda x: st.lists(x) | st.dictionaries(st.text(), x))


def test_the_vectors_of_rfc_8785():
    folder = shared("vectors/jcs")
    inputs = sorted((folder / "input").glob("*.json"))
    assert len(inputs) == 6
    for path in inputs:
        expected = (folder / "output" / path.name).read_bytes()
        assert canonical(json.loads(path.read_bytes())) == expected, path.name


@settings(max_examples=1000)
@given(documents(st.integers(-(2**53) + 1, 2**53 - 1)))
def test_it_agrees_with_a_second_implementation(value):
    assert canonical(value) == rfc8785.dumps(value)
    assert digest(value) == hashlib.sha256(rfc8785.dumps(value)).hexdigest()


@given(st.integers(0, 140), st.sampled_from(['"', "\\", "\n", "\x1f", "\x7f", "é", "😀"]))
def test_a_special_character_is_found_anywhere_in_a_long_string(position, character):
    text = "x" * position + character + "y" * 40
    assert canonical(text) == rfc8785.dumps(text)


def test_keys_sort_by_utf_16_code_unit():
    assert list(json.loads(canonical({"\ufb33": 1, "😀": 2, "a": 3}))) == ["a", "😀", "\ufb33"]


@pytest.mark.parametrize("number", [2**53 + 1, 2**63, -(2**63) - 1, 2**70, 10**400])
def test_large_integers_are_exact(number):
    assert canonical([number]) == f"[{number}]".encode()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "\ud800", b"", {1: 2}, {3}])
def test_what_json_lacks_is_refused(value):
    with pytest.raises((TypeError, ValueError)):
        canonical([value])


def test_depth_is_limited_to_128():
    value = 0
    for _ in range(128):
        value = [value]
    assert len(canonical(value)) == 257
    cycle = []
    cycle.append(cycle)
    for deeper in ([value], cycle):
        with pytest.raises(ValueError, match="128"):
            canonical(deeper)


@given(documents(st.integers(-(2**200), 2**200)))
def test_measure_is_the_stored_size(value):
    assert measure(value) == len(cbor2.dumps(value))
