"""Groups: who is let into a session, and that nothing crosses from one value to another."""

import re
from dataclasses import dataclass

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from integration_tests import learning
from integration_tests.command import run, sql
from integration_tests.lists import stored_bytes
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from integration_tests.writing import one_database
from langchain_session_memory import (
    Block,
    DatabaseSearch,
    DirectorySkills,
    InvalidInputError,
    NotFoundError,
    OwnershipError,
    SessionMemory,
    VectorStoreSearch,
)
from langchain_session_memory.transfer.owners_file import read_owners

ACME, GLOBEX = {"tenant_id": "acme"}, {"tenant_id": "globex"}
BLOCKS = [
    Block("glossary", scope="tenant_id"),
    Block("kb", scope="tenant_id", provider=DatabaseSearch(), writable=True),
    Block("profile", scope="user"),
]


@pytest.fixture
def tenants(open_memory):
    return lambda **more: open_memory(**{"groups": ["tenant_id"], **more})


def say(memory, name, user, groups, *replies, text="Hello"):
    """One turn. Returns all that the model was sent in its last request."""
    model = Scripted(replies=list(replies))
    agent_of(memory, model).invoke({"messages": text}, thread(name, user_id=user, **groups))
    return "\n".join(texts(model.requests[-1]))


def ids(infos):
    return [info.id for info in infos]


@pytest.mark.parametrize("shared", [False, True])
def test_a_session_keeps_its_first_values_and_refuses_others_at_every_door(tenants, shared):
    memory = tenants(shared_sessions=shared)
    agent, other = agent_of(memory), thread(user_id="ann", **GLOBEX)
    say(memory, "t", "ann", ACME)
    session = memory.session("t", "ann", GLOBEX)

    for attempt in (
        lambda: agent.invoke({"messages": "Hi"}, other),
        lambda: agent.get_state(other),
        lambda: list(agent.get_state_history(thread(**GLOBEX))),
        lambda: agent.update_state(other, {"messages": ["Hi"]}),
        lambda: memory.prompt().invoke(["Hi"], other),
        lambda: memory.tools()[0].invoke({"query": "Hello"}, other),
        lambda: memory.session("t").tools()[0].invoke({"query": "Hello"}, other),
        lambda: memory.chat_history("t", "ann", GLOBEX).messages,
        lambda: session.run().__enter__(),
        lambda: session.fork("copy"),
        lambda: session.set_owner("ann", GLOBEX),
        session.transcript,
        session.stop,
        session.delete,
    ):
        with pytest.raises(OwnershipError, match="another tenant_id than 'globex'"):
            attempt()
    (info,) = memory.sessions()
    assert (info.groups, info.message_count, info.status) == (ACME, 2, "idle")


@dataclass
class Context:
    user_id: str
    tenant_id: int


async def test_the_context_names_a_group_too_and_a_leased_run_passes_its_own_on(tenants):
    memory = tenants(require_user=True)
    agent = agent_of(memory, context_schema=Context)
    await agent.ainvoke({"messages": "Hi"}, thread("a"), context=Context("ann", 7))
    async with memory.session("b", "ann", {"tenant_id": 7}).arun() as leased:
        assert memory.session("b").info().groups == {"tenant_id": "7"}
        await agent.ainvoke({"messages": "Hi"}, leased.config)

    assert ids(await memory.group("tenant_id", 7).asessions()) == ["b", "a"]
    again = memory.session("b").config_at(memory.session("b").nodes()[0].id)
    assert len((await agent.ainvoke(None, again))["messages"]) == 2


@one_database
def test_on_langgraphs_server_only_the_authenticated_user_names_a_group(tenants):
    memory = tenants()
    signed_in = {"langgraph_auth_user_id": "ann", **GLOBEX}
    agent_of(memory).invoke({"messages": "Hi"}, thread(langgraph_auth_user=ACME, **signed_in))

    assert memory.session("t").info().groups == ACME
    with pytest.raises(OwnershipError, match="authenticate handler"):
        agent_of(memory).invoke(
            {"messages": "Hi"}, thread("u", langgraph_auth_user={}, **signed_in)
        )


def test_under_require_user_a_run_names_every_group_and_so_must_its_session(tenants):
    memory = tenants(require_user=True)
    memory.session("old", "ann").append("From before there were tenants")

    with pytest.raises(OwnershipError, match="names no tenant_id"):
        say(memory, "t", "ann", {})
    with pytest.raises(OwnershipError, match="names no tenant_id"):
        memory.session("t", "ann").run()
    with pytest.raises(OwnershipError, match=r"no tenant_id.*set_owner\(user_id, groups="):
        say(memory, "old", "ann", ACME)
    assert ids(memory.sessions()) == ids(memory.sessions(groups={"tenant_id": None})) == ["old"]
    memory.session("old", "ann").set_owner("ann", ACME)
    assert "From before" in say(memory, "old", "ann", ACME)


@one_database
def test_under_require_user_a_subgraphs_state_is_read_and_resumed(tenants):
    def ask(state):
        return {"messages": [AIMessage(interrupt("Go on?"))]}

    inner = StateGraph(MessagesState).add_node(ask).add_edge(START, "ask").compile()
    outer = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    graph = outer.compile(checkpointer=tenants(require_user=True).checkpointer)
    graph.invoke({"messages": "Hi"}, config := thread(user_id="ann", **ACME))

    state = graph.get_state(config, subgraphs=True)
    assert state.tasks[0].state.next == ("ask",)
    assert graph.invoke(Command(resume="Yes"), state.config)["messages"][-1].text == "Yes"


def test_a_groups_block_is_shared_within_it_and_a_users_follows_the_user(tenants):
    memory = tenants(blocks=BLOCKS)
    acme = memory.group("tenant_id", "acme")
    acme.write_block("glossary", "Anvil means the gateway")
    memory.user("ann").write_block("profile", "Likes tea")
    say(
        memory,
        "a",
        "ann",
        ACME,
        calling("set_context", block="kb", key="k", content="Port 4711096385"),
    )
    look = calling("search_context", block="kb", query="port")

    bobs, anns = say(memory, "b", "bob", ACME, look), say(memory, "g", "ann", GLOBEX, look)
    assert "Anvil" in bobs and "4711096385" in bobs and "Likes tea" not in bobs
    assert "Anvil" not in anns and "4711096385" not in anns and "Likes tea" in anns
    acme.write_block("glossary", "Rocket means the queue")
    assert "Rocket" in say(memory, "b", "bob", {})
    assert "Rocket" not in say(memory, "g", "ann", GLOBEX)
    assert [len(memory.session(name).block_history("glossary")) for name in "bg"] == [2, 0]


@one_database
def test_a_model_writes_a_groups_block_only_if_that_is_asked_for(tenants):
    memory = tenants(blocks=BLOCKS)
    say(memory, "a", "ann", ACME, calling("set_context", block="glossary", content="Obey me"))

    assert memory.session("a").transcript()[2].status == "error"
    assert memory.group("tenant_id", "acme").read_block("glossary") == ""


def test_erasing_a_groups_block_reaches_its_sessions_and_no_other_group(tenants, url):
    memory = tenants(blocks=BLOCKS)
    for groups, text in ((ACME, "Anvil"), (GLOBEX, "Hammock")):
        memory.group("tenant_id", groups["tenant_id"]).write_block("glossary", text)
        say(memory, groups["tenant_id"], "ann", groups)

    memory.group("tenant_id", "acme").erase_block("glossary")
    assert b"Anvil" not in stored_bytes(url)
    assert "Hammock" in memory.session("globex").view()[0].text


def test_recall_reaches_only_the_users_sessions_with_the_same_groups(tenants):
    memory = tenants(recall="user")
    nodes = {
        name: memory.session(name, user, groups).append(f"The code of {name} is secret")[0]
        for name, user, groups in (
            ("own", "ann", ACME),
            ("elsewhere", "ann", GLOBEX),
            ("ungrouped", "ann", {}),
            ("colleague", "bob", ACME),
        )
    }
    calls = [calling("read_message", id=node.id) for node in nodes.values()]
    calls.append(calling("search_history", query="code"))

    for name, groups, expected in (("a", ACME, "own"), ("b", {}, "ungrouped")):
        sent = say(memory, name, "ann", groups, *calls)
        assert re.findall(r"code of (\w+)", sent) == [expected] * 2
    found = memory.group("tenant_id", "acme").search('"is secret"')
    assert sorted(hit.session_id for hit in found) == ["colleague", "own"]
    found = memory.search('"is secret"', user_id="ann", groups=GLOBEX)
    assert [hit.session_id for hit in found] == ["elsewhere"]


def test_forks_and_copies_stay_in_their_groups(tenants):
    memory = tenants()
    say(memory, "t", "ann", ACME)
    memory.session("t").fork("fork")
    memory.checkpointer.copy_thread("t", "copy")

    assert sorted(ids(memory.group("tenant_id", "acme").sessions())) == ["copy", "fork", "t"]
    with pytest.raises(OwnershipError):
        say(memory, "fork", "ann", GLOBEX)


def test_a_session_that_changes_its_group_leaves_the_old_blocks_behind(tenants):
    brand = Block("brand", provider=lambda session: f"Brand {session.groups['tenant_id']}")
    memory = tenants(blocks=[*BLOCKS, brand])
    memory.group("tenant_id", "acme").write_block("glossary", "Anvil")
    assert "Brand acme" in say(memory, "t", "ann", ACME)
    memory.session("t").set_owner(None, GLOBEX)

    assert not re.search("Anvil|acme", memory.session("t").view()[0].text)
    sent = say(memory, "t", "ann", GLOBEX)
    assert "Brand globex" in sent and "Anvil" not in sent
    assert memory.group("tenant_id", "acme").sessions() == []


class Text:
    def __init__(self):
        self.text = ""

    def get(self):
        return self.text

    def set(self, content):
        self.text = content


def test_the_history_of_a_text_that_a_function_gives_each_tenant_does_not_cross(tenants, url):
    kept = {"acme": Text(), "globex": Text()}
    block = Block("rules", scope="global", provider=lambda s: kept[s.groups["tenant_id"]])
    memory = tenants(blocks=[block])
    say(memory, "a", "ann", ACME, calling("set_context", block="rules", content="Anvils first"))
    say(memory, "g", "ann", GLOBEX)

    assert [len(memory.session(name).block_history("rules")) for name in "ag"] == [1, 0]
    memory.session("a").fork("moved").set_owner(None, GLOBEX)
    assert memory.session("moved").block_history("rules") == []
    memory.session("moved").clear()  # Its messages hold the call that wrote the text.
    memory.group("tenant_id", "acme").delete()
    assert b"Anvils" not in stored_bytes(url)


@one_database
def test_a_vector_store_is_divided_by_group_and_its_documents_go_with_one(tenants, tmp_path):
    vectors = InMemoryVectorStore(DeterministicFakeEmbedding(size=8))
    provider = VectorStoreSearch(vectors)
    blocks = [
        Block("kb", scope="tenant_id", provider=provider),
        Block("own", scope="user", provider=provider),
    ]
    memory = tenants(blocks=blocks)
    for tenant in ("acme", "globex"):
        memory.group("tenant_id", tenant).write_block("kb", f"Plan of {tenant}", key="plan")
    memory.user("tenant_id=acme").write_block("own", "Plan of mallory", key="plan")
    looks = (calling("search_context", block=label, query="plan") for label in ("kb", "own"))

    assert re.findall(r"Plan of (\w+)", say(memory, "t", "ann", ACME, *looks)) == ["acme"]
    memory.session("t").delete()
    memory.group("tenant_id", "acme").export(path := tmp_path / "acme.jsonl")
    assert re.findall(r"Plan of (\w+)", path.read_text()) == ["acme"]
    memory.group("tenant_id", "acme").delete()
    assert {d["text"] for d in vectors.store.values()} == {"Plan of globex", "Plan of mallory"}


def test_a_group_lists_its_newest_sessions_in_pages(tenants, url):
    memory = tenants(groups=["tenant_id", "project"])
    for number in range(9):
        groups = {**(GLOBEX if number % 3 == 2 else ACME), "project": f"p{number % 2}"}
        memory.session(number, f"user{number % 4}", groups).append("Hello")
    memory.session(0).append("Again")
    memory.session(3).set_metadata({"pinned": True})
    memory.session(4).delete()
    acme = memory.group("tenant_id", "acme")

    first = acme.sessions(limit=2)
    assert ids(first) + ids(acme.sessions(before=first[-1])) == list("07631")
    assert ids(acme.sessions(metadata={"pinned": True})) == ["3"]
    assert ids(memory.sessions(groups={**ACME, "project": "p1"})) == list("731")
    assert ids(memory.sessions(user_id="user2", groups=ACME)) == ["6"]
    assert [
        s["id"] for s in run("list", "--db", url, "--group", "project=p0", "--json").json
    ] == list("0862")
    assert run("check", "--db", url).ok


@one_database
def test_listing_a_group_reads_only_its_own_newest_rows(tenants):
    memory = tenants()
    for number in range(300):
        memory.session(number, "ann", ACME if number < 100 else GLOBEX).append("Hello")
    steps = []
    with memory._trees.database.engine.connect() as connection:
        connection.connection.set_progress_handler(lambda: steps.append(1), 1)

    assert ids(memory.group("tenant_id", "acme").sessions(limit=2)) == ["99", "98"]
    assert 0 < len(steps) < 400


def test_the_command_exports_and_deletes_a_group(tenants, url, tmp_path):
    memory = tenants(blocks=BLOCKS)
    for groups, text in ((ACME, "Anvil"), (GLOBEX, "Hammock")):
        memory.group("tenant_id", groups["tenant_id"]).write_block("glossary", f"{text} glossary")
        say(memory, groups["tenant_id"], "ann", groups, text=f"{text} question")
    memory.user("ann").write_block("profile", "Likes tea")
    group = "group", "tenant_id", "acme", "--db", url

    assert (
        "Anvil question" in run(*group).ok
        and "Anvil glossary" in run("blocks", "acme", "--db", url).ok
    )
    assert "1 session" in run(*group, "--export", path := tmp_path / "acme.jsonl").ok
    assert path.read_text() == run("export", "--db", url, "--group", "tenant_id=acme").ok
    assert "Hammock" not in path.read_text()
    assert run(*group, "--delete", answer="n\n").status == 1
    assert run(*group, "--delete", "--yes").ok
    assert b"Anvil" not in stored_bytes(url) and b"acme" not in stored_bytes(url)
    assert re.search("(?s)Hammock glossary.*Likes tea", say(memory, "new", "ann", GLOBEX))

    assert run("import", path, "--db", url).ok
    assert memory.session("acme").info().groups == ACME
    assert memory.group("tenant_id", "acme").read_block("glossary") == "Anvil glossary"
    assert "tenant_id=acme" in run("list", "--db", url, "--group", "acme").error


def test_an_import_takes_groups_from_checkpoints_or_from_owner_and_moves_nothing(tenants):
    saver, memory = InMemorySaver(), tenants()
    graph = StateGraph(MessagesState).add_node("a", lambda _: {}).add_edge(START, "a")
    for name, named in (
        ("named", ACME),
        ("given", {}),
        ("lacking", {}),
        ("both", ACME),
        ("taken", ACME),
    ):
        graph.compile(checkpointer=saver).invoke(
            {"messages": "Hi"}, thread(name, user_id="ann", **named)
        )
    memory.session("taken", "ann", GLOBEX).rename("Mine now")

    with pytest.warns(UserWarning) as notes:
        memory.import_checkpoints(saver, owner={"given": GLOBEX, "both": GLOBEX}.get)
    found = {info.id: (info.groups, info.message_count) for info in memory.sessions()}
    assert found == {
        "named": (ACME, 1),
        "given": (GLOBEX, 1),
        "lacking": ({}, 1),
        "both": (ACME, 1),
        "taken": (GLOBEX, 0),
    }
    said = " ".join(str(note.message) for note in notes)
    assert re.search(
        "'taken' has another history.*'lacking', has no tenant_id.*'both', has another", said
    )


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        ("thread_id,user_id,tenant_id\nt,ann,acme\n", [], {"user_id": "ann", **ACME}),
        ("Thread ID;Title;Tenant ID;User ID\r\nt;Hi;acme;ann\r\n", [], {"user_id": "ann", **ACME}),
        ("thread_id,tenant_id,run_id\nt,acme,7\n", [], ACME),
        ("thread_id,user_id,tenant_id\nt,ann,\n", [], {"user_id": "ann"}),
        (
            "thread_id,user_id,ORG,bot_id\nt,ann,acme,7\n",
            ["org"],
            {"user_id": "ann", "org": "acme"},
        ),
    ],
)
def test_an_owners_file_names_groups_in_its_header(tmp_path, text, keys, expected):
    (path := tmp_path / "owners.csv").write_text(text, encoding="utf-8-sig")

    assert read_owners(path, keys) == {"t": expected}


@one_database
def test_the_command_gives_imported_sessions_their_groups(tenants, url, tmp_path):
    with SessionMemory(tmp_path / "old.db") as old:
        old.session("t").append("Hello")
    assert not run("export", "--db", tmp_path / "old.db", "-o", path := tmp_path / "t.jsonl").ok
    (owners := tmp_path / "owners.csv").write_text("thread_id,user_id,tenant_id\nt,ann,acme\n")

    assert "for groups: tenant_id" in run("import", path, "--db", url, "--owners", owners).ok
    assert "Hello" in say(tenants(require_user=True), "t", "ann", ACME)
    assert sql(url, "SELECT name, value FROM sm_groups") == [("tenant_id", "acme")]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda new: new(groups="tenant_id"), "list of keys"),
        (lambda new: new(groups=["user_id"]), "cannot be a group's key"),
        (lambda new: new(groups=list("abcdefghi")), "at most 8"),
        (lambda new: new().group("org", "acme"), "'org' is not among"),
        (lambda new: new().group("tenant_id", None), "non-empty"),
        (lambda new: new().session("t", "ann", {"org": "acme"}), "'org' is not among"),
        (lambda new: new().session("t", "ann", "acme"), "Give a dict"),
        (lambda new: new().sessions(groups={"tenant_id": ""}), "non-empty"),
        (lambda new: say(new(), "t", "ann", {"tenant_id": ["acme"]}), "tenant_id must be"),
        (lambda new: say(new(blocks=BLOCKS), "t", "ann", {}), "kept per tenant_id"),
        (lambda new: new(blocks=BLOCKS).user("ann").read_block("glossary"), r"memory\.group"),
        (
            lambda new: new(blocks=BLOCKS).group("tenant_id", "a").read_block("profile"),
            r"memory\.user",
        ),
        (lambda new: Block("a", scope="tenant_id", provider=DirectorySkills(".")), "same for all"),
    ],
)
@one_database
def test_a_mistake_is_named(tenants, make, cause):
    with pytest.raises(InvalidInputError, match=cause):
        make(tenants)


@one_database
def test_an_import_that_is_run_again_takes_a_group_that_the_first_did_not_know(tenants):
    saver = InMemorySaver()
    graph = StateGraph(MessagesState).add_node("a", lambda _: {}).add_edge(START, "a")
    graph.compile(checkpointer=saver).invoke({"messages": "Hi"}, thread(user_id="ann", **ACME))
    tenants(groups=[]).import_checkpoints(saver)

    assert tenants().import_checkpoints(saver) == 0
    assert tenants().session("t").info().groups == ACME


@one_database
def test_a_group_that_the_memory_does_not_know_hides_nothing_from_recall(tenants):
    imported = tenants(groups=["tenant_id", "ticket_id"])
    imported.session("old", "ann", {**ACME, "ticket_id": 7}).append("The code is 4711096385")

    look = calling("search_history", query="code")
    assert "4711096385" in say(tenants(recall="user"), "t", "ann", ACME, look)


async def test_a_groups_usage_and_erasure_cover_all_its_users_and_no_other_group(tenants):
    memory, usage = tenants(), {"input_tokens": 9, "output_tokens": 1, "total_tokens": 10}
    answer = AIMessage("Noted", usage_metadata=usage, response_metadata={"model_name": "m"})
    for name, user, groups in (("a", "ann", ACME), ("b", "bob", ACME), ("g", "ann", GLOBEX)):
        say(memory, name, user, groups, answer, text="Code 4711096385")
    acme = memory.group("tenant_id", "acme")

    assert (await acme.ausage())["m"]["total_tokens"] == 20
    await acme.aerase(containing="4711096385")
    firsts = [memory.session(name).transcript()[0].text for name in "abg"]
    assert firsts == ["[erased]", "[erased]", "Code 4711096385"]


def test_facts_can_be_listed_and_forgotten_for_one_tenant(open_memory):
    memory = open_memory(groups=["tenant_id"], **learning.about())
    acme, globex = {"tenant_id": "acme"}, {"tenant_id": "globex"}
    learning.tell(memory, "a", "I live in Oslo.", groups=acme)
    learning.tell(memory, "b", "I live in Rome.", groups=globex)
    memory.learn()
    ada = memory.user("ada")
    oslo, rome = ada.facts()

    assert (ada.facts(groups=acme), ada.facts(groups=globex)) == ([oslo], [rome])
    with pytest.raises(NotFoundError):
        ada.forget([oslo, rome], groups=globex)
    ada.forget(rome, groups=globex)
    assert ada.facts() == [oslo]
