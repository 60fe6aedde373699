"""The view: what one model call is sent. It is computed from the messages, and never stored."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_session_memory.checkpoints.run import Reading, Tip
from langchain_session_memory.compaction.pairs import Pair, made_whole, pair_up
from langchain_session_memory.compaction.settings import Truncation
from langchain_session_memory.compaction.skills import Load, collapsed, loads
from langchain_session_memory.compaction.tokens import Tokens
from langchain_session_memory.compaction.truncation import Truncated, truncated
from langchain_session_memory.tree.messages import kind_of


class Draft(NamedTuple):
    """A view with still one message for each message of its reading."""

    reading: Reading
    pairs: list[Pair]
    loads: list[Load]
    shown: Truncated

    @property
    def tokens(self) -> int:
        return sum(self.shown.tokens)


def draft(
    reading: Reading, truncation: Truncation | None, tokens: Tokens, *, readable: bool
) -> Draft:
    messages = list(reading.messages)
    pairs = pair_up(messages)
    skills = loads(messages, pairs)
    for load in skills:
        if load.unloaded is not None:
            messages[load.result] = collapsed(messages[load.result], load)
    exempt = {load.result for load in skills}
    shown = truncated(messages, truncation, tokens, exempt=exempt, readable=readable)
    return Draft(reading, pairs, skills, shown)


def finished(view: Draft, prompt_tip: Tip) -> list[BaseMessage]:
    """The view in a form that providers accept."""
    messages = list(view.shown.messages)
    stale: set[int] | None = None
    leading = True
    for index, message in enumerate(messages):
        kind = kind_of(message)
        leading = leading and kind == "system"
        if kind == "system" and not leading:
            # Anthropic takes system messages only at the start.
            messages[index] = HumanMessage(_labelled(message.content), id=message.id)
        elif kind == "ai" and isinstance(message.content, list):
            kept = [block for block in message.content if not _is_signed(block, message)]
            if len(kept) < len(message.content):
                stale = set(_after_a_change(view, prompt_tip)) if stale is None else stale
                if index in stale:
                    blank = "" if getattr(message, "tool_calls", None) else "…"
                    messages[index] = message.model_copy(update={"content": kept or blank})
    return made_whole(messages, view.pairs)


def _labelled(content: Any) -> Any:
    if isinstance(content, str):
        return f"[System] {content}"
    return [{"type": "text", "text": "[System]"}, *content]


def _is_signed(block: Any, message: BaseMessage) -> bool:
    """Anthropic's thinking, in its own form or LangChain's. It is bound to what came before it."""
    if not isinstance(block, dict):
        return False
    if block.get("type") == "non_standard":
        return _is_signed(block.get("value"), message)
    if block.get("type") == "reasoning":
        return message.response_metadata.get("model_provider") == "anthropic"
    return block.get("type") in ("thinking", "redacted_thinking")


def _after_a_change(view: Draft, prompt_tip: Tip) -> Iterator[int]:
    """The messages whose prefix is no longer the one that they were written after."""
    reading = view.reading
    yield from view.shown.changed
    for load in view.loads:
        yield from range(load.result, load.unloaded or 0)
    yield from range(reading.count_through(prompt_tip))
    if summary := reading.summary:
        index, mark = summary
        yield from range(index, reading.count_through(Tip(mark.newest, None)))
