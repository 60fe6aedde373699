"""The view: what one model call is sent. It is computed from the messages, and never stored."""

from collections.abc import Iterator
from typing import NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_session_memory.run import PlacedMessages, Position
from langchain_session_memory.view.model_rules.thinking import labelled, unsigned
from langchain_session_memory.view.skills import Load, collapsed, loads
from langchain_session_memory.view.tokens import Tokens
from langchain_session_memory.view.tool_pairs import ToolPair, are_whole, made_whole, pair_up
from langchain_session_memory.view.truncation import Truncated, Truncation, costs_of, truncated


class MeasuredView(NamedTuple):
    """The view with its token counts, before repairs. It has one message for each placed one."""

    placed: PlacedMessages
    roles: list[str]
    pairs: list[ToolPair]
    loads: list[Load]
    shown: Truncated

    @property
    def tokens(self) -> int:
        return sum(self.shown.tokens)


def measured_view(
    placed: PlacedMessages, truncation: Truncation | None, tokens: Tokens, *, readable: bool
) -> MeasuredView:
    messages, roles = list(placed.messages), [item[0].role for item in placed.items]
    costs = []
    for body, *_ in placed.items:
        # An erased body keeps its digest, so its size is part of the key.
        key = (body.digest, body.size, truncation, readable)
        if (known := tokens.costs.get(key)) is None:
            tokens.costs.put(
                key, known := costs_of(body.message(), truncation, tokens, readable), 1
            )
        costs.append(known)
    pairs = pair_up(messages)
    skills = loads(messages, pairs)
    for load in skills:
        if load.unloaded is not None:
            messages[load.result] = collapsed(messages[load.result], load)
        costs[load.result] = costs_of(messages[load.result], None, tokens, readable)
    shown = truncated(messages, roles, costs, truncation, readable)
    return MeasuredView(placed, roles, pairs, skills, shown)


def finished(view: MeasuredView, prompt_changed: Position) -> list[BaseMessage]:
    """The view in a form that model providers accept."""
    messages, roles = list(view.shown.messages), view.roles
    start = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    if "system" in roles[start:]:
        # Anthropic takes system messages only at the start.
        for index, message in enumerate(messages):
            if index > start and roles[index] == "system":
                messages[index] = HumanMessage(labelled(message.content), id=message.id)
    for index in set(_after_a_change(view, prompt_changed)):
        if roles[index] == "ai":
            messages[index] = unsigned(messages[index])
    return messages if are_whole(roles, view.pairs) else made_whole(messages, view.pairs)


def _after_a_change(view: MeasuredView, prompt_changed: Position) -> Iterator[int]:
    """The messages whose prefix is no longer the one that they were written after."""
    placed = view.placed
    yield from view.shown.changed
    for load in view.loads:
        yield from range(load.result, load.unloaded or 0)
    yield from range(placed.count_through(prompt_changed))
    if summary := placed.summary:
        index, mark = summary
        yield from range(index, placed.count_through(Position(mark.newest, None)))
