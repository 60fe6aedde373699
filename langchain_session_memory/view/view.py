"""The view: what one model call is sent. It is computed from the messages, and never stored.

A `Measurer` chooses each message's form and counts its tokens. `rendered` then makes the messages,
and needs only what a call's record holds, so it also shows again what an old call was sent.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage

from ..messages import SUMMARY, kind_of, role_of
from ..runs.context import PlacedMessages
from ..tree.bodies import Body
from ..tree.stand_ins import NO_TOOL
from . import tool_pairs
from .forms import (
    CUT,
    DROPPED,
    FORM,
    OLD,
    PREVIEW,
    READ_TOOL,
    UNLOADED,
    WHOLE,
    Style,
    Truncation,
    shaped,
    style_of,
    with_note,
)
from .model_rules import content
from .tokens import Tokens
from .tool_pairs import Load, Pairing, ToolPair, pair_up

_LEFT_OUT = "[Earlier messages of this conversation are left out, to fit the model's limit.]"
_LEFT_OUT_TOKENS = 40
_LEAST_CHARS = 100
_AFTER_DROP = 0.6
"""Messages are dropped until this much of the room is used, so that the next requests can grow."""


@dataclass(frozen=True)
class MeasuredView:
    """The form and the tokens of each placed message."""

    measurer: "Measurer"
    placed: PlacedMessages
    roles: list[str]
    forms: list[int]
    counts: list[int]
    full_counts: list[int]
    """What each message costs before truncation shortens it for being old."""
    odd: list[int] | None
    """The indexes of the only messages that may need a repair. None if any message may."""
    pairs: list[ToolPair]
    """The tool calls of the messages in `odd`, each with its result."""
    loads: list[Load]
    read_from: int | None = None
    """The index of the model provider's own latest summary. What is before it costs no tokens."""

    @property
    def tokens(self) -> int:
        return sum(self.counts)

    @property
    def leading(self) -> int:
        """How many system messages the list starts with."""
        return next((i for i, role in enumerate(self.roles) if role != "system"), len(self.roles))

    def cuts(self) -> list[int]:
        return tool_pairs.cuts(self.placed.messages, self.roles)


class _Measure(NamedTuple):
    """What is worked out once for a message, and kept with its body."""

    version: int
    """The version of the token counter that gave these counts."""
    form: int
    """The message's form for as long as it is recent."""
    tokens: int
    saving: int
    """The tokens that shortening it saves once it is old."""
    is_odd: bool
    pairing: Pairing


@dataclass(frozen=True)
class Measurer:
    """Measures lists of messages. By default they count whole, as when no view is made of them."""

    tokens: Tokens
    truncation: Truncation | None = None
    readable: bool = False
    """Whether the model has a tool to read the originals."""
    recalled: Mapping[str, int] = field(default_factory=dict)
    """The tokens of each recall note, by its message's digest. They go when the message does."""

    def style(self) -> Style:
        return style_of(self.truncation or Truncation(), self.readable)

    def measure(self, placed: PlacedMessages, until: int | None = None) -> MeasuredView:
        """A model provider's summary counts as one only before the index `until`."""
        messages, bodies = placed.messages, [item.body for item in placed.items]
        roles, measures = [body.role for body in bodies], self._measures(bodies)
        odd = [index for index, measure in enumerate(measures) if measure.is_odd]
        is_paired = tool_pairs.are_in_order([measure.pairing for measure in measures])
        pairs = tool_pairs.pairs_in_order(messages, odd) if is_paired else pair_up(messages)
        loads = tool_pairs.loads(messages, pairs)
        for load in loads:  # A skill stays whole until it is unloaded.
            form = WHOLE if load.unloaded is None else UNLOADED
            count = self.tokens.message(load.shown(messages))
            measures[load.result] = measures[load.result]._replace(
                form=form, tokens=count, saving=0
            )

        forms, full = [m.form for m in measures], [m.tokens for m in measures]
        for index, body in enumerate(bodies) if self.recalled else ():
            full[index] += self.recalled.get(body.digest, 0)
        counts = list(full)
        for index in _shortened(roles, measures, self.truncation) if self.truncation else ():
            forms[index] = OLD
            counts[index] -= measures[index].saving
        view = MeasuredView(
            self, placed, roles, forms, counts, full, odd if is_paired else None, pairs, loads
        )
        for index in reversed(odd):
            if (until is None or index < until) and content.has_summary(messages[index]):
                first = min(view.leading, index)
                counts[first:index] = [0] * (index - first)
                return replace(view, read_from=index)
        return view

    def _measures(self, bodies: Sequence[Body]) -> list[_Measure]:
        # The key is looked up for every message, so it is a string, which keeps its hash.
        key = repr(self.truncation and (self.style(), self.truncation.max_result_tokens))
        version, measures = self.tokens.version(), []
        for body in bodies:
            measure = body.memo.get(key)
            if measure is None or measure.version != version:
                measure = body.memo[key] = self._measure(body.message(), version)
            measures.append(measure)
        return measures

    def _measure(self, message: BaseMessage, version: int) -> _Measure:
        form, count, saving = WHOLE, self.tokens.message(message), 0
        if self.truncation:
            is_large = count > self.truncation.max_result_tokens and kind_of(message) == "tool"
            if is_large and message.name != READ_TOOL:
                form, count = PREVIEW, self.tokens.message(shaped(message, PREVIEW, self.style()))
            if (old := shaped(message, OLD, self.style())) is not message:
                saving = max(count - self.tokens.message(old), 0)
        return _Measure(version, form, count, saving, _is_odd(message), Pairing.of(message))


def _is_odd(message: BaseMessage) -> bool:
    """Whether the message may need a repair or a change, in some place or for some model."""
    repair = content.not_empty if role_of(message) == "human" else content.for_claude
    return (
        repair(message) is not message
        or message.type == "system"
        or bool(content.unusual_blocks(message.content))
        or tool_pairs.has_special_call(message)
    )


def _shortened(roles: list[str], measures: list[_Measure], settings: Truncation) -> list[int]:
    """The indexes of the old messages that are in a full batch.

    Batches fill in the order in which the messages became old, so a longer list has the same ones.
    """
    aged = []
    for index in [index for index, measure in enumerate(measures) if measure.saving]:
        old_at = index + settings.keep_recent
        if roles[index] == "human":
            # The model is still working on a human message until the next one comes.
            later = (i for i in range(index + 1, len(roles)) if roles[i] == "human")
            old_at = max(old_at, next(later, len(roles)))
        if old_at < len(roles):
            aged.append((old_at, index))
    indexes, in_batches, saved = [index for _, index in sorted(aged)], 0, 0
    for number, index in enumerate(indexes, 1):
        saved += measures[index].saving
        if saved >= settings.batch_tokens:
            in_batches, saved = number, 0
    return indexes[:in_batches]


def cut_to_fit(view: MeasuredView, style: Style, room: int) -> tuple[MeasuredView, Style]:
    """The view within `room` tokens if that can be done, and otherwise as small as it gets.

    Old messages are shortened sooner, then very large ones are cut, then the oldest are dropped.
    A model provider's own summary stays whole, unless nothing fits beside it.
    """
    settings = view.measurer.truncation or Truncation()
    batch = min(settings.batch_tokens, max(room // 8, 0))
    measurer = replace(view.measurer, truncation=replace(settings, batch_tokens=batch))
    for until in [0] if view.read_from is None else [view.read_from + 1, 0]:
        sooner = measurer.measure(view.placed, until)
        if sooner.tokens <= room:
            return sooner, style
        cap, cuts, cut = max(room, 0) * 3 // 4, sooner.cuts(), style
        while cut.cut_chars != _LEAST_CHARS:
            cut = style._replace(cut_chars=max(3 * cap, _LEAST_CHARS))
            smaller = _without_oldest(_capped(sooner, cap, cut), cuts, room - _LEFT_OUT_TOKENS)
            if smaller.tokens <= room - _LEFT_OUT_TOKENS:
                return smaller, cut
            cap //= 2
    return smaller, cut


def _capped(view: MeasuredView, cap: int, style: Style) -> MeasuredView:
    forms, counts = list(view.forms), list(view.counts)
    for index, message in enumerate(view.placed.messages):
        if counts[index] > cap and index >= view.leading and index != view.read_from:
            count = view.measurer.tokens.message(shaped(message, CUT, style))
            if count < counts[index]:
                forms[index], counts[index] = CUT, count
    return replace(view, forms=forms, counts=counts)


def _without_oldest(view: MeasuredView, cuts: list[int], room: int) -> MeasuredView:
    """Drop the oldest messages, as if the list had been cut at each step while it grew.

    So the cut stays where it is for as long as the rest fits. Leading system messages, summaries,
    the latest human message and the latest step all stay.
    """
    roles, forms, counts = view.roles, list(view.forms), list(view.counts)
    kept = {*range(view.leading), *(index for index, role in enumerate(roles) if role == SUMMARY)}
    places, cut = sorted({*cuts, len(roles)}), 0
    if view.read_from is not None:  # A model provider's summary stays with the rest of its step.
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
    return replace(view, forms=forms, counts=counts)


class Rendered(NamedTuple):
    messages: list[BaseMessage]
    origins: list[int | None]
    """For each message, the index of the one that it comes from. None if the view has added it."""
    unrepaired: Sequence[BaseMessage]
    """The given messages in their forms, by which one can tell what a note or a repair changed."""


def rendered(
    messages: Sequence[BaseMessage],
    roles: Sequence[str],
    pairs: list[ToolPair],
    forms: Sequence[int],
    style: Style,
    notes: Mapping[int, str],
    odd: Sequence[int] | None = None,
) -> Rendered:
    """The messages in their forms and with their notes, as a list that model providers accept."""
    unrepaired = list(messages)
    for load in tool_pairs.loads(messages, pairs):
        unrepaired[load.result] = load.shown(messages)
    changed = [index for index, form in enumerate(forms) if form]
    for index in changed:
        unrepaired[index] = shaped(unrepaired[index], forms[index] & FORM, style)

    result, roles = list(unrepaired), list(roles)
    origins: list[int | None] = list(range(len(result)))
    after_answers = {index for index in notes if roles[index] == "ai"}
    for index in notes.keys() - after_answers:
        result[index] = with_note(result[index], notes[index])
    for call, _, answered in pairs:  # Gemini pairs a result with its call by their name.
        if answered is not None and call.get("name") == NO_TOOL:
            result[answered] = result[answered].model_copy(update={"name": NO_TOOL})
    if dropped := [index for index in changed if forms[index] & FORM == DROPPED]:
        first = dropped[0]
        origins[first], roles[first], result[first] = None, SUMMARY, HumanMessage(_LEFT_OUT)
        for index in reversed(dropped[1:]):
            del origins[index], roles[index], result[index]
    for index in after_answers.intersection(origins):  # An answer must stay the model's own words.
        place = origins.index(index) + 1
        origins.insert(place, None)
        roles.insert(place, "human")
        result.insert(place, HumanMessage(notes[index]))
    if dropped or after_answers:
        pairs, odd = pair_up(result), None

    tool_pairs.drop_lone_server_blocks(result, roles, odd)
    if odd is None:
        whole = tool_pairs.made_whole(result, pairs)
        result = [message for _, message in whole]
        origins = [None if index is None else origins[index] for index, _ in whole]
        roles = ["tool" if index is None else roles[index] for index, _ in whole]
    for index in range(len(result)) if odd is None else odd:
        result[index] = _repaired(result[index], index, roles, style)
    for place in reversed(content.missing_turns(result, roles, style.wants_turns)):
        result.insert(place, content.assistants_turn())
        origins.insert(place, None)
    return Rendered(result, origins, unrepaired)


def _repaired(message: BaseMessage, index: int, roles: list[str], style: Style) -> BaseMessage:
    if roles[index] == "human":
        return content.not_empty(message)
    if roles[index] != "system":
        return content.for_claude(message) if style.is_claude else message
    before = next((role for role in reversed(roles[:index]) if role != "system"), None)
    after = next((role for role in roles[index:] if role != "system"), None)
    if before is None:
        return message
    return content.late_system(message, before, after, style.takes_late_system)


def with_prompt(
    own: SystemMessage | None, prompt: str, view: list[BaseMessage]
) -> tuple[SystemMessage | None, list[BaseMessage]]:
    """The system message and the messages after it. The user's own may be the first of `view`."""
    if not prompt:
        return own, view
    if own is None and view and isinstance(view[0], SystemMessage):
        own, view = view[0], view[1:]
    if own is None or not own.content:
        return SystemMessage(prompt), view
    return content.with_text(own, prompt), view
