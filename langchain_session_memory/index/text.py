"""The text of a message that search can find."""

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import ERASED, calls_of, kind_of, readable
from langchain_session_memory.tree.body import Body

RECALL_TOOLS = ("search_history", "read_message")
"""The calls and results of these tools only repeat other messages, so they are not indexed."""


def searchable_text(body: Body) -> str:
    message = body.value if isinstance(body.value, BaseMessage) else body.message()
    if message.content == ERASED or (kind_of(message) == "tool" and message.name in RECALL_TOOLS):
        return ""
    text = readable(message, [c for c in calls_of(message) if c.get("name") not in RECALL_TOOLS])
    return f"{message.name}: {text}" if message.name and text else text
