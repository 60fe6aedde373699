"""Export as JSON Lines, and reading it back."""

import json
from datetime import UTC, datetime
from typing import Literal

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph

from integration_tests.command import SETTINGS, run, trip
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from langchain_session_memory import SessionMemory


@pytest.fixture
def original(tmp_path):
    with SessionMemory(tmp_path / "original.db", **SETTINGS) as memory:
        yield memory


@pytest.fixture
def export(tmp_path):
    def write(*options):
        path = tmp_path / "export.jsonl"
        assert not run("export", "--db", tmp_path / "original.db", "-o", path, *options).ok
        return path

    return write


def everything(memory):
    session = memory.session("trip")
    return {
        "sessions": memory.sessions(),
        "transcripts": [session.transcript(), session.transcript("boat")],
        "histories": [session.history(), session.history("boat")],
        "branches": [(node.message, node.created_at) for node in session.branches("q5")],
        "summaries": [(s.message, s.message_count, s.created_at) for s in session.summaries()],
        "blocks": [session.read_block(block.label) for block in SETTINGS["blocks"]],
        "revisions": session.block_history("notes"),
        "hits": [hit.message for hit in session.search("night boat")],
    }


def test_a_session_reads_the_same_after_export_and_import(url, open_memory, original, export):
    trip(original).rename("Oslo to Rome")
    path = export()

    assert "13 messages into 1 session" in run("import", path, "--db", url).ok
    memory = open_memory(**SETTINGS)
    assert everything(memory) == everything(original)
    assert run("export", "--db", url).ok == path.read_text(encoding="utf-8")
    assert run("check", "--db", url).ok
    tools = {tool.name: tool for tool in memory.session("trip").tools()}
    assert "at ten" in tools["search_context"].invoke({"block": "kb", "query": "sleeper"})


def test_an_agent_goes_on_from_an_import_and_its_blocks_still_rewind(
    url, open_memory, original, export
):
    model = Scripted(replies=[calling("set_context", block="notes", content="Likes tea")])
    config = thread(user_id="ann")
    agent = agent_of(original, model)
    first = agent.invoke({"messages": "hello"}, config)["messages"]
    agent.invoke({"messages": "more"}, config)
    agent.update_state(config, {"messages": [RemoveMessage(m.id) for m in first[1:3]]})
    assert run("import", export(), "--db", url).ok

    memory = open_memory(**SETTINGS)
    after = agent_of(memory).invoke({"messages": "again"}, config)["messages"]
    session = memory.session("t")
    assert after[:-2] == original.session("t").history()
    assert len(after) == 6
    assert session.transcript()[:-2] == original.session("t").transcript()
    assert session.read_block("notes") == "Likes tea"
    session.checkout(first[0].id)
    assert session.read_block("notes") == ""


def test_odd_text_and_values_that_json_lacks_come_back(url, memory, original, export):
    artifact = {"bytes": b"\xff", "at": datetime(2020, 1, 1, tzinfo=UTC), 1: {2}}
    original.session("t").append(
        [
            HumanMessage("NUL \x00, \ud800, \x85 \u2028 \r\n and 部署"),
            AIMessage("", tool_calls=[{"id": "c", "name": "f", "args": {"x": 1}}]),
            ToolMessage([{"type": "text", "text": "ok"}], tool_call_id="c", artifact=artifact),
        ]
    )

    assert run("import", export(), "--db", url).ok
    assert memory.session("t").transcript() == original.session("t").transcript()
    assert memory.session("t").transcript()[-1].artifact == artifact


class Note(AIMessage):
    type: Literal["note"] = "note"
    stars: int


def test_a_subclass_comes_back_as_the_stock_message_with_its_fields(url, memory, original, export):
    original.session("t").append(Note("fine", stars=4))

    assert run("import", export(), "--db", url).ok
    (message,) = memory.session("t").transcript()
    assert (type(message), message.text, message.stars) == (AIMessage, "fine", 4)


def test_what_only_a_subgraph_said_is_exported_apart(url, memory, original, export):
    helper = create_agent(Scripted(replies=["private"]))

    def ask(state):
        helper.invoke({"messages": "aside"})
        return {"messages": [AIMessage("public")]}

    graph = StateGraph(MessagesState).add_node(ask).add_edge(START, "ask")
    graph.compile(checkpointer=original.checkpointer).invoke({"messages": "hello"}, thread())
    path = export()

    lines = path.read_text().splitlines()
    assert [json.loads(line)["type"] for line in lines if "private" in line] == ["hidden"]
    assert "2 messages" in run("import", path, "--db", url).ok
    assert memory.session("t").search("private") == []
    assert texts(memory.session("t").transcript()) == ["hello", "public"]
    assert run("check", "--db", url).ok


def test_importing_again_changes_nothing(url, open_memory, original, export):
    trip(original)
    path = export()
    assert run("import", path, "--db", url).ok
    memory = open_memory(**SETTINGS)
    memory.session("trip").append("and back?")
    memory.session("trip").write_block("profile", "Moved to Rome")
    before = everything(memory)

    assert "1 already up to date" in run("import", path, "--db", url).ok
    assert everything(memory) == before


def test_another_session_with_the_same_id_is_left_alone(url, memory, original, export):
    trip(original)
    memory.session("trip").append("mine")

    assert "'trip' has another history" in run("import", export(), "--db", url).err
    assert texts(memory.session("trip").transcript()) == ["mine"]


def test_one_users_export_holds_nothing_of_anyone_else(original, export):
    trip(original)
    original.session("bobs", "bob").append("hello")
    original.session("bobs", "bob").write_block("profile", "Lives in Kiel")

    text = export("--user", "bob").read_text()
    assert [json.loads(line)["type"] for line in text.splitlines()] == [
        *("session", "message", "head", "block")
    ]
    assert "Kiel" in text
    assert "Kiel" not in export("trip").read_text()


def test_a_file_saved_with_a_bom_and_crlf_reads_the_same(tmp_path, original, export):
    trip(original)
    path = export()
    text = path.read_text()
    path.write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")

    assert run("import", path, "--db", tmp_path / "new.db").ok
    assert run("export", "--db", tmp_path / "new.db").ok == text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"node": 3,', '"node": 3', "Line 4 of"),
        ('"node": 3,', '"node": 2,', "repeated or out of order"),
        ('"parent": 2,', '"parent": 7,', "node 7 is not among"),
        ('"parent": 2,', "", "message.parent: Field required"),
        ('"format": 3', '"format": 0', "session.format"),
        ('{"type": "ai"', '{"type": "robot"', "Line 3 of"),
        ('"first": 2', '"first": 3', "not the summary of these nodes"),
        ('"pinned": 0', '"pinned": 0.0', "not integers"),
        ('{"type": "session"', None, "is empty"),
        ('{"type": "head"', None, "cut short"),
    ],
)
def test_a_bad_line_is_named_and_its_session_is_not_stored(
    tmp_path, original, export, old, new, cause
):
    trip(original)
    path = export()
    text = path.read_text()
    path.write_text(text.partition(old)[0] if new is None else text.replace(old, new, 1))

    assert cause in run("import", path, "--db", tmp_path / "new.db").error
    assert not (tmp_path / "new.db").exists()


def test_a_file_in_another_encoding_is_refused(tmp_path):
    (tmp_path / "x.jsonl").write_text("{}", encoding="utf-16")

    assert "UTF-8" in run("import", tmp_path / "x.jsonl", "--db", tmp_path / "new.db").error


def test_an_erased_message_stays_erased_when_it_is_sent_to_the_imported_session(
    url, memory, original, export
):
    said = [{"role": "user", "content": "My code is 4815162342.", "id": "code"}]
    agent_of(original).invoke({"messages": said}, thread(user_id="ann"))
    original.session("t").erase(containing="4815162342")
    assert run("import", export(), "--db", url).ok

    agent_of(memory).invoke({"messages": [*said, "Still there?"]}, thread())

    assert texts(memory.session("t").transcript())[:3] == ["[erased]", "[erased]", "Still there?"]
    assert "4815162342" not in run("export", "--db", url).ok
    assert run("check", "--db", url).ok
