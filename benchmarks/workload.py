"""The turn that is measured, a question, a tool call and an answer, and the savers that run it."""

import functools
import itertools
import random
import string
from contextlib import contextmanager
from typing import Annotated

from deepagents import create_deep_agent
from langchain.agents import AgentState, create_agent
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langchain_core.utils.uuid import uuid7
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph.message import _messages_delta_reducer

from benchmarks.harness import data, is_postgres
from benchmarks.replaying import conversations
from integration_tests.scripted import Scripted, thread
from langchain_session_memory import SessionMemory

SAVERS = {
    "floor": "floor",
    "ours": "this package",
    "stock": "official saver",
    "delta": "official, DeltaChannel",
}
_ID_LETTERS = string.ascii_letters + string.digits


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
def talker_of(saver, location, deep=False, leased=False):
    """A Talker on a newly opened saver, which is a key of SAVERS."""
    build = create_deep_agent if deep else create_agent
    if saver == "floor":
        yield Talker(Floor(), build=build)
    elif saver == "ours":
        with SessionMemory(location) as memory:
            if leased:
                yield LeasedTalker(memory)
            else:
                yield Talker(memory.checkpointer, memory=memory, build=build)
    else:
        kind = PostgresSaver if is_postgres(location) else SqliteSaver
        with kind.from_conn_string(location) as official:
            official.setup()
            schema = {"state_schema": DeltaState} if saver == "delta" else {}
            yield Talker(official, build=build, **schema)


@functools.cache
def _texts():
    said = [m for messages in conversations(data("support.jsonl")) for m in messages if m.text]
    return {kind: [m.text for m in said if m.type == kind] for kind in ("human", "tool", "ai")}


def text(kind, number):
    """Numbered, so that no text repeats and can be stored as a reference."""
    texts = _texts()[kind]
    return f"{texts[number % len(texts)]} #{number}"


def reply(number, is_call, messages_before):
    """The turn's tool call or its answer, with every field that ChatOpenAI fills in.

    The ids are random, as OpenAI's are, so they do not compress.
    """
    chance = random.Random(2 * number + is_call)
    response_id, call_id = ("".join(chance.choices(_ID_LETTERS, k=size)) for size in (29, 24))
    content = "" if is_call else text("ai", number)
    calls = [{"name": "lookup", "args": {"number": number}, "id": f"call_{call_id}"}]
    sent, made = 80 * messages_before + chance.randrange(80), 14 + len(content) // 4
    cached = sent // 128 * 128 if sent > 1024 else 0
    return AIMessage(
        content,
        id=f"lc_run--{uuid7()}-0",
        tool_calls=calls if is_call else [],
        additional_kwargs={"refusal": None},
        response_metadata={
            "token_usage": {
                "completion_tokens": made,
                "prompt_tokens": sent,
                "total_tokens": sent + made,
                "completion_tokens_details": {
                    "accepted_prediction_tokens": 0,
                    "audio_tokens": 0,
                    "reasoning_tokens": 0,
                    "rejected_prediction_tokens": 0,
                    "text_tokens": None,
                },
                "prompt_tokens_details": {
                    "audio_tokens": 0,
                    "cache_write_tokens": None,
                    "cached_tokens": cached,
                    "image_tokens": None,
                    "text_tokens": None,
                },
            },
            "model_provider": "openai",
            "model_name": "gpt-4.1-2025-04-14",
            "system_fingerprint": "fp_b3f1157249",
            "id": f"chatcmpl-{response_id}",
            "service_tier": "default",
            "finish_reason": "tool_calls" if is_call else "stop",
            "logprobs": None,
            "normalized_finish_reason": "tool_call" if is_call else "stop",
        },
        usage_metadata={
            "input_tokens": sent,
            "output_tokens": made,
            "total_tokens": sent + made,
            "input_token_details": {"audio": 0, "cache_read": cached},
            "output_token_details": {"audio": 0, "reasoning": 0},
        },
    )


def past_turns(count, start=0):
    messages = []
    for number in range(start, start + count):
        call = reply(number, True, len(messages) + 1)
        messages += [
            HumanMessage(text("human", number)),
            call,
            ToolMessage(text("tool", number), tool_call_id=call.tool_calls[0]["id"], name="lookup"),
            reply(number, False, len(messages) + 3),
        ]
    return messages


@tool
def lookup(number: int) -> str:
    """Look up a record."""
    return text("tool", number)


class Talker:
    """An agent, and the user who talks to it."""

    def __init__(self, saver, *, memory=None, build=create_agent, **options):
        self.numbers = itertools.count(1_000_000)
        self.memory = memory
        self.model = Scripted(otherwise=self._answer)
        self.agent = build(self.model, [lookup], checkpointer=saver, **options)

    def _answer(self, messages):
        self.model.requests.clear()
        number = int(messages[-1].text.rpartition("#")[2])
        return reply(number, messages[-1].type == "human", len(messages))

    def catch_up(self):
        """Do the indexing that is still due: a search has to, since it covers all that is saved."""
        if self.memory:
            self.memory.search("unsaid")

    def question(self):
        return HumanMessage(text("human", next(self.numbers)))

    def turn(self, name="t", before=()):
        return self.agent.invoke({"messages": [*before, self.question()]}, thread(str(name)))


class LeasedTalker(Talker):
    """As the docs recommend for a chat: with the middleware, and each turn under a lease."""

    def __init__(self, memory):
        super().__init__(memory.checkpointer, memory=memory, middleware=[memory.middleware()])

    def turn(self, name="t", before=()):
        with self.memory.session(str(name)).run() as run:
            return self.agent.invoke({"messages": [*before, self.question()]}, run.config)
