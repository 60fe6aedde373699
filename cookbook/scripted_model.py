"""A stand-in for a chat model, so that the recipes need no API key.

For a real one, replace `scripted(...)` with `init_chat_model("provider:name")`.
"""

import itertools
import uuid

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **kwargs):
        return self


def scripted(*replies):
    """A model that gives these texts or messages in order, and then starts over."""
    return ScriptedModel(messages=itertools.cycle(replies), disable_streaming=True)


def call(tool, /, **args):
    """A reply that calls a tool."""
    return AIMessage("", tool_calls=[{"name": tool, "args": args, "id": uuid.uuid4().hex}])
