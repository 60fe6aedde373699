"""Which window item each message of a list continues."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.tables.nodes import ROOT
from langchain_session_memory.tree.bodies import encode
from langchain_session_memory.tree.window import (
    LoadedWindow,
    WindowItem,
    align,
    bodies_of,
    shared_prefix,
)

CODEC = Codec(JsonPlusSerializer(), 2**20)


def body(value):
    return encode(CODEC, value)[0]


def items(values):
    return [WindowItem(body(value), seq, seq - 1) for seq, value in enumerate(values, 1)]


def said(*names):
    return [HumanMessage(name, id=name) for name in names]


def matched(before, after):
    """The node of each message of `after`, negative if the message edits it, and 0 if it is new."""
    matches = align(items(before), [body(value) for value in after])
    return [-match.seq if match.is_edit else match.seq for match in matches]


YES, NO = HumanMessage("yes", id=None), HumanMessage("no", id=None)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        pytest.param(said("a", "b"), said("a", "b", "c"), [1, 2, 0], id="appended"),
        pytest.param(said("a", "b", "c"), said("c", "a"), [3, 1], id="moved and dropped"),
        pytest.param(said("a"), said("a", "a"), [1, 0], id="an item matches once"),
        pytest.param(said("a"), [HumanMessage("new", id="a")], [-1], id="same id, other text"),
        pytest.param(said("a"), [HumanMessage("a", id="b")], [0], id="same text, other id"),
        pytest.param(
            said("a"), [HumanMessage("new", id="a"), *said("a")], [0, 1], id="equal beats edited"
        ),
        pytest.param([YES, NO, YES], [NO, YES], [2, 3], id="no id: the next equal one"),
        pytest.param([YES, NO], [NO, YES], [2, 0], id="no id: never an earlier one"),
        pytest.param([YES], [HumanMessage("yes", id="a")], [1], id="gained an id"),
        pytest.param(["yes"], [HumanMessage("yes", id="a")], [1], id="a string became a message"),
        pytest.param([YES], [AIMessage("yes", id="a")], [0], id="gained an id and another role"),
    ],
)
def test_a_message_continues_the_item_that_it_is(before, after, expected):
    assert matched(before, after) == expected


@pytest.mark.parametrize("place", [0, 3, 6])
def test_the_shared_prefix_ends_at_a_message_that_was_edited_in_place(place):
    values = said(*map(str, range(7)))
    loaded = LoadedWindow.of(ROOT, items(values))
    assert shared_prefix(loaded, values) == len(values)

    values[place].additional_kwargs["seen"] = True

    assert shared_prefix(loaded, values) == place
    assert shared_prefix(loaded, values, kept=place + 1) == len(values)


def test_only_what_the_window_lacks_is_encoded():
    values = [*said("b", "c"), HumanMessage("new", id="a")]
    encoded = []

    bodies_of(values, items(said("a", "b")), encoded.append)

    assert encoded == values[1:]
