"""Choosing the messages to shorten. The choice depends on the messages alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, convert_to_messages

from langchain_session_memory.messages import kind_of
from langchain_session_memory.validation import check_count
from langchain_session_memory.view.forms import OLD, PREVIEW, READ_TOOL, WHOLE, Style, aged, shaped
from langchain_session_memory.view.tokens import Tokens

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


class Costs(NamedTuple):
    """The tokens of one message."""

    recent: int
    saving: int
    """What shortening it saves once it is old."""
    form: int
    """Its form while it is recent."""


class Truncated(NamedTuple):
    forms: list[int]
    full_tokens: list[int]
    """What each message costs while it is recent."""
    tokens: list[int]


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
        result[index] = aged(result[index], style)
    return result


def costs_of(
    message: BaseMessage, settings: Truncation | None, tokens: Tokens, readable: bool
) -> Costs:
    recent, form = tokens.message(message), WHOLE
    if settings is None:
        return Costs(recent, 0, form)
    style = style_of(settings, readable)
    oversized = recent > settings.max_result_tokens and kind_of(message) == "tool"
    if oversized and message.name != READ_TOOL:
        recent, form = tokens.message(shaped(message, PREVIEW, style)), PREVIEW
    old = shaped(message, OLD, style)
    return Costs(recent, 0 if old is message else max(recent - tokens.message(old), 0), form)


def truncated(
    roles: Sequence[str], costs: Sequence[Costs], settings: Truncation | None
) -> Truncated:
    full, forms = [cost[0] for cost in costs], [cost[2] for cost in costs]
    if settings is None:
        return Truncated(forms, full, full)
    tokens, batch, saved = list(full), [], 0
    for _, index in _ageing(roles, costs, settings.keep_recent):
        batch.append(index)
        saved += costs[index].saving
        if saved >= settings.batch_tokens:
            for place in batch:
                forms[place] = OLD
                tokens[place] -= costs[place].saving
            batch, saved = [], 0
    return Truncated(forms, full, tokens)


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
