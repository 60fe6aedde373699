"""How a record refers to earlier text without holding it."""

import random

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_session_memory.calls.log import applied, delta_of, frame_of, prompt_of


def test_a_delta_gives_the_new_list_back():
    choose = random.Random(1).choices
    for size in range(200):
        old, new = choose("abcdef", k=size % 9), choose("abcdefg", k=size % 13)
        assert applied(old, delta_of(old, new)) == new


def test_a_window_that_slides_or_is_edited_has_a_short_delta():
    old = list(map(str, range(100)))

    assert delta_of(old, [*old[2:], "new"]) == [[2, 100], "new"]
    assert delta_of(old, [*old[:5], "edited", *old[6:]]) == [[0, 5], "edited", [6, 100]]


def test_a_frame_gives_the_prompt_back_and_holds_none_of_the_long_texts():
    question, result = "Why " * 100, " ".join(map(str, range(3000)))
    messages = [HumanMessage(question), AIMessage("ok"), ToolMessage(result, tool_call_id="1")]
    prompt = f"Summarise:\n[human]\n{question}\n[ai]\nok\n[tool]\n{result[:900]}…{result[-300:]}."

    frame = frame_of(prompt, messages)

    assert prompt_of(frame, messages) == prompt
    assert len(str(frame)) < 120
