"""Requests stay within what a model takes, and what is cached for them within `cache_bytes`."""

import copy
import gc
import tracemalloc

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph

from integration_tests.compacting import exchanges, talk, work
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from integration_tests.writing import one_database


def counted(content, tokens):
    usage = {"input_tokens": tokens, "output_tokens": 1, "total_tokens": tokens + 1}
    return AIMessage(content, usage_metadata=usage)


def graph_of(memory, model):
    node = memory.prompt() | model | (lambda answer: {"messages": [answer]})
    builder = StateGraph(MessagesState).add_node("answer", node).add_edge(START, "answer")
    return builder.compile(checkpointer=memory.checkpointer)


class Ollama(Scripted):
    num_ctx: int = 4096


@one_database
@pytest.mark.parametrize("build", [agent_of, graph_of])
@pytest.mark.parametrize("caches_prompt", [False, True])
def test_a_count_above_ours_keeps_requests_within_num_ctx(open_memory, build, caches_prompt):
    sent = [""]

    def reply(messages):
        """A token for each character, and perhaps none for what the last request had."""
        sent.append(text := "".join(message.text for message in messages))
        cached = len(sent[-2]) if caches_prompt and text.startswith(sent[-2]) else 0
        return counted("1", min(len(text), 4096) - cached)

    workers = [build(open_memory(recall=None), Ollama(otherwise=reply)) for _ in range(2)]
    for turn in range(14):
        workers[turn % 2].invoke({"messages": "202401150930," * 60}, thread())

    assert 2500 < max(map(len, sent)) <= 4096


def test_what_a_chat_template_adds_is_not_taken_for_a_finer_tokenizer(open_memory):
    model = Ollama(otherwise=lambda messages: counted("Hi.", 40))
    agent = agent_of(open_memory(recall=None), model)

    for text in ("Hello", "the " * 3000):
        agent.invoke({"messages": text}, thread())

    assert model.requests[-1][-1].text == text


@one_database
@pytest.mark.parametrize("way", ["invoke", "stream", "ainvoke", "astream"])
@pytest.mark.parametrize("retried", [False, True])
async def test_a_piped_prompt_asks_again_with_a_smaller_request(memory, way, retried):
    def reply(messages):
        return ContextOverflowError("No room.") if len(messages) > 12 else counted("Done.", 7)

    model = Scripted(otherwise=reply)
    chain = memory.prompt() | (model.with_retry(stop_after_attempt=1) if retried else model)

    answer = getattr(chain, way)([*exchanges(15), "Go on."], thread())
    if way.endswith("stream"):
        (answer,) = [chunk async for chunk in answer] if way == "astream" else answer
    elif way == "ainvoke":
        answer = await answer

    calls = memory.session("t").calls()
    assert answer.text == "Done."
    assert len(calls) == len(model.requests) > 1
    assert calls[-1].usage["input_tokens"] == 7
    assert memory.session("t").view(calls[-1])[1:] == model.requests[-1][1:]


async def test_a_tracer_can_copy_what_a_piped_prompt_hands_on(memory):
    events = (memory.prompt() | Scripted()).astream_events("Hello", thread())

    ends = [event async for event in events if event["event"].endswith("_end")]

    assert [event["name"] for event in ends] == ["session_prompt", "Scripted", "RunnableSequence"]
    assert texts(copy.deepcopy(ends[0]["data"]["output"])) == ["Hello"]


def test_an_answer_to_a_smaller_request_keeps_its_thinking(memory):
    thought = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]
    model = Scripted(replies=[ContextOverflowError("No room."), AIMessage(thought)])
    memory.session("t").append(exchanges(15))

    talk(graph_of(memory, model), [15, 16])

    assert model.requests[-1][-2].content == thought


@pytest.mark.parametrize(
    ("error", "turns"),
    [(TimeoutError("The request took too long"), 15), (ContextOverflowError(), 0)],
)
def test_a_piped_prompt_raises_what_no_smaller_request_mends(memory, error, turns):
    model = Scripted(otherwise=lambda _: error)

    with pytest.raises(type(error)):
        (memory.prompt() | model).invoke([*exchanges(turns), "Hello"], thread())

    assert len(model.requests) == 1


@pytest.mark.parametrize(
    "change", [("description", "New."), ("extras", {"defer_loading": True}), ("args_schema", {})]
)
def test_a_tool_that_is_changed_in_place_is_noticed(memory, change):
    @tool
    def look(where: str):
        """Old."""

    agent = agent_of(memory, tools=[look])
    talk(agent, [0, 1])
    setattr(look, *change)
    talk(agent, [2])

    assert [call.prefix_change for call in memory.session("t").calls()] == [None, None, "tools"]


def test_thinking_is_kept_within_a_turn_with_no_cache(open_memory):
    thought = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]
    model = Scripted(replies=[calling("work", number=1).model_copy(update={"content": thought})])

    agent = agent_of(open_memory(cache_bytes=0), model, [work])
    agent.invoke({"messages": "Go."}, thread(), durability="exit")

    assert model.requests[-1][1].content == thought


@one_database
def test_what_is_kept_between_calls_stays_within_cache_bytes(open_memory):
    def ask(name):
        messages = [counted(f"{name} {n}", 9) if n % 2 else f"{name} {n}" for n in range(101)]
        chain.invoke(messages, thread(name))

    chain = open_memory(cache_bytes=200_000).prompt()
    ask("warm")
    tracemalloc.start()
    try:
        for number in range(15):
            ask(f"s{number}")
        gc.collect()
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/view/*")])
    finally:
        tracemalloc.stop()

    assert sum(trace.size for trace in held.traces) < 100_000
