"""A model that streams, and ways to drive an agent, for the tests of leased runs."""

import asyncio
import json
import threading
import time

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool

from integration_tests.scripted import Scripted

PATIENCE = 60


class Streaming(Scripted):
    """A reply may also be a list: texts and chunks to stream, and functions to call between."""

    streaming: bool = False

    def _stream(self, messages, *args, **kwargs):
        self.requests.append(messages)
        reply = self.replies.pop(0) if self.replies else self.otherwise(messages)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, AIMessage):
            calls = [{**call, "args": json.dumps(call["args"])} for call in reply.tool_calls]
            chunks = [{**call, "index": index} for index, call in enumerate(calls)]
            reply = [AIMessageChunk(reply.content, tool_call_chunks=chunks)]
        for part in [reply] if isinstance(reply, str) else reply:
            if callable(part):
                part()
            else:
                yield ChatGenerationChunk(
                    message=AIMessageChunk(part) if isinstance(part, str) else part
                )


class Gate:
    """Holds up whoever calls it, until it is opened."""

    def __init__(self, event=threading.Event):
        self.reached, self.opened = event(), event()

    def __call__(self):
        self.reached.set()
        assert self.opened.wait(PATIENCE)

    def wait(self):
        assert self.reached.wait(PATIENCE)


def tool_that(effect, name="pay"):
    @tool(name)
    def run(amount: int = 1) -> str:
        """Has an effect."""
        effect()
        return f"{name} done"

    return run


def stream(session, agent, given, **options):
    with session.run() as run:
        list(agent.stream(given, run.config, stream_mode="messages", **options))
    return run


def astream(session, agent, given, **options):
    async def main():
        async with session.arun() as run:
            async for _ in agent.astream(given, run.config, stream_mode="messages", **options):
                pass
        return run

    return asyncio.run(main())


def invoke(session, agent, given, **options):
    with session.run() as run:
        agent.invoke(given, run.config, **options)
    return run


def ainvoke(session, agent, given, **options):
    async def main():
        async with session.arun() as run:
            await agent.ainvoke(given, run.config, **options)
        return run

    return asyncio.run(main())


def until(condition, pause=0.01):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return found
