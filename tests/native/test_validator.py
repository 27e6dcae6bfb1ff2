import resource
from contextlib import suppress

import cbor2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exagent import _native

ORIGIN = _native.origin("ab" * 12)


def sealed(body):
    """`seal` only frames and hashes, so this gets any body past the outer checks."""
    return _native.seal(ORIGIN, (1, 1, 7), body, 2**40, 0)[0]


@given(st.binary(), st.binary(), st.none() | st.binary())
def test_arbitrary_bytes_are_an_error_and_never_a_panic(tip, commit, stored):
    for call in (
        lambda: _native.admit(tip, commit, stored),
        lambda: _native.admit(None, b"exj\x01" + commit, stored),
        lambda: _native.verify(ORIGIN, [commit]),
    ):
        with pytest.raises(_native.CommitRejected):
            call()


@settings(max_examples=3000)
@given(st.binary(max_size=24))
def test_a_body_that_passes_decodes_to_plain_json(tail):
    with suppress(_native.CommitRejected):
        _, (body,) = _native.verify(ORIGIN, [sealed(b"\x81" + tail)])
        assert _native.canonical(cbor2.loads(body))


@pytest.mark.parametrize("head", [b"\x5b", b"\x7b", b"\x9b", b"\xbb", b"\xc2\x5b"])
@pytest.mark.parametrize("length", [2**31, 2**40, 2**64 - 1])
def test_a_claimed_length_allocates_nothing(head, length):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(_native.CommitRejected):
        _native.admit(None, sealed(b"\x81" + head + length.to_bytes(8)), None)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < before * 1.5


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"\x81" * 10**6 + b"\x00", "nests too deeply"),
        (cbor2.dumps([cbor2.CBORTag(35, "a*")]), "foreign tag"),
        (cbor2.dumps([[1]], value_sharing=True), "not a list"),
        (cbor2.dumps([1]) + b"\x00", "trailing"),
    ],
    ids=range(4),
)
def test_a_well_hashed_body_is_still_checked(body, cause):
    with pytest.raises(_native.CommitRejected, match=cause):
        _native.admit(None, sealed(body), None)
