"""Odd and provider-specific histories, through the real clients."""

import json

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableLambda

from integration_tests.compacting import exchanges, on_demand, step, talk, work
from integration_tests.providers.conftest import SERVICES
from integration_tests.scripted import agent_of, thread
from langchain_session_memory import Block, Truncation

SOUL = [Block("soul", provider="Be kind.")]


def invalid_call(call_id, name):
    return AIMessage("Hm.", invalid_tool_calls=[{"id": call_id, "name": name, "args": "{"}])


ODD = {
    "cancelled": step("s", "one", "two")[:2],
    "stray result": [ToolMessage("stray", tool_call_id="nobody")],
    "result twice": [*step("s", "one"), step("s", "one")[1]],
    "repeated id": [*step("s", "one"), *step("s", "two")],
    "invalid call": [invalid_call("bad", "work")],
    "call with no id or name": [invalid_call(None, None), invalid_call("bad", None)],
    "empty question": [AIMessage("Yes?"), HumanMessage([{"type": "text", "text": " "}])],
}


@pytest.mark.parametrize("provider", SERVICES)
def test_an_odd_history_is_accepted(open_memory, models, stand_ins, provider):
    chain = open_memory(blocks=SOUL).prompt() | models[provider].bind_tools([work])

    for name, odd in ODD.items():
        history = [SystemMessage("Rules."), "go", *odd, AIMessage("So."), "on"]
        assert chain.invoke(history, thread(name)).text == "Done."
        assert stand_ins[provider].read.index("Rules.") < stand_ins[provider].read.index("Be kind.")


@pytest.mark.parametrize("provider", SERVICES)
def test_each_providers_refusal_leads_to_a_smaller_request(memory, models, stand_ins, provider):
    stand_ins[provider].limit = 2000

    state = agent_of(memory, models[provider]).invoke(
        {"messages": [*exchanges(15), "on"]}, thread()
    )

    assert state["messages"][-1].text == "Done."
    assert stand_ins[provider].rejections


HUGE = "word " * 5000
PAGE = {"source": "s", "title": "t", "content": [{"type": "text", "text": HUGE}]}
UNCUTTABLE = {
    "a search result": [
        step("s", "one")[0],
        step("s", "one")[1].model_copy(update={"content": [{"type": "search_result", **PAGE}]}),
    ],
    "text with extras": [
        AIMessage("Yes?"),
        HumanMessage([{**PAGE["content"][0], "extras": {"a": 1}}]),
    ],
    "a late system message": [SystemMessage(HUGE)],
}


@pytest.mark.parametrize("latest", UNCUTTABLE.values(), ids=UNCUTTABLE)
def test_a_latest_message_of_any_kind_is_cut_to_fit(memory, models, stand_ins, latest):
    stand_ins["claude"].limit = 2000

    agent_of(memory, models["claude"]).invoke({"messages": ["go", *latest]}, thread())

    assert "word word" in stand_ins["claude"].read


@pytest.mark.parametrize("provider", ["claude", "bedrock", "responses"])
def test_huge_arguments_are_cut_in_the_content_too(memory, models, stand_ins, provider):
    service, agent = stand_ins[provider], agent_of(memory, models[provider], [work])
    service.steps = 1
    question, asks, result, _ = talk(agent, [0])["messages"]
    asks.tool_calls[0]["args"] = {"text": HUGE}
    asks.content[-1]["arguments" if provider == "responses" else "input"] = json.dumps({"t": HUGE})
    service.limit = 2000

    agent.invoke({"messages": [question, asks, result]}, thread("other"))

    assert "[Truncated]" in service.read


def test_a_turn_with_no_answer_does_not_end_a_thread_on_mistral(memory, models, stand_ins):
    model = models["chat"].model_copy(update={"model_name": "Mistral-Small"})
    memory.session("t").append([HumanMessage("failed"), HumanMessage("stopped"), *step("s", "one")])

    assert talk(agent_of(memory, model, [work]), [0])["messages"][-1].text == "Done."


@pytest.mark.parametrize("provider", SERVICES)
def test_a_streamed_answer_is_sent_back_with_its_thinking(memory, models, stand_ins, provider):
    service, agent = stand_ins[provider], agent_of(memory, models[provider], [work])
    service.steps = 1

    list(agent.stream({"messages": "one"}, thread(), stream_mode="messages"))
    signature = getattr(service, "signature", "")
    agent.invoke({"messages": "two"}, thread())

    assert service.streamed == 2
    assert signature in service.read
    assert provider != "chained" or len(service.bodies[-1]["input"]) == 1


def test_thinking_from_before_the_middleware_joined_is_left_out(memory, models, stand_ins):
    talk(create_agent(models["claude"], checkpointer=memory.checkpointer), [0, 1])

    talk(agent_of(memory, models["claude"]), [2, 3])

    assert len(stand_ins["claude"].thinking) == 1
    assert all("signature" in str(m.content) for m in memory.session("t").transcript()[1::2])


def test_thinking_is_kept_across_a_restart_and_a_fork(open_memory, models, stand_ins):
    talk(agent_of(open_memory(blocks=SOUL), models["claude"]), [0, 1])
    open_memory().session("t").fork("fork")

    talk(agent_of(open_memory(blocks=SOUL), models["claude"]), [2], thread("fork"))

    assert len(stand_ins["claude"].thinking) == 2


def test_a_prompt_that_never_sees_its_answers_keeps_thinking_until_a_change(
    open_memory, models, stand_ins
):
    def ask(messages):
        chain = open_memory(blocks=SOUL).prompt() | RunnableLambda(models["claude"].invoke)
        return [*messages, chain.invoke(messages, thread())]

    messages = ask([*ask([*ask([HumanMessage("one")]), HumanMessage("two")]), HumanMessage("3")])
    assert len(stand_ins["claude"].thinking) == 2

    ask([*messages[:2], HumanMessage("changed"), *messages[3:], HumanMessage("four")])
    assert len(stand_ins["claude"].thinking) == 1


def test_a_search_that_was_cut_short_or_erased_does_not_end_the_thread(memory, models, stand_ins):
    stand_ins["claude"].searches, stand_ins["claude"].steps = True, 1
    agent, session = agent_of(memory, models["claude"], [work]), memory.session("t")
    _, starts, result, ends = talk(agent, [0])["messages"]

    session.checkout(result.id)
    talk(agent, [1])
    session.checkout(ends.id)
    session.erase(starts.id)

    assert talk(agent, [2])["messages"][-1].text == "Done."


def test_compaction_keeps_a_search_with_its_later_result(open_memory, models, stand_ins):
    stand_ins["claude"].searches, stand_ins["claude"].steps = True, 3
    memory = open_memory(**on_demand(protect_head=1, tail_tokens=0, min_tail_messages=1))
    memory.session("t").append(exchanges(3))
    talk(agent_of(memory, models["claude"], [work]), [3])

    assert memory.session("t").compact()
    assert str(memory.session("t").history()).count("web_search_tool_result") == 3


@pytest.mark.parametrize("content", ["Be brief.", [{"type": "tool_removal", "tool": {}}]])
@pytest.mark.parametrize(("late", "roles"), [(1, ["user", "system"]), (0, ["assistant", "user"])])
def test_a_late_system_message_stays_one_where_claude_takes_it(
    open_memory, models, stand_ins, content, late, roles
):
    messages = [*exchanges(1), HumanMessage("on")]
    messages.insert(2 + late, SystemMessage(content))

    agent_of(open_memory(blocks=SOUL), models["claude"]).invoke({"messages": messages}, thread())

    assert [message["role"] for message in stand_ins["claude"].bodies[-1]["messages"][-2:]] == roles


def test_a_computer_call_has_a_screenshot_when_it_is_new_old_or_missing(
    open_memory, models, stand_ins
):
    def look(name):
        call = {"type": "computer_call", "id": f"cu_{name}", "call_id": name, "action": {}}
        image, kind = f"data:image/png;base64,{name * 2000}", {"type": "computer_call_output"}
        return [AIMessage([call]), ToolMessage(image, tool_call_id=name, additional_kwargs=kind)]

    memory = open_memory(truncation=Truncation(keep_recent=2, batch_tokens=0))
    history = ["Look", *look("aged"), look("lost")[0], "Again", *look("last")]

    (memory.prompt() | models["responses"]).invoke(history, thread())

    items = stand_ins["responses"].items
    shots = [json.dumps(item) for item in items if item["type"] == "computer_call_output"]
    assert [len(shot) > 8000 for shot in shots] == [False, False, True]
