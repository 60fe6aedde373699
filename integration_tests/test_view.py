"""What a model is sent: whole pairs, shortened old messages and loaded skills."""

import re
from itertools import pairwise

import pytest
from langchain.tools import tool
from langchain_core.messages import HumanMessage, ToolMessage

from integration_tests.compacting import (
    exchanges,
    on_demand,
    padded,
    step,
    view_of,
    words,
    work,
    working,
)
from integration_tests.scripted import (
    Scripted,
    agent_of,
    assert_whole_pairs,
    calling,
    texts,
    thread,
)
from langchain_session_memory import Block, DatabaseSkills, SessionMemory, Truncation, is_summary

EAGER = Truncation(keep_recent=2, max_tool_chars=20, max_text_chars=100, batch_tokens=0)
SKILL = padded("STEPS", 500)


def shown(messages, truncation, **settings):
    with SessionMemory(
        ":memory:", truncation=truncation, token_counter=words, **settings
    ) as memory:
        return view_of(memory, messages)


def steps(count, length=200):
    return [m for n in range(count) for m in step(f"s{n}", padded(f"r{n}", length))]


def test_a_call_with_no_result_gets_one_in_the_view_only(memory):
    asking, first, _ = step("s", "one", "two")
    memory.session("t").append(["go", asking, first])
    model = Scripted()

    agent_of(memory, model).invoke({"messages": "again"}, thread())

    assert_whole_pairs(model.requests[0])
    assert "outcome unknown" in model.requests[0][3].text
    assert texts(memory.session("t").history()) == ["go", "", "one", "again", "re: again"]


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
    ("recall", "advice"),
    [("session", 'read_message(id="result-s0-0")'), (None, "Run the tool again")],
)
def test_the_note_says_how_to_get_the_rest(recall, advice):
    assert advice in shown(["go", *steps(2)], EAGER, recall=recall)[2].text


def test_an_oversized_result_is_a_preview_at_once_and_can_be_read_whole(open_memory):
    text = " ".join(map(str, range(6000)))
    pages = []

    def read_on(request):
        last = request[-1].text
        if not pages:
            assert len(last) < 1000
            assert last.startswith("0 1 2")
            assert last.endswith("5999")
            pages.append(re.search(r'read_message\(id="(.+?)"', last)[1])
            return calling("read_message", id=pages[0])
        page, _, note = last.partition("\n")
        pages.append(page)
        if offset := re.search(r"offset=(\d+)", note):
            return calling("read_message", id=pages[0], offset=int(offset[1]))
        return "done"

    memory = open_memory(truncation=Truncation(max_result_tokens=1000), token_counter=words)
    dump = tool("dump", description="Dumps.")(lambda: text)
    agent = agent_of(memory, Scripted(replies=[calling("dump")], otherwise=read_on), [dump])
    state = agent.invoke({"messages": "go"}, thread())

    assert "".join(pages[1:]) == text
    assert state["messages"][2].text == memory.session("t").transcript()[2].text == text


@pytest.fixture
def with_skill(open_memory):
    blocks = [Block("skills", provider=DatabaseSkills())]
    memory = open_memory(**on_demand(protect_head=1), blocks=blocks, truncation=EAGER)
    memory.session("t").write_block("skills", SKILL, key="deploy", description="How to deploy")
    model = working(6)
    model.replies.insert(0, calling("load_context", block="skills", key="deploy"))
    agent = agent_of(memory, model, [work])
    agent.invoke({"messages": "go"}, thread())
    return memory.session("t"), agent, model


def test_a_loaded_skill_stays_whole_until_it_is_unloaded(with_skill):
    session, agent, model = with_skill
    assert SKILL.strip() in model.requests[-1][3].text
    assert "Truncated" in model.requests[-1][5].text

    model.replies = [calling("unload_context", block="skills", key="deploy")]
    agent.invoke({"messages": "enough"}, thread())

    assert "was unloaded" in model.requests[-1][3].text
    assert SKILL.strip() in session.transcript()[2].text


def test_a_skill_that_was_summarised_away_is_named_for_loading_again(with_skill):
    session, agent, model = with_skill
    for start in (0, 3):
        session.append(exchanges(3, start))
        session.compact()
        agent.invoke({"messages": "next"}, thread())

        (summary,) = filter(is_summary, model.requests[-1])
        assert "'deploy'" in summary.text
        assert "load_context" in summary.text
        assert "STEPS" not in "".join(texts(model.requests[-1]))
