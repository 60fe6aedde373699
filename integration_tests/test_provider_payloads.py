"""The payloads that the OpenAI and Anthropic packages build from a view. Nothing is sent."""

import json
from itertools import pairwise

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_openai import ChatOpenAI

from integration_tests.compacting import compacting, on_demand, padded, step, view_of, work
from integration_tests.scripted import Scripted, agent_of, thread
from langchain_session_memory import Block, Truncation

ANTHROPIC = ChatAnthropic(model="claude-sonnet-4-5", api_key="none")
OPENAI = ChatOpenAI(model="gpt-5", api_key="none", use_responses_api=False)
RESPONSES = ChatOpenAI(model="gpt-5", api_key="none", use_responses_api=True)


def blocks(message, kind):
    content = message["content"]
    return [b for b in content if b["type"] == kind] if isinstance(content, list) else []


def anthropic_payload(view):
    payload = ANTHROPIC._get_request_payload(view)
    messages, seen = payload["messages"], []
    assert messages[0]["role"] == "user"
    assert all(message["content"] for message in messages)
    for before, after in pairwise([{"content": ""}, *messages, {"content": ""}]):
        calls = [block["id"] for block in blocks(before, "tool_use")]
        results = blocks(after, "tool_result")
        assert sorted(calls) == sorted(block["tool_use_id"] for block in results)
        assert not results or after["content"][: len(results)] == results
        seen += calls
    assert len(seen) == len(set(seen))
    return payload


def check_openai(view):
    waiting = []
    for message in OPENAI._get_request_payload(view)["messages"]:
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
        else:
            assert not waiting
            waiting = [call["id"] for call in message.get("tool_calls", [])]
            assert all(waiting)
    assert not waiting
    items = RESPONSES._get_request_payload(view)["input"]
    calls, results = (
        sorted(item["call_id"] for item in items if item.get("type") == kind)
        for kind in ("function_call", "function_call_output")
    )
    assert calls == results == sorted(set(calls))


def thinking_call(number, call_id=None):
    call = {"name": "work", "args": {"number": number}, "id": call_id or f"toolu_{number}"}
    content = [
        {"type": "thinking", "thinking": "Let me see.", "signature": str(number)},
        {"type": "tool_use", "id": call["id"], "name": "work", "input": call["args"]},
    ]
    return AIMessage(content, tool_calls=[call], response_metadata={"model_provider": "anthropic"})


def invalid_call(call_id, name):
    return AIMessage("", invalid_tool_calls=[{"id": call_id, "name": name, "args": "{"}])


ODD = {
    "cancelled": step("s", "one", "two")[:2],
    "stray result": [ToolMessage("stray", tool_call_id="nobody")],
    "result twice": [*step("s", "one"), step("s", "one")[1]],
    "late result": [step("s", "one")[0], HumanMessage("wait"), step("s", "one")[1]],
    "repeated id": [thinking_call(1, "same"), ToolMessage("ok", tool_call_id="same")] * 2,
    "invalid call": [invalid_call("bad", "work")],
    "call with no id or name": [invalid_call(None, None), invalid_call("bad", None)],
    "system in the middle": [AIMessage("hello"), SystemMessage("Be brief."), AIMessage("ok")],
}


@pytest.mark.parametrize("odd", ODD.values(), ids=ODD)
def test_an_odd_history_makes_valid_payloads(open_memory, odd):
    memory = open_memory(blocks=[Block("soul", provider="Be kind.")])
    view = view_of(memory, [SystemMessage("Rules."), HumanMessage("go"), *odd, HumanMessage("on")])

    system = json.dumps(anthropic_payload(view)["system"])
    assert system.index("Rules.") < system.index("Be kind.")
    check_openai(view)


@pytest.mark.parametrize(
    "settings",
    [compacting(), {**on_demand(), "truncation": Truncation(4, 20, batch_tokens=150)}],
    ids=["compaction", "truncation"],
)
def test_thinking_is_sent_only_after_the_prefix_that_it_was_signed_with(open_memory, settings):
    payloads = []

    def answer(request):
        number = len(payloads)
        payloads.append(anthropic_payload(request)["messages"])
        return "done" if number % 12 == 11 else thinking_call(number)

    memory = open_memory(**settings)
    agent = agent_of(memory, Scripted(otherwise=answer), [work])
    for _ in range(2):
        agent.invoke({"messages": "go"}, thread())

    kept = 0
    for messages in payloads:
        for index, message in enumerate(messages):
            for block in blocks(message, "thinking"):
                assert messages[:index] == payloads[int(block["signature"])]
                kept += index == len(messages) - 2
    assert 10 <= kept < 22
    calls = [m for m in memory.session("t").transcript() if m.type == "ai" and m.tool_calls]
    assert [m.content[0]["type"] for m in calls] == ["thinking"] * 22


def test_openai_reasoning_items_stay_after_a_compaction(open_memory):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "abc"}
    answer = AIMessage(
        [reasoning, {"type": "text", "text": "ok"}], response_metadata={"model_provider": "openai"}
    )
    memory = open_memory(**on_demand(protect_head=1))
    session = memory.session("t")
    session.append(["go", *step("s", padded("large", 200)), "and", answer, "next"])
    assert session.compact()

    view = view_of(memory, session.transcript())

    assert reasoning in RESPONSES._get_request_payload(view)["input"]
    check_openai(view)
