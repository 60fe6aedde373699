"""What a model is sent: whole pairs and shortened old messages."""

import random
from itertools import pairwise

import pytest
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage, convert_to_messages
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from integration_tests.compacting import padded, step, words
from integration_tests.scripted import assert_whole_pairs, texts
from langchain_session_memory import Truncation
from langchain_session_memory.runs.context import PlacedMessages
from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.tree.bodies import encode
from langchain_session_memory.tree.window import WindowItem
from langchain_session_memory.view.tool_pairs import pair_up
from langchain_session_memory.view.view import Measurer, rendered
from unit_tests.view.counting import counting

CODEC = Codec(JsonPlusSerializer(), 2**24)
EAGER = Truncation(keep_recent=2, max_tool_chars=20, max_text_chars=100, batch_tokens=0)


def shown(messages, truncation, readable=True, checks_all=False):
    messages = convert_to_messages(messages)
    items = [WindowItem(encode(CODEC, message)[0]) for message in messages]
    placed = PlacedMessages(messages, items, 0, None, False, 0, None, 0)
    view = Measurer(counting(words), truncation, readable).measure(placed)
    pairs, odd = (pair_up(messages), None) if checks_all else (view.pairs, view.odd)
    style = view.measurer.style()
    return rendered(messages, view.roles, pairs, view.forms, style, {}, odd).messages


def steps(count, length=200):
    return [m for n in range(count) for m in step(f"s{n}", padded(f"r{n}", length))]


def test_a_late_result_follows_its_call_and_a_stray_one_is_dropped():
    asking, result = step("s", "late")
    stray = ToolMessage("stray", tool_call_id="nobody")

    assert texts(shown(["go", asking, "wait", result], None)) == ["go", "", "late", "wait"]
    assert texts(shown(["go", asking, result, stray], None)) == ["go", "", "late"]


def test_a_repeated_call_id_is_renamed_from_its_second_use():
    messages = [HumanMessage("go"), *step("s", "one"), *step("s", "two"), *step("s", "three")]

    view = shown(messages, None)

    assert_whole_pairs(view)
    assert texts(view) == texts(messages)
    assert view[:3] == messages[:3]
    assert shown(messages[:5], None) == view[:5]
    assert messages[-1].tool_call_id == "s-0"


@pytest.mark.parametrize("seed", range(10))
def test_checking_only_the_odd_messages_gives_the_same_view_as_checking_all(seed):
    choose, messages = random.Random(seed).choice, []
    for number in range(25):
        asking, result = step(f"s{choose([number] * 8 + [0])}", padded("r", 30))
        odd = [[asking], [result], [HumanMessage("")], [SystemMessage("Now.")]]
        messages += choose([[asking, result], [HumanMessage("on")]] * 12 + odd)

        assert shown(messages, EAGER, checks_all=True) == shown(messages, EAGER)


def test_old_results_are_shortened_a_batch_at_a_time():
    messages = [HumanMessage("go"), *steps(30)]
    truncation = Truncation(max_tool_chars=20, batch_tokens=1500)

    views = [shown(messages[:end], truncation) for end in range(1, len(messages) + 1, 2)]

    assert sum(after[: len(before)] != before for before, after in pairwise(views)) == 3
    assert all(view[-4:] == messages[: len(view)][-4:] for view in views)
    # Each result saves about 185 words, so a batch takes nine.
    assert sum("Truncated" in message.text for message in views[-1]) == 27


def test_the_latest_human_message_is_shortened_only_once_another_follows():
    messages = [HumanMessage(padded("request", 200)), *steps(5)]

    assert shown(messages, EAGER)[0] == messages[0]
    assert "Truncated" in shown([*messages, "next"], EAGER)[0].text


@pytest.mark.parametrize(
    ("readable", "advice"),
    [(True, 'read_message(id="result-s0-0")'), (False, "Run the tool again")],
)
def test_the_note_says_how_to_get_the_rest(readable, advice):
    assert advice in shown(["go", *steps(2)], EAGER, readable)[2].text
