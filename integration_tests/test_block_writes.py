"""The rules of a write, wherever the text is kept."""

from concurrent.futures import ProcessPoolExecutor

import pytest
from langchain.agents.middleware import ToolRetryMiddleware, wrap_tool_call
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy, interrupt
from sqlalchemy import MetaData, create_engine

from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.test_processes import processes
from integration_tests.writing import File, named, noting, one_database, results, turn, words
from langchain_session_memory import (
    Block,
    DatabaseSearch,
    DatabaseSkills,
    InvalidInputError,
    NotFoundError,
    OwnershipError,
    RefusedError,
    SearchUnavailableError,
    SessionMemory,
)

ALICE = thread(user_id="alice")


@pytest.fixture(params=["session", "user", "provider"])
def kept(request, tmp_path):
    if request.param == "provider":
        return {"provider": File(tmp_path / "notes.txt")}
    return {"scope": request.param}


@pytest.fixture
def notes(open_memory, kept):
    def opened(max_tokens=None):
        block = Block("notes", max_tokens=max_tokens, **kept)
        memory = open_memory(blocks=[block], token_counter=words)
        return memory, memory.session("t", "alice")

    return opened


def test_replace_append_and_edit_are_kept_with_their_history(notes):
    memory, session = notes()
    session.write_block("notes", "tea")
    turn(memory, noting("jam"), config=ALICE)
    session.write_block("notes", "coffee", action="edit", old="tea")

    _, session = notes()
    assert session.read_block("notes") == "coffee\njam"
    assert [(r.action, r.content, r.message_id) for r in session.block_history("notes")] == [
        ("replace", "tea", None),
        ("append", "tea\njam", session.transcript()[1].id),
        ("edit", "coffee\njam", None),
    ]


@one_database
@pytest.mark.parametrize(
    ("write", "why"),
    [
        ({"content": "a b", "action": "append"}, "1 over its limit of 4"),
        ({"content": "x", "action": "edit", "old": "tea"}, "matches 2 times"),
    ],
)
def test_a_refusal_gives_the_cause_and_the_current_text(notes, write, why):
    memory, session = notes(4)
    session.write_block("notes", "tea jam tea")
    with pytest.raises(RefusedError, match=why):
        session.write_block("notes", **write)
    (result,) = results(turn(memory, calling("set_context", block="notes", **write), config=ALICE))

    assert result.status == "error"
    assert why in result.text and result.text.endswith("tea jam tea")
    assert session.read_block("notes") == "tea jam tea"


@pytest.mark.parametrize("mode", ["sync", "async"])
async def test_parallel_appends_all_land_until_the_budget_is_full(notes, mode):
    memory, session = notes(10)
    model = Scripted(replies=[noting(*(f"n{i}" for i in range(12)))])
    agent = agent_of(memory, model)
    if mode == "sync":
        agent.invoke({"messages": "hi"}, ALICE)
    else:
        await agent.ainvoke({"messages": "hi"}, ALICE)

    saved = [f"n{i}" for i, result in enumerate(results(model)) if result.status == "success"]
    assert len(saved) == 10
    assert sorted((await session.aread_block("notes")).split()) == sorted(saved)


def append_many(url, kept, writer):
    with SessionMemory(url, blocks=[Block("notes", **kept)]) as memory:
        for i in range(15):
            memory.session("t", "alice").write_block("notes", f"{writer}{i}", "append")


def test_appends_from_several_processes_all_land(url, kept, notes):
    with ProcessPoolExecutor(3, processes) as pool:
        list(pool.map(append_many, [url] * 3, [kept] * 3, "abc"))
    assert len(set(notes()[1].read_block("notes").split())) == 45


def test_an_append_that_middleware_retries_counts_once(notes):
    memory, session = notes()
    failures = [OSError("lost the answer")]

    @wrap_tool_call
    def flaky(request, handler):
        result = handler(request)
        if failures:
            raise failures.pop()
        return result

    middleware = [ToolRetryMiddleware(initial_delay=0), flaky, memory.middleware()]
    model = Scripted(replies=[noting("tea")])
    agent_of(memory, model, middleware=middleware).invoke({"messages": "hi"}, ALICE)
    assert not failures and results(model)[0].status == "success"
    assert session.read_block("notes") == "tea"


@one_database
@pytest.mark.parametrize("way", ["ToolNode", "call", "arguments"])
def test_a_node_that_is_retried_and_resumed_appends_once(notes, way):
    memory, session = notes()
    failures = [ConnectionError()]

    def node(state):
        (call,) = state["messages"][-1].tool_calls
        if way == "ToolNode":
            ToolNode(memory.tools()).invoke(state)
        else:
            named(memory)["set_context"].invoke(call if way == "call" else call["args"])
        if failures:
            raise failures.pop()
        interrupt("go on?")

    builder = StateGraph(MessagesState).add_edge(START, "node")
    builder.add_node(node, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph = builder.compile(memory.checkpointer)
    graph.invoke({"messages": ["hi", noting("tea")]}, ALICE)
    graph.invoke(Command(resume="yes"), ALICE)
    assert not failures and session.read_block("notes") == "tea"


@one_database
def test_a_later_message_that_repeats_a_call_and_its_id_writes_again(notes):
    memory, session = notes()
    call, edit = (
        noting("tea"),
        calling("set_context", block="notes", content="rum", action="edit", old="tea"),
    )
    turn(memory, call, edit, call, config=ALICE)
    assert session.read_block("notes") == "rum\ntea"


@one_database
def test_a_model_that_appends_a_line_again_is_told_that_it_is_there(notes):
    memory, session = notes()
    lines = ["I like tea", "I like tea", "- i  like tea.", "I like TEA", "I like", "-5", "5"]
    lines.append("5\nI like")
    model = turn(memory, *map(noting, lines), config=ALICE)

    answers = [message.text.split()[0] for message in model.requests[-1] if message.type == "tool"]
    assert answers == ["Saved", "Already", "Already", *["Saved"] * 5]
    assert session.read_block("notes") == "\n".join([lines[0], *lines[3:]])
    session.write_block("notes", "I like", "append")
    assert session.read_block("notes").endswith("\nI like\nI like")


def test_a_write_that_expects_another_text_is_refused(notes):
    _, session = notes()
    session.write_block("notes", "tea", expected="")
    with pytest.raises(RefusedError, match=r"has changed.*\ntea"):
        session.write_block("notes", "rum", expected="te")
    assert session.read_block("notes") == "tea"
    session.write_block("notes", "rum", expected="tea")
    assert session.read_block("notes") == "rum"


@pytest.mark.parametrize("text", ["a\x00b", "a\ud800b"])
def test_nul_and_a_lone_surrogate_are_saved(open_memory, text):
    blocks = [Block("notes", max_tokens=9), Block("kb", provider=DatabaseSearch())]
    session = open_memory(blocks=blocks).session("t")
    session.write_block("kb", f"kettle {text}", key="k")
    assert "Saved" in named(session)["set_context"].invoke({"block": "notes", "content": text})
    assert session.read_block("notes")[::2] == "ab"
    assert "kettle" in named(session)["search_context"].invoke({"block": "kb", "query": "kettle"})
    assert session.freeze_system_prompt().encode()


SCOPED = [Block(scope, scope=scope, writable=True) for scope in ("session", "user", "global")]


def read_all(session):
    return [session.read_block(block.label) for block in SCOPED]


def test_the_scope_says_who_shares_a_block_and_what_deletion_takes(open_memory):
    memory = open_memory(blocks=SCOPED)
    turn(memory, *(noting("x", block=block.label) for block in SCOPED), config=ALICE)
    memory.session("b", "bob").write_block("user", "bob's")
    assert read_all(memory.session("t")) == ["x", "x", "x"]
    assert read_all(memory.session("other", "alice")) == ["", "x", "x"]

    memory.session("t").delete()
    assert read_all(memory.session("t", "alice")) == ["", "x", "x"]
    memory.delete_user("alice")
    assert read_all(memory.session("t", "alice")) == ["", "", "x"]
    assert memory.session("t", "alice").block_history("user") == []
    assert read_all(memory.session("b", "bob")) == ["", "bob's", "x"]


@one_database
def test_another_user_is_refused_and_a_run_with_none_acts_as_the_owner(open_memory):
    memory = open_memory(blocks=SCOPED)
    turn(memory, config=ALICE)
    turn(memory, noting("tea", block="user"))
    bob, write = memory.session("t", "bob"), {"block": "global", "content": "x"}
    for attempt in (
        lambda: bob.read_block("session"),
        lambda: bob.write_block("user", "x"),
        bob.freeze_system_prompt,
        lambda: named(memory)["set_context"].invoke(write, thread(user_id="bob")),
        lambda: turn(memory, config=thread(user_id="bob")),
    ):
        with pytest.raises(OwnershipError):
            attempt()
    assert read_all(memory.session("other", "alice")) == ["", "tea", ""]


@one_database
def test_a_write_to_a_shared_block_makes_a_session_only_for_a_user(open_memory):
    memory = open_memory(blocks=SCOPED)
    memory.session("setup").write_block("global", "x")
    memory.session("t", "alice").write_block("user", "x")
    assert [(info.id, info.user_id) for info in memory.sessions()] == [("t", "alice")]


@one_database
def test_a_user_block_needs_a_user_which_the_runtime_context_can_give(open_memory):
    memory = open_memory(blocks=SCOPED)
    for attempt in (lambda: turn(memory), lambda: memory.session("t").write_block("user", "x")):
        with pytest.raises(InvalidInputError, match="user_id"):
            attempt()
    turn(memory, noting("tea", block="user"), context={"user_id": "alice"})
    assert memory.session("other", "alice").read_block("user") == "tea"
    with pytest.raises(NotFoundError, match="'session', 'user', 'global'"):
        memory.session("t").read_block("nothing")


def test_an_encrypting_serde_hides_blocks_entries_and_the_prompt(open_memory, url):
    blocks = [
        Block("soul", provider="secret"),
        Block("notes"),
        Block("kb", provider=DatabaseSearch()),
        Block("skills", provider=DatabaseSkills()),
    ]
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    memory = open_memory(blocks=blocks, serde=serde)
    session = memory.session("t")
    session.write_block("kb", "secret", key="k")
    session.write_block("skills", "secret", key="k", description="secret")
    search = calling("search_context", block="kb", query="secret")
    model = turn(memory, noting("secret"), search, calling("load_context", block="skills", key="k"))

    assert [result.status for result in results(model)] == ["success", "error", "success"]
    with pytest.raises(SearchUnavailableError) as why:
        session.search("secret")
    assert results(model)[1].text == str(why.value)
    assert session.read_block("notes") == "secret"
    engine, tables = create_engine(url.replace("postgresql:", "postgresql+psycopg:")), MetaData()
    with engine.connect() as connection:
        tables.reflect(connection)
        rows = [connection.execute(table.select()).all() for table in tables.sorted_tables]
    engine.dispose()
    stored = repr([[tuple(row) for row in table] for table in rows])
    stored = stored.replace("secrets, quotes and claims", "")  # The name of a migration.
    assert "skills" in stored and "secret" not in stored


@one_database
def test_an_emoji_that_is_newer_than_python_is_not_blank(notes):
    memory, session = notes()
    turn(memory, calling("set_context", block="notes", content="\U0001fae9"), config=ALICE)
    assert session.read_block("notes") == "\U0001fae9"


@one_database
@pytest.mark.parametrize("blank", ["", " \n", "\u200b \ufeff"])
@pytest.mark.parametrize("unnamed", [{}, {"action": None}, {"action": ""}])
def test_a_blank_write_empties_a_block_only_if_it_names_the_action(notes, blank, unnamed):
    memory, session = notes()
    session.write_block("notes", "tea")
    write = calling("set_context", block="notes", content=blank, **unnamed)
    (result,) = results(turn(memory, write, config=ALICE))
    assert result.status == "error" and session.read_block("notes") == "tea"

    turn(memory, calling("set_context", block="notes", content="", action="replace"), config=ALICE)
    assert session.read_block("notes") == ""
