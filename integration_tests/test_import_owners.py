"""Who owns what an import brings."""

import json

import pytest
from langchain_core.messages import HumanMessage, message_to_dict
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from integration_tests.command import run, sql
from integration_tests.scripted import texts, thread
from integration_tests.test_import_checkpoints import chat, say
from langchain_session_memory import InvalidInputError, OwnershipError, SessionMemory
from langchain_session_memory.transfer.owners_file import read_owners


def owners_in(memory):
    return {info.id: info.user_id for info in memory.sessions()}


@pytest.fixture(params=["saver", "history", "export"])
def source(request, tmp_path):
    """The sessions a, b and c, with no owner."""
    path = tmp_path / "source"
    if request.param == "saver":
        with SqliteSaver.from_conn_string(str(path)) as saver:
            for name in "abc":
                say(saver, "ferry", thread_id=name)
    elif request.param == "history":
        sql(path, "CREATE TABLE chat (id INTEGER PRIMARY KEY, session_id TEXT, message TEXT)")
        text = json.dumps(message_to_dict(HumanMessage("ferry")))
        for name in "abc":
            sql(path, "INSERT INTO chat VALUES (NULL, :name, :text)", name=name, text=text)
    else:
        with SessionMemory(tmp_path / "old.db") as old:
            for name in "abc":
                old.session(name).append("ferry")
        assert run("export", "--db", tmp_path / "old.db", "-o", path).status == 0
    return path


def test_the_command_counts_sessions_with_no_owner_and_a_second_run_gives_them_one(
    source, url, open_memory, tmp_path
):
    assert "3 sessions, such as 'a', have no owner" in run("import", source, "--db", url).ok
    memory = open_memory(require_user=True)
    with pytest.raises(OwnershipError):
        memory.session("a", "ann").transcript()

    (tmp_path / "owners.csv").write_text("a,ann\nb,bob\n")
    result = run("import", source, "--db", url, "--owners", tmp_path / "owners.csv")

    assert "into 2 sessions; 1 already" in result.ok
    assert "1 session, 'c', has no owner" in result.ok
    assert owners_in(memory) == {"a": "ann", "b": "bob", "c": None}
    assert memory.session("a", "ann").transcript()[0].text == "ferry"
    assert {hit.session_id for hit in memory.user("bob").search("ferry")} == {"b"}


def test_a_session_that_only_shares_its_id_with_the_source_gets_no_owner(source, tmp_path):
    (tmp_path / "owners.csv").write_text("a,ann\nb,bob\nc,cy\n")
    with SessionMemory(tmp_path / "new.db") as memory:
        memory.session("a").append("Someone else's")
        result = run(
            "import", source, "--db", tmp_path / "new.db", "--owners", tmp_path / "owners.csv"
        )

        assert "owner" not in result.ok
        assert owners_in(memory) == {"a": None, "b": "bob", "c": "cy"}


async def test_a_function_gives_owners_and_takes_no_thread_from_its_user(open_memory):
    saver, memory = InMemorySaver(), open_memory(require_user=True)
    for name in ("7/trip", "unknown"):
        say(saver, "one", thread_id=name)
    say(saver, "one", thread_id="named", user_id="ann")

    with pytest.warns(UserWarning) as warned:
        await memory.aimport_checkpoints(saver, owner={"7/trip": 7, "named": "bob"}.get)

    assert [str(warning.message).partition(" owner")[0] for warning in warned] == [
        "1 session, 'unknown', has no",
        "1 session, 'named', has another",
    ]
    assert owners_in(memory) == {"7/trip": "7", "named": "ann", "unknown": None}
    state = chat(memory.checkpointer).get_state(thread("7/trip", user_id=7))
    assert texts(state.values["messages"]) == ["one", "re: one"]


@pytest.mark.parametrize("owner", ["ann", {"t": "ann"}, lambda _: ["ann"]])
def test_a_wrong_owner_imports_nothing(tmp_path, owner):
    say(saver := InMemorySaver(), "one")
    with SessionMemory(tmp_path / "new.db") as memory:
        with pytest.raises(InvalidInputError, match="user"):
            memory.import_checkpoints(saver, owner=owner)
        assert memory.sessions() == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "007,Åse\nT2,bob",
        "thread_id,user_id\r\n007,Åse\r\n\r\n,\r\nT2,bob\r\n",
        "Thread ID;User ID\r007;Åse\rT2;bob\r007;Åse\r",
        "USER_ID\tTitle\tSESSION_ID\nÅse\tOne, two\t007\nbob\t\tT2\n",
        'Owners, in May\n\n"thread", "owner"\n 007, "Åse"\n"T2",bob \n',
        "007|Åse||\nT2|bob||\nt3|||\nt4|NULL||\nt5|#N/A||\n",
    ],
)
def test_an_owners_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (path := tmp_path / "owners.csv").write_bytes(text.encode(encoding))

    assert read_owners(path) == {"007": {"user_id": "Åse"}, "T2": {"user_id": "bob"}}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a,ann\nb\n", "Line 2 of"),
        (b"1,a,ann\n", "head them thread_id and user_id"),
        (b"a,ann\n\na,bob\n", "gives thread 'a' a second user"),
        (b"a,1.23457E+15\n", "saved as a number"),
        (b"a,42.0\n", "saved as a number"),
        (b",ann\n", "thread id on line 1"),
        (b'a,"ann\nb,bob\n', "Save it as CSV"),
        ("a,Åse\n".encode("cp1252"), "UTF-8"),
        (b"thread_id,user_id\n", "names no owner"),
    ],
)
def test_an_owners_file_in_doubt_is_refused_before_anything_is_imported(tmp_path, data, cause):
    (path := tmp_path / "owners.csv").write_bytes(data)

    assert cause in run("import", "any", "--db", tmp_path / "new.db", "--owners", path).error
    assert not (tmp_path / "new.db").exists()
