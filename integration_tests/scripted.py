"""A scripted chat model, and small helpers for building and checking conversations."""

import uuid
from collections.abc import Callable
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic import Field


class Scripted(BaseChatModel):
    """Gives its `replies` in order, then what `otherwise` makes of the request.

    A reply is a text, a message, or an exception to raise.
    """

    replies: list[Any] = Field(default_factory=list)
    otherwise: Callable[[list], Any] = lambda messages: f"re: {messages[-1].text[:40]}"
    requests: list[list] = Field(default_factory=list)
    bound_tools: list[Any] = Field(default_factory=list)

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        self.bound_tools = list(tools)
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.requests.append(messages)
        reply = self.replies.pop(0) if self.replies else self.otherwise(messages)
        if isinstance(reply, Exception):
            raise reply
        message = AIMessage(reply) if isinstance(reply, str) else reply.model_copy()
        return ChatResult(generations=[ChatGeneration(message=message)])


def calling(name, /, **args):
    """An AI message with one tool call."""
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": uuid.uuid4().hex[:12]}])


def thread(thread_id="t", **configurable):
    return {"configurable": {"thread_id": thread_id, **configurable}}


def agent_of(memory, model=None, tools=(), *, middleware=None, **options):
    """An agent on the memory's checkpointer, and by default with its middleware."""
    return create_agent(
        model or Scripted(),
        list(tools),
        checkpointer=memory.checkpointer,
        middleware=[memory.middleware()] if middleware is None else middleware,
        **options,
    )


def texts(messages):
    return [message.text for message in messages]


def assert_whole_pairs(messages):
    """Every call is followed at once by its results, and no id is used twice."""
    waiting, seen = set(), set()
    for index, message in enumerate(messages):
        if message.type == "tool":
            assert message.tool_call_id in waiting, f"message {index} is a result without a call"
            waiting.remove(message.tool_call_id)
            continue
        assert not waiting, f"calls {waiting} have no result before message {index}"
        if message.type == "ai":
            for call in [*message.tool_calls, *message.invalid_tool_calls]:
                assert call["id"] not in seen, f"message {index} repeats the id {call['id']}"
                waiting.add(call["id"])
                seen.add(call["id"])
    assert not waiting, f"calls {waiting} have no result"
