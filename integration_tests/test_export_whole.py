"""An export has all that a delete destroys, and a graph's state goes on after an import."""

import json
import operator
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from integration_tests.command import run
from integration_tests.learning import NEVER
from integration_tests.lists import stored_bytes
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from integration_tests.storing import in_run
from integration_tests.writing import one_database
from langchain_session_memory import (
    Block,
    Compaction,
    DatabaseSearch,
    DatabaseSkills,
    Facts,
    SessionMemory,
    VectorStoreSearch,
)


@dataclass
class Profile:
    name: str


def extend(values, writes):
    return [*values, *(value for write in writes for value in write)]


class State(MessagesState):
    note: object
    log: Annotated[list, operator.add]
    events: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]


def graph_of(memory, *nodes, lasting=None):
    """Runs the nodes side by side. With no memory, it is a subgraph."""
    graph = StateGraph(State)
    for number, node in enumerate(nodes):
        graph.add_node(f"node{number}", node).add_edge(START, f"node{number}")
    return graph.compile(checkpointer=memory.checkpointer if memory else lasting)


OUTSIDE = {}
"""By session, the text of a provider."""


class Ways:
    """Each public method puts a text in for one owner, by another way, in a session of its own."""

    def __init__(self, memory, store, named, name):
        self._memory, self._store, self._named, self._name = memory, store, named, name
        self._config = thread(name, **named)
        self._session = memory.session(name, named["user_id"], {"tenant_id": named["tenant_id"]})

    def _run(self, *nodes, given=None):
        graph_of(self._memory, *nodes).invoke(given or {"messages": "Hi"}, self._config)

    def message(self, text):
        self._session.append(text)

    def side_branch(self, text):
        first, _ = self._session.append(["Hi", AIMessage(text)])
        self._session.append(AIMessage("Other"), parent=first.id)

    def revised_away(self, text):
        self._session.append(HumanMessage("Hi", id="m"))
        for content in (text, "Later"):
            self._session.update(HumanMessage(content, id="m"))

    def artifact(self, text):
        self._session.append(ToolMessage("ok", tool_call_id="c", artifact={"raw": text.encode()}))

    def title(self, text):
        self._session.rename(text)

    def metadata(self, text):
        (node,) = self._session.append("Hi")
        self._session.set_metadata({"note": text}, at=random.Random(text).choice([None, node.id]))

    def summary(self, text):
        self._session.append([(role, "Long " * 50) for _ in range(4) for role in ("human", "ai")])
        assert self._session.compact(instructions=text)

    def system_prompt(self, text):
        agent_of(self._memory, system_prompt=text).invoke({"messages": "Hi"}, self._config)

    def frozen_prompt(self, text):
        OUTSIDE[self._name] = text
        self._session.freeze_system_prompt()
        del OUTSIDE[self._name]

    def session_block(self, text):
        for content in (text, "Replaced"):
            self._session.write_block("notes", content)

    def owned_block(self, text):
        self._session.write_block("own", text, "append")

    def entry(self, text):
        self._session.write_block("entries", text, key=self._name)

    def skill_description(self, text):
        self._session.write_block("skills", "Steps", key=self._name, description=text)

    def document(self, text):
        self._session.write_block(
            random.Random(text).choice(["vectors", "clips"]), text, key=self._name
        )

    def fact(self, text):
        self._session.append(HumanMessage(f"Backwards: {text[::-1]}", id="backwards"))
        self._memory.user(self._named["user_id"]).learn()

    def item(self, text):
        labels = ("items", *self._named.values())
        put = lambda: self._store.put(labels, self._name, {"profile": Profile(text)})  # noqa: E731
        in_run(self._memory, put, self._name, **self._named)

    def channel(self, text):
        self._run(
            lambda _: {"note": random.Random(text).choice([text, Profile(text), {(1, 2): text}])}
        )

    def delta_channel(self, text):
        for value in random.Random(text).sample([text, *"abcd"], 5):
            self._run(lambda _, value=value: {"events": [value]})

    def run_metadata(self, text):
        self._config["metadata"] = {"note": text}
        self._run(lambda _: {})

    def pause(self, text):
        self._run(lambda _: interrupt({"question": text}))

    def result_beside_a_pause(self, text):
        self._run(lambda _: {"log": [text]}, lambda _: interrupt("Go on?"))

    def answer_to_a_pause(self, text):
        for given in (None, Command(resume=text)):
            self._run(lambda _: [interrupt("One?"), interrupt("Two?")], given=given)

    def error(self, text):
        with pytest.raises(KeyError):
            self._run(lambda _: {}[text])

    def subagents_message(self, text):
        helper = create_agent(Scripted(replies=[text]))
        self._run(lambda _: helper.invoke({"messages": "Aside"}) and {})

    def subgraphs_channel(self, text):
        lasting = random.Random(text).choice([True, None])
        inner = graph_of(None, lambda _: {"note": text}, lasting=lasting)
        self._run(lambda _: inner.invoke({"messages": "Aside"}) and {})

    def deep_agents_file(self, text):
        model = Scripted(replies=[calling("write_file", file_path="/b.md", content="Other")])
        given = {"messages": "Hi", "files": {"/a.md": {"content": text, "encoding": "utf-8"}}}
        create_deep_agent(model, checkpointer=self._memory.checkpointer).invoke(given, self._config)

    def entrypoints_memory(self, text):
        @entrypoint(checkpointer=self._memory.checkpointer)
        def chat(given, *, previous):
            return entrypoint.final(value="ok", save=[*(previous or []), given])

        for given in (HumanMessage(text), "Later"):
            chat.invoke(given, self._config)

    def entrypoints_task(self, text):
        @entrypoint(checkpointer=self._memory.checkpointer)
        def flow(_):
            task(lambda: text, name="work")().result()
            interrupt("Go on?")

        flow.invoke("Go", self._config)


WAYS = sorted(name for name in vars(Ways) if name[0] != "_")


def every_byte(url):
    files = (
        Path(url.removeprefix("sqlite:///")).parent.glob("memory.db*") if "sqlite" in url else ()
    )
    return stored_bytes(url) + b"".join(path.read_bytes() for path in files)


def backwards(messages, _):
    found = (message.text for message in messages if message.id == "backwards")
    return [{"text": text[::-1], "source": "backwards", "quote": text} for text in found]


@pytest.mark.parametrize(("seed", "key"), [(1, "user_id"), (2, "tenant_id")])
def test_each_text_is_in_its_owners_export_and_goes_with_its_owner(
    open_memory, url, tmp_path, seed, key
):
    rng, scope = random.Random(seed), key.replace("user_id", "user")
    vectors = InMemoryVectorStore(DeterministicFakeEmbedding(size=4))
    memory = open_memory(
        groups=["tenant_id"],
        require_user=True,
        compaction=Compaction(
            lambda prompt: " ".join(re.findall(r"mark\w+", str(prompt))), tail_tokens=1
        ),
        blocks=[
            Block("notes"),
            Block("outside", provider=lambda session: OUTSIDE.get(session.id)),
            Block("own", scope=scope),
            Block("entries", scope=scope, provider=DatabaseSearch()),
            Block("skills", provider=DatabaseSkills()),
            Block("vectors", scope=scope, provider=VectorStoreSearch(vectors)),
            Block("clips", provider=VectorStoreSearch(vectors)),
            Block("about", scope="user", provider=Facts(backwards, **NEVER)),
        ],
    )
    store, marks = (
        memory.store([("items", "{user_id}", "{tenant_id}")]),
        {"gone": set(), "kept": set()},
    )
    jobs = [(way, owner) for way in WAYS for owner in marks]
    for way, owner in rng.sample(jobs, len(jobs)):
        named = {"user_id": rng.choice("ab"), "tenant_id": rng.choice("ab"), key: owner}
        marks[owner].add(mark := f"mark_{way}_{rng.getrandbits(32):x}")
        getattr(Ways(memory, store, named, f"{way}-{owner}"), way)(mark)

    def handle(owner):
        return memory.user(owner) if key == "user_id" else memory.group(key, owner)

    def exported(owner):
        handle(owner).export(path := tmp_path / f"{owner}.jsonl")
        return set(re.findall(r"mark_\w+", path.read_text(encoding="utf-8")))

    assert exported("gone") == marks["gone"]
    handle("gone").delete()
    left = every_byte(url) + repr(vectors.store).encode()
    assert [mark for mark in marks["gone"] if mark.encode() in left] == []
    assert exported("kept") == marks["kept"]

    copy = tmp_path / "copy.db"
    assert run("import", tmp_path / "kept.jsonl", "--db", copy).ok
    assert run("check", "--db", copy).ok
    again = set(re.findall(r"mark_\w+", run("export", "--db", copy).ok))
    assert again == {mark for mark in marks["kept"] if not re.search("document|frozen", mark)}


@pytest.fixture
def original(tmp_path):
    with SessionMemory(tmp_path / "original.db") as memory:
        yield memory


@pytest.fixture
def move(url, tmp_path):
    def move():
        path = tmp_path / "export.jsonl"
        assert not run("export", "--db", tmp_path / "original.db", "-o", path).ok
        assert run("import", path, "--db", url).ok
        assert run("check", "--db", url).ok
        assert run("export", "--db", url).ok == path.read_text(encoding="utf-8")
        return path

    return move


@pytest.mark.parametrize("turns", [1, 2, 4])
@pytest.mark.parametrize("appended", [False, True])
def test_every_channel_goes_on_after_an_import(memory, original, move, turns, appended):
    def step(state):
        number = len(state["log"])
        return {
            "messages": [AIMessage("ok")],
            "note": {number},
            "log": [number],
            "events": [number],
        }

    for _ in range(turns):
        graph_of(original, step).invoke({"messages": "Hi"}, thread())
    if appended:
        original.session("t").append("From outside")
    move()

    graph = graph_of(memory, step)
    assert graph.get_state(thread()).values == graph_of(original, step).get_state(thread()).values
    state = graph.invoke({"messages": "Again"}, thread())
    assert state["events"] == state["log"] == list(range(turns + 1))
    memory.prune_checkpoints()
    assert graph.get_state(thread()).values == state
    assert state["messages"] == memory.session("t").transcript()


def test_a_deep_agent_has_its_files_and_its_paused_subagent_after_an_import(memory, original, move):
    ran = []

    @tool
    def pay(amount: int):
        """Pay."""
        ran.append(amount)
        return "Paid"

    def agent(on, main=(), sub=()):
        payer = {"name": "payer", "description": "Pays", "system_prompt": "Pay.", "tools": [pay]}
        payer |= {"model": Scripted(replies=list(sub)), "interrupt_on": {"pay": True}}
        return create_deep_agent(
            Scripted(replies=list(main)), subagents=[payer], checkpointer=on.checkpointer
        )

    main = (
        calling("write_file", file_path="/a.md", content="Plan"),
        calling("task", subagent_type="payer", description="Pay 5"),
    )
    agent(original, main, [calling("pay", amount=5)]).invoke({"messages": "Go"}, thread())
    move()

    assert memory.session("t").info().status == "paused" and ran == []
    state = agent(memory).invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread())
    assert ran == [5] and state["files"]["/a.md"]["content"] == "Plan"
    assert texts(memory.session("t").transcript())[-2:] == ["re: Paid", "re: re: Paid"]


def test_a_paused_step_runs_nothing_twice_after_an_import(memory, original, move):
    ran = []
    nodes = lambda _: ran.append(1) or {"log": ["done"]}, lambda _: {"note": interrupt("Name?")}
    graph_of(original, *nodes).invoke({"messages": "Hi"}, thread())
    move()

    assert graph_of(memory, *nodes).get_state(thread()).interrupts[0].value == "Name?"
    state = graph_of(memory, *nodes).invoke(Command(resume="Ann"), thread())
    assert (ran, state["log"], state["note"]) == ([1], ["done"], "Ann")


def test_erasure_reaches_an_imported_pause_and_old_revisions(memory, original, move, url):
    @tool
    def unlock(code: str):
        """Open the door."""

    original.session("t").append(HumanMessage("Code xyzzy", id="m"))
    original.session("t").update(HumanMessage("No code", id="m"))
    model, approval = (
        Scripted(replies=[calling("unlock", code="xyzzy")]),
        HumanInTheLoopMiddleware({"unlock": True}),
    )
    agent_of(original, model, [unlock], middleware=[approval]).invoke({"messages": "Go"}, thread())
    move()

    memory.session("t").erase(containing="xyzzy")
    assert b"xyzzy" not in stored_bytes(url)


@one_database
def test_an_import_builds_no_class_of_the_users(memory, original, tmp_path, url):
    graph_of(original, lambda _: {"note": Profile("Ann")}).invoke({"messages": "Hi"}, thread())
    assert not run(
        "export", "--db", tmp_path / "original.db", "-o", path := tmp_path / "t.jsonl"
    ).ok

    assert run("import", path, "--db", url).ok
    assert graph_of(memory, lambda _: {}).get_state(thread()).values["note"] == {"name": "Ann"}


@one_database
def test_files_that_finished_subagents_held_are_exported_once(original, move):
    inner = graph_of(None, lambda _: {})
    for _ in range(3):
        graph_of(original, inner).invoke({"messages": "Hi", "note": "A large file"}, thread())

    assert move().read_text().count("A large file") == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"checkpoint": {"data": []}}, "not as LangGraph makes them"),
        ({"values": {"note": {"data": 1, "exact": "wQ=="}}}, "Line 3"),
        ({"node": 9}, "node 9 is not among"),
    ],
)
def test_a_bad_state_line_is_named(original, tmp_path, change, cause):
    graph_of(original, lambda _: {"note": 1}).invoke({"messages": "Hi"}, thread())
    lines = list(map(json.loads, run("export", "--db", tmp_path / "original.db").ok.splitlines()))
    lines[2] |= change
    (path := tmp_path / "bad.jsonl").write_text("\n".join(map(json.dumps, lines)))

    assert cause in run("import", path, "--db", tmp_path / "new.db").error
    assert not (tmp_path / "new.db").exists()


@pytest.mark.parametrize("note", [None, "with state"])
def test_a_state_that_shows_an_older_revision_still_does_after_an_import(
    memory, original, move, note
):
    graph = graph_of(original, lambda _: {"note": note} if note else {})
    graph.invoke({"messages": HumanMessage("old", id="m")}, thread())
    before = graph.get_state(thread()).config
    original.session("t").update(HumanMessage("new", id="m"))
    expected = graph.invoke({"messages": "two"}, before)
    move()

    assert texts(expected["messages"]) == ["old", "two"]
    assert graph_of(memory, lambda _: {}).get_state(thread()).values == expected
    assert memory.session("t").transcript() == original.session("t").transcript()


class Keyring(BaseModel):
    keys: list[str]


class Plain:
    def __init__(self, text):
        self.text, self.itself = text, self


@pytest.mark.parametrize(
    "value", [Keyring(keys=["xyzzy"]), Plain("xyzzy")], ids=["pydantic", "pickled"]
)
@one_database
def test_any_object_that_the_serde_takes_is_exported_and_found(open_memory, tmp_path, url, value):
    memory = open_memory(serde=JsonPlusSerializer(pickle_fallback=True))
    graph_of(memory, lambda _: {"note": value}).invoke({"messages": "Hi"}, thread(user_id="ann"))
    (store := memory.store([])).put(("notes",), "k", {"held": value})

    memory.user("ann").export(path := tmp_path / "ann.jsonl")
    assert "xyzzy" in path.read_text() and len(store.search((), query="xyzzy")) == 1
    if isinstance(value, Plain):  # The command's own serde reads no pickle.
        assert "another serde" in run("export", "--db", url).error
