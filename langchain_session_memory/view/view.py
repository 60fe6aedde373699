"""The view: what one model call is sent. It is computed from the messages, and never stored."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage

from langchain_session_memory.messages import SUMMARY, role_of
from langchain_session_memory.runs.context import PlacedMessages
from langchain_session_memory.tree.cache import Cache
from langchain_session_memory.tree.stand_ins import NO_TOOL
from langchain_session_memory.view import tool_pairs
from langchain_session_memory.view.forms import (
    CUT,
    DROPPED,
    FORM,
    UNLOADED,
    Costs,
    Style,
    Truncated,
    Truncation,
    costs_of,
    shaped,
    style_of,
    truncated,
    with_note,
)
from langchain_session_memory.view.model_rules import content
from langchain_session_memory.view.model_rules.content import (
    for_claude,
    has_summary,
    unusual_blocks,
)
from langchain_session_memory.view.tokens import Tokens
from langchain_session_memory.view.tool_pairs import (
    Load,
    ToolPair,
    loads,
    pair_up,
    skill_arguments,
    unloaded,
)

_LIST_BYTES, _MESSAGE_BYTES = 2000, 450


class Earlier:
    def __init__(self, cache: Cache) -> None:
        self._lists = cache

    def get(self, key: Hashable, digests: list[str]) -> Any:
        """What was put for a list that these bodies extend, or None."""
        known, found = self._lists.get((key, *digests[:1])) or ([], None)
        return found if digests[: len(known)] == known else None

    def put(self, key: Hashable, digests: list[str], found: Any) -> None:
        """`found` must hold no message, since its size is taken from the length of the list."""
        size = _LIST_BYTES + _MESSAGE_BYTES * len(digests)
        self._lists.put((key, *digests[:1]), (digests, found), size)


def with_prompt(
    own: SystemMessage | None, prompt: str, view: list[BaseMessage]
) -> tuple[SystemMessage | None, list[BaseMessage]]:
    """The system message and the messages after it. The user's own may be the first of `view`."""
    if prompt and own is None and view and isinstance(view[0], SystemMessage):
        own, view = view[0], view[1:]
    return _extended(own, prompt) if prompt else own, view


def _extended(own: SystemMessage | None, prompt: str) -> SystemMessage:
    if own is None or not own.content:
        return SystemMessage(prompt)
    if isinstance(own.content, str):
        return own.model_copy(update={"content": f"{own.content}\n\n{prompt}"})
    # A bare string among content blocks would be dropped by Anthropic's caching middleware.
    return own.model_copy(update={"content": [*own.content, {"type": "text", "text": prompt}]})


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
    digests: list[str]
    """Of the bodies."""
    odd: list[int] | None
    """The indexes of the only messages that may need a repair. None if a pair needs one."""
    read_from: int | None = None
    """The index of the model provider's own latest summary. What is before it costs no tokens."""

    @property
    def tokens(self) -> int:
        return sum(self.shown.tokens)

    @property
    def leading(self) -> int:
        """How many system messages the list starts with."""
        return next((i for i, role in enumerate(self.roles) if role != "system"), len(self.roles))

    def cuts(self) -> list[int]:
        return tool_pairs.cuts(self.placed.messages, self.roles, self.pairs)


class _Survey(NamedTuple):
    """What is known of a list, for the next one that extends it."""

    roles: list[str]
    costs: list[Costs]
    odd: list[int]
    pairs: list[ToolPair]
    skill_pairs: list[ToolPair]
    call_ids: frozenset[str] | None
    """None if a pair needs a repair."""


def measured_view(
    placed: PlacedMessages,
    truncation: Truncation | None,
    tokens: Tokens,
    earlier: Earlier,
    *,
    readable: bool,
    until: int | None = None,
) -> MeasuredView:
    """A model provider's summary counts as one only before the index `until`."""
    digests = [item[0].digest for item in placed.items]
    sizes = truncation and (style_of(truncation, readable), truncation.max_result_tokens)
    key = (placed.epoch, sizes, version := tokens.version())
    known = earlier.get(key, digests) or _Survey([], [], [], [], [], frozenset())
    roles, costs, odd = list(known.roles), list(known.costs), list(known.odd)
    for index, (body, *_) in enumerate(placed.items[len(roles) :], len(roles)):
        if (memo := body.memo.get((tokens, sizes))) is None or memo[0] != version:
            message = body.message()
            cost = costs_of(message, truncation, tokens, readable)
            memo = body.memo[tokens, sizes] = version, cost, _is_odd(message)
        _, cost, is_odd = memo
        roles.append(body.role)
        costs.append(cost)
        odd += [index] * is_odd
    # A pair that was broken may be whole now, so then all are paired again.
    start, pairs, skill_pairs = len(known.roles), known.pairs, known.skill_pairs
    if known.call_ids is None:
        start, pairs, skill_pairs = 0, [], []
    new = [
        ToolPair(call | {"args": skill_arguments(call)}, asked, answered)
        for call, asked, answered in pair_up(placed.messages, start)
    ]
    ids = tool_pairs.ids_if_whole(roles, new, start, known.call_ids or frozenset())
    pairs, skill_pairs = pairs + new, skill_pairs + [pair for pair in new if pair.call["args"]]
    survey = _Survey(roles, list(costs), odd, pairs, skill_pairs, ids)
    earlier.put(key, digests, survey)

    if skills := loads(placed.messages, skill_pairs):
        messages = unloaded(placed.messages, skills)
        for load in skills:
            whole = costs_of(messages[load.result], None, tokens, readable)
            costs[load.result] = whole if load.unloaded is None else whole._replace(form=UNLOADED)
    shown = truncated(roles, costs, truncation)
    view = MeasuredView(placed, roles, pairs, skills, shown, digests, None if ids is None else odd)
    for index in reversed(odd):
        if (until is None or index < until) and has_summary(placed.messages[index]):
            counts, first = list(shown.tokens), min(view.leading, index)
            counts[first:index] = [0] * (index - first)
            return view._replace(shown=shown._replace(tokens=counts), read_from=index)
    return view


def _is_odd(message: BaseMessage) -> bool:
    """False for a message that needs no repair, wherever it stands and whichever the model."""
    changed = content.not_empty(message) if role_of(message) == "human" else for_claude(message)
    return (
        changed is not message or message.type == "system" or bool(unusual_blocks(message.content))
    )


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
    odd: Sequence[int] | None = None,
) -> list[Shown]:
    """The messages, which are already in their forms, as a list that model providers accept.

    `odd` has the only indexes that need looking at, if the pairs are known to be whole.
    """
    result, roles = list(messages), list(roles)
    origins: list[int | None] = list(range(len(result)))
    for index, note in notes.items():
        result[index] = with_note(result[index], note)
    for call, _, answered in pairs:  # Gemini pairs a result with its call by their name.
        if answered is not None and call.get("name") == NO_TOOL:
            result[answered] = result[answered].model_copy(update={"name": NO_TOOL})
    if dropped := [index for index, form in enumerate(forms) if form & FORM == DROPPED]:
        first = dropped[0]
        origins[first], roles[first], result[first] = None, SUMMARY, HumanMessage(_LEFT_OUT)
        for index in reversed(dropped[1:]):
            del origins[index], roles[index], result[index]
        pairs, odd = pair_up(result), None

    tool_pairs.drop_lone_server_blocks(result, roles, odd)
    if odd is None:
        whole = tool_pairs.made_whole(result, pairs)
        result = [message for _, message in whole]
        origins = [None if index is None else origins[index] for index, _ in whole]
        roles, odd = ["tool" if index is None else roles[index] for index, _ in whole], None
    for index in range(len(result)) if odd is None else odd:
        result[index] = _repaired(result[index], index, roles, style)
    shown = list(zip(origins, result, strict=True))
    for place in reversed(content.missing_turns(result, roles, style.wants_turns)):
        shown.insert(place, (None, content.assistants_turn()))
    return shown


def _repaired(message: BaseMessage, index: int, roles: list[str], style: Style) -> BaseMessage:
    if roles[index] == "human":
        return content.not_empty(message)
    if roles[index] != "system":
        return for_claude(message) if style.is_claude else message
    before, after = (
        next((role for role in side if role != "system"), None)
        for side in (reversed(roles[:index]), roles[index:])
    )
    takes = style.takes_late_system
    return content.late_system(message, before, after, takes) if before else message


_NOTE_TOKENS = 40
_LEAST_CHARS = 100
_AFTER_DROP = 0.6
"""Messages are dropped until this much of the room is used, so that the next requests can grow."""


def fitted(
    measure: Callable[..., MeasuredView],
    settings: Truncation,
    style: Style,
    tokens: Tokens,
    room: int,
) -> tuple[MeasuredView, Style]:
    """The view within `room` tokens if that can be done, and otherwise as small as it gets.

    Old messages are shortened sooner, then very large ones are cut, then the oldest are dropped.
    A model provider's own summary stays whole, unless nothing fits beside it.
    """
    batch = min(settings.batch_tokens, max(room // 8, 0))
    view = measure(truncation=replace(settings, batch_tokens=batch))
    if view.tokens <= room:
        return view, style
    cap = max(room, 0) * 3 // 4
    while True:
        cut = style._replace(cut_chars=max(3 * cap, _LEAST_CHARS))
        smaller = _without_oldest(_capped(view, cap, cut, tokens), room - _NOTE_TOKENS)
        if smaller.tokens <= room - _NOTE_TOKENS:
            return smaller, cut
        if cut.cut_chars == _LEAST_CHARS:
            break
        cap //= 2
    if view.read_from is None:
        return smaller, cut
    return fitted(partial(measure, until=0), settings, style, tokens, room)


def _capped(view: MeasuredView, cap: int, style: Style, tokens: Tokens) -> MeasuredView:
    forms, counts = list(view.shown.forms), list(view.shown.tokens)
    for index, message in enumerate(view.placed.messages):
        if counts[index] > cap and index >= view.leading and index != view.read_from:
            count = tokens.message(shaped(message, CUT, style))
            if count < counts[index]:
                forms[index], counts[index] = CUT, count
    return view._replace(shown=view.shown._replace(forms=forms, tokens=counts))


def _without_oldest(view: MeasuredView, room: int) -> MeasuredView:
    """The cut follows the list as it grew, so it stays where it is for as long as the rest fits.

    Leading system messages, summaries, the latest human message and the latest step all stay.
    """
    roles, (forms, _, counts) = view.roles, view.shown
    kept = {*range(view.leading), *(index for index, role in enumerate(roles) if role == SUMMARY)}
    places, cut = sorted({*view.cuts(), len(roles)}), 0
    if view.read_from is not None:  # It stays with the rest of its step.
        step = bisect_right(places, view.read_from)
        kept.update(range(places[step - 1], places[step]))
    room -= sum(counts[index] for index in kept)
    before = [0, *accumulate(0 if index in kept else n for index, n in enumerate(counts))]
    pinned = max((index for index, role in enumerate(roles) if role == "human"), default=len(roles))

    def size(first: int, end: int) -> int:
        return before[end] - before[first] + (counts[pinned] if pinned < first else 0)

    for number, end in enumerate(places):
        if size(places[cut], end) > room:
            while cut + 1 < number and size(places[cut], end) > room * _AFTER_DROP:
                cut += 1
    for index in set(range(places[cut])) - kept - {pinned}:
        forms[index], counts[index] = DROPPED, 0
    return view
