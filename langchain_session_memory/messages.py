"""Reading an item of a message list, which may be a message or any of its raw forms."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)

CALL_BLOCKS = ("tool_use", "tool_call", "function_call")
"""The types of content block that repeat one of a message's tool calls."""
ERASED = "[erased]"
SUMMARY_KEY = "session_memory_summary"
SUMMARY, OTHER = "summary", "other"
"""The roles that are never nodes: a summary, ours or LangChain's, and what is not a message."""

_ROLES = (
    (HumanMessage, "human"),
    (AIMessage, "ai"),
    (ToolMessage, "tool"),
    (SystemMessage, "system"),
)


@dataclass(frozen=True)
class SummaryMark:
    """What one of our summary messages records about its range. The numbers are node numbers."""

    first: int
    last: int
    pinned: int
    """A human message within the range that stays verbatim after the summary, or 0."""
    newest: int
    """The session's newest node when the summary was stored."""
    skills: list[list[str]]
    """The block and key of each skill that was still loaded at the end of the range."""


def is_summary(message: object) -> bool:
    """Whether this is a summary that compaction made."""
    return isinstance(message, HumanMessage) and SUMMARY_KEY in message.additional_kwargs


def mark_of(item: Any) -> SummaryMark | None:
    try:
        return SummaryMark(**item.additional_kwargs[SUMMARY_KEY]) if is_summary(item) else None
    except TypeError:
        return None


def as_message(item: Any) -> BaseMessage | None:
    if isinstance(item, BaseMessage):
        return item
    try:
        return convert_to_messages([item])[0]
    except Exception:
        return None


def is_dumped(item: Any) -> bool:
    """Whether the item is in the form that LangChain's `dumpd` gives."""
    return type(item) is dict and "lc" in item and isinstance(item.get("kwargs"), dict)


def id_of(item: Any) -> str | None:
    """Return the item's own id, without converting it: that would invent an id for a raw form."""
    if is_dumped(item):
        item = item["kwargs"]
    found = item.get("id") if isinstance(item, dict) else getattr(item, "id", None)
    return found if found and isinstance(found, str) else None


def role_of(message: BaseMessage | None) -> str:
    if message is None or isinstance(message, RemoveMessage):
        return OTHER
    if is_summary(message) or message.additional_kwargs.get("lc_source") == "summarization":
        return SUMMARY
    if isinstance(message, ChatMessage) and message.role in ("user", "human"):
        return "human"
    return kind_of(message)


def kind_of(message: BaseMessage) -> str:
    """Return the role of the message's class, cached because `isinstance` is slow on pydantic."""
    return _class_role(type(message))


@lru_cache(maxsize=256)
def _class_role(cls: type) -> str:
    return next((role for kind, role in _ROLES if issubclass(cls, kind)), "chat")


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):
        return str(value)


def block_text(block: Any) -> str:
    """Return a content block's text. Media, thinking and tool calls have none."""
    if not isinstance(block, dict):
        return str(block)
    if isinstance(block.get("text"), str) and block.get("type") != "reasoning":
        return str(block["text"])
    if "json" in block:
        return to_json(block["json"])
    inner = block.get("content")
    if isinstance(inner, str | list):
        return content_text(inner)
    return "" if "type" in block else to_json(block)


def content_text(content: Any) -> str:
    if not isinstance(content, list):
        return str(content)
    return "\n".join(filter(None, map(block_text, content)))


def calls_of(message: BaseMessage) -> list[Any]:
    """Return the tool calls that need a result. Model providers are sent the invalid ones too."""
    if kind_of(message) != "ai":
        return []
    fields = message.__dict__
    return [*fields["tool_calls"], *fields["invalid_tool_calls"]]


def full_text(message: BaseMessage) -> str:
    """The message's text and its tool calls."""
    calls = (f"{call.get('name')}({to_json(call.get('args'))})" for call in calls_of(message))
    return "\n".join(filter(None, [content_text(message.content), *calls]))
