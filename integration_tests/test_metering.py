"""Each model call counts once, under its own agent and with its own record."""

import asyncio
import json
import threading
import warnings
from contextlib import suppress

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, wrap_model_call
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, SystemMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.config import get_config
from langgraph.graph import START, MessagesState, StateGraph

from integration_tests.compacting import compacting, padded
from integration_tests.learning import about
from integration_tests.running import Streaming, ainvoke, astream, invoke, stream, tool_that
from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.spending import billed, costing, inputs, used
from integration_tests.test_calls_usage import GRAPHS, QUESTION, in_a_row
from integration_tests.writing import one_database


@one_database
@pytest.mark.parametrize("turn", [invoke, ainvoke])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_leased_run_records_and_counts_each_call_once(memory, name, turn):
    model, session = costing(10), memory.session("t")
    with suppress(OSError):
        turn(session, GRAPHS[name](memory, model), QUESTION)

    assert inputs(session) == {"m": 10 * len(model.requests)}
    assert sum(bool(call.usage) for call in session.calls()) == len(model.requests)
    assert {call.purpose for call in session.calls()} == {"answer"}


@one_database
def test_a_chain_counts_once_also_when_it_fails_after_its_answer(memory):
    session, model = memory.session("t"), costing(10)
    for end in (lambda answer: answer, lambda _: 1 / 0):
        steps = memory.prompt() | (lambda request: model.invoke(request)) | end
        with pytest.warns(match="deprecated"):
            chain = RunnableWithMessageHistory(steps, memory.chat_history)
        with suppress(ZeroDivisionError), session.run() as leased:
            leased.config["configurable"]["session_id"] = "t"
            chain.invoke([HumanMessage("Hello")], leased.config)

    assert inputs(session) == {"m": 20}
    assert [call.purpose for call in session.calls()] == ["answer", "answer"]


@pytest.mark.parametrize("turn", [invoke, ainvoke])
def test_a_deep_agents_own_subagent_counts_under_its_name(memory, turn):
    task = calling("task", description="Dig.", subagent_type="general-purpose")
    model = Scripted(replies=[billed(100, task), billed(5000, model="n"), billed(100)])
    options = {"checkpointer": memory.checkpointer, "middleware": [memory.middleware()]}
    turn(session := memory.session("t", "ann"), create_deep_agent(model, **options), QUESTION)

    assert inputs(session) == inputs(memory.user("ann")) == {"m": 200, "n": 5000}
    assert inputs(session, by="agent") == {"unknown": 200, "general-purpose": 5000}
    calls = session.calls()
    assert [call.purpose for call in calls] == ["answer", "other", "answer"]
    assert session.view(calls[1]) == [] and calls[1].agent == "general-purpose"


@one_database
@pytest.mark.parametrize(
    "kind",
    ["plain", "middleware", "given config", "own config", "batch", "own session", "own lease"],
)
def test_an_agent_inside_a_tool_counts_once(memory, kind):
    middleware = [] if kind == "plain" else [memory.middleware()]
    saver = memory.checkpointer if kind.startswith("own") else None
    inner = create_agent(costing(7), name="inner", middleware=middleware, checkpointer=saver)

    def ask():
        if kind == "own lease":
            return invoke(memory.session("side", "ann"), inner, QUESTION)
        if kind == "given config":
            return inner.invoke(QUESTION, get_config())
        if kind == "own config":
            side = thread("side", user_id="ann")["configurable"]
            return inner.invoke(QUESTION, {**get_config(), "configurable": side})
        if kind == "batch":
            return inner.batch([QUESTION])
        return inner.invoke(QUESTION, thread("side", user_id="ann") if saver else None)

    model = Scripted(replies=[billed(100, calling("pay")), billed(100)])
    agent = agent_of(memory, model, [tool_that(ask)], name="outer")
    invoke(memory.session("t", "ann"), agent, QUESTION)

    assert inputs(memory.user("ann"), by="agent") == {"outer": 200, "inner": 7}


@one_database
def test_summaries_and_facts_count_under_their_purpose(open_memory):
    extractor = Scripted(otherwise=lambda _: billed(30, '{"facts": []}'))
    memory = open_memory(**compacting(summariser := costing(20)), blocks=about(extractor)["blocks"])
    agent = agent_of(memory, Scripted(otherwise=lambda _: billed(1, padded("a"))), name="chat")
    for number in range(12):
        invoke(memory.session("t", "ann"), agent, {"messages": padded(f"q{number}")})
    memory.learn()

    assert summariser.requests and extractor.requests
    side = {"summary": 20 * len(summariser.requests), "facts": 30 * len(extractor.requests)}
    assert inputs(memory.user("ann"), by="agent") == {"chat": 12, **side}


@one_database
@pytest.mark.parametrize("turn", [stream, astream])
@pytest.mark.parametrize("ours", [True, False], ids=["middleware", "none"])
@pytest.mark.parametrize("ending", ["stop", "fail"])
def test_a_call_that_ends_early_counts_what_it_reported(memory, turn, ours, ending):
    def fail():
        raise ConnectionError("reset")

    session = memory.session("t")
    start = AIMessageChunk("Half", usage_metadata=used(70), response_metadata={"model_name": "m"})
    model = Streaming(replies=[[start, session.stop if ending == "stop" else fail, " more"]])
    with suppress(ConnectionError):
        turn(session, agent_of(memory, model, middleware=None if ours else []), QUESTION)

    assert inputs(session) == {"m": 70}
    (call,) = session.calls()
    assert call.error == (None if ending == "stop" else "ConnectionError")
    assert call.usage == used(70) and call.seconds is not None


def estimated(read, written):
    return {
        "input_tokens": read,
        "output_tokens": written,
        "total_tokens": read + written,
        "input_token_details": {"estimated": read},
        "output_token_details": {"estimated": written},
    }


@pytest.mark.parametrize("turn", [stream, astream])
@pytest.mark.parametrize("ours", [True, False], ids=["middleware", "none"])
@pytest.mark.parametrize("ending", ["stop", "early stop", "fail", "finish"])
def test_only_a_stream_that_is_stopped_before_its_report_is_estimated(
    open_memory, turn, ours, ending
):
    def fail():
        raise ConnectionError("reset")

    memory = open_memory(recall=None)
    session, last = memory.session("t", "ann"), AIMessageChunk(".", usage_metadata=used(70))
    reply = {
        "stop": [
            "a" * 40,
            "b" * 40,
            session.stop,
            last.model_copy(update={"usage_metadata": None}),
        ],
        "early stop": [session.stop, "a", last],
        "fail": ["a" * 40, fail, last],
        "finish": ["A model that never reports."],
    }[ending]
    agent = agent_of(memory, Streaming(replies=[reply]), middleware=None if ours else [])
    with suppress(ConnectionError):
        turn(session, agent, {"messages": "q" * 400})

    expected = estimated(104, 20) if ending == "stop" else None
    assert [call.usage for call in session.calls()] == [expected]
    assert memory.user("ann").usage() == ({"unknown": expected} if expected else {})


@one_database
@pytest.mark.parametrize("ours", [True, False], ids=["middleware", "none"])
@pytest.mark.parametrize("report", [used(70), None])
async def test_a_cancelled_call_counts_what_it_reported_or_an_estimate(open_memory, ours, report):
    class Slow(Streaming):
        async def _astream(self, *args, **kwargs):
            for chunk in self._stream(*args):
                yield chunk
            await asyncio.Event().wait()

    memory = open_memory(recall=None)
    model = Slow(replies=[[AIMessageChunk("Half", usage_metadata=report)]])
    agent, heard = agent_of(memory, model, middleware=None if ours else []), asyncio.Event()

    async def turn():
        async with memory.session("t").arun() as leased:
            async for _ in agent.astream(QUESTION, leased.config, stream_mode="messages"):
                heard.set()

    task = asyncio.create_task(turn())
    await heard.wait()
    task.cancel()
    await asyncio.wait([task])

    assert memory.session("t").usage() == {"unknown": report or estimated(6, 1)}
    assert len(memory.session("t").calls()) == 1


@one_database
def test_each_try_has_a_record_with_its_error(memory):
    down, spare = Scripted(otherwise=lambda _: TimeoutError("my secret")), costing(5)
    middleware = [memory.middleware(), ModelFallbackMiddleware(spare)]
    agent_of(memory, down, middleware=middleware).invoke(QUESTION, thread("t"))
    (memory.prompt() | down.with_fallbacks([spare])).invoke(QUESTION, thread("u"))

    for session in map(memory.session, "tu"):
        assert [(c.error, c.usage) for c in session.calls()] == [
            ("TimeoutError", None),
            (None, used(5)),
        ]


@one_database
def test_an_answer_from_an_llm_cache_has_a_record_and_no_usage(memory):
    model = costing(100, cache=InMemoryCache())
    for name, middleware in zip("abc", (None, None, []), strict=True):
        invoke(
            memory.session(name, "ann"), agent_of(memory, model, middleware=middleware), QUESTION
        )

    assert len(model.requests) == 1
    assert inputs(memory.user("ann")) == {"m": 100}
    assert [call.usage for name in "bc" for call in memory.session(name).calls()] == [None, None]


@one_database
@pytest.mark.parametrize("fails", [False, True], ids=["rebuilt", "failed"])
def test_a_node_that_calls_the_model_itself_has_one_record(memory, fails):
    def node(state):
        answer = model.invoke(memory.prompt().invoke(state))
        return {"messages": [AIMessage(answer.text, usage_metadata=answer.usage_metadata)]}

    model, session = costing(100, replies=[OSError()] if fails else []), memory.session("t")
    with suppress(OSError):
        invoke(session, in_a_row(memory.checkpointer, node), QUESTION)

    assert inputs(session) == ({} if fails else {"m": 100})
    (call,) = session.calls()
    assert (call.purpose, call.error) == ("answer", "OSError" if fails else None)


@one_database
@pytest.mark.parametrize("chained", [False, True])
def test_a_tools_call_without_the_runs_callbacks_counts_for_its_own_run(memory, chained):
    model = costing(10) | (lambda answer: answer) if chained else costing(10)
    own = tool_that(lambda: model.invoke("Hi", {"callbacks": []}))
    agent = agent_of(memory, Scripted(replies=[calling("pay"), "Ok.", calling("pay")]), [own])
    with memory.session("outer").run() as outer:
        with memory.session("inner").run() as inner:
            agent.invoke(QUESTION, inner.config)
            agent.invoke(QUESTION, outer.config)
            costing(100).invoke("A title, please.", inner.config)
        costing(1).invoke("A title, please.", outer.config)
        assert json.loads(json.dumps(outer.config["configurable"])) == outer.config["configurable"]

    assert [inputs(memory.session(name)) for name in ("outer", "inner")] == [{"m": 11}, {"m": 110}]


@one_database
async def test_an_open_run_is_not_billed_for_what_its_task_does_for_others(memory):
    async def turn(user, tokens):
        async with memory.session(user, user).arun() as leased:
            yield await agent_of(memory, costing(1)).ainvoke(QUESTION, leased.config)
            await costing(tokens).ainvoke("A title, please.", leased.config)

    turns = turn("ann", 10), turn("bob", 100)
    for _ in range(2):
        for each in turns:
            await anext(each, None)
            await costing(1000).ainvoke("This is nobody's.")

    assert [inputs(memory.user(name)) for name in ("ann", "bob")] == [{"m": 11}, {"m": 101}]


@one_database
def test_a_hand_built_graph_on_another_thread_inside_a_tool_counts_once(memory):
    def node(state):
        return {"messages": [costing(100).invoke(memory.prompt().invoke(state))]}

    side = in_a_row(memory.checkpointer, node)
    own = tool_that(lambda: side.invoke(QUESTION, thread("side", user_id="ann")))
    agent = agent_of(memory, Scripted(replies=[calling("pay")]), [own])
    invoke(memory.session("t", "ann"), agent, QUESTION)

    assert inputs(memory.user("ann")) == inputs(memory.session("side")) == {"m": 100}


@one_database
def test_a_guard_that_reads_the_question_does_not_take_the_answers_record(memory):
    def node(state):
        request = memory.prompt().invoke(state)
        costing(5).invoke(state["messages"])
        return {"messages": [costing(100).invoke(request)]}

    invoke(session := memory.session("t"), in_a_row(memory.checkpointer, node), QUESTION)

    assert [(c.purpose, c.usage) for c in session.calls()] == [
        ("other", used(5)),
        ("answer", used(100)),
    ]


@one_database
@pytest.mark.parametrize("turn", [invoke, ainvoke])
@pytest.mark.parametrize("ours", [True, False], ids=["middleware", "none"])
@pytest.mark.parametrize("reports", ["inner", "outer"])
def test_a_model_that_passes_on_anothers_answer_is_not_paid_for_again(memory, turn, ours, reports):
    inner, session = costing(10) if reports == "inner" else Scripted(), memory.session("t")
    router = Scripted(otherwise=lambda request: billed(10, inner.invoke(request)))
    turn(session, agent_of(memory, router, middleware=None if ours else []), QUESTION)

    assert inputs(session) == {"m": 10}
    assert [call.usage for call in session.calls() if call.usage] == [used(10)]


@one_database
@pytest.mark.parametrize(("refuses", "quotes"), [(False, False), (False, True), (True, False)])
def test_the_call_of_a_guard_that_is_listed_after_ours_is_no_answer(memory, refuses, quotes):
    @wrap_model_call
    def guard(request, handler):
        response = handler(request)
        asked = ["Is this safe?", *(request.messages if quotes else ())]
        Scripted(replies=[billed(1, model="judge")]).invoke(asked)
        return AIMessage("No.") if refuses else response

    agent = agent_of(memory, costing(10), middleware=[memory.middleware(), guard])
    for _ in range(2):
        agent.invoke(QUESTION, thread())

    session = memory.session("t")
    records = [(call.purpose, call.model, call.prefix_change) for call in session.calls()]
    assert records == [("answer", "m", None), ("other", "judge", None)] * 2
    assert inputs(session) == {"m": 20, "judge": 2}


@one_database
@pytest.mark.parametrize("saved", [lambda a: a, lambda a: AIMessage(a.text)], ids=["as is", "text"])
def test_parallel_nodes_that_call_their_models_each_get_their_own_record(memory, saved):
    asked, answered = threading.Event(), threading.Event()

    def slow(_):
        asked.set()
        assert answered.wait(30)
        return billed(1, "Slow.", model="slow")

    def first(state):
        answer = Scripted(otherwise=slow).invoke(memory.prompt().invoke(state))
        return {"messages": [saved(answer)]}

    def second(state):
        assert asked.wait(30)
        answer = Scripted(replies=[billed(2, "Quick.")]).invoke(memory.prompt().invoke(state))
        answered.set()
        return {"messages": [saved(answer)]}

    builder = StateGraph(MessagesState).add_node(first).add_node(second)
    graph = builder.add_edge(START, "first").add_edge(START, "second").compile(memory.checkpointer)
    invoke(session := memory.session("t"), graph, QUESTION)

    said = {message.id: message.text for message in session.transcript()}
    records = sorted((c.agent, c.model, said.get(c.message_id), c.usage) for c in session.calls())
    assert records == [("first", "slow", "Slow.", used(1)), ("second", "m", "Quick.", used(2))]


@one_database
def test_a_try_that_timed_out_keeps_its_place_among_the_calls(memory):
    class Silent(Scripted):
        async def _agenerate(self, *args, **kwargs):
            limit.reschedule(0)
            await asyncio.Event().wait()

    @wrap_model_call
    async def impatient(request, handler):
        nonlocal limit
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as limit:
                await handler(request.override(model=Silent()))
        return await handler(request)

    limit, session = None, memory.session("t")
    model = costing(10, replies=[billed(10, calling("pay"))])
    middleware = [impatient, memory.middleware()]
    ainvoke(session, agent_of(memory, model, [tool_that(str)], middleware=middleware), QUESTION)

    records = [(call.usage, call.prefix_change) for call in session.calls()]
    assert records == [(None, None), (used(10), None)] * 2


@one_database
@pytest.mark.parametrize("ours", [True, False], ids=["prompt", "none"])
def test_a_nested_node_with_a_timeout_counts_under_its_name(memory, ours):
    async def timed(state):
        model = memory.prompt() | costing(10) if ours else costing(10)
        return {"messages": [await model.ainvoke(state["messages"])]}

    inner = StateGraph(MessagesState).add_node(timed, timeout=300).add_edge(START, "timed")
    outer = StateGraph(MessagesState).add_node("sub", inner.compile()).add_edge(START, "sub")
    ainvoke(session := memory.session("t"), outer.compile(memory.checkpointer), QUESTION)

    assert inputs(session, by="agent") == {"timed": 10}


def by_events(session, agent, given):
    with session.run() as leased, warnings.catch_warnings(action="ignore"):
        list(agent.stream_events(given, leased.config, version="v3"))


@one_database
@pytest.mark.parametrize("turn", [stream, by_events])
@pytest.mark.parametrize("stops", [False, True])
def test_a_stream_that_a_router_passes_on_counts_once(open_memory, turn, stops):
    class Router(Streaming):
        def _stream(self, messages, *_, **__):
            yield from (ChatGenerationChunk(message=chunk) for chunk in inner.stream(messages))

    memory = open_memory(recall=None)
    session, last = memory.session("t"), AIMessageChunk(".", usage_metadata=used(70))
    inner = Streaming(replies=[["a" * 40, *([session.stop, "b"] if stops else []), last]])
    turn(session, agent_of(memory, Router()), QUESTION)

    assert session.usage() == {"unknown": estimated(6, 10) if stops else used(70)}


@one_database
@pytest.mark.parametrize("turn", [stream, by_events])
def test_the_arguments_of_a_tool_call_that_is_stopped_are_estimated(open_memory, turn):
    memory = open_memory(recall=None)
    session, call = memory.session("t"), {"name": "pay", "id": "c", "index": 0}
    start = AIMessageChunk("", tool_call_chunks=[call | {"args": '{"a":"' + "x" * 394}])
    model = Streaming(replies=[[start, session.stop, "more"]])
    turn(session, agent_of(memory, model), QUESTION)

    assert session.usage() == {"unknown": estimated(6, 100)}


@one_database
@pytest.mark.parametrize("how", ["batch", "generate", "streams"])
def test_calls_side_by_side_with_the_same_answer_all_count(memory, how):
    with (session := memory.session("t")).run() as leased:
        if how == "batch":
            costing(10).batch(["a", "b", "c"], leased.config)
        elif how == "streams":
            chunks = ["ok", AIMessageChunk("", usage_metadata=used(10))]
            chunks[1].response_metadata["model_name"] = "m"

            async def read_in_turn():
                models = [Streaming(replies=[list(chunks)]) for _ in range(3)]
                streams = [model.astream("a", leased.config) for model in models]
                while all([await anext(each, None) for each in streams]):
                    pass

            asyncio.run(read_in_turn())
        else:
            costing(10).generate([[HumanMessage("a")]] * 3, callbacks=leased.config["callbacks"])

    assert inputs(session) == {"m": 30}


@one_database
def test_a_router_that_falls_back_and_rewrites_counts_once(memory):
    def route(request):
        with suppress(OSError):
            Scripted(replies=[OSError()]).invoke(request)
        return costing(10).invoke(request).model_copy(update={"content": "Reworded."})

    invoke(session := memory.session("t"), agent_of(memory, Scripted(otherwise=route)), QUESTION)
    assert inputs(session) == {"m": 10}


@one_database
def test_a_try_that_a_later_middleware_makes_again_with_another_prompt_keeps_its_view(memory):
    @wrap_model_call
    def sterner(request, handler):
        handler(request)
        return handler(request.override(system_message=SystemMessage("Do better.")))

    middleware, model = [memory.middleware(), sterner], costing(10)
    agent_of(memory, model, middleware=middleware, system_prompt="Help.").invoke(QUESTION, thread())

    session = memory.session("t")
    assert [call.purpose for call in session.calls()] == ["answer", "answer"]
    assert session.view(session.calls()[0]) == model.requests[0]


@one_database
def test_nodes_that_save_the_same_text_each_have_their_own_record(memory):
    def node(state):
        return {"messages": [AIMessage(costing(10).invoke(memory.prompt().invoke(state)).text)]}

    builder = StateGraph(MessagesState).add_sequence([("a", node), ("b", node)])
    graph = builder.add_edge(START, "a").compile(memory.checkpointer)
    invoke(session := memory.session("t"), graph, QUESTION)

    answers = [message.id for message in session.transcript()[1:]]
    assert [call.message_id for call in session.calls()] == answers
