"""A run under way fails when its session is deleted or cleared, and brings nothing back."""

import gc
import uuid

import pytest
from langchain.agents import create_agent
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from langchain_session_memory import Block, Compaction, NotFoundError, SessionMemory
from langchain_session_memory.runs import context

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

HI = {"messages": "Hi"}
DESTROY = {
    "clear": lambda memory, name: memory.session(name).clear(),
    "delete": lambda memory, name: memory.session(name).delete(),
    "delete_user": lambda memory, name: memory.delete_user("ann"),
}


@pytest.fixture
def open_lite(tmp_path):
    opened = []

    def open_memory(**options):
        opened.append(SessionMemory(tmp_path / "memory.db", **options))
        return opened[-1]

    yield open_memory
    for memory in opened:
        memory.close()


def destroying(memory, reply="Hello", how="delete", name="t"):
    """A model that destroys the session in its first call."""

    def answer(_):
        if len(model.requests) == 1:
            DESTROY[how](memory, name)
            return reply
        return "Done"

    return (model := Scripted(otherwise=answer))


def refused():
    return pytest.raises(NotFoundError, match="deleted or cleared during this run")


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("how", DESTROY)
def test_neither_a_first_nor_a_later_turn_comes_back(open_memory, how, durability):
    memory, other, config = open_memory(), open_memory(), thread(user_id="ann")
    for _ in ("first", "later"):
        with refused():
            agent = agent_of(memory, destroying(other, how=how), middleware=[])
            agent.invoke(HI, config, durability=durability)
        assert list(memory.checkpointer.list(None)) == []
        assert [info.message_count for info in memory.sessions()] == [0] * (how == "clear")

        agent.invoke({"messages": "Anew"}, config)
        assert texts(memory.session("t").transcript()) == ["Anew", "Done"]


async def test_a_subgraph_that_starts_after_the_deletion_stores_nothing(open_lite):
    memory, name = open_lite(), uuid.uuid4()
    inner = create_agent(Scripted(), middleware=[memory.middleware()])

    async def delete_then_delegate(state):
        await memory.session(name).adelete()
        return await inner.ainvoke(state)

    graph = StateGraph(MessagesState).add_node("n", delete_then_delegate).add_edge(START, "n")
    with refused():
        await graph.compile(memory.checkpointer).ainvoke(HI, thread(name))
    assert memory.sessions() == []


def test_a_run_does_not_write_into_a_new_session_of_the_same_name(open_lite):
    memory = open_lite()

    def replace_session(_):
        memory.session("t").delete()
        agent_of(memory).invoke({"messages": "Anew"}, thread())
        return "Late"

    with refused():
        agent_of(memory, Scripted(otherwise=replace_session)).invoke(HI, thread())
    assert texts(memory.session("t").transcript()) == ["Anew", "re: Anew"]


@pytest.mark.parametrize("saver", ["ours", InMemorySaver(), None])
@pytest.mark.parametrize("scope", ["session", "user"])
def test_a_tool_writes_no_block_of_a_deleted_user(open_lite, scope, saver):
    memory = open_lite(blocks=[Block("facts", scope=scope)])
    model = destroying(memory, calling("set_context", block="facts", content="Tea"), "delete_user")
    agent = agent_of(memory, model).builder.compile(
        memory.checkpointer if saver == "ours" else saver
    )
    with refused():
        agent.invoke(HI, thread(user_id="ann"))

    assert (memory.sessions(), memory.session("t", "ann").read_block("facts")) == ([], "")


def test_a_prompt_that_was_being_rendered_is_not_stored(open_lite):
    memory = open_lite(blocks=[Block("about", provider=lambda session: session.delete())])
    with refused():
        agent_of(memory).invoke(HI, thread(), durability="exit")
    assert memory.sessions() == []


def test_a_summary_that_was_being_written_is_not_stored(open_lite):
    plain = open_lite()
    plain.session("t").append([(("human", "ai")[n % 2], "word " * 100) for n in range(20)])
    memory = open_lite(compaction=Compaction(destroying(plain, how="clear"), after_tokens=1500))
    with refused():
        agent_of(memory).invoke(HI, thread())
    assert (plain.session("t").summaries(), plain.session("t").transcript()) == ([], [])


@pytest.mark.parametrize("earlier", [[], ["Code 48151"]])
def test_a_chain_does_not_append_to_a_deleted_session(open_lite, caplog, earlier):
    memory, config = open_lite(), {"configurable": {"session_id": "t"}}
    history = memory.chat_history("t")
    history.add_messages(earlier)
    chain = RunnableWithMessageHistory(memory.prompt() | destroying(memory), lambda _: history)
    chain.invoke("Hi", config)
    # The chain appends in a listener, whose errors LangChain only logs.
    assert memory.sessions() == [] and "deleted or cleared" in caplog.text

    chain.invoke("Anew", config)
    assert texts(history.messages) == ["Anew", "Done"]


def test_nothing_of_a_run_is_remembered_after_it(open_lite):
    gc.collect()
    before = len(context._states)
    agent_of(open_lite()).invoke(HI, thread())
    gc.collect()
    assert len(context._states) <= before
