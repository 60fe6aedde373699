"""A seeded random walk through all that changes a conversation. No request is rejected."""

import os
import random

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from integration_tests.compacting import padded, work
from integration_tests.providers.conftest import SERVICES
from integration_tests.scripted import agent_of, thread
from langchain_session_memory import Block, Compaction, Truncation

CHANGES = ["edit", "erase", "switch", "compact", "fork"]
MOVES = [*CHANGES, "note", "refresh", "restart", "tools", "model"]


@tool
def spare() -> str:
    """Is never called."""


def graph_of(memory, answer, *, folds):
    builder = StateGraph(MessagesState)
    builder.add_node("compact", memory.compaction_node() if folds else lambda state: None)
    builder.add_node("answer", answer | (lambda message: {"messages": [message]}))
    builder.add_node("tools", ToolNode([work]))
    builder.add_edge(START, "compact").add_edge("compact", "answer").add_edge("tools", "answer")
    builder.add_conditional_edges("answer", tools_condition)
    return builder.compile(checkpointer=memory.checkpointer)


def by_middleware(memory, name, model, tools, question):
    agent_of(memory, model, tools).invoke({"messages": [question]}, thread(name))


def by_stream(memory, name, model, tools, question):
    agent = agent_of(memory, model, tools)
    list(agent.stream({"messages": [question]}, thread(name), stream_mode="messages"))


def by_standard_blocks(memory, name, model, tools, question):
    by_stream(memory, name, model.model_copy(update={"output_version": "v1"}), tools, question)


def by_prompt(memory, name, model, tools, question):
    graph = graph_of(memory, memory.prompt() | model.bind_tools(tools), folds=True)
    graph.invoke({"messages": [question]}, thread(name))


def by_state(memory, name, model, tools, question):
    answer = (lambda state: state["messages"]) | model.bind_tools([work])
    graph_of(memory, answer, folds=True).invoke({"messages": [question]}, thread(name))


def by_history(memory, name, model, tools, question):
    history, new = memory.chat_history(name), [question]
    while new:
        answer = model.bind_tools([work]).invoke([*history.messages, *new])
        history.add_messages([*new, answer])
        new = [work.invoke(call) for call in answer.tool_calls]


class Walk:
    def __init__(self, open_memory, models, stand_ins, way, providers, seed):
        self.open_memory, self.models, self.stand_ins = open_memory, models, stand_ins
        self.way, self.providers, self.random = way, providers, random.Random(seed)
        self.provider, self.name, self.offered, self.erased = providers[0], "t", [work], []
        self.restart()

    @property
    def session(self):
        return self.memory.session(self.name)

    def turn(self, number):
        service = self.stand_ins[self.provider]
        service.steps = self.random.choice([0, 0, 1, 3])
        service.searches = self.providers == ["claude"] and self.random.random() < 0.3
        question = HumanMessage(padded(f"<question {number}>", 120), id=f"q{number}")
        self.way(self.memory, self.name, self.models[self.provider], self.offered, question)
        assert f"<question {number}>" in service.read
        assert not any(text in service.read for text in self.erased)

    def edit(self):
        old = self.random.choice([m for m in self.session.transcript() if m.type != "ai"])
        self.session.update(old.model_copy(update={"content": f"{old.text} (edited)"}))

    def erase(self):
        message = self.random.choice(self.session.transcript())
        self.session.erase(message.id)
        self.erased += [message.text[:13]] if message.text.startswith("<question") else []

    def switch(self):
        ends = [m for m in self.session.transcript() if m.type == "ai" and not m.tool_calls]
        self.session.checkout(self.random.choice(ends[-4:]).id)

    def note(self):
        self.session.write_block("notes", str(self.random.random()))

    def refresh(self):
        self.note()
        self.session.refresh_system_prompt()

    def restart(self):
        self.memory = self.open_memory(
            blocks=[Block("notes")],
            compaction=Compaction(lambda _: "Earlier.", after_tokens=2500, tail_tokens=500),
            truncation=Truncation(2, 100, 400, batch_tokens=200),
        )

    def compact(self):
        self.session.compact()

    def tools(self):
        self.offered = [work] if spare in self.offered else [work, spare]

    def model(self):
        self.provider = self.random.choice(self.providers)

    def fork(self):
        self.name = self.session.fork(f"{self.name}+").id


WALKS = [
    *((by_middleware, [name]) for name in SERVICES),
    (by_middleware, list(SERVICES)),
    *((way, list(SERVICES)) for way in (by_stream, by_standard_blocks, by_prompt)),
    *((way, [n]) for way in (by_prompt, by_state, by_history) for n in ("claude", "chained")),
]


@pytest.mark.parametrize(
    ("way", "providers"), WALKS, ids=[f"{way.__name__}-{'-'.join(names)}" for way, names in WALKS]
)
@pytest.mark.usefixtures("either_state")
def test_no_request_is_rejected(open_memory, models, stand_ins, way, providers):
    seed = os.environ.get("WALK_SEED", "0")
    walk = Walk(open_memory, models, stand_ins, way, providers, f"{way.__name__}{providers}{seed}")
    moves = walk.random.sample(MOVES + ["model"] * (len(providers) - 1), len(MOVES))

    walk.turn(0)
    for number, move in enumerate(moves, 1):
        walk.turn(2 * number)
        getattr(walk, move)()
        walk.turn(2 * number + 1)

    assert not any(service.rejections for service in stand_ins.values())
    assert way is not by_stream or any(service.streamed for service in stand_ins.values())
    if providers == ["claude"]:
        walk.session.append(walk.session.history())
        answers = [m for m in walk.session.transcript() if m.type == "ai" and m.text != "[erased]"]
        assert all(answer.content[0]["type"] == "thinking" for answer in answers)

    # While nothing changes, the thinking and the chain of the answer before are used.
    service = stand_ins[walk.provider]
    walk.memory = open_memory(blocks=[Block("notes")], compaction=Compaction(str), truncation=None)
    for text in ("Calm.", "Still."):
        signature = getattr(service, "signature", "")
        way(walk.memory, walk.name, models[walk.provider], walk.offered, HumanMessage(text))
    assert signature in service.read
    assert walk.provider != "chained" or len(service.bodies[-1]["input"]) == 1
