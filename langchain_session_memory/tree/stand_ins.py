"""What takes the place of an erased message, and how one is known when it is sent again.

A client that keeps messages as JSON sends them back in another form, so with another digest. An
erasure therefore stores *fingerprints*, which stay the same in every form and hold no text.
"""

from collections.abc import Container, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from ..messages import (
    ERASED,
    SUMMARY_KEY,
    as_message,
    calls_of,
    content_text,
    is_dumped,
    role_of,
    unwrapped,
    with_arguments,
    with_content,
)
from ..storage.codec import digest_of

NO_TOOL = "erased"
"""The name of every erased call. Under its own name, a replay would run the tool with its default
arguments. A tool node answers this one with an error."""
_TOOLS_KEY = "erased_calls"
_COMPACTION = "compaction"
_BLOCK_TEXTS = ("content", "old", "description", "query")


def stand_in(item: Any) -> Any:
    """The message with only its role, id and tool pairing, in the form that it had."""
    message = as_message(item)
    item = message if is_dumped(item) else item
    calls = [(c.get("id"), tool_of(message, c)) for c in calls_of(message)] if message else []
    if isinstance(item, dict):
        raw = {name: item[name] for name in ("role", "type", "id", "tool_call_id") if name in item}
        if calls:
            empty = {"name": NO_TOOL, "arguments": "{}"}
            raw["tool_calls"] = [{"id": i, "type": "function", "function": empty} for i, _ in calls]
        return with_content(raw, ERASED)
    if not isinstance(item, BaseMessage):
        return with_content(item, ERASED)
    if isinstance(item, ToolMessage):
        return ToolMessage(ERASED, id=item.id, tool_call_id=item.tool_call_id, name=item.name)
    if role_of(message) == "ai":
        blank = [{"id": call_id, "name": NO_TOOL, "args": {}} for call_id, _ in calls]
        tools = {_TOOLS_KEY: {str(call_id): name for call_id, name in calls}} if calls else {}
        return AIMessage(ERASED, id=item.id, tool_calls=blank, response_metadata=tools)
    marks = {k: v for k, v in item.additional_kwargs.items() if k in (SUMMARY_KEY, "lc_source")}
    kind = SystemMessage if role_of(message) == "system" else HumanMessage
    return kind(ERASED, id=item.id, additional_kwargs=marks)


def tool_of(message: BaseMessage, call: Mapping[str, Any]) -> str | None:
    """The tool that a call of this message named, also if the call was erased since."""
    name: str | None = call.get("name")
    return message.response_metadata.get(_TOOLS_KEY, {}).get(str(call.get("id"))) or name


def without_erased(item: Any, erased: Container[str | None]) -> Any:
    """The item, less whatever in it has one of the `erased` fingerprints."""
    if (message := as_message(item)) is None:
        return item
    names = filter(None, (message.id, getattr(message, "tool_call_id", None)))
    if any(fingerprint(message, name) in erased for name in names):
        return stand_in(item)
    return without_parts(item, erased)


def without_parts(item: Any, erased: Container[str | None]) -> Any:
    """The item, less the provider's summaries and block tools' texts with these fingerprints."""
    if (message := as_message(item)) is None:
        return item
    if any(summary in erased for summary in summaries_in(message)):
        kept = [block for block in message.content if summary_fingerprint(block) not in erased]
        noted = {**message.response_metadata, _COMPACTION: ERASED}
        update = {"content": kept or ERASED, "response_metadata": noted}
        item = message = message.model_copy(update=update)
    if not any(call_fingerprint(call) in erased for call in calls_of(message)):
        return item
    message, changed = message.model_copy(deep=True), {}
    for call in calls_of(message):
        if call_fingerprint(call) in erased:
            call["args"] = changed[call["id"]] = without_text(call["args"])
            call.update({"error": None} if "error" in call else {})
    if isinstance(message.content, list):
        message.content = [with_arguments(block, changed) for block in message.content]
    for name in ("tool_calls", "function_call"):  # Model clients repeat the calls here too.
        message.additional_kwargs.pop(name, None)
    return message


def without_text(args: Any) -> Any:
    """The arguments of a block tool's call, with only those that say where and how it wrote."""
    if not isinstance(args, dict):
        return ERASED
    return {name: ERASED if v and name in _BLOCK_TEXTS else v for name, v in args.items()}


def hashed(value: object) -> str:
    """The one hash by which erasure compares things. Most of its results are stored."""
    return digest_of(ascii(value).encode())


def fingerprint(message: BaseMessage, name: str | None) -> str:
    """A hash of what a message says under `name`: its own id, or that of the call it answers."""
    text = content_text(message.content).strip()
    said = text or [*map(call_fingerprint, calls_of(message))] or message.content
    return hashed((name, role_of(message), said))


def said_by(message: BaseMessage) -> str | None:
    """A hash of a message's text and calls, or None if it has neither.

    Unlike a fingerprint it has no id or role, as a subagent's answer becomes a tool's result.
    """
    text = content_text(message.content).strip() or message.content
    calls = [(call["name"], call["args"]) for call in calls_of(message)]
    return hashed((text, calls)) if text != ERASED and (text or calls) else None


def call_fingerprint(call: Mapping[str, Any]) -> str:
    args = call["args"]
    # A client may put the arguments in another order.
    args = sorted(args.items(), key=ascii) if isinstance(args, dict) else args
    return hashed((call.get("id"), args))


def summary_fingerprint(block: Any) -> str | None:
    """A hash of a content block in which Claude or OpenAI summarised. None for other blocks."""
    if (block := unwrapped(block)).get("type") != _COMPACTION:
        return None
    return hashed(block.get("content") or block.get("encrypted_content"))


def summaries_in(message: BaseMessage) -> dict[str, Any]:
    """The blocks in which a model provider summarised, by fingerprint."""
    blocks = message.content if isinstance(message.content, list) else ()
    return {found: block for block in blocks if (found := summary_fingerprint(block))}
