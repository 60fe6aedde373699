"""The view: what one model call is sent. It is computed from the messages, and never stored."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_session_memory.messages import SUMMARY
from langchain_session_memory.run import PlacedMessages
from langchain_session_memory.view import tool_pairs
from langchain_session_memory.view.forms import DROPPED, FORM, UNLOADED, Style, shaped, with_note
from langchain_session_memory.view.model_rules import roles as role_rules
from langchain_session_memory.view.model_rules.thinking import for_claude
from langchain_session_memory.view.skills import Load, loads, unloaded
from langchain_session_memory.view.tokens import Tokens
from langchain_session_memory.view.tool_pairs import ToolPair, pair_up
from langchain_session_memory.view.truncation import (
    Costs,
    Truncated,
    Truncation,
    costs_of,
    style_of,
    truncated,
)

_LEFT_OUT = "[Earlier messages of this conversation are left out, to fit the model's limit.]"

Shown = tuple[int | None, BaseMessage]
"""A message of a view, after the index of the one that it comes from. None if the view adds it."""


class MeasuredView(NamedTuple):
    """The form and the tokens of each placed message."""

    placed: PlacedMessages
    roles: list[str]
    pairs: list[ToolPair]
    loads: list[Load]
    shown: Truncated

    @property
    def tokens(self) -> int:
        return sum(self.shown.tokens)

    def cuts(self) -> list[int]:
        return tool_pairs.cuts(self.placed.messages, self.roles, self.pairs)


def measured_view(
    placed: PlacedMessages, truncation: Truncation | None, tokens: Tokens, *, readable: bool
) -> MeasuredView:
    bodies = [item[0] for item in placed.items]
    roles, pairs = [body.role for body in bodies], pair_up(placed.messages)
    sizes = truncation and (style_of(truncation, readable), truncation.max_result_tokens)
    key = (tokens, str(sizes))  # A string keeps its hash, which makes the look-ups quick.
    costs: list[Costs] = [
        body.memo.get(key)
        or body.memo.setdefault(key, costs_of(body.message(), truncation, tokens, readable))
        for body in bodies
    ]
    if skills := loads(placed.messages, pairs):
        messages = unloaded(placed.messages, skills)
        for load in skills:
            whole = costs_of(messages[load.result], None, tokens, readable)
            costs[load.result] = whole if load.unloaded is None else whole._replace(form=UNLOADED)
    return MeasuredView(placed, roles, pairs, skills, truncated(roles, costs, truncation))


def in_forms(
    messages: Sequence[BaseMessage], skills: list[Load], forms: Sequence[int], style: Style
) -> list[BaseMessage]:
    result = unloaded(messages, skills)
    for index in [index for index, form in enumerate(forms) if form]:
        result[index] = shaped(result[index], forms[index] & FORM, style)
    return result


def repaired(
    messages: Sequence[BaseMessage],
    roles: Sequence[str],
    pairs: list[ToolPair],
    forms: Sequence[int],
    style: Style,
    notes: Mapping[int, str],
) -> list[Shown]:
    """The messages, which are already in their forms, as a list that model providers accept."""
    result, roles = list(messages), list(roles)
    origins: list[int | None] = list(range(len(result)))
    for index, note in notes.items():
        result[index] = with_note(result[index], note)
    if dropped := [index for index, form in enumerate(forms) if form & FORM == DROPPED]:
        first = dropped[0]
        origins[first], roles[first], result[first] = None, SUMMARY, HumanMessage(_LEFT_OUT)
        for index in reversed(dropped[1:]):
            del origins[index], roles[index], result[index]
        pairs = pair_up(result)

    tool_pairs.drop_lone_server_blocks(result, roles)
    if not tool_pairs.are_whole(roles, pairs):
        whole = tool_pairs.made_whole(result, pairs)
        result = [message for _, message in whole]
        origins = [None if index is None else origins[index] for index, _ in whole]
        roles = ["tool" if index is None else roles[index] for index, _ in whole]
    _repair_each(result, roles, style)
    shown = list(zip(origins, result, strict=True))
    for place in reversed(role_rules.missing_turns(result, roles)):
        shown.insert(place, (None, role_rules.assistants_turn()))
    return shown


def _repair_each(messages: list[BaseMessage], roles: list[str], style: Style) -> None:
    before = None
    for index, role in enumerate(roles):
        if role == "human":
            messages[index] = role_rules.not_empty(messages[index])
        elif role == "ai" and style.is_claude:
            messages[index] = for_claude(messages[index])
        if role != "system":
            before = role
        elif before:
            after = next((other for other in roles[index:] if other != "system"), None)
            takes = style.takes_late_system
            messages[index] = role_rules.late_system(messages[index], before, after, takes)
