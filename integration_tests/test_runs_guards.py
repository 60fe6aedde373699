"""A stopped answer is an answer that ended early, and never another model call's text."""

import asyncio
import json
from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    after_agent,
    after_model,
    before_model,
    wrap_tool_call,
)
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from pydantic import BaseModel

from integration_tests.running import Gate, Streaming, ainvoke, astream, invoke, stream, tool_that
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from integration_tests.test_runs_stopping import HALF_A_CALL, HI, assert_goes_on
from langchain_session_memory import Compaction, SessionMemory
from langchain_session_memory.runs import model_call

MAIL, HIDDEN = "kim@example.org", "[REDACTED_EMAIL]"
DRIVES = [invoke, ainvoke, stream, astream]
BILLED = {
    "usage_metadata": {"input_tokens": 900, "output_tokens": 1, "total_tokens": 901},
    "response_metadata": {"model_name": "m"},
}


@pytest.fixture
def lite(tmp_path):
    with SessionMemory(tmp_path / "memory.db") as memory:
        yield memory


@pytest.fixture
def session(lite):
    return lite.session("t")


def says(*parts, **options):
    return Streaming(replies=[list(parts)], streaming=True, **options)


def redacted(message):
    return message.model_copy(update={"content": message.text.replace(MAIL, HIDDEN)})


def redact(state, runtime=None):
    return {"messages": [redacted(state["messages"][-1])]}


class Around(AgentMiddleware):
    """Calls `before` with the request, and passes the answer through `after`."""

    def __init__(self, after=redacted, before=lambda _: None):
        self.after, self.before = after, before

    def wrap_model_call(self, request, handler):
        self.before(request)
        return self.after(handler(request).result[0])

    async def awrap_model_call(self, request, handler):
        await asyncio.to_thread(self.before, request)
        return await asyncio.to_thread(self.after, (await handler(request)).result[0])


def in_order(memory, *nodes, state=MessagesState):
    graph = StateGraph(state).add_sequence([(f"n{n}", node) for n, node in enumerate(nodes)])
    return graph.add_edge(START, "n0").compile(memory and memory.checkpointer)


def asking(model):
    return lambda state: {"messages": [model.invoke(state["messages"])]}


def templated(model):
    return lambda _: {"messages": ("ai", model.invoke("Answer this.").text)}


def reading(model):
    def node(state):
        first, *rest = model.stream(state["messages"])
        return {"messages": [sum(rest, first)]}

    return node


def areading(model):
    async def node(state):
        first, *rest = [chunk async for chunk in model.astream(state["messages"])]
        return {"messages": [sum(rest, first)]}

    return node


def agent_with(*middleware):
    """`None` stands for ours."""
    return lambda memory, model: agent_of(
        memory, model, middleware=[one or memory.middleware() for one in middleware]
    )


PII = PIIMiddleware("email", apply_to_input=False, apply_to_output=True)
GUARDED = {
    "around ours": agent_with(Around(), None),
    "inside ours": agent_with(None, Around()),
    "around, without ours": agent_with(Around()),
    "after_model": agent_with(after_model(redact), None),
    "after_agent, without ours": agent_with(after_agent(redact)),
    "PII": agent_with(None, PII),
    "node": lambda memory, model: in_order(memory, asking(model), lambda _: None, redact),
    "in the node that hides its call": lambda memory, model: in_order(
        memory, lambda state: redact(asking(model.with_config(tags=["nostream"]))(state))
    ),
    "node after an async stream": lambda memory, model: in_order(
        memory, RunnableLambda(reading(model), areading(model)), redact
    ),
    "node after a stream": lambda memory, model: in_order(memory, reading(model), redact),
    "node after our prompt": lambda memory, model: in_order(
        memory, memory.prompt() | model | (lambda answer: {"messages": answer}), redact
    ),
    "in a subgraph": lambda memory, model: in_order(memory, create_agent(model, middleware=[PII])),
    "after a subgraph": lambda memory, model: in_order(memory, create_agent(model), redact),
}


@pytest.mark.parametrize("drive", [invoke, astream])
@pytest.mark.parametrize("guard", GUARDED)
def test_a_stopped_answer_passes_the_guards(lite, session, guard, drive, caplog):
    model = says("Write to ", MAIL, session.stop, " today")
    graph = GUARDED[guard](lite, model)

    assert drive(session, graph, HI).stopped
    assert texts(session.transcript()) == ["Hi", f"Write to {HIDDEN}"]
    assert graph.get_state(thread()).next == () and not caplog.records


@pytest.mark.parametrize(("drive", "kept"), [(invoke, []), (astream, [HIDDEN])])
def test_the_answer_to_a_template_ends_early_only_if_it_is_streamed(lite, session, drive, kept):
    drive(session, in_order(lite, templated(says(MAIL, session.stop, " today")), redact), HI)

    assert texts(session.transcript()) == ["Hi", *kept]


@pytest.mark.parametrize(("drive", "tags"), [(invoke, []), (stream, ["nostream"])])
def test_a_node_does_not_act_on_half_of_a_text_that_nobody_is_shown(lite, session, drive, tags):
    model = says("DELETE FROM bills", session.stop, " WHERE paid").with_config(tags=tags)
    queries = []
    drive(session, in_order(lite, lambda _: queries.append(model.invoke("Write SQL."))), HI)

    assert queries == []


def test_a_classifier_of_the_conversation_is_not_taken_for_the_answer(lite, session):
    classifier = says("bill", session.stop, "ing")
    around = Around(before=lambda request: classifier.invoke(request.messages))
    stream(session, agent_with(around, None)(lite, Streaming()), HI)

    assert texts(session.transcript()) == ["Hi"]


def test_a_stopped_answer_that_is_handed_to_the_parent_graph_passes_its_guard(lite, session):
    model = says(MAIL, session.stop, " today")

    def hand_over(state):
        return Command(graph=Command.PARENT, goto="n1", update=asking(model)(state))

    stream(session, in_order(lite, in_order(None, hand_over), redact), HI)
    assert texts(session.transcript()) == ["Hi", HIDDEN]


def judged_by(judge):
    def check(answer):
        verdict = json.loads(judge.invoke(f"Is this safe? {answer.text}").text)
        return answer if verdict["safe"] else AIMessage("Withheld", id=answer.id)

    return check


JUDGED = {
    "around": lambda check: agent_with(Around(check), None),
    "after_model": lambda check: agent_with(
        after_model(lambda state, _: {"messages": check(state["messages"][-1])})
    ),
    "node": lambda check: (
        lambda memory, model: in_order(
            memory, asking(model), lambda state: {"messages": check(state["messages"][-1])}
        )
    ),
}


@pytest.mark.parametrize("drive", [ainvoke, stream])
@pytest.mark.parametrize("during", ["answer", "verdict"])
@pytest.mark.parametrize("place", JUDGED)
def test_a_judge_gives_its_whole_verdict(lite, session, place, during, drive):
    stop = {"answer": "", "verdict": "", during: session.stop}
    judge = says('{"safe": ', stop["verdict"], "false}")
    graph = JUDGED[place](judged_by(judge))(lite, says("Rude", stop["answer"], " words"))

    assert drive(session, graph, HI).stopped
    assert texts(session.transcript()) == ["Hi", "Withheld"]


@pytest.mark.parametrize(("drive", "kept"), [(invoke, []), (stream, ["Rude"])])
@pytest.mark.parametrize("place", JUDGED)
def test_if_a_judge_hangs_only_streamed_text_is_kept(
    lite, session, place, drive, kept, monkeypatch
):
    monkeypatch.setattr(model_call, "GUARD_SECONDS", 0.1)
    gate = Gate()
    graph = JUDGED[place](judged_by(says("{", session.stop, gate)))(lite, says("Rude"))
    drive(session, graph, HI)
    gate.opened.set()

    assert texts(session.transcript()) == ["Hi", *kept]
    state = graph.get_state(thread())
    assert (state.next, texts(state.values["messages"])) == ((), ["Hi", *kept])


class WithSummary(MessagesState):
    summary: str


def summarising(other):
    def node(state):
        summary = other.invoke([*state["messages"], HumanMessage("Summarise.")]).text
        return {"summary": summary, "messages": RemoveMessage(state["messages"][0].id)}

    return node


ASIDES = {
    "classifier around": lambda memory, other, model: agent_with(
        Around(before=lambda _: other.invoke("Classify.")), None
    )(memory, model),
    "classifier before": lambda memory, other, model: agent_with(
        before_model(lambda state, _: other.invoke(state["messages"]) and None)
    )(memory, model),
    "classifier with set replies": lambda memory, other, model: in_order(
        memory,
        lambda _: {"messages": ("ai", {"billing": "Pay."}.get(other.invoke("Sort.").text, "No."))},
        asking(model),
    ),
    "summariser": lambda memory, other, model: in_order(
        memory, summarising(other), asking(model), state=WithSummary
    ),
}


@pytest.mark.parametrize("ending", ["stop", "break"])
@pytest.mark.parametrize("aside", ASIDES)
def test_another_calls_text_is_not_kept(lite, session, aside, ending):
    model, gate = Streaming(), Gate()
    other = says("bill", session.stop if ending == "stop" else gate, "ing")
    graph = ASIDES[aside](lite, other, model)
    with session.run() as run:
        for _ in graph.stream(HI, run.config, stream_mode="messages"):
            if ending == "break":
                break
    gate.opened.set()

    assert (texts(session.transcript()), model.requests) == (["Hi"], [])
    assert graph.get_state(thread()).values == {"messages": session.transcript()}


@pytest.mark.parametrize(("drive", "kept"), [(ainvoke, []), (stream, ["Once"])])
@pytest.mark.parametrize("build", [create_agent, asking, templated])
def test_no_other_answer_begins_and_so_only_streamed_text_is_kept(
    lite, session, build, drive, kept
):
    second = Streaming()
    first = create_agent(says("Once", session.stop, " upon"))

    assert drive(session, in_order(lite, first, build(second), redact), HI).stopped
    assert (texts(session.transcript()), second.requests) == (["Hi", *kept], [])


def test_a_second_answer_that_is_stopped_passes_the_guard(lite, session):
    first, second = says("Let me look."), says(MAIL, session.stop, " today")
    stream(session, in_order(lite, asking(first), templated(second), redact), HI)

    assert texts(session.transcript()) == ["Hi", "Let me look.", HIDDEN]


def test_a_node_that_runs_calls_by_itself_does_not_start(lite, session):
    def stop_then_call(_):
        session.stop()
        return calling("pay")

    invoke(session, in_order(lite, asking(Scripted(otherwise=stop_then_call)), pytest.fail), HI)
    assert [message.type for message in session.transcript()] == ["human", "ai", "tool"]


@pytest.mark.parametrize("text", ["", MAIL])
def test_a_call_that_comes_after_the_stop_asks_for_no_approval(lite, session, text, monkeypatch):
    monkeypatch.setattr(model_call, "_SILENT_SECONDS", 60)

    def stop_then_call(_):
        session.stop()
        return calling("pay").model_copy(update={"content": text})

    middleware = [PII, HumanInTheLoopMiddleware({"pay": True})]
    model = Scripted(otherwise=stop_then_call)
    invoke(session, agent_of(lite, model, [tool_that(pytest.fail)], middleware=middleware), HI)

    assert session.info().status == "idle"
    assert texts(session.transcript())[1] == (text and HIDDEN)


def test_a_tools_result_is_not_kept_past_its_guard(lite, session):
    @wrap_tool_call
    def guard(request, handler):
        result = handler(request)
        return result.model_copy(update={"content": Scripted().invoke("Clean it.").text})

    model, pay = Scripted(replies=[calling("pay")]), tool_that(session.stop)
    invoke(session, agent_of(lite, model, [pay], middleware=[guard]), HI)

    assert "may or may not have run" in session.transcript()[-1].text


def test_a_stop_ends_the_wait_for_a_silent_summariser(lite, session, tmp_path):
    gate, earlier = Gate(), [f"{n} " + "word " * 100 for n in range(20)]
    session.append([(("human", "ai")[n % 2], text) for n, text in enumerate(earlier)])
    compaction = Compaction(says("So far", session.stop, gate), after_tokens=1500)
    with SessionMemory(tmp_path / "memory.db", compaction=compaction) as memory:
        assert stream(memory.session("t"), agent_of(memory), HI).stopped
        gate.opened.set()

    assert (texts(session.transcript()), session.summaries()) == ([*earlier, "Hi"], [])


def test_a_node_that_reads_a_stream_does_not_keep_half_a_call(lite, session):
    stream(session, in_order(lite, reading(says("So", HALF_A_CALL, session.stop, "…"))), HI)

    assert [(m.text, m.tool_calls) for m in session.transcript()[1:]] == [("So", [])]


def test_half_a_structured_answer_is_no_error(lite, session):
    class Reply(BaseModel):
        text: str

    model = says('{"text": "On', session.stop, 'ce"}')
    agent = agent_of(lite, model, response_format=ProviderStrategy(Reply))

    assert stream(session, agent, HI).stopped
    assert texts(session.transcript()) == ["Hi"] and agent.get_state(thread()).next == ()


@pytest.mark.parametrize("ending", ["stop", "break"])
@pytest.mark.parametrize("text", ["", "Once"])
def test_the_name_and_the_usage_are_kept(memory, text, ending):
    session, gate = memory.session("t"), Gate()
    model = says(AIMessageChunk(text, **BILLED), session.stop if ending == "stop" else gate, "…")
    agent = agent_of(memory, model, name="billing")
    with session.run() as run:
        for _ in agent.stream(HI, run.config, stream_mode="messages"):
            if ending == "break":
                break
    gate.opened.set()

    assert [(m.text, m.name) for m in session.transcript()[1:]] == [(text, "billing")] * bool(text)
    assert session.usage()["m"]["input_tokens"] == 900


@pytest.mark.parametrize("drive", DRIVES)
@pytest.mark.parametrize("build", ["PII", "node after an async stream"])
def test_a_stop_ends_a_call_whose_provider_is_silent(lite, session, drive, build):
    gate, ended = Gate(), []
    model = says(MAIL, session.stop, gate, lambda: ended.append(True), " today")
    graph = GUARDED[build](lite, model)

    async def stay(drive):  # `asyncio.run` would wait for the thread that is at the gate.
        turn = asyncio.create_task(asyncio.to_thread(drive, session, graph, HI))
        async with asyncio.timeout(30):
            while not gate.reached.is_set() or (await session.ainfo()).status == "running":
                await asyncio.sleep(0.02)
        assert not ended
        gate.opened.set()
        await turn

    asyncio.run(stay(drive))
    assert texts(session.transcript()) == ["Hi", HIDDEN]


def test_a_stop_ends_a_silent_call_that_does_not_stream(lite, session):
    gate = Gate()
    model = Scripted(otherwise=lambda _: (session.stop(), gate(), "Late")[-1])
    agent = agent_of(lite, model)

    assert invoke(session, agent, HI).stopped
    gate.opened.set()
    assert texts(session.transcript()) == ["Hi"]
    model.otherwise = Scripted().otherwise
    assert_goes_on(session, agent, model)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("during", ["answer", "guard"])
@pytest.mark.parametrize("mode", [None, "custom", "updates", "messages"])
async def test_a_cancel_keeps_only_what_was_streamed(lite, session, mode, during, nested):
    gate = Gate()
    model = says(MAIL, gate if during == "answer" else "")

    async def guard(state):
        await asyncio.to_thread(gate)

    graph = in_order(None if nested else lite, lambda s: asking(model)(s), guard)
    graph = in_order(lite, graph) if nested else graph

    async def respond():
        async with session.arun() as run:
            if mode is None:
                await graph.ainvoke(HI, run.config)
            async for _ in graph.astream(HI, run.config, stream_mode=mode):
                pass

    request = asyncio.create_task(respond())
    await asyncio.to_thread(gate.wait)
    request.cancel()
    with suppress(asyncio.CancelledError):
        await request
    gate.opened.set()

    streamed = not nested and (mode == "messages" or (mode, during) == ("updates", "guard"))
    assert texts(session.transcript()) == ["Hi", *[MAIL] * streamed]
    assert texts(graph.get_state(thread()).values["messages"]) == texts(session.transcript())


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_reader_of_a_stream_of_events_sees_the_answer_end(lite, session):
    agent = agent_of(lite, says("Once", session.stop, " upon"))
    with session.run() as run:
        answers = agent.stream_events(HI, run.config, version="v3").messages
        assert [answer.output.text for answer in answers] == ["Once"]


def test_a_stopped_answer_is_not_cached(lite, session):
    model = says("Once", session.stop, " upon", cache=InMemoryCache())
    stream(session, agent_of(lite, model, middleware=[]), HI)

    assert model.invoke("Hi").text == "re: Hi"


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("method", ["invoke", "stream"])
def test_a_chain_keeps_its_question_and_its_stopped_answer(lite, session, method):
    chain = lite.prompt() | says("Once", session.stop, " upon")
    chain = RunnableWithMessageHistory(chain, lite.chat_history)
    with session.run() as run:
        run.config["configurable"]["session_id"] = "t"
        list(getattr(chain, method)([HumanMessage("Hi")], run.config))

    assert texts(session.transcript()) == ["Hi", "Once"]
