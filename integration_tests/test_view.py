"""What a model is sent: whole pairs, shortened old messages and loaded skills."""

import re

import pytest
from langchain.tools import tool

from integration_tests.compacting import (
    exchanges,
    on_demand,
    padded,
    step,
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
from langchain_session_memory import Block, DatabaseSkills, Truncation, is_summary

EAGER = Truncation(keep_recent=2, max_tool_chars=20, max_text_chars=100, batch_tokens=0)
SKILL = padded("STEPS", 500)


def test_a_call_with_no_result_gets_one_in_the_view_only(memory):
    asking, first, _ = step("s", "one", "two")
    memory.session("t").append(["go", asking, first])
    model = Scripted()

    agent_of(memory, model).invoke({"messages": "again"}, thread())

    assert_whole_pairs(model.requests[0])
    assert "outcome unknown" in model.requests[0][3].text
    assert texts(memory.session("t").history()) == ["go", "", "one", "again", "re: again"]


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
