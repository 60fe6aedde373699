"""All caches together stay within twice `cache_bytes`, in real memory, whatever they hold."""

import gc
import secrets
import tracemalloc

import numpy as np
import pytest
from langchain_core.messages import AIMessage, ToolMessage

from integration_tests.scripted import Scripted, agent_of, thread
from integration_tests.test_caches import steps
from langchain_session_memory import SessionMemory

CACHE_BYTES = 2**18


def result(content="ok", **fields):
    call = AIMessage("", tool_calls=[{"name": "query", "args": {}, "id": "c"}])
    return ["Query", call, ToolMessage(content, tool_call_id="c", **fields)]


def rows(count):
    return [{"id": number, "at": [number]} for number in range(count)]


MESSAGES = {
    "emoji": lambda: ["😀" + "word " * 3000],
    "artifact": lambda: result(artifact=rows(300)),
    "sets": lambda: result(artifact=[{number} for number in range(150)]),
    "array": lambda: result(artifact=np.ones(10_000)),
    "blocks": lambda: result([{"type": "text", "text": str(number)} for number in range(200)]),
    "small fields": lambda: [AIMessage("a", response_metadata={"v": [[]] * 1500})],
}


def held_after(use, times=20):
    """The bytes that so many sessions leave allocated."""
    use("warm")
    tracemalloc.start()
    try:
        for number in range(times):
            use(f"s{number}")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.fixture
def memory():
    with SessionMemory(":memory:", cache_bytes=CACHE_BYTES, token_counter=len) as memory:
        memory._trees._index = lambda _: None  # Indexing would allocate at any moment.
        yield memory


@pytest.mark.parametrize("kind", MESSAGES)
def test_messages(memory, kind):
    agent = agent_of(memory, model := Scripted())

    def use(name):
        agent.invoke({"messages": [*MESSAGES[kind](), "Go on"]}, thread(name))
        model.requests.clear()

    assert held_after(use) <= 2 * CACHE_BYTES


def test_the_values_of_other_channels(memory):
    graph = steps(memory, *[lambda state: {"files": state["files"]}] * 2)

    def use(name):
        files = {"a": [{number} for number in range(300)]}
        graph.invoke({"messages": "hi", "files": files}, thread(name))

    assert held_after(use) <= 2 * CACHE_BYTES


def test_the_metadata_of_sessions(memory):
    def use(name):
        memory.session(name).append("hi")
        memory.session(name).set_metadata({"note": secrets.token_hex(8000)})

    assert held_after(use, 100) <= 2 * CACHE_BYTES
