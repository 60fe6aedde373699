"""The overlays that turn a path into a list, and their stored form."""

from types import SimpleNamespace

import pytest

from langchain_session_memory import StorageError
from langchain_session_memory.tree.window import Overlay, WindowItem, overlays_of, pack, unpack

SUMMARY = WindowItem(SimpleNamespace(digest="summary"))


def node(seq, revision=0, parent=None):
    return WindowItem(None, seq, seq - 1 if parent is None else parent, revision)


@pytest.mark.parametrize(
    ("leaf", "items", "overlays"),
    [
        (3, [node(1), node(2), node(3)], []),
        (9, [node(1), node(9, parent=1)], []),
        (4, [node(3), node(4)], [Overlay(0, 2, [])]),
        (3, [node(1)], [Overlay(1, 3, [])]),
        (3, [], [Overlay(0, 3, [])]),
        (5, [node(1), SUMMARY, node(5)], [Overlay(1, 4, ["summary"])]),
        (3, [node(1), node(2, revision=1), node(3)], [Overlay(1, 2, [(2, 1)])]),
        (2, [node(2), node(1)], [Overlay(0, 1, []), Overlay(2, 2, [(1, 0)])]),
    ],
    ids=["whole", "branch", "trimmed", "cut", "empty", "summary", "revised", "reordered"],
)
def test_a_list_is_its_path_with_the_fewest_overlays(leaf, items, overlays):
    assert overlays_of(leaf, items) == overlays
    assert unpack(pack(overlays)) == overlays


def test_a_graph_that_revises_every_answer_has_a_small_window():
    overlays = overlays_of(2000, [node(seq, revision=1 - seq % 2) for seq in range(1, 2001)])

    assert unpack(pack(overlays)) == overlays
    assert len(pack(overlays)) < 100


@pytest.mark.parametrize("data", [b"\x00[2]", b"\x00[1,", b"\x09"])
def test_damaged_or_newer_overlays_are_refused(data):
    with pytest.raises(StorageError, match="overlays"):
        unpack(data)
