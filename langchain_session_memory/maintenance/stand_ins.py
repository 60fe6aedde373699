"""What takes the place of an erased message."""

from collections.abc import Container
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_session_memory.messages import (
    ERASED,
    SUMMARY_KEY,
    as_message,
    calls_of,
    is_dumped,
    role_of,
)
from langchain_session_memory.tree.body import with_content

NO_TOOL = "erased"
"""The name of an erased call that could still run. Under its own name, the tool would run with its
default arguments. A tool node answers this one with an error."""


def stand_in(item: Any, waiting: Container[str]) -> Any:
    """The message with only its role, id and tool pairing, in the form that it had.

    `waiting` holds the ids of the calls that have no result yet.
    """
    message = as_message(item)
    item = message if is_dumped(item) else item
    calls = [
        (call.get("id"), NO_TOOL if call.get("id") in waiting else call.get("name") or "unknown")
        for call in (calls_of(message) if message else ())
    ]
    if isinstance(item, dict):
        raw = {name: item[name] for name in ("role", "type", "id", "tool_call_id") if name in item}
        if calls:
            raw["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}
                for call_id, name in calls
            ]
        return with_content(raw, ERASED)
    if not isinstance(item, BaseMessage):
        return with_content(item, ERASED)
    if isinstance(item, ToolMessage):
        return ToolMessage(ERASED, id=item.id, tool_call_id=item.tool_call_id, name=item.name)
    if role_of(message) == "ai":
        blank = [{"id": call_id, "name": name, "args": {}} for call_id, name in calls]
        return AIMessage(ERASED, id=item.id, tool_calls=blank)
    marks = {k: v for k, v in item.additional_kwargs.items() if k in (SUMMARY_KEY, "lc_source")}
    kind = SystemMessage if role_of(message) == "system" else HumanMessage
    return kind(ERASED, id=item.id, additional_kwargs=marks)
