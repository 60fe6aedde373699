"""Replaying a recorded conversation through `create_agent`."""

import json
from collections import deque
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, hook_config
from langchain_core.messages import convert_to_messages
from langchain_core.tools import StructuredTool

from integration_tests.scripted import Scripted, thread


def conversations(path):
    """The message lists of a JSON Lines file, whose messages are in OpenAI's form."""
    with Path(path).open(encoding="utf-8") as lines:
        return [convert_to_messages(json.loads(line)["messages"]) for line in lines]


class Recording(AgentMiddleware):
    """Answers tool calls from the script, and ends a turn when the user is next to speak."""

    def __init__(self, script):
        self.script = script

    @hook_config(can_jump_to=["end"])
    def before_model(self, state, runtime):
        return None if self.script and self.script[0].type == "ai" else {"jump_to": "end"}

    def wrap_tool_call(self, request, handler):
        return self.script.popleft().model_copy()


def replay(memory, thread_id, messages, on_request, model=None):
    """Says the whole conversation. `on_request` gets each list that the model is sent."""
    script = deque(messages)

    def answer(request):
        on_request(request)
        model.requests.clear()
        return script.popleft()

    model = model or Scripted()
    model.otherwise = answer
    names = {call["name"] for m in messages if m.type == "ai" for call in m.tool_calls}
    tools = [StructuredTool.from_function(lambda: "", name=n, description=n) for n in sorted(names)]
    agent = create_agent(
        model,
        tools,
        checkpointer=memory.checkpointer,
        middleware=[Recording(script), memory.middleware()],
    )
    while script:
        said = []
        while script and script[0].type != "ai":
            said.append(script.popleft().model_copy())
        agent.invoke({"messages": said}, {**thread(thread_id), "max_concurrency": 1})
