"""What takes the place of an erased message, and how one is known when it is sent again.

A client that keeps messages as JSON sends them back in another form, so with another digest. An
erasure therefore stores *fingerprints*, which stay the same in every form and hold no text.
"""

import json
from collections.abc import Callable, Container, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_session_memory.messages import (
    CALL_BLOCKS,
    ERASED,
    SUMMARY_KEY,
    as_message,
    calls_of,
    content_text,
    is_dumped,
    role_of,
    with_content,
)
from langchain_session_memory.storage.codec import digest_of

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


def summary_fingerprint(block: Any) -> str | None:
    """Of a content block in which Claude or OpenAI summarised the conversation, else None."""
    if isinstance(block, dict) and block.get("type") == "non_standard":
        block = block.get("value")
    if not isinstance(block, dict) or block.get("type") != _COMPACTION:
        return None
    return digest_of(ascii(block.get("content") or block.get("encrypted_content")).encode())


def without_summaries(item: Any, erased: Container[str | None]) -> Any:
    """The message without those of a model provider's summaries that have these fingerprints."""
    message: Any = as_message(item)
    blocks = message.content if isinstance(message.content, list) else []
    kept = [block for block in blocks if summary_fingerprint(block) not in erased]
    if len(kept) == len(blocks):
        return item
    noted = {**message.response_metadata, _COMPACTION: ERASED}
    return message.model_copy(update={"content": kept or ERASED, "response_metadata": noted})


def without_text(args: Any) -> Any:
    """The arguments of a block tool's call, with only those that say where and how it wrote."""
    if not isinstance(args, dict):
        return ERASED
    return {name: ERASED if v and name in _BLOCK_TEXTS else v for name, v in args.items()}


def with_arguments(item: Any, arguments: Callable[[Mapping[str, Any]], Any]) -> Any:
    """The message with new arguments in its calls, which clients repeat in content and extras."""
    message: Any = as_message(item)
    if all(arguments(call) == call["args"] for call in calls_of(message)):
        return item
    message, changed = message.model_copy(deep=True), {}
    for call in calls_of(message):
        if (args := arguments(call)) != call["args"]:
            call["args"] = changed[call["id"]] = args
            call.update({"error": None} if "error" in call else {})
    for block in (b for b in message.content if isinstance(b, dict)):
        args = changed.get(block.get("call_id") or block.get("id"))
        if args is not None and block.get("type") in CALL_BLOCKS:
            text = json.dumps(args)
            forms = {"input": args, "args": args, "arguments": text, "partial_json": text}
            block.update({name: forms[name] for name in forms.keys() & block.keys()})
    for name in ("tool_calls", "function_call"):
        message.additional_kwargs.pop(name, None)
    return message


def fingerprint(message: BaseMessage, name: str | None) -> str:
    """Of what a message says under `name`: its own id, or that of the call which it answers."""
    text = content_text(message.content).strip()
    said = text or [*map(call_fingerprint, calls_of(message))] or message.content
    return digest_of(ascii((name, role_of(message), said)).encode())


def call_fingerprint(call: Mapping[str, Any]) -> str:
    args = call["args"]
    # A client may put the arguments in another order.
    args = sorted(args.items(), key=ascii) if isinstance(args, dict) else args
    return digest_of(ascii((call.get("id"), args)).encode())


def without_erased(item: Any, erased: Container[str | None]) -> Any:
    """The item, less whatever in it has one of the `erased` fingerprints."""
    if (message := as_message(item)) is None:
        return item
    names = filter(None, (message.id, getattr(message, "tool_call_id", None)))
    if any(fingerprint(message, name) in erased for name in names):
        return stand_in(item)
    return with_arguments(
        without_summaries(item, erased),
        lambda c: without_text(c["args"]) if call_fingerprint(c) in erased else c["args"],
    )
