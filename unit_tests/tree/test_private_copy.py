"""A private copy notices every edit, and shares nothing that can be edited."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from pydantic import PrivateAttr

from langchain_session_memory.tree.private_copy import PrivateCopy


def answer(padding=""):
    return AIMessage(
        [{"type": "text", "text": "hi" + padding, "index": 0}],
        id="lc_run-1",
        tool_calls=[{"name": "look", "args": {"n": 1, "text": padding}, "id": "c"}],
        response_metadata={"usage": {"cached": 0}, "note": padding},
    )


EDITS = {
    "text": lambda m: m.content[0].update(text="bye"),
    "id": lambda m: setattr(m, "id", "lc_run-2"),
    "int to bool": lambda m: m.tool_calls[0]["args"].update(n=True),
    "int to float": lambda m: m.response_metadata["usage"].update(cached=0.0),
    "first key": lambda m: m.additional_kwargs.update(seen=None),
    "removed call": lambda m: m.tool_calls.pop(),
    "list to tuple": lambda m: setattr(m, "content", tuple(m.content)),
    "extra field": lambda m: setattr(m, "rating", 5),
    "object": lambda m: m.response_metadata.update(note=object()),
}


@pytest.mark.parametrize("padding", ["", "x" * 20_000], ids=["small", "large"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_a_copy_is_noticed_and_reaches_no_other_copy(edit, padding):
    private = PrivateCopy(answer(padding))
    edited = private.copy()
    assert private.matches(edited)

    EDITS[edit](edited)

    assert not private.matches(edited)
    assert private.copy().model_dump() == answer(padding).model_dump()


class Noted(HumanMessage):
    _notes: list = PrivateAttr(default_factory=list)


@pytest.mark.parametrize(
    ("value", "part"),
    [
        (HumanMessage("q", tags=["a"]), lambda m: m.tags),
        (Noted("q"), lambda m: m._notes),
        (ToolMessage("r", tool_call_id="c", artifact=([],)), lambda m: m.artifact[0]),
        (HumanMessage("q"), lambda m: m.model_fields_set),
        ({"role": "user", "content": ["q"]}, lambda m: m["content"]),
    ],
)
def test_copies_share_no_mutable_part(value, part):
    private = PrivateCopy(value)

    assert private.copy() == value
    assert part(private.copy()) is not part(value)


def test_a_message_of_another_class_does_not_match():
    assert not PrivateCopy(HumanMessage("q")).matches(Noted("q"))
