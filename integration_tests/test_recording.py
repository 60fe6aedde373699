"""How a message list becomes a window on the tree."""

import copy
import random
from dataclasses import dataclass

import pytest
from langchain.agents.middleware import SummarizationMiddleware, before_model
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    AnyMessage,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, field_validator

from integration_tests.lists import exact, get, put, stored_bytes
from integration_tests.scripted import Scripted, agent_of, texts, thread

SERDE = JsonPlusSerializer()


def talk(*names):
    """Messages whose id is their text. A name that starts with q is a question."""
    return [(HumanMessage if n[0] == "q" else AIMessage)(n, id=n) for n in names]


def children(session, at):
    return texts(node.message for node in session.branches(at))


def random_item(rng):
    text = rng.choice(["yes", "no", "", f"text {rng.random()}", [{"type": "text", "text": "b"}]])
    own = rng.choice([None, f"id{rng.randrange(12)}", *[f"u{rng.random()}"] * 4])
    extra = {"n": rng.choice([1, 1.0, True, [1], {"deep": [0]}])}
    call = {"name": "f", "args": {"x": [rng.randrange(3)]}, "id": "c"}
    return rng.choice(
        [
            *[HumanMessage(text, id=own)] * 4,
            *[AIMessage(text, id=own, additional_kwargs=extra)] * 3,
            AIMessage(text, id=own, tool_calls=[call]),
            ToolMessage(text, id=own, tool_call_id="c", artifact=extra),
            AIMessageChunk(text, id=own),
            SystemMessage(text, id=own),
            ChatMessage(text, role="critic", id=own),
            HumanMessage(text, id=own, additional_kwargs={"lc_source": "summarization"}),
            RemoveMessage(id="gone"),
            {"role": "user", "content": text, **({"id": own} if own else {})},
            ("user", "yes"),
            "yes",
            rng.choice([None, 7, {"not": "a message"}]),
        ]
    )


def edit_in_place(rng, item):
    if isinstance(item, dict):
        item["content"] = "edited"
    elif getattr(item, "tool_calls", None):
        item.tool_calls[0]["args"]["x"].append(1)
    elif hasattr(item, "additional_kwargs") and not isinstance(item, RemoveMessage):
        if rng.random() < 0.5:
            item.additional_kwargs["n"] = rng.choice([1, 1.0, True])
        else:
            setattr(item, rng.choice(["content", "id", "name"]), f"v{rng.randrange(3)}")


def change(rng, items):
    at = rng.randrange(len(items) + 1)
    step = rng.choice([*["append"] * 5, "drop", "insert", "edit", "edit", "move", "twice", "cut"])
    if step == "append" or not items:
        items += [random_item(rng) for _ in range(rng.randint(1, 4))]
    elif step == "drop":
        del items[at : at + rng.randint(1, 20)]
    elif step == "insert":
        items.insert(at, random_item(rng))
    elif step == "edit":
        edit_in_place(rng, rng.choice(items))
    elif step == "move":
        items.insert(at, items.pop(rng.randrange(len(items))))
    elif step == "twice":
        items.insert(at, rng.choice(items))
    else:
        del items[:at]


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_lists_reads_back_equal_warm_and_cold(open_memory, seed):
    rng = random.Random(seed)
    writers = [open_memory().checkpointer, open_memory().checkpointer]
    saved = []
    for name in range(4):
        start = thread(name, checkpoint_ns=rng.choice(["", "", "sub"]))
        config, items, own = start, [], []
        for _ in range(40):
            if own and rng.random() < 0.15:
                config = rng.choice(own)
                items = get(writers[0], config)
            for _ in range(rng.randint(1, 2)):
                change(rng, items)
            config = put(writers[rng.random() < 0.2], config, items, other={"copy": items[-9:]})
            expected = SERDE.loads_typed(SERDE.dumps_typed([items, {"copy": items[-9:]}]))
            saved.append((config, exact(copy.deepcopy(expected))))
            own.append(config)

    for reader in (writers[0], open_memory(cache_bytes=0).checkpointer):
        for config, expected in saved:
            values = reader.get_tuple(config).checkpoint["channel_values"]
            assert exact([values["messages"], values["other"]]) == expected


def test_changing_a_returned_message_changes_nothing_else(memory):
    call = {"name": "f", "args": {"deep": {"list": [1]}}, "id": "c"}
    message = AIMessage([{"type": "text", "text": "hi"}], id="a", tool_calls=[call])
    expected = exact([message])
    config = put(memory.checkpointer, thread(), [message])

    session = memory.session("t")
    for held in (message, *get(memory.checkpointer, config), *session.history()):
        held.tool_calls[0]["args"]["deep"]["list"].append(2)
        held.content[0]["text"] = "changed"
        held.additional_kwargs["new"] = 1

    assert exact(get(memory.checkpointer, config)) == exact(session.transcript()) == expected


def test_new_messages_descend_from_the_leaf_even_when_it_is_dropped(memory):
    config = put(memory.checkpointer, thread(), talk("q1", "a1"))
    config = put(memory.checkpointer, config, [])
    put(memory.checkpointer, config, talk("q2"))

    assert texts(memory.session("t").transcript()) == ["q1", "a1", "q2"]
    assert texts(memory.session("t").history()) == ["q2"]


@pytest.mark.parametrize("shown", [["q2", "a2"], ["q1", "x", "a2"], ["a2", "q2", "q1", "a1"]])
def test_dropping_inserting_or_reordering_leaves_the_transcript_alone(memory, shown):
    config = put(memory.checkpointer, thread(), talk("q1", "a1", "q2", "a2"))
    put(memory.checkpointer, config, talk(*shown, "q3"))

    assert texts(memory.session("t").transcript()) == ["q1", "a1", "q2", "a2", "q3"]
    assert texts(memory.session("t").history()) == [*shown, "q3"]


def test_a_known_id_with_new_content_is_a_revision(memory):
    first = put(memory.checkpointer, thread(), talk("q1", "a1", "q2"))
    put(memory.checkpointer, first, [*talk("q1"), AIMessage("better", id="a1"), *talk("q2")])

    session = memory.session("t")
    assert texts(session.transcript()) == ["q1", "better", "q2"]
    assert children(session, "q1") == ["better"]
    assert texts(get(memory.checkpointer, first)) == ["q1", "a1", "q2"]


def test_dropping_a_suffix_makes_a_branch(memory):
    config = put(memory.checkpointer, thread(), talk("q1", "a1", "q2", "a2"))
    put(memory.checkpointer, config, talk("q1", "a1", "q2", "again"))

    assert texts(memory.session("t").transcript()) == ["q1", "a1", "q2", "again"]
    assert children(memory.session("t"), "q2") == ["a2", "again"]


def test_an_edit_at_an_older_checkpoint_is_a_sibling(memory):
    older = put(memory.checkpointer, thread(), talk("q1", "a1", "q2"))
    put(memory.checkpointer, older, talk("q1", "a1", "q2", "a2"))
    put(memory.checkpointer, older, [*talk("q1", "a1"), HumanMessage("edited", id="q2")])

    session = memory.session("t")
    assert children(session, "a1") == ["q2", "edited"]
    assert texts(session.transcript("a2")) == ["q1", "a1", "q2", "a2"]


def test_two_forks_at_one_channel_version_keep_their_own_values(open_memory):
    saver = open_memory().checkpointer
    base = put(saver, thread(), [])
    forks = [put(saver, base, [], notes=letter * 1000) for letter in "ab"]

    cold = open_memory().checkpointer
    notes = [cold.get_tuple(fork).checkpoint["channel_values"]["notes"] for fork in forks]
    assert notes == ["a" * 1000, "b" * 1000]


class Plain(BaseModel):
    messages: list[AnyMessage]


class Validated(Plain):
    @field_validator("messages")
    @classmethod
    def starts_with_rules(cls, given):
        return given if given and given[0].type == "system" else [SystemMessage("rules"), *given]


@dataclass
class Job:
    messages: list

    def __post_init__(self):
        self.question = self.messages[-1].text


@pytest.mark.parametrize("kind", [Plain, Validated, Job])
def test_a_state_object_reads_back_whatever_its_class_does_when_built(memory, kind):
    state = kind(messages=talk("q1"))
    config = put(memory.checkpointer, thread(), [], job=state)

    assert memory.checkpointer.get_tuple(config).checkpoint["channel_values"]["job"] == state


@before_model
def keep_last_three(state, runtime):
    return {"messages": [RemoveMessage(id=m.id) for m in state["messages"][:-3]]}


@pytest.mark.parametrize("durability", ["sync", "async"])
@pytest.mark.parametrize("shrinker", ["trim", "summarise"])
def test_shrinking_state_keeps_the_whole_transcript_on_one_branch(memory, shrinker, durability):
    summarise = SummarizationMiddleware(
        Scripted(otherwise=lambda _: "gist"), trigger=("messages", 5), keep=("messages", 2)
    )
    agent = agent_of(memory, middleware=[keep_last_three if shrinker == "trim" else summarise])
    said = []
    for turn in range(8):
        state = agent.invoke({"messages": f"word{turn}"}, thread(), durability=durability)
        said += [f"word{turn}", f"re: word{turn}"]

    session = memory.session("t")
    assert len(state["messages"]) < 8
    assert texts(session.transcript()) == said
    assert all(len(session.branches(message.id)) <= 1 for message in session.transcript())
    assert session.search("word0")[0].on_branch


@pytest.mark.parametrize("form", [str, HumanMessage, lambda t: {"role": "user", "content": t}])
def test_a_message_is_stored_once(memory, url, form):
    agent = agent_of(memory, Scripted(replies=["the unique answer", "x", "y", "z"]))
    agent.invoke({"messages": [form("." * 400 + " the unique question")]}, thread())
    agent.invoke({"messages": "more"}, thread())
    agent.invoke(None, memory.session("t").config_at(memory.session("t").transcript()[2].id))

    stored = stored_bytes(url)
    assert stored.count(b"the unique question") == stored.count(b"the unique answer") == 1
