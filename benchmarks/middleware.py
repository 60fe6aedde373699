"""The time that the middleware adds to a model call, at a window of 100,000 tokens."""

import statistics
import tempfile
import time
from itertools import accumulate
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langgraph.checkpoint.memory import InMemorySaver

from benchmarks.harness import data, table
from benchmarks.prefix import size_of
from benchmarks.replaying import conversations
from integration_tests.scripted import Scripted, thread
from langchain_session_memory import Block, Compaction, SessionMemory

WINDOW_TOKENS = 100_000
CALLS = 60


def window(messages):
    """The start of the conversation, through the answer that fills the window."""
    for index, size in enumerate(accumulate(map(size_of, messages))):
        if (
            size >= WINDOW_TOKENS
            and messages[index].type == "ai"
            and not messages[index].tool_calls
        ):
            return [message.model_copy() for message in messages[: index + 1]]
    raise ValueError("The conversation is too short.")


def stopwatch(name, times):
    """A middleware that notes the CPU time of all that runs inside it."""

    @wrap_model_call(name=name)
    def timed(request, handler):
        start = time.thread_time()
        response = handler(request)
        times.append(time.thread_time() - start)
        return response

    return timed


def measure(memory, checkpointer, messages):
    """Milliseconds for each call: from outside the middleware, less from inside it."""
    outer, inner = [], []
    middleware = [stopwatch("outer", outer), memory.middleware(), stopwatch("inner", inner)]
    agent = create_agent(Scripted(), checkpointer=checkpointer, middleware=middleware)
    agent.invoke({"messages": [*messages, "Go on."]}, thread())
    for _ in range(CALLS):
        agent.invoke({"messages": "Go on."}, thread())
    return [1000 * (total - model) for total, model in zip(outer, inner, strict=True)][1:]


def main():
    (messages,) = conversations(data("coding.jsonl"))
    messages = window(messages)
    rows = []
    for name, other in [("memory.checkpointer", None), ("InMemorySaver", InMemorySaver())]:
        with (
            tempfile.TemporaryDirectory() as folder,
            SessionMemory(
                Path(folder) / "memory.db",
                blocks=[Block("soul", provider="You write code."), Block("memory")],
                compaction=Compaction(str, after_tokens=2 * WINDOW_TOKENS),
            ) as memory,
        ):
            times = measure(memory, other or memory.checkpointer, messages)
        rows.append([name, statistics.mean(times), statistics.median(times), min(times)])
    title = f"CPU ms a call: {len(messages)} messages, {sum(map(size_of, messages)):,} tokens"
    table(title, ["Checkpointer", "Mean", "Median", "Least"], rows)
