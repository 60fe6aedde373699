"""The forms in which a view can show a message, and the settings of truncation."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import compress
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages

from ..messages import (
    attachment_note,
    block_text,
    calls_of,
    is_summary,
    kind_of,
    with_arguments,
    with_content,
)
from ..messages import readable as words_of
from ..validation import check_count
from .model_rules import content as rules

# The records of calls store these numbers.
WHOLE, PREVIEW, OLD, CUT, DROPPED, UNLOADED = range(6)
UNBOUND, WAS_ERASED = 8, 16
"""Flags beside a form: for an answer whose seal does not match, and for an erased message."""
FORM = 7
"""The mask that gives a form without its flags."""
STALE = UNBOUND | WAS_ERASED
"""The two flags together mark an answer whose reasoning may hold something that was erased."""

READ_TOOL = "read_message"
_PREVIEW_CHARS = 4000


@dataclass(frozen=True)
class Truncation:
    """Shortens old messages in what the model is sent. Storage keeps the whole text.

    All but the last `keep_recent` messages may be shortened, a batch at a time, once that saves
    `batch_tokens`. A tool result above `max_result_tokens` is a preview from the start.
    """

    keep_recent: int = 4
    max_tool_chars: int = 500
    max_text_chars: int = 10_000
    batch_tokens: int = 20_000
    max_result_tokens: int = 20_000

    def __post_init__(self) -> None:
        for field in fields(self):
            minimum = 0 if field.name in ("keep_recent", "batch_tokens") else 1
            check_count(getattr(self, field.name), field.name, minimum)


class Style(NamedTuple):
    """All that the look of a view depends on, beside its messages and their forms."""

    tool_chars: int
    text_chars: int
    preview_chars: int
    readable: bool
    """Whether the model has a tool to read the originals."""
    cut_chars: int = 0
    takes_late_system: bool = False
    is_claude: bool = False
    wants_turns: bool = False


def style_of(settings: Truncation, readable: bool) -> Style:
    preview = min(_PREVIEW_CHARS, settings.max_result_tokens // 2)
    return Style(settings.max_tool_chars, settings.max_text_chars, preview, readable)


def truncate_older_messages(
    messages: Iterable[Any],
    keep_recent: int = 4,
    max_tool_chars: int = 500,
    max_text_chars: int = 10_000,
) -> list[BaseMessage]:
    """A new list in which all but the last `keep_recent` messages are shortened copies.

    System messages and summaries stay whole.
    """
    style = style_of(Truncation(keep_recent, max_tool_chars, max_text_chars), readable=False)
    result = convert_to_messages(messages)
    for index in range(len(result) - keep_recent):
        result[index] = _aged(result[index], style)
    return result


def shaped(message: BaseMessage, form: int, style: Style) -> BaseMessage:
    if form not in (PREVIEW, OLD, CUT):
        return message
    kind = kind_of(message)
    if kind == "tool" and rules.is_screenshot(message):
        return message if form == PREVIEW else rules.blank_screenshot(message)
    if form == CUT:
        message = _cuttable(rules.unbound(message), style.cut_chars)
    if form == OLD:
        message = _aged(message, style)
    else:
        chars = style.preview_chars if form == PREVIEW else style.cut_chars
        message = _shortened(message, chars, chars // 4, style.readable)
    if form == CUT and calls_of(message):
        return _with_short_arguments(message, style.cut_chars)
    if form == PREVIEW or kind not in ("human", "tool") or isinstance(message.content, str):
        return message
    return with_content(message, [_without_attachment(b, kind, form) for b in message.content])


def as_flagged(answer: BaseMessage, form: int) -> BaseMessage:
    """The answer without what its flags leave out."""
    answer = rules.unbound(answer) if form & UNBOUND else answer
    return rules.without_reasoning(answer) if form & STALE == STALE else answer


def with_note(message: BaseMessage, note: str) -> BaseMessage:
    """A note joins a message, since one of its own could break the order of roles."""
    return message if rules.is_screenshot(message) else rules.with_text(message, note)


def _aged(message: BaseMessage, style: Style) -> BaseMessage:
    """The message with the text that an old one keeps."""
    kind = kind_of(message)
    if kind == "system" or (kind == "human" and is_summary(message)):
        return message
    limit = style.tool_chars if kind == "tool" else style.text_chars
    return _shortened(message, limit, 0, style.readable)


def _without_attachment(block: Any, kind: str, form: int) -> Any:
    # Later answers cite documents by their position, so one that can be cited stays if it can.
    if not (name := attachment_note(block)) or (form == OLD and block.get("citations")):
        return block
    again = "Run the tool again" if kind == "tool" else "Ask for it again"
    return {"type": "text", "text": f"{name} is no longer shown. {again} if it is needed."}


def _cuttable(message: BaseMessage, limit: int) -> BaseMessage:
    """Content blocks that cannot be cut become plain text, if they alone are above the limit."""
    content = [] if isinstance(message.content, str) else message.content
    rigid = [
        not (_text_of(b) or attachment_note(b) or rules.is_call_or_thought(b)) for b in content
    ]
    if len(str(list(compress(content, rigid)))) <= limit:
        return message

    def plain(block: Any) -> dict[str, Any]:
        # The id of a text ties it to OpenAI's reasoning item before it.
        tie = {"id": block["id"]} if "id" in block and "text" in block else {}
        return {"type": "text", "text": words_of(HumanMessage([block])) or rules.EMPTY, **tie}

    return with_content(
        message, [plain(b) if is_rigid else b for b, is_rigid in zip(content, rigid, strict=True)]
    )


def _with_short_arguments(answer: BaseMessage, limit: int) -> BaseMessage:
    def short(value: Any) -> Any:
        return value if len(text := str(value)) <= limit else f"{text[:limit]} [Truncated]"

    calls = [
        {**call, "args": {name: short(value) for name, value in call["args"].items()}}
        for call in answer.__dict__["tool_calls"]
    ]
    short_of = {call["id"]: call["args"] for call in calls}
    content = answer.content
    blocks = content if isinstance(content, str) else [with_arguments(b, short_of) for b in content]
    return answer.model_copy(update={"tool_calls": calls, "content": blocks})


def _shortened(message: BaseMessage, limit: int, tail: int, readable: bool) -> BaseMessage:
    """The message with `limit` characters of its text, `tail` of them from the end."""
    content = message.content
    texts = [content] if isinstance(content, str) else _texts_of(content, limit)
    total = sum(map(len, texts))
    if total <= limit:
        return message
    note = f"\n[Truncated: {limit:,} of {total:,} characters shown."
    if readable and message.id:
        note += f' {READ_TOOL}(id="{message.id}") has all of it.'
    elif kind_of(message) == "tool":
        note += " Run the tool again for all of it."
    note += "]\n" if tail else "]"
    start, end = limit - tail, total - tail
    if isinstance(content, str):
        return with_content(message, content[:start] + note + content[end:])

    blocks, offset = [], 0
    for block, text in zip(content, texts, strict=True):
        if text and offset < end and offset + len(text) > start:
            block = _with_text(block, text[: max(start - offset, 0)] + note + text[end - offset :])
            note = "…"  # Model providers reject an empty text block.
        blocks.append(block)
        offset += len(text)
    return with_content(message, blocks)


def _texts_of(blocks: list[Any], limit: int) -> list[str]:
    """What may be cut from each content block. Cutting spoils JSON, so short JSON stays whole."""
    texts = list(map(_text_of, blocks))
    data = {index for index, block in enumerate(blocks) if _text_field(block) == "json"}
    if sum(len(texts[index]) for index in data) > limit:
        return texts
    return ["" if index in data else text for index, text in enumerate(texts)]


def _text_field(block: Any) -> str | None:
    """Citations point into a text, and a signature vouches for it, so such a text is not cut."""
    if not isinstance(block, dict) or any(map(block.get, ("citations", "annotations", "extras"))):
        return None
    kind = str(block.get("type", "text"))
    if "text" in kind and isinstance(block.get("text"), str):
        return "text"
    return "json" if "json" in block else None


def _text_of(block: Any) -> str:
    untyped = isinstance(block, dict) and "type" not in block and not attachment_note(block)
    data = isinstance(block, str) or (untyped and "cachePoint" not in block)
    return block_text(block) if data or _text_field(block) else ""


def _with_text(block: Any, text: str) -> Any:
    field = _text_field(block)
    if field == "json":
        return {**block, "json": {"truncated": text}}
    if field:
        return {**block, field: text}
    return text if isinstance(block, str) else {"type": "text", "text": text}
