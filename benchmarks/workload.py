"""The turn that is measured, a question, a tool call and an answer, and the savers that run it."""

import functools
import itertools
from contextlib import contextmanager
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph.message import _messages_delta_reducer

from benchmarks.harness import data, is_postgres
from benchmarks.replaying import conversations
from integration_tests.scripted import Scripted, thread
from langchain_session_memory import SessionMemory


class DeltaState(AgentState):
    messages: Annotated[list[AnyMessage], DeltaChannel(_messages_delta_reducer)]


class Floor(BaseCheckpointSaver):
    """Keeps a reference to each thread's last checkpoint, and stores nothing."""

    def __init__(self):
        super().__init__()
        self.last = {}

    def get_tuple(self, config):
        return self.last.get(config["configurable"]["thread_id"])

    def put(self, config, checkpoint, metadata, new_versions):
        name = config["configurable"]["thread_id"]
        saved = thread(name, checkpoint_ns="", checkpoint_id=checkpoint["id"])
        self.last[name] = CheckpointTuple(saved, checkpoint, metadata, None, [])
        return saved

    def put_writes(self, config, writes, task_id, task_path=""):
        pass


@contextmanager
def saver_of(contestant, location):
    """`contestant` is floor, ours, stock or delta."""
    if contestant == "floor":
        yield Floor()
    elif contestant == "ours":
        with SessionMemory(location) as memory:
            yield memory.checkpointer
    else:
        kind = PostgresSaver if is_postgres(location) else SqliteSaver
        with kind.from_conn_string(location) as saver:
            saver.setup()
            yield saver


@functools.cache
def _texts():
    said = [m for messages in conversations(data("support.jsonl")) for m in messages if m.text]
    return {kind: [m.text for m in said if m.type == kind] for kind in ("human", "tool", "ai")}


def text(kind, number):
    """Numbered, so that no text repeats and can be stored as a reference."""
    texts = _texts()[kind]
    return f"{texts[number % len(texts)]} #{number}"


def call(number):
    made = {"name": "lookup", "args": {"number": number}, "id": f"call_{number}"}
    return AIMessage("", tool_calls=[made])


def past_turns(count, start=0):
    return [
        message
        for n in range(start, start + count)
        for message in (
            HumanMessage(text("human", n)),
            call(n),
            ToolMessage(text("tool", n), tool_call_id=f"call_{n}", name="lookup"),
            AIMessage(text("ai", n)),
        )
    ]


@tool
def lookup(number: int) -> str:
    """Look up a record."""
    return text("tool", number)


class Talker:
    """An agent, and the user who talks to it."""

    def __init__(self, saver, *, delta=False, build=create_agent, **options):
        self.numbers = itertools.count(1_000_000)
        self.model = Scripted(otherwise=self._answer)
        if delta:
            options["state_schema"] = DeltaState
        self.agent = build(self.model, [lookup], checkpointer=saver, **options)

    def _answer(self, messages):
        self.model.requests.clear()
        number = int(messages[-1].text.rpartition("#")[2])
        return call(number) if messages[-1].type == "human" else text("ai", number)

    def question(self):
        return HumanMessage(text("human", next(self.numbers)))

    def turn(self, name="t", before=()):
        return self.agent.invoke({"messages": [*before, self.question()]}, thread(str(name)))
