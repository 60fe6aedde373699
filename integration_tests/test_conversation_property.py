"""Random moves through a graph, `append` and the chat history, against a model of the tree."""

import random
from contextlib import nullcontext
from typing import Annotated, TypedDict

import pytest
from deepagents._messages_reducer import _messages_delta_reducer as deep_reducer
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from integration_tests.command import run
from integration_tests.scripted import texts, thread
from integration_tests.test_clocks import five_minutes_ahead
from integration_tests.test_resending import USAGE, as_json
from langchain_session_memory import Compaction

CHANNELS = {"list": add_messages, "delta": DeltaChannel(deep_reducer, snapshot_frequency=7)}


def reply(text):
    return AIMessage(f"re {text}", usage_metadata=USAGE)


def answer(state):
    question = state["messages"][-1]
    if question.text.startswith("bad"):
        return {"messages": [RemoveMessage(question.id), reply(question.text)]}
    return {"messages": [reply(question.text)]}


def summarise(state):
    first, *rest = state["messages"]
    asked = [message for message in rest if message.type == "human"]
    if first.type == "human" and len(asked) > 1 and rest[-1].text.startswith("re sum"):
        gist = AIMessage(f"gist {asked[-1].text}", usage_metadata=USAGE)
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), first, gist]}
    return None


class Chat:
    """Each move changes the session, and `path`, the texts that a person would now expect."""

    def __init__(self, open_memory, channel, rng):
        self.rng, self.count, self.path = rng, 0, []
        self.nodes, self.editable = {}, set()
        compaction = Compaction(lambda _: "so far", protect_head=1, tail_tokens=1)
        self.workers = [open_memory(compaction=compaction, token_counter=len) for _ in range(2)]

        class State(TypedDict):
            messages: Annotated[list, channel]

        self.builder = StateGraph(State).add_sequence([answer, summarise]).add_edge(START, "answer")

    def move(self, name):
        self.memory, self.count = self.rng.choice(self.workers), self.count + 1
        self.session = self.memory.session("t")
        self.graph = self.builder.compile(self.memory.checkpointer)
        with five_minutes_ahead() if self.rng.random() < 0.15 else nullcontext():
            getattr(self, name)(f"{name} {self.count} " + "." * 200)
        for depth, node in enumerate(self.session.nodes(), 1):
            self.nodes.setdefault(node.id, self.path[:depth])

    def question(self, text):
        return HumanMessage(text, id="x" * self.rng.choice([0, 300]) + str(self.count))

    def send(self, messages, text, config=None):
        self.graph.invoke({"messages": messages}, config or thread())
        self.path += [text, f"re {text}"]
        self.editable.add(text)

    def ask(self, text):
        self.send(self.rng.choice([text, [("user", text)], [self.question(text)]]), text)

    def resend(self, text):
        self.send([*as_json(self.session.history()), self.question(text)], text)

    def sum(self, text):
        self.send([self.question(text)], text)
        if self.session.history()[-1].text.startswith("gist"):
            self.path.append(f"gist {text}")

    def bad(self, text):
        self.graph.invoke({"messages": [self.question(text)]}, thread())
        self.path.append(f"re {text}")

    def append(self, text):
        known = self.rng.choice([[], self.session.history(), self.session.transcript()])
        self.session.append([*as_json(known), self.question(text), reply(text)])
        self.path += [text, f"re {text}"]

    def cached(self, text):
        answers = [m for m in self.session.transcript() if m.type == "ai"] or [reply(text)]
        again = self.rng.choice(answers)
        self.memory.chat_history("t").add_messages([self.question(text), again])
        self.path += [text, again.text]

    def compact(self, _):
        self.session.compact()

    def pick(self, fits):
        found = [(i, node) for i, node in enumerate(self.session.nodes()) if fits(node.message)]
        depth, node = self.rng.choice(found) if found else (len(self.path), None)
        del self.path[depth:]
        return node

    def retry(self, text):
        if node := self.pick(lambda message: message.type == "human"):
            self.session.checkout(node.parent_id)
            self.session.append([*as_json([node.message]), reply(text)])
            self.path += [node.message.text, f"re {text}"]

    def edit(self, text):
        if node := self.pick(lambda message: message.text in self.editable):
            self.send(
                [HumanMessage(text, id=node.message.id)], text, self.session.config_at(node.id)
            )

    def switch(self, _):
        if self.nodes:
            node_id, start = self.rng.choice(list(self.nodes.items()))
            self.session.switch(node_id)
            self.path = [path for path in self.nodes.values() if path[: len(start)] == start][-1][:]


MOVES = ["ask", "resend", "sum", "bad", "append", "cached", "compact", "retry", "edit", "switch"]


@pytest.mark.parametrize(("seed", "channel"), list(enumerate([*CHANNELS] * 2)))
def test_any_moves_give_the_conversation_that_a_person_expects(open_memory, url, seed, channel):
    rng = random.Random(seed)
    chat = Chat(open_memory, CHANNELS[channel], rng)
    for name in rng.sample(MOVES * 3, 30):
        chat.move(name)

        transcript, info = chat.session.transcript(), chat.session.info()
        assert texts(transcript) == chat.path, name
        assert all(m.usage_metadata == USAGE for m in transcript if m.type == "ai"), name
        if info:
            first = next((m.text for m in transcript if m.type == "human"), None)
            assert info.title == (first and first[:80])
            state = chat.graph.get_state(thread()).values["messages"]
            assert state[-1].id == transcript[-1].id, name
    assert run("check", "--db", url).ok
