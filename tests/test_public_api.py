"""A program written against a release keeps working."""

import pytest

from scripts.public_api import breaks, current, pinned


def test_nothing_pinned_has_changed():
    assert len(pinned()) > 200
    assert breaks(pinned(), current()) == []


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("(a, b=1, *, c=2, **rest)", []),
        ("(a=0, b=1, c=2, d=3, *, e=4, **others)", []),
        ("(a, d=3, b=1, *, c=2, **rest)", ["f has other positional arguments"]),
        ("(a, *, b=1, c=2, **rest)", ["f has other positional arguments"]),
        ("(a, /, b=1, *, c=2, **rest)", ["f no longer takes a"]),
        ("(a, b=1, *, d=2, **rest)", ["f no longer takes c"]),
        ("(a, b=1, *, c=2)", ["f no longer takes **kwargs"]),
        ("(a, b=1, *, c=2, d, **rest)", ["f needs the new argument d"]),
        ("(a, b=True, *, c=2, **rest)", ["f has another default for b"]),
        ("(a, b, *, c=2, **rest)", ["f has another default for b"]),
        ("", ["f is no longer a call"]),
    ],
)
def test_which_changes_are_breaks(now, expected):
    assert breaks({"f": "(a, b=1, *, c=2, **rest)"}, {"f": now, "added": ""}) == expected


def test_names_and_attributes_must_stay():
    assert breaks({"a": "", "b": ""}, {"b": "(self)"}) == ["a is gone", "b has become a call"]
