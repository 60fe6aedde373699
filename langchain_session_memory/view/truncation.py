"""Shortening messages, on copies. Which ones are shortened depends on the messages alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, convert_to_messages

from langchain_session_memory.messages import block_text, is_summary, kind_of
from langchain_session_memory.validation import check_count
from langchain_session_memory.view.tokens import Tokens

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


class Truncated(NamedTuple):
    messages: list[BaseMessage]
    full_tokens: list[int]
    """What each message costs while it is recent."""
    tokens: list[int]
    changed: range
    """The messages that were written before the latest batch changed what precedes them."""


class Costs(NamedTuple):
    """The tokens of one message."""

    recent: int
    saving: int
    """What shortening it saves once it is old."""
    previewed: bool


def truncate_older_messages(
    messages: Iterable[Any],
    keep_recent: int = 4,
    max_tool_chars: int = 500,
    max_text_chars: int = 10_000,
) -> list[BaseMessage]:
    """A new list in which all but the last `keep_recent` messages are shortened copies.

    System messages and summaries stay whole.
    """
    settings = Truncation(keep_recent, max_tool_chars, max_text_chars)
    result = convert_to_messages(messages)
    for index in range(len(result) - keep_recent):
        result[index] = _when_old(result[index], settings, readable=False)
    return result


def costs_of(
    message: BaseMessage, settings: Truncation | None, tokens: Tokens, readable: bool
) -> Costs:
    """`readable` says that the model has a tool to read the originals."""
    recent = tokens.message(message)
    if settings is None:
        return Costs(recent, 0, False)
    oversized = recent > settings.max_result_tokens and kind_of(message) == "tool"
    if previewed := oversized and message.name != READ_TOOL:
        recent = tokens.message(_preview(message, settings, readable))
    old = _when_old(message, settings, readable)
    return Costs(recent, 0 if old is message else max(recent - tokens.message(old), 0), previewed)


def truncated(
    messages: Sequence[BaseMessage],
    roles: Sequence[str],
    costs: Sequence[Costs],
    settings: Truncation | None,
    readable: bool,
) -> Truncated:
    result, full = list(messages), [cost[0] for cost in costs]
    if settings is None:
        return Truncated(result, full, full, range(0))
    for index in [index for index, cost in enumerate(costs) if cost[2]]:
        result[index] = _preview(messages[index], settings, readable)

    tokens, changed = list(full), range(len(messages), 0)
    batch, saved = [], 0
    for length, index in _ageing(roles, costs, settings.keep_recent):
        batch.append(index)
        saved += costs[index].saving
        if saved >= settings.batch_tokens:
            for place in batch:
                result[place] = _when_old(messages[place], settings, readable)
                tokens[place] -= costs[place].saving
            changed = range(min(changed.start, *batch), length)
            batch, saved = [], 0
    return Truncated(result, full, tokens, changed)


def _ageing(roles: Sequence[str], costs: Sequence[Costs], keep: int) -> list[tuple[int, int]]:
    """For each old message worth shortening: how long the list was when it aged, and its index."""
    aged = []
    for index in [index for index, cost in enumerate(costs) if cost[1]]:
        newer = index + keep
        if roles[index] == "human":
            # The model is still working on a human message until the next one comes.
            later = (i for i in range(index + 1, len(roles)) if roles[i] == "human")
            newer = max(newer, next(later, len(roles)))
        if newer < len(roles):
            aged.append((newer + 1, index))
    return sorted(aged)


def _preview(message: BaseMessage, settings: Truncation, readable: bool) -> BaseMessage:
    chars = min(_PREVIEW_CHARS, settings.max_result_tokens // 2)
    return _with_content(message, _shortened(message, chars, chars // 4, readable))


def _when_old(message: BaseMessage, settings: Truncation, readable: bool) -> BaseMessage:
    kind = kind_of(message)
    if kind == "system" or (kind == "human" and is_summary(message)):
        return message
    limit = settings.max_tool_chars if kind == "tool" else settings.max_text_chars
    return _with_content(message, _shortened(message, limit, 0, readable))


def _with_content(message: BaseMessage, content: Any) -> BaseMessage:
    return message if content is None else message.model_copy(update={"content": content})


def _shortened(message: BaseMessage, limit: int, tail: int, readable: bool) -> Any:
    """The content with `limit` characters of its text, `tail` of them from the end.

    None if it has no more than that.
    """
    content = message.content
    texts = [content] if isinstance(content, str) else _texts_of(content, limit)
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
            note = "…"  # Model providers reject an empty text block.
        blocks.append(block)
        offset += len(text)
    return blocks


def _texts_of(blocks: list[Any], limit: int) -> list[str]:
    """What may be cut from each content block. Cutting spoils JSON, so short JSON stays whole."""
    texts = list(map(_text_of, blocks))
    data = {index for index, block in enumerate(blocks) if _text_field(block) == "json"}
    if sum(len(texts[index]) for index in data) > limit:
        return texts
    return ["" if index in data else text for index, text in enumerate(texts)]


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
