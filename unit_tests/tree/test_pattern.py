"""A pattern equals a value only while that would be serialized the same."""

from copy import deepcopy
from dataclasses import dataclass
from datetime import date

import pytest
from langchain_core.documents import Document

from langchain_session_memory.tree.private_copy import matches, pattern_of

LONG = "x" * 10_000


@dataclass
class Plan:
    steps: list


@pytest.mark.parametrize(
    ("value", "edit"),
    [
        ({"a": LONG, "b": 1}, lambda v: v.update(b=True)),
        ({"a": LONG, "b": LONG}, lambda v: v.update(a=v.pop("a"))),
        ({1: LONG}, lambda v: v.update({1.0: v.pop(1)})),
        ([float(n) for n in range(5000)], lambda v: v.__setitem__(0, -0.0)),
        (([LONG], date(2026, 1, 1), 2**70), lambda v: v[0].append("more")),
        ([Document(LONG)], lambda v: v[0].metadata.update(page=1)),
        (Plan([{"a", "b"}]), lambda v: v.steps[0].discard("a")),
    ],
    ids=["type", "order", "key", "numbers", "in tuple", "model", "dataclass"],
)
def test_an_edit_in_place_is_noticed(value, edit):
    value = deepcopy(value)
    pattern = pattern_of(value)
    assert matches(pattern, value)

    edit(value)

    assert not matches(pattern, value)


def test_an_object_of_an_unknown_kind_matches_nothing():
    class Agreeable:
        def __eq__(self, other):
            return True

    for value in ([Agreeable()], [object()]):
        assert not matches(pattern_of(value), value)
