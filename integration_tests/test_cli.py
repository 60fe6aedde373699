"""The commands that read and maintain a database."""

import io
import subprocess
import sys
from contextlib import redirect_stdout
from importlib.metadata import entry_points

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from integration_tests.command import SETTINGS, run, sql, trip
from integration_tests.scripted import agent_of, texts, thread
from langchain_session_memory import SessionMemory
from langchain_session_memory.cli.main import main

HOSTILE = "[bold]x[/nope] <b>y</b> \x1b[2J\x1b]0;title\x07 \x9b31m a\rb \x00 \ud800 findme"
READING = ["list", "show t", "tree t", "search x", "blocks", "stats", "export", "check", "reindex"]
KEY = "k" * 32


@pytest.fixture
def session(open_memory):
    return trip(open_memory(**SETTINGS))


def test_list_pages_through_sessions_newest_first(url, memory):
    for name, user in [("a", "ann"), ("b", "bob"), ("c", "ann")]:
        memory.session(name, user).append(f"hello from {name}")

    first = run("list", "--db", url, "--limit", 2)
    assert [line.split()[:3] for line in first.ok.splitlines()[1:]] == [
        ["c", "ann", "1"],
        ["b", "bob", "1"],
    ]
    assert "--before 'b'" in first.err
    (last,) = run("--db", url, "list", "--before", "b", "--json").json
    assert (last["id"], last["title"]) == ("a", "hello from a")
    anns = run("list", "--user", "ann", "--json", SESSION_MEMORY_DB=url).json
    assert [info["id"] for info in anns] == ["c", "a"]


def test_show_gives_the_transcript_the_history_or_another_branch(url, session):
    def shown(*options):
        found = run("show", "trip", "--db", url, "--json", *options).json
        return [item["message"]["data"]["content"] for item in found]

    assert shown() == texts(session.transcript())
    assert shown("--history") == texts(session.history()) != shown()
    assert shown("--leaf", "boat", "-n", 2) == texts(session.transcript("boat", 2))
    assert "\n  take the night train\n" in run("show", "trip", "--db", url).ok


def test_tree_folds_runs_and_marks_the_head_and_the_summary(url, session):
    lines = run("tree", "trip", "--db", url).ok.splitlines()

    assert [line.split(" about")[0] for line in lines] == [
        "● node:1:1 human: question 0",
        "● node:1:2 [summary 1 starts] ai: answer 0",
        "┊ 7 messages",
        "● node:1:10 [summary 1 ends: 9 messages] ai: answer 4",
        "● node:1:11 human: question 5",
        "├─● node:1:12 [head] ai: take the night train",
        "● node:1:13 ai: go by boat",
    ]
    assert len(run("tree", "trip", "--db", url, "--all").ok.splitlines()) == 13
    parents = [node["parent_id"] for node in run("tree", "trip", "--db", url, "--json").json]
    assert parents.count("node:1:11") == 2


def test_tree_stays_narrow_when_every_answer_was_regenerated(tmp_path):
    with SessionMemory(tmp_path / "m.db") as memory:
        session = memory.session("t")
        for _ in range(20):
            question, _ = session.append(["question", AIMessage("first")])
            session.append(AIMessage("second"), parent=question.id)

    lines = run("tree", "t", "--db", tmp_path / "m.db").ok.splitlines()
    assert len(lines) == 60
    assert max(line.index("●") for line in lines) == 2


def test_search_says_where_each_hit_is(url, session, memory):
    memory.session("other", "bob").append("a boat to Kiel")

    hits = run("search", "boats", "--db", url, "--json").json
    assert {(h["session_id"], h["on_branch"]) for h in hits} == {("trip", False), ("other", True)}
    assert "Kiel" not in run("search", "boat", "--db", url, "--session", "trip").ok
    assert "go by" not in run("search", "boat", "--db", url, "--user", "bob").ok


def test_blocks_are_shown_for_a_session_or_as_shared(url, session):
    seen = run("blocks", "trip", "--db", url, "--json").json

    assert {block["label"]: block["text"] or block["entries"] for block in seen} == {
        "notes": "Window seat",
        "profile": "Lives in Oslo",
        "kb": {"sleepers": "Sleepers leave at ten"},
        "skills": {"booking": "Ask for dates"},
    }
    shared = run("blocks", "--db", url).ok
    assert "profile (user ann)\n  Lives in Oslo" in shared
    assert "Window seat" not in shared


def test_stats_counts_rows_and_bytes(url, session):
    figures = run("stats", "--db", url, "--json").json

    assert (figures["sessions"], figures["nodes"], figures["summaries"]) == (1, 13, 1)
    assert figures["bytes"] > 50_000
    assert ["nodes", "13"] in map(str.split, run("stats", "--db", url).ok.splitlines())


@pytest.mark.parametrize("command", ["list", "show t", "tree t", "search findme", "blocks t"])
def test_markup_and_escapes_are_printed_as_text(tmp_path, command):
    with SessionMemory(tmp_path / "m.db", **SETTINGS) as memory:
        memory.session("t").append(HumanMessage(HOSTILE, name="\x1b[31m"))
        memory.session("t").write_block("notes", HOSTILE)

    plain = run(*command.split(), "--db", tmp_path / "m.db").ok
    as_json = run(*command.split(), "--db", tmp_path / "m.db", "--json")
    assert "[bold]x[/nope] <b>y</b> \\x1b[2J" in plain
    assert as_json.json
    assert not set(plain + as_json.ok) & set("\x1b\x07\x9b\r\x00")


@pytest.mark.parametrize("command", [*READING, "prune --keep 1 --yes"])
def test_a_missing_file_is_not_created(tmp_path, command):
    assert "There is no file" in run(*command.split(), "--db", tmp_path / "typo.db").error
    assert not list(tmp_path.iterdir())


@pytest.mark.unmigrated
def test_a_database_without_our_tables_is_not_given_them(url):
    sql(url, "CREATE TABLE theirs (id INTEGER)")

    for command in READING:
        assert "none of this package's tables" in run(*command.split(), "--db", url).error
    assert "CREATE TABLE sm_sessions" in run("migrate", "--sql", "--db", url).ok


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("show nobody", "There is no session 'nobody'"),
        ("show t --leaf nothing", "no message or node 'nothing'"),
        ("list --limit many", "--limit"),
        ("prune", "either --keep N or --idle"),
        ("prune --idle 3m", "as in 90d"),
        ("export --format html", "one session"),
        ("export -o {folder}/missing/out.jsonl", "No such file"),
        ("export -o {folder}/m.db", "is a database"),
    ],
)
def test_a_mistake_gives_one_line(tmp_path, arguments, cause):
    with SessionMemory(tmp_path / "m.db") as memory:
        memory.session("t").append("hello")

    given = [part.format(folder=tmp_path) for part in arguments.split()]
    assert cause in run(*given, "--db", tmp_path / "m.db").error


def test_passwords_are_never_printed(postgres, tmp_path):
    secret = postgres.url.replace("postgres@", "postgres:s3cret@") + "_missing"
    db = tmp_path / "m.db"

    for arguments in (["list", "--db", secret], ["import", secret, "--db", db], [secret]):
        line = run(*arguments).error
        assert "_missing" in line
        assert "s3cret" not in line


def test_pruning_checkpoints_asks_first_and_keeps_the_messages(url, memory):
    agent = agent_of(memory)
    for text in ("one", "two"):
        agent.invoke({"messages": text}, thread())

    def left():
        return len(list(agent.get_state_history(thread())))

    prune = ("prune", "--db", url, "--keep", 2)
    assert run(*prune, "--dry-run").ok == "Would delete 4 checkpoints.\n"
    assert "--yes" in run(*prune, answer="n\n").error
    assert "--yes" in run(*prune).error
    assert left() == 6
    assert "Deleted 4 checkpoints." in run(*prune, answer="y\n").ok
    assert left() == 2
    assert len(memory.session("t").transcript()) == 4


def test_pruning_idle_sessions_spares_the_active_ones(url, memory):
    for name in ("old", "new"):
        memory.session(name).append("hello")
    sql(url, "UPDATE sm_sessions SET updated_at = updated_at - 864000000000 WHERE id = 'old'")

    assert run("prune", "--db", url, "--idle", "11d").ok == "Nothing to delete.\n"
    assert run("prune", "--db", url, "--idle", "9d", "--dry-run").ok.startswith("old\n")
    assert len(memory.sessions()) == 2
    assert "Deleted 1 session " in run("prune", "--db", url, "--idle", "9d", "--yes").ok
    assert [info.id for info in memory.sessions()] == ["new"]


def test_reindex_restores_a_dropped_index(url, session):
    sql(url, "DROP TABLE sm_message_index")

    assert "reindex" in run("search", "boat", "--db", url).error
    assert run("reindex", "--db", url).ok == "Indexed 1 session.\n"
    assert "go by boat" in run("search", "boat", "--db", url).ok


@pytest.mark.unmigrated
def test_migrate_creates_the_tables(url):
    assert "version 3" in run("migrate", "--db", url).ok
    assert run("list", "--db", url, "--json").json == []
    assert run("migrate", "--sql", "--db", url).ok == "-- The schema is up to date.\n"


def test_the_printed_sql_makes_a_working_schema(postgres_url):
    import psycopg

    where = ("--db", postgres_url, "--schema", "Tenant-B 100%")
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(run("migrate", "--sql", *where).ok)

    assert run("stats", *where, "--json").json["sessions"] == 0
    with SessionMemory(postgres_url, schema=where[-1]) as memory:
        memory.session("t").append("hello")
    assert run("check", *where).ok == "No problem found.\n"


def test_an_encrypted_database_needs_its_key(url, open_memory):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode())
    open_memory(serde=serde).session("t").append("a secret")

    assert "Set LANGGRAPH_AES_KEY" in run("show", "t", "--db", url).error
    assert "another key" in run("list", "--db", url, LANGGRAPH_AES_KEY="x" * 32).error
    assert "16, 24, or 32" in run("list", "--db", url, LANGGRAPH_AES_KEY="short").error
    assert "a secret" in run("show", "t", "--db", url, LANGGRAPH_AES_KEY=KEY).ok
    assert run("check", "--db", url, LANGGRAPH_AES_KEY=KEY).ok == "No problem found.\n"


def test_a_key_is_not_used_on_a_clear_database(url, session):
    assert "not encrypted" in run("reindex", "--db", url, LANGGRAPH_AES_KEY=KEY).error


def test_a_terminal_that_lacks_a_character_gets_an_escape(tmp_path):
    with SessionMemory(tmp_path / "m.db") as memory:
        memory.session("t").append("部署")

    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as out:
        assert main(["tree", "t", "--db", str(tmp_path / "m.db")]) == 0
    assert rb"\u90e8\u7f72" in out.buffer.getvalue()


def test_the_console_script_names_the_missing_extra():
    (script,) = entry_points(group="console_scripts", name="session-memory")
    assert script.load() is main
    code = (
        f"import sys; sys.modules['typer'] = None; from {script.module} import main; exit(main())"
    )

    result = subprocess.run([sys.executable, "-c", code, "list"], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "langchain-session-memory[cli]" in line
