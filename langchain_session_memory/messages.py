"""Reading an item of a message list, which may be a message or any of its raw forms."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar, cast
from urllib.parse import unquote
from uuid import uuid4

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

T = TypeVar("T")

CALL_BLOCKS = ("tool_use", "tool_call", "function_call")
"""The types of content block that repeat one of a message's tool calls."""
ERASED = "[erased]"
SUMMARY_KEY = "session_memory_summary"
SUMMARY, OTHER = "summary", "other"
"""The roles that are never nodes: a summary, ours or LangChain's, and what is not a message."""

_UNSAID = (
    *CALL_BLOCKS,
    "invalid_tool_call",
    "thinking",
    "redacted_thinking",
    "reasoning",
    "reasoning_content",
)
_ATTACHMENT = re.compile(r"(input_)?(image|audio|video|file|document|media|text-plain)(_url)?")
_OPAQUE = re.compile(r"encrypted_.*|.*signature|base64|cache_control|cachePoint|extras|index|type")
"""The fields of a content block that are meant for the model provider and not for a reader."""
_BASE64 = re.compile(r"(data:[^,]*,)?[A-Za-z0-9+/=]{200}")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')

_SUMMARY_ID = re.compile("summary-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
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
    """Whether this is a summary that compaction made, also if a client has dropped its mark."""
    marked = isinstance(message, HumanMessage) and SUMMARY_KEY in message.additional_kwargs
    return marked or is_summary_id(id_of(message))


def is_summary_id(message_id: str | None) -> bool:
    return bool(message_id and _SUMMARY_ID.fullmatch(message_id))


def mark_of(item: Any) -> SummaryMark | None:
    try:
        return SummaryMark(**item.additional_kwargs[SUMMARY_KEY]) if is_summary(item) else None
    except (TypeError, KeyError, AttributeError):
        return None


def as_message(item: Any) -> BaseMessage | None:
    if isinstance(item, BaseMessage):
        return item
    try:
        return convert_to_messages([item])[0]
    except Exception:
        return None


def with_content(item: T, content: Any) -> T:
    """A copy of the item with other content, in the form that it has."""
    old: Any = item
    if isinstance(old, BaseMessage):
        new: Any = old.model_copy(update={"content": content})
    elif isinstance(old, dict):
        new = {**old, "content": content}
    else:
        new = content if isinstance(old, str) else type(old)((old[0], content))
    return cast(T, new)


def with_arguments(block: Any, by_call_id: Mapping[Any, Any]) -> Any:
    """Model clients repeat a call in a content block, which must change with the call."""
    is_call = isinstance(block, dict) and block.get("type") in CALL_BLOCKS
    if not is_call or (args := by_call_id.get(block.get("call_id") or block.get("id"))) is None:
        return block
    text = to_json(args)
    forms = {"input": args, "args": args, "arguments": text, "partial_json": text}
    return block | {name: value for name, value in forms.items() if name in block}


def unwrapped(block: Any) -> dict[str, Any]:
    """A content block in its model provider's own form, which LangChain's standard form wraps."""
    if isinstance(block, dict) and block.get("type") == "non_standard":
        block = block.get("value")
    return block if isinstance(block, dict) else {}


def is_dumped(item: Any) -> bool:
    """Whether the item is in the form that LangChain's `dumpd` gives."""
    return type(item) is dict and "lc" in item and isinstance(item.get("kwargs"), dict)


def id_of(item: Any) -> str | None:
    """Return the item's own id, without converting it: that would invent an id for a raw form."""
    if is_dumped(item):
        item = item["kwargs"]
    found = item.get("id") if isinstance(item, dict) else getattr(item, "id", None)
    return found if found and isinstance(found, str) else None


def with_id(message: BaseMessage) -> BaseMessage:
    """The message, or if it has no id a copy with a new one."""
    return message if message.id else message.model_copy(update={"id": str(uuid4())})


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


def speaker(message: BaseMessage) -> str:
    """Return who spoke: the role, with the name of the person, agent or tool if there is one."""
    role = getattr(message, "role", None) or role_of(message)
    return f"{role} ({message.name})" if message.name else str(role)


def readable(message: BaseMessage, calls: list[Any] | None = None) -> str:
    """Return what a person reading the chat would see of a message, apart from its `speaker`.

    That is its text, a note for each attachment, structured content as the words that it holds,
    and its tool calls, or only those in `calls`. Thinking and encoded data are left out.
    """
    content = message.content
    typed = isinstance(content, str) and kind_of(message) != "tool"
    lines = [str(content) if typed else _words(content)]
    lines += map(readable_call, calls_of(message) if calls is None else calls)
    return "\n".join(filter(None, lines))


def readable_call(call: Any) -> str:
    return f"{call.get('name')}({_unescaped(to_json(call.get('args')))})"


def attachment_kind(block: Any) -> str | None:
    """Return the kind of image, sound or file that a content block holds, if it holds one."""
    if isinstance(block, dict) and _ATTACHMENT.fullmatch(kind := _block_kind(block)):
        return kind if "type" in block or isinstance(block[kind], dict) else None
    return None


def attachment_note(block: Any) -> str | None:
    """Return the line that names a content block's attachment, if it has one."""
    return (kind := attachment_kind(block)) and _attachment(kind, block).partition("\n")[0]


def _block_kind(block: dict[str, Any]) -> str:
    # Bedrock's content blocks have no type, and one key that names their kind.
    return str(block.get("type") or (next(iter(block)) if len(block) == 1 else ""))


def _words(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "\n".join(filter(None, map(_words, value)))
    if not isinstance(value, dict):
        return "" if isinstance(value, bytes | None) else _unescaped(str(value))
    kind = _block_kind(value)
    if kind in _UNSAID:
        return ""
    if attachment_kind(value):
        return _attachment(kind, value)
    if "json" in value:  # This is the user's data, whose fields may have any name.
        return _unescaped(to_json(value["json"]))
    if kind.endswith("text") and "text" in value:
        return _words(value["text"])
    fields = (
        (name, _words(inner)) for name, inner in value.items() if not _OPAQUE.fullmatch(str(name))
    )
    return "\n".join(f"{name}: {text}" for name, text in fields if text and not _BASE64.match(text))


def _attachment(kind: str, block: dict[str, Any]) -> str:
    """Return a note with the attachment's name, followed by its text if it is plain text."""
    fields = dict(block)
    for part in (kind, "source", "metadata", "extras"):
        if isinstance(inner := fields.get(part), dict):
            fields |= inner
    url = str(fields.get("url") or fields.get(kind))
    in_url = url.startswith("http") and unquote(url.partition("?")[0].rpartition("/")[2])
    name = fields.get("filename") or fields.get("title") or fields.get("name") or in_url
    text = (
        fields.get("text")
        or fields.get("content")
        or (fields.get("type") == "text" and fields.get("data"))
    )
    note = f"[{kind}: {name}]" if name else f"[{kind}]"
    return f"{note}\n{_words(text)}" if text else note


def _unescaped(text: str) -> str:
    """Undo the escapes in a JSON text, which hide accents and glue an "n" to the next word."""
    if "\\" not in text or not text.lstrip().startswith(("{", "[", '"')):
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    plain = _JSON_STRING.sub(lambda string: f'"{_unescaped(json.loads(string[0]))}"', text)
    return plain.encode(errors="replace").decode()  # An escape can stand for a lone surrogate.
