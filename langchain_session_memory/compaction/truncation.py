"""Shortening messages, on copies. The boundary is a pure function of the messages."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from langchain_session_memory.compaction.settings import Truncation
from langchain_session_memory.compaction.tokens import Tokens
from langchain_session_memory.tree.messages import block_text, is_summary, kind_of

READ_TOOL = "read_message"
_PREVIEW_CHARS = 4000


class Truncated(NamedTuple):
    messages: list[BaseMessage]
    full_tokens: list[int]
    """What each message costs while it is recent."""
    tokens: list[int]
    changed: range
    """The messages that were written before the latest batch changed what precedes them."""


def truncate_older_messages(
    messages: Iterable[BaseMessage],
    keep_recent: int = 4,
    max_tool_chars: int = 500,
    max_text_chars: int = 10_000,
) -> list[BaseMessage]:
    """A new list in which all but the last `keep_recent` messages are shortened copies.

    System messages and summaries stay whole.
    """
    settings = Truncation(keep_recent, max_tool_chars, max_text_chars)
    result = list(messages)
    for index in range(len(result) - keep_recent):
        if (content := _when_old(result[index], settings, readable=False)) is not None:
            result[index] = result[index].model_copy(update={"content": content})
    return result


def truncated(
    messages: Sequence[BaseMessage],
    settings: Truncation | None,
    tokens: Tokens,
    *,
    exempt: Collection[int],
    readable: bool,
) -> Truncated:
    """`readable` says that the model has a tool to read the originals."""
    result, full = list(messages), list(map(tokens.message, messages))
    if settings is None:
        return Truncated(result, full, full, range(0))

    for index, message in enumerate(messages):
        oversized = full[index] > settings.max_result_tokens and kind_of(message) == "tool"
        if oversized and index not in exempt and message.name != READ_TOOL:
            chars = min(_PREVIEW_CHARS, settings.max_result_tokens // 2)
            if content := _shortened(message, chars, chars // 4, readable):
                result[index] = message.model_copy(update={"content": content})
                full[index] = tokens.message(result[index])

    costs, first, boundary = list(full), len(messages), 0
    batch: list[tuple[int, Any, int]] = []
    saved = 0
    for index in range(len(messages) - settings.keep_recent):
        content = None if index in exempt else _when_old(messages[index], settings, readable)
        if content is None:
            continue
        saving = tokens.content(result[index].content) - tokens.content(content)
        if saving <= 0:
            continue
        batch.append((index, content, saving))
        saved += saving
        if saved >= settings.batch_tokens:
            for place, content, saving in batch:
                result[place] = messages[place].model_copy(update={"content": content})
                costs[place] -= saving
            first, boundary = min(first, batch[0][0]), index + 1
            batch, saved = [], 0
    return Truncated(
        result, full, costs, range(first, boundary and boundary + settings.keep_recent)
    )


def _when_old(message: BaseMessage, settings: Truncation, readable: bool) -> Any:
    kind = kind_of(message)
    limit = settings.max_tool_chars if kind == "tool" else settings.max_text_chars
    if isinstance(message.content, str) and len(message.content) <= limit:
        return None
    if kind == "system" or is_summary(message):
        return None
    return _shortened(message, limit, 0, readable)


def _shortened(message: BaseMessage, limit: int, tail: int, readable: bool) -> Any:
    """The content with `limit` characters of its text, `tail` of them from the end.

    None if it has no more than that.
    """
    content = message.content
    texts = [content] if isinstance(content, str) else list(map(_text_of, content))
    total = sum(map(len, texts))
    if total <= limit:
        return None
    note = f"\n[Truncated: {limit:,} of {total:,} characters shown."
    if readable and message.id:
        note += f' {READ_TOOL}(id="{message.id}") has all of it.'
    elif kind_of(message) == "tool":
        note += " Run the tool again for all of it."
    note += "]\n" if tail else "]"
    start, end = limit - tail, total - tail
    if isinstance(content, str):
        return content[:start] + note + content[end:]

    blocks, offset = [], 0
    for block, text in zip(content, texts, strict=True):
        if text and offset < end and offset + len(text) > start:
            block = _with_text(block, text[: max(start - offset, 0)] + note + text[end - offset :])
            note = "…"  # Providers reject an empty text block.
        blocks.append(block)
        offset += len(text)
    return blocks


def _text_field(block: Any) -> str | None:
    if isinstance(block, dict) and block.get("type") not in ("reasoning", "thinking"):
        return "text" if isinstance(block.get("text"), str) else "json" if "json" in block else None
    return None


def _text_of(block: Any) -> str:
    plain = isinstance(block, str) or (isinstance(block, dict) and "type" not in block)
    return block_text(block) if plain or _text_field(block) else ""


def _with_text(block: Any, text: str) -> Any:
    field = _text_field(block)
    if field == "json":
        return {**block, "json": {"truncated": text}}
    if field:
        return {**block, field: text}
    return text if isinstance(block, str) else {"type": "text", "text": text}
