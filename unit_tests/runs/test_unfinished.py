"""How the conversation of a run that was cut short is brought to an end."""

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_session_memory.runs.unfinished import ending

QUESTION = HumanMessage("Hi", id="q")
ASKING = AIMessage("", id="a", tool_calls=[{"name": "f", "args": {}, "id": id} for id in "xy"])


def result(call_id, id):
    return ToolMessage("Done", tool_call_id=call_id, id=id)


def outline(messages):
    return [(m.tool_call_id, m.status) if m.type == "tool" else m.text for m in messages]


def test_each_open_call_gets_one_result_before_the_next_message():
    finished = [ASKING, result("y", "of the node"), result("y", "from the tool"), result("z", "z")]
    ended = ending([QUESTION], finished, [AIMessage("So", id="d")])
    assert outline(ended) == ["", ("y", "success"), ("x", "error"), "So"]


def test_what_the_graph_has_saved_is_not_added_again():
    saved = [QUESTION, ASKING, result("x", "1"), result("y", "2"), AIMessage("So be it", id="d")]
    assert list(ending(saved, [ASKING, result("x", "3")], [AIMessage("So", id="d")])) == []


def test_calls_that_an_earlier_turn_left_open_stay_as_they_are():
    assert list(ending([ASKING, QUESTION], [], [])) == []
