"""The text of a message that search can find."""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from langchain_session_memory.messages import ERASED, calls_of, content_text
from langchain_session_memory.tree.body import Body

RECALL_TOOLS = ("search_history", "read_message")
"""The calls and results of these tools only repeat other messages, so they are not indexed."""


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _strings(inner)
    elif value is not None:
        yield str(value)


def searchable_text(body: Body) -> str:
    message = body.value if isinstance(body.value, BaseMessage) else body.message()
    parts = [content_text(message.content)]
    if parts == [ERASED]:
        return ""
    if isinstance(message, ToolMessage) and message.name:
        parts = [] if message.name in RECALL_TOOLS else [f"{message.name}:", *parts]
    for call in calls_of(message):
        if call.get("name") not in RECALL_TOOLS:
            parts += _strings([call.get("name"), call.get("args")])
    return " ".join(filter(None, parts))
