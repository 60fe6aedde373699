"""The forms in which `append` takes messages."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.prompt_values import ChatPromptValue

from langchain_session_memory import InvalidInputError
from langchain_session_memory.session.appending import to_messages


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("ai", "Hi"), [("ai", "Hi")]),
        (("Hello", "Hi"), [("human", "Hello"), ("human", "Hi")]),
        (["ai", "Hi"], [("human", "ai"), ("human", "Hi")]),
        (iter([("ai", "Hi")]), [("ai", "Hi")]),
        (ChatPromptValue(messages=[AIMessage("Hi")]), [("ai", "Hi")]),
    ],
)
def test_only_a_tuple_that_starts_with_a_role_is_one_message(given, expected):
    assert [(message.type, message.text) for message in to_messages(given)] == expected


def test_one_object_given_twice_becomes_two_messages():
    first, second = to_messages([HumanMessage("Again", id=None)] * 2)
    assert first.id != second.id


def test_a_removal_is_refused_with_the_remedy():
    with pytest.raises(InvalidInputError, match="checkout"):
        to_messages(RemoveMessage("m"))
