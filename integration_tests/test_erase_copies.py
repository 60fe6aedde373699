"""An erasure reaches the copies in a graph's state and in a title, and no equal text."""

import pytest
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from integration_tests.erasing import SECRET, assert_gone, erase_hits
from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.writing import one_database


@one_database
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_structured_response_goes_with_its_answer_and_the_next_one_stays(memory, url, durability):
    schema = {"title": "Out", "type": "object", "properties": {"text": {"type": "string"}}}
    model = Scripted(replies=[calling("Out", text=SECRET), calling("Out", text="kept")])
    agent = agent_of(memory, model, response_format=ToolStrategy(schema))
    for text in ("one", "two"):
        agent.invoke({"messages": text}, thread(), durability=durability)

    memory.session("t").erase([message.id for message in memory.session("t").transcript()[1:3]])

    assert_gone(url)
    assert agent.get_state(thread()).values["structured_response"] == {"text": "kept"}


@one_database
def test_a_send_loses_the_text_that_it_copied(memory, url):
    def fan_out(state):
        return [Send("work", {"topic": f"About {state['messages'][-1].text}", "style": "brief"})]

    graph = StateGraph(MessagesState).add_node("work", lambda _: None)
    graph = graph.add_conditional_edges(START, fan_out)
    graph.compile(memory.checkpointer, interrupt_before=["work"]).invoke(
        {"messages": SECRET}, thread()
    )

    erase_hits(memory.session("t"))

    assert_gone(url)
    assert "'style': 'brief'" in repr(memory.checkpointer.get_tuple(thread()))


@pytest.mark.parametrize("form", [str, lambda text: [{"role": "user", "content": text}]])
def test_an_equal_input_and_resume_value_of_another_turn_stay(memory, form):
    def ask(state):
        return {"messages": AIMessage(f"got {interrupt('sure?')[::-1]}")}

    graph = StateGraph(MessagesState).add_node(ask).add_edge(START, "ask")
    graph = graph.compile(checkpointer=memory.checkpointer)
    for _ in range(2):
        graph.invoke({"messages": form("yes please")}, thread())
        graph.invoke(Command(resume="yes please"), thread())
    first, *rest = memory.session("t").transcript()
    second_turn = list(memory.checkpointer.list(thread(), limit=3))

    memory.session("t").erase(first.id)

    for before, after in zip(second_turn, memory.checkpointer.list(thread()), strict=False):
        assert after.pending_writes == before.pending_writes
    assert memory.session("t").transcript()[1:] == rest
    assert "yes please" not in repr(list(memory.checkpointer.list(thread()))[-1])


def test_a_title_that_was_set_stays_and_an_automatic_one_goes(memory):
    session = memory.session("t")
    first, _ = session.append([SECRET, "ok"])
    session.fork("named").rename("ok, booking")

    session.erase(first.id)
    memory.session("named").erase([m.id for m in session.transcript()])

    assert {info.id: info.title for info in memory.sessions()}["named"] == "ok, booking"
    assert SECRET not in repr(memory.sessions())
