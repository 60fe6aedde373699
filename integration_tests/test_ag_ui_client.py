"""AG-UI's own client, which checks the order of events, against a server on loopback."""

from contextlib import ExitStack, contextmanager
from typing import Annotated, TypedDict

import httpx
import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import interrupt

from integration_tests.ag_ui import ClientError, Page, app_of, serving, streamed
from integration_tests.compacting import compacting, padded
from integration_tests.conftest import running
from integration_tests.running import Gate, Streaming, tool_that, until
from integration_tests.scripted import agent_of, assert_whole_pairs, calling, texts
from integration_tests.writing import one_database

pytestmark = one_database
ADA = {"x-user": "ada"}
CONFIRM = {"name": "confirm", "description": "Asks.", "parameters": {"type": "object"}}


@pytest.fixture
def page_of():
    """Serves a graph, and opens a page on it. Each call stands for a restart and a new tab."""
    with ExitStack() as opened:

        def open_page(graph, memory):
            url = opened.enter_context(serving(app_of(graph, memory)))
            page = opened.enter_context(contextmanager(running)(Page(url)))
            page.url = url
            return page

        yield open_page


def stop(page):
    return httpx.post(f"{page.url}/threads/t/stop", headers=ADA).json()


def children(session, at):
    return [node.message.text for node in session.branches(at)]


def results(page):
    """The client keeps a step's results in the order of their arrival."""
    return {m["toolCallId"]: m["content"] for m in page.messages if m["role"] == "tool"}


def test_a_chat_goes_on_after_a_restart(open_memory, page_of):
    memory = open_memory(require_user=True)
    page = page_of(agent_of(memory, Streaming()), memory)
    assert streamed(page.run("one")) == "re: one"

    memory, model = open_memory(require_user=True), Streaming()
    page = page_of(agent_of(memory, model), memory)
    page.js("load()")
    page.run("two")
    assert page.texts == ["one", "re: one", "two", "re: two"]
    assert texts(model.requests[0]) == ["one", "re: one", "two"]

    assert streamed(page.run()) == ""
    assert len(model.requests) == 1 and len(page.messages) == 4


@pytest.mark.parametrize("fold_after", [0, 1000])
def test_a_page_sees_nothing_of_a_compaction(open_memory, page_of, fold_after):
    memory = open_memory(**compacting(Streaming(otherwise=lambda _: "GIST")))
    middleware = [memory.middleware(fold_after=fold_after)]
    page = page_of(agent_of(memory, Streaming(), middleware=middleware), memory)
    for number in range(12):
        assert "GIST" not in str(page.run(padded(f"q{number}")))

    assert memory.session("t").summaries()
    assert page.texts == texts(memory.session("t").transcript())
    assert page.texts[::2] == [padded(f"q{number}") for number in range(12)]

    page.messages = [*page.messages[:6], page.messages[6] | {"content": "within the summary"}]
    page.run()
    assert page.texts[4:] == [padded("q2"), page.texts[5], "within the summary", page.texts[7]]


@pytest.mark.parametrize("pruning", [None, "keep_latest", "delete"])
def test_an_edit_and_a_regeneration_make_branches(memory, page_of, pruning):
    model = Streaming(replies=["a1", "a2", "a3", "a2 again", "a1 anew", "a1 thrice"])
    page, session = page_of(agent_of(memory, model), memory), memory.session("t")
    for text in ("q1", "q2", "q3"):
        page.run(text)

    def run(messages):
        if pruning:
            memory.checkpointer.prune(["t"], strategy=pruning)
        page.messages = messages
        page.run()
        assert page.texts == texts(session.transcript())
        assert texts(model.requests[-1]) == page.texts[:-1]
        return page.texts

    assert run(page.messages[:3]) == ["q1", "a1", "q2", "a2 again"]
    assert children(session, page.messages[2]["id"]) == ["a2", "a2 again"]
    first, *rest = page.messages
    assert run([first | {"content": "q1 edited"}, *rest]) == ["q1 edited", "a1 anew"]
    assert run([first]) == ["q1", "a1 thrice"]
    assert children(session, None) == ["q1", "q1 edited"]


@pytest.mark.parametrize("pruning", [None, "keep_latest", "delete"])
def test_a_regeneration_that_fails_leaves_the_chat_as_it_was(memory, page_of, pruning):
    model = Streaming(replies=["a1", "a2", RuntimeError("key sk-123")])
    page = page_of(agent_of(memory, model), memory)
    for text in ("q1", "q2"):
        page.run(text)
    if pruning:
        memory.checkpointer.prune(["t"], strategy=pruning)
    page.messages = page.messages[:1]
    events = page.run()

    assert events[-1]["type"] == "RUN_ERROR" and "RuntimeError" in events[-1]["message"]
    assert "sk-123" not in str(events)
    assert page.texts == texts(memory.session("t").transcript()) == ["q1", "a1", "q2", "a2"]


def test_a_failed_turn_is_tried_again_without_its_finished_tool(memory, page_of):
    def drop():
        raise ConnectionError

    paid, replies = [], [calling("pay"), ["Half ", drop], "Paid."]
    graph = agent_of(memory, Streaming(replies=replies), [tool_that(lambda: paid.append(1))])
    page = page_of(graph, memory)
    assert page.run("Pay")[-1]["type"] == "RUN_ERROR"
    assert page.run()[-1]["type"] == "RUN_FINISHED"
    assert page.texts == ["Pay", "", "pay done", "Paid."] and paid == [1]


def test_a_tab_that_is_behind_loses_no_turn_and_ends_in_order(memory, page_of):
    graph = agent_of(memory, Streaming())
    first, second = page_of(graph, memory), page_of(graph, memory)
    first.run("one")
    second.js("load()")
    first.run("two")
    second.run("three")
    assert second.texts == ["one", "re: one", "two", "re: two", "three", "re: three"]


HALF_A_CALL = AIMessageChunk("", tool_call_chunks=[{"name": "pay", "args": "{", "id": "c"}])
THOUGHT = AIMessageChunk([{"type": "thinking", "thinking": "Hm", "index": 0}])


@pytest.mark.parametrize(
    ("sent", "event", "kept"),
    [
        (["So far"], "TEXT_MESSAGE_CONTENT", ["So far"]),
        ([], "STEP_STARTED", []),
        ([HALF_A_CALL], "TOOL_CALL_START", []),
        ([THOUGHT], "REASONING_MESSAGE_CONTENT", []),
    ],
)
def test_a_stop_finishes_the_run_without_an_error(memory, page_of, sent, event, kept):
    model = Streaming(replies=[[*sent, gate := Gate(), " and more"]])
    page = page_of(agent_of(memory, model), memory)
    page.start("Go")
    page.wait_for(event)
    gate.wait()
    assert stop(page) == {"stopped": True}
    gate.opened.set()

    assert page.finish()[-1]["type"] == "RUN_FINISHED"
    assert [m["content"] for m in page.messages if m["role"] != "reasoning"] == ["Go", *kept]
    assert stop(page) == {"stopped": False}
    assert streamed(page.run("Next")) == "re: Next"


def test_a_client_that_goes_away_leaves_no_session_busy(memory, page_of):
    model = Streaming(replies=[["So far", gate := Gate(), " and more"]])
    graph, session = agent_of(memory, model), memory.session("t")
    page, other = page_of(graph, memory), page_of(graph, memory)
    page.start("Go")
    page.wait_for("TEXT_MESSAGE_CONTENT")
    with pytest.raises(ClientError, match="409"):
        other.run("Meanwhile")

    page.js("agent.abortRun()")
    until(lambda: session.info().status == "idle")
    gate.opened.set()
    page.run("Next")
    assert page.texts == texts(session.transcript()) == ["Go", "So far", "Next", "re: Next"]


def approving(memory, paid, *replies):
    middleware = [HumanInTheLoopMiddleware({"pay": True}), memory.middleware()]
    tools = [tool_that(lambda: paid.append(1))]
    return agent_of(memory, Streaming(replies=list(replies)), tools, middleware=middleware)


def test_an_approval_survives_a_restart_and_counts_once(open_memory, page_of):
    paid, memory = [], open_memory()
    first = page_of(approving(memory, paid, calling("pay")), memory)
    first.run("Pay")
    (asked,) = first.js("agent.pendingInterrupts")

    memory = open_memory()
    page = page_of(approving(memory, paid, "Paid."), memory)
    assert page.js("load()")["interrupts"] == [asked]
    assert page.run()[-1]["outcome"]["interrupts"] == [asked] and not paid
    answer = {"interruptId": asked["id"], "status": "resolved"}
    answer["payload"] = {"decisions": [{"type": "approve"}]}
    page.run(resume=[answer])
    assert page.texts == ["Pay", "", "pay done", "Paid."]

    with pytest.raises(ClientError, match="409"):
        first.run(resume=[answer])
    first.run(resume=[{"interruptId": asked["id"], "status": "cancelled"}])
    assert first.texts == page.texts and first.js("agent.pendingInterrupts") == []
    assert paid == [1]


@pytest.mark.parametrize("text", [None, "Never mind"])
def test_a_cancelled_approval_runs_no_tool(memory, page_of, text):
    page = page_of(approving(memory, paid := [], calling("pay"), "As you wish."), memory)
    page.run("Pay")
    (asked,) = page.js("agent.pendingInterrupts")
    page.run(text, resume=[{"interruptId": asked["id"], "status": "cancelled"}])

    assert page.texts[-1] == "As you wish." and not paid
    assert_whole_pairs(memory.session("t").transcript())


def test_each_of_several_interrupts_gets_its_own_answer(memory, page_of):
    @tool
    def ask(question: str):
        """Asks."""
        return f"{question} {interrupt(question)}"

    calls = [{"name": "ask", "args": {"question": name}, "id": name} for name in ("who", "where")]
    model = Streaming(replies=[AIMessage("", tool_calls=calls), "Thanks."])
    page = page_of(agent_of(memory, model, [ask]), memory)
    page.run("Go")
    answers = {"who": "Ada", "where": "Oslo"}
    resume = [
        {"interruptId": asked["id"], "status": "resolved", "payload": answers[asked["message"]]}
        for asked in page.js("agent.pendingInterrupts")
    ]
    page.run(resume=resume)
    assert results(page) == {"who": "who Ada", "where": "where Oslo"}
    assert page.texts[-1] == "Thanks."


@pytest.mark.parametrize("recall", ["session", None])
def test_an_agent_uses_the_pages_tools_also_after_a_restart(open_memory, page_of, recall):
    paid, memory = [], open_memory(recall=recall)
    tools = [tool_that(lambda: paid.append(1))]
    calls = [{"name": name, "args": {}, "id": name} for name in ("pay", "confirm")]
    model = Streaming(replies=[AIMessage("", tool_calls=calls)])
    page = page_of(agent_of(memory, model, tools), memory)
    events = page.run("Go", tools=[CONFIRM, CONFIRM | {"name": "pay"}])
    offered = [tool["function"] for tool in model.bound_tools if isinstance(tool, dict)]
    assert offered == [CONFIRM] and "outcome" not in events[-1]

    memory, model = open_memory(recall=recall), Streaming(replies=["Done."])
    page = page_of(agent_of(memory, model, tools), memory)
    assert page.js("load()")["interrupts"] == []
    page.add(role="tool", toolCallId="confirm", content="yes")
    page.run()
    assert texts(memory.session("t").transcript()) == ["Go", "", "pay done", "yes", "Done."]
    assert results(page) == {"pay": "pay done", "confirm": "yes"} and paid == [1]


def test_a_message_may_take_the_place_of_a_pages_result(memory, page_of):
    model = Streaming(replies=[calling("confirm")])
    page = page_of(agent_of(memory, model), memory)
    page.run("Go", tools=[CONFIRM])
    page.run("Never mind", tools=[CONFIRM])
    assert "not run" in page.texts[2] and page.texts[3:] == ["Never mind", "re: Never mind"]


def test_a_graph_may_offer_the_pages_tools_itself(memory, page_of):
    class State(TypedDict):
        messages: Annotated[list, add_messages]
        tools: list

    def answer(state, config):
        return {"messages": [model.bind_tools(state["tools"]).invoke(state["messages"], config)]}

    model = Streaming(replies=[call := calling("confirm"), "Done."])
    graph = StateGraph(State).add_node(answer).add_edge(START, "answer")
    page = page_of(graph.compile(memory.checkpointer), memory)
    page.run("Go", tools=[CONFIRM])
    page.add(role="tool", toolCallId=call.tool_calls[0]["id"], content="yes")
    page.run(tools=[CONFIRM])
    page.run(tools=[CONFIRM])

    assert [tool["name"] for tool in model.bound_tools] == ["confirm"]
    assert page.texts == ["Go", "", "yes", "Done."]


def test_a_deep_agents_subagent_is_not_shown(memory, page_of):
    task = calling("task", description="Dig.", subagent_type="general-purpose")
    model = Streaming(replies=[task, "Found.", "It is there.", "Again."])
    options = {"checkpointer": memory.checkpointer, "middleware": [memory.middleware()]}
    page = page_of(create_deep_agent(model, **options), memory)
    assert streamed(page.run("Look")) == "It is there."
    assert page.texts == ["Look", "", "Found.", "It is there."]

    page.messages = page.messages[:1]
    page.run()
    assert page.texts == ["Look", "Again."]


def test_answers_that_were_not_streamed_end_up_in_their_place(memory, page_of):
    worker = create_agent(Streaming(replies=["Worked."]))

    def work(state):
        return {"messages": [AIMessage("Handing over."), worker.invoke(state)["messages"][-1]]}

    graph = StateGraph(MessagesState).add_node(work).add_edge(START, "work")
    page = page_of(graph.compile(memory.checkpointer), memory)
    assert streamed(page.run("Go")) == "Worked."
    assert page.texts == ["Go", "Handing over.", "Worked."]


@pytest.mark.parametrize("text", [None, "Well?"])
def test_a_client_can_go_on_after_its_approved_run_has_failed(memory, page_of, text):
    page = page_of(approving(memory, paid := [], calling("pay"), RuntimeError(), "Paid."), memory)
    page.run("Pay")
    (asked,) = page.js("agent.pendingInterrupts")
    answer = {"interruptId": asked["id"], "status": "resolved"}
    answer["payload"] = {"decisions": [{"type": "approve"}]}
    assert page.run(resume=[answer])[-1]["type"] == "RUN_ERROR"

    page.run(text, resume=[answer])
    assert page.texts[-1] == "Paid." and paid == [1]
    assert page.js("agent.pendingInterrupts") == []
