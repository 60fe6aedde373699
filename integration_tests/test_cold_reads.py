"""A process that has not seen a session reads what the serde would give, and parses little."""

import gc

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph

from integration_tests.scripted import calling, thread
from integration_tests.writing import one_database
from langchain_session_memory.tree import bodies, private_copy

pytestmark = one_database


def graph_of(memory):
    builder = StateGraph(MessagesState).add_node("idle", lambda _: None).add_edge(START, "idle")
    return builder.compile(checkpointer=memory.checkpointer)


def saved_and_read(open_memory, messages, **settings):
    graph_of(open_memory()).invoke({"messages": messages}, thread())
    return graph_of(open_memory(**settings)).get_state(thread()).values["messages"]


def edited(message, **fields):
    vars(message).update(fields)
    return message


RAW_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize(
    "message",
    [
        calling("look", n=1.0),
        ToolMessage("r", tool_call_id="c", artifact={"set": {1}, 2: b"x"}),
        HumanMessage([{"type": "text", "text": "hi"}], rating=5),
        edited(AIMessage("parsed again"), additional_kwargs={"tool_calls": [RAW_CALL]}),
        edited(ToolMessage("coerced", tool_call_id="c"), tool_call_id=7),
    ],
    ids=["usual", "objects", "extra field", "raw call", "number as id"],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_message_reads_back_as_the_serde_gives_it(open_memory, message):
    (read,) = saved_and_read(open_memory, [message])

    serde = JsonPlusSerializer()
    expected = serde.loads_typed(serde.dumps_typed(message))
    assert (type(read), repr(vars(read))) == (type(expected), repr(vars(expected)))
    assert (read.model_extra, read.model_fields_set) == (
        expected.model_extra,
        expected.model_fields_set,
    )


@pytest.fixture
def validated(monkeypatch):
    """The ids of the answers that are validated."""
    ids, original = [], AIMessage.__init__

    def validate(self, *arguments, **fields):
        ids.append(fields.get("id"))
        original(self, *arguments, **fields)

    monkeypatch.setattr(AIMessage, "__init__", validate)
    return ids


class Own(JsonPlusSerializer):
    pass


@pytest.mark.parametrize("reader", ["usual", "another serde", "other fields"])
def test_a_row_is_parsed_only_if_that_could_change_it(open_memory, validated, monkeypatch, reader):
    graph_of(open_memory()).invoke({"messages": [AIMessage("Hi", id="a")]}, thread())
    if reader == "other fields":  # As after an upgrade of LangChain.
        name = AIMessage.__module__, "AIMessage"
        monkeypatch.setitem(bodies._STOCK, name, (AIMessage, ["content", "new"], set()))
    memory = open_memory(serde=Own() if reader == "another serde" else None)
    validated.clear()

    assert memory.session("t").transcript()[0].text == "Hi"
    assert validated == ([] if reader == "usual" else ["a"])


@pytest.mark.parametrize("was_on", [True, False])
def test_the_collector_is_paused_for_a_copy_and_then_as_it_was(open_memory, monkeypatch, was_on):
    graph = graph_of(open_memory())
    graph.invoke({"messages": "Hi"}, thread())
    during = []

    def failing(_):
        during.append(gc.isenabled())
        raise MemoryError

    monkeypatch.setattr(private_copy.PrivateCopy, "copy", failing)
    (gc.enable if was_on else gc.disable)()
    try:
        with pytest.raises(MemoryError):
            graph.get_state(thread())
        assert (during, gc.isenabled()) == ([False], was_on)
    finally:
        gc.enable()
