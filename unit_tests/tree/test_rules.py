"""What a resent or removed message means, and where a title is cut."""

import json
from datetime import UTC, datetime

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_openai_messages

from langchain_session_memory.tree.recorder import Author, ListChange, repeats, takes_back
from langchain_session_memory.tree.titles import title_of
from unit_tests.tree.test_align import body

CALL = {"name": "pay", "args": {"amount": 5, "force": True}, "id": "c"}
ANSWER = AIMessage(
    [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "Paying."}],
    id="m",
    tool_calls=[CALL],
    usage_metadata={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3},
    response_metadata={"model_name": "small", "finish_reason": "stop"},
)
RESULT = ToolMessage("no", id="m", tool_call_id="c", status="error", artifact=(1, 2))
IMAGE = {"type": "image", "url": "https://example.com/a.png"}
QUESTION = HumanMessage([IMAGE, {"type": "text", "text": "Who?"}, {"type": "text", "text": "Me?"}])
QUESTION.id = "m"


def bare(message):
    fields = {"id": message.id, "role": message.type, "content": str(message.text)}
    return fields | ({"tool_call_id": "c"} if message.type == "tool" else {})


@pytest.mark.parametrize("stored", [ANSWER, RESULT, QUESTION], ids=["ai", "tool", "human"])
@pytest.mark.parametrize("form", [bare, dumpd, lambda m: json.loads(m.model_dump_json())])
def test_a_message_that_went_through_json_is_a_repeat(stored, form):
    assert repeats(body(form(stored)), body(stored))


def test_so_is_one_in_openais_format():
    stored = AIMessage([{"type": "text", "text": t} for t in "ab"], id="m", tool_calls=[CALL])
    assert repeats(body(convert_to_openai_messages(stored, include_id=True)), body(stored))


@pytest.mark.parametrize(
    "change",
    [
        {"id": "other"},
        {"content": "Paid."},
        {"content": [IMAGE, {"type": "text", "text": "Paying."}]},
        {"tool_calls": [CALL | {"args": {"amount": 5}}]},
        {"response_metadata": {"model_name": "large"}},
        {"additional_kwargs": {"seen": False}},
        {"additional_kwargs": {"at": datetime.now(UTC)}},
        {"name": "bot"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_message_that_says_anything_new_is_no_repeat(change):
    assert not repeats(body(ANSWER.model_copy(update=change)), body(ANSWER))


def test_another_role_is_no_repeat():
    assert not repeats(body(HumanMessage("Paying.", id="m")), body(ANSWER))


ROLES = {"q": "human", "a": "ai", "t": "tool", "s": "system"}


@pytest.mark.parametrize(
    ("kept", "dropped", "by"),
    [
        ("qa", "q", "NODE CALLER UNKNOWN"),
        ("q", "ata", "NODE CALLER UNKNOWN"),
        ("qa", "qata", "NODE CALLER UNKNOWN"),
        ("qa", "qq", "NODE CALLER UNKNOWN"),
        ("qa", "qaqa", "CALLER UNKNOWN"),
        ("q", "aq", "CALLER UNKNOWN"),
        ("", "q", "NODE CALLER"),
        ("s", "q", "NODE CALLER"),
        ("", "qa", ""),
        ("", "qq", ""),
    ],
)
def test_who_takes_which_messages_back(kept, dropped, by):
    roles = [[ROLES[letter] for letter in letters] for letters in (kept, dropped)]
    change = ListChange(*roles, added=["ai"], from_start=not kept)
    assert [who.name for who in Author if takes_back(who, change, lambda: True)] == by.split()


def test_a_later_question_that_is_replaced_with_all_else_stays():
    assert not takes_back(
        Author.NODE, ListChange([], ["human"], [], from_start=False), lambda: True
    )


@pytest.mark.parametrize(("added", "leaves"), [(["ai"], False), ([], True), (["human"], True)])
def test_a_question_that_no_write_removed_stays_if_it_was_answered(added, leaves):
    change = ListChange([], ["human"], added, from_start=True)
    assert takes_back(Author.NODE, change, lambda: False) == leaves


@pytest.mark.parametrize(
    ("text", "title"),
    [
        (" two\n\n  lines ", "two lines"),
        ("word " * 15 + "well-known", ("word " * 15).strip()),
        ("x" * 76 + " abc def", "x" * 76 + " abc"),
        ("部" * 200, "部" * 80),
        (" \n", ""),
    ],
)
def test_a_title_is_one_line_cut_at_a_word(text, title):
    assert title_of(text) == title
