"""The text of a message that search can find."""

import re

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import ERASED, calls_of, kind_of, readable
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.tree import NODE_PREFIX

RECALL_TOOLS = ("search_history", "read_message")
"""The calls and results of these tools only repeat other messages, so they are not indexed."""
_RECALLED = re.compile(rf"(Today is .*\n)?\[{NODE_PREFIX}\d+:\d+\] ")


def searchable_text(body: Body) -> str:
    message = body.value if isinstance(body.value, BaseMessage) else body.message()
    text = readable(message, [c for c in calls_of(message) if c.get("name") not in RECALL_TOOLS])
    # A caller may save a result without its tool's name, so search results are known by form too.
    recalled = kind_of(message) == "tool" and (
        message.name in RECALL_TOOLS or _RECALLED.match(text)
    )
    if recalled or message.content == ERASED:
        return ""
    return f"{message.name}: {text}" if message.name and text else text
