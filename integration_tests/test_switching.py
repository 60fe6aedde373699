"""`switch` goes to a branch with the state that the graph had there."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

from integration_tests.command import run
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from integration_tests.test_graphs import DURABILITY, deep, state_of
from integration_tests.test_resending import with_subgraph
from integration_tests.test_session import counting_graph
from langchain_session_memory import SessionBusyError


def edit(graph, session, node, text):
    graph.invoke({"messages": HumanMessage(text, id=node.message.id)}, session.config_at(node.id))


def test_a_switch_goes_to_the_newest_branch_through_a_message_with_its_state(memory):
    graph, session = counting_graph(memory), memory.session("t")
    for text in ("q1", "q2", "q3"):
        graph.invoke({"messages": text}, thread())
    first, last = session.nodes()[0], session.nodes()[-1]
    edit(graph, session, first, "other")
    other = session.nodes()[0]
    session.checkout(last.id)  # This leaves the other branch's state at that leaf.
    session.update(HumanMessage("revised", id=first.message.id))

    for node, question, turns in [(other, "other", 1), (first, "revised", 3)] * 2:
        session.switch(node.id)
        state = graph.get_state(thread()).values
        assert (state["turns"], state["messages"][0].text) == (turns, question)
        assert state["messages"] == session.transcript()
    assert graph.invoke({"messages": "q4"}, thread())["turns"] == 4


@DURABILITY
def test_a_switch_restores_a_deep_agents_files(open_memory, durability):
    def write(name):
        return calling("write_file", file_path=name, content="text"), "done"

    memory = open_memory()
    agent, session = deep(memory, *write("/a"), *write("/b"), *write("/c")), memory.session("t")
    agent.invoke({"messages": "one"}, thread())
    first = session.nodes()[0]
    edit(agent, session, first, "two")
    second = session.nodes()[0]

    session.switch(first.id)
    assert set(agent.invoke({"messages": "on"}, thread(), durability=durability)["files"]) == {
        "/a",
        "/c",
    }
    session.switch(second.id)
    memory.prune_checkpoints()
    agent = deep(open_memory())
    assert set(agent.get_state(thread()).values["files"]) == {"/b"}
    assert state_of(agent) == texts(session.transcript())


def test_a_branch_that_waited_for_an_approval_asks_again_and_repeats_no_tool(memory, url):
    ran = []

    @tool
    def act(name: str) -> str:
        """Do something."""
        ran.append(interrupt("sure?") if name == "pay" else name)
        return "ok"

    both = calling("act", name="look")
    both.tool_calls += calling("act", name="pay").tool_calls
    agent, session = agent_of(memory, Scripted(replies=[both]), [act]), memory.session("t")
    agent.invoke({"messages": "go"}, thread())
    first = session.nodes()[0]
    edit(agent, session, first, "never mind")
    assert session.info().status == "idle"

    session.switch(first.id)

    assert session.info().status == "paused"
    assert next(memory.checkpointer.list(thread())) == memory.checkpointer.get_tuple(thread())
    assert [asked.value for asked in agent.invoke(None, thread())["__interrupt__"]] == ["sure?"]
    agent.invoke(Command(resume="paid"), thread())
    assert ran == ["look", "paid"]
    assert texts(session.transcript()) == ["go", "", "ok", "ok", "re: ok"]
    assert run("check", "--db", url).ok


@pytest.mark.parametrize("private", [False, True])
def test_a_switch_and_a_run_at_a_message_reach_a_subgraph_with_its_own_memory(memory, private):
    seen = []
    graph, session = with_subgraph(memory, seen, private), memory.session("t")
    for text in ("q1", "q2"):
        graph.invoke({"messages": text}, thread())
    _, answer, second, _ = session.nodes()
    with session.run(at=answer.id) as again:
        graph.invoke({"messages": "other"}, again.config)
    assert seen[-1] == ["q1", "re: q1", "other"]

    session.switch(second.id)
    graph.invoke({"messages": "q3"}, thread())
    assert seen[-1] == ["q1", "re: q1", "q2", "re: q2", "q3"]


async def test_with_no_checkpoint_left_a_switch_changes_the_messages(memory):
    graph, session = counting_graph(memory), memory.session("t")
    graph.invoke({"messages": "q1"}, thread())
    first = session.nodes()[0]
    edit(graph, session, first, "other")
    memory.prune_checkpoints()

    await session.aswitch(first.id)

    assert state_of(graph) == ["q1", "answer 1"]


def test_a_switch_from_outside_a_run_is_refused(open_memory):
    session = open_memory().session("t")
    (node,) = session.append("q")
    with open_memory().session("t").run():
        assert session.info().status == "running"
        with pytest.raises(SessionBusyError), ThreadPoolExecutor() as pool:
            pool.submit(session.switch, node.id).result()
