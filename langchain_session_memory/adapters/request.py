"""One model request: the frozen prompt and the view, made smaller if need be, and its record."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, get_args

from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.runnables import ensure_config

from ..blocks.frozen_prompt import Lookup, Refresh
from ..blocks.stored_prompt import Frozen
from ..calls.log import Call
from ..calls.pending import RunCalls
from ..calls.usage import enclosing_meter
from ..errors import InvalidInputError
from ..langgraph_compat import task_ns
from ..messages import SUMMARY
from ..runs.context import PlacedMessages, RunContext
from ..session.parts import Parts
from ..tree.tree import Tree
from ..validation import check_count
from ..view import seals
from ..view.forms import CUT, DROPPED, STALE, Style
from ..view.model_rules.models import OF_THE_LIMIT, Target
from ..view.seals import Preamble, SealedView, Traits
from ..view.tokens import message_digest, number_of
from ..view.view import MeasuredView, cut_to_fit, rendered, with_prompt

logger = logging.getLogger(__name__)

_CUTS = (0.9, 0.7, *[0.5] * 10)
"""After each refusal in a row, a request is cut to this much of its size."""
_REMEMBER_SECONDS = 900
"""For this long, a session's requests keep to the size that its model took after a refusal."""
_BUDGET_BYTES = 600


class Options(NamedTuple):
    """What `middleware` and `prompt` take."""

    refresh: Refresh
    recall_tokens: int

    def checked(self, parts: Parts) -> "Options":
        if self.refresh not in get_args(Refresh):
            raise InvalidInputError(
                f"refresh is 'compaction', 'turn' or 'manual', not {self.refresh!r}."
            )
        check_count(self.recall_tokens, "recall_tokens", 0)
        if self.recall_tokens and not parts.recall_notes:
            raise InvalidInputError("recall_tokens needs a memory whose `recall` is not None.")
        if self.recall_tokens and parts.trees.codec.opaque:
            raise InvalidInputError(
                "recall_tokens needs search, which is off because the serde encrypts stored text."
            )
        return self


class Given(NamedTuple):
    """What an adapter knows of a request."""

    run: RunContext
    messages: Sequence[BaseMessage]
    options: Options
    target: Target
    system: SystemMessage | None = None
    tools: Sequence[Any] = ()
    likely_tools: Sequence[Any] = ()
    """Tools that are only counted, when the model's own are not visible."""
    blind: bool = False
    """Whether the answer is to be awaited, though none of our commits is going to save it."""


class Additions(NamedTuple):
    """What a request holds beside the conversation's messages."""

    frozen: Frozen
    notes: Mapping[int, str]
    recalled: Mapping[int, str]
    """The recall notes. They are counted with their messages."""
    preamble: Preamble
    tools_digest: int
    system_tokens: int
    tool_tokens: int
    tokens: int
    """The tokens of the system message, the tools and the blocks' notes together."""

    def notes_in(self, view: MeasuredView) -> Mapping[int, str]:
        """All that is added to each message. One that is cut to fit loses its recall note."""
        if not self.recalled:
            return self.notes
        kept = {i: note for i, note in self.recalled.items() if view.forms[i] not in (CUT, DROPPED)}
        both = ((i, [kept.get(i), self.notes.get(i)]) for i in sorted({*kept, *self.notes}))
        return {index: "\n\n".join(filter(None, notes)) for index, notes in both}


@dataclass(frozen=True)
class Request:
    """A request that is ready to be sent. `prepare` makes one."""

    parts: Parts
    given: Given
    calls: RunCalls
    added: Additions
    whole: MeasuredView
    """The view before any cut to fit."""
    view: MeasuredView
    style: Style
    sealed: SealedView
    scale: float
    """How many of the model's tokens one of ours makes."""
    correction: int
    """How many more tokens than we do the model provider counts in the whole request."""
    budget: int | None = None
    """The size that it must keep to, since the model has refused a larger one."""
    cuts: int = 0
    """How many of `_CUTS` have been tried."""
    may_summarise: bool = True

    @property
    def size(self) -> int:
        return self.added.tokens + self.view.tokens

    def assembled(self) -> tuple[SystemMessage | None, list[BaseMessage]]:
        """The system message, and the messages that follow it."""
        return with_prompt(self.given.system, self.added.frozen.text, self.sealed.messages)

    def call(self) -> Call:
        """A new record of sending this request."""
        view, placed, added = self.view, self.view.placed, self.added
        system = added.system_tokens + sum(view.counts[: view.leading])
        summary = sum(n for n, role in zip(view.counts, view.roles, strict=True) if role == SUMMARY)
        rest = self.size - system - added.tool_tokens - summary
        return Call.of(
            "answer",
            self.given.run.address.ns,
            placed,
            tokens=[system, added.tool_tokens, summary, rest],
            prompt=added.frozen.text,
            asked=self.given.target.name,
            forms=self.sealed.forms,
            digests=self.sealed.digests,
            tools=added.tools_digest,
            system=self.given.system,
            notes=added.notes_in(view),
            style=self.style,
        ).by(self.given.run.agent or "", self.parts.catalog.chosen)

    def awaited_call(self) -> Call:
        """A new record, whose answer will be found in the next list of messages."""
        call, placed, preamble = self.call(), self.view.placed, self.added.preamble
        if meter := enclosing_meter():
            call.overhearer, call.task = meter.pending, task_ns(ensure_config()["metadata"])
        self.calls.expect(placed, self.sealed, preamble, call)
        if self.given.blind:
            self.calls.leave_request(placed, self.sealed, preamble)
        return call

    def accepted(self, answer: BaseMessage) -> None:
        """Keep what an answer says about the size of request that its model takes."""
        if self.given.target.cuts_silently and (own := Traits.of(answer)).input_tokens:
            self.calls.pending.seal({own.name + seals.SIZE: self.size})
        if self.cuts:
            remembered = self.budget, time.monotonic() + _REMEMBER_SECONDS
            self.parts.trees.caches.views.put(_budget_key(self.given), remembered, _BUDGET_BYTES)

    def summarised(self) -> "Request":
        """The request after one try for a summary, as the model has refused it."""
        parts, given = self.parts, self.given
        if not (parts.compactor and self.may_summarise):
            return self
        placed = parts.compactor.after_overflow(
            given.run, given.messages, self.whole, self.added.tokens, given.target.limit
        )
        request = _whole_request(parts, given, self.calls, placed)
        return _fitting(replace(request, budget=self.budget, may_summarise=False))

    def smaller(self) -> "Request | None":
        """A request to send in place of this one, which the model has refused as too long."""
        request = self.summarised()
        if request.whole.placed.summary != self.whole.placed.summary:
            return request
        for cuts, share in enumerate(_CUTS[self.cuts :], self.cuts + 1):
            request = _fitting(replace(request, budget=int(self.size * share), cuts=cuts))
            if request.size < self.size:
                logger.warning(
                    "The model refused a request of session %r as too long. It is cut from about "
                    "%d tokens to %d. Storage keeps every message.",
                    *(self.given.run.session_id, self.size, request.size),
                )
                return request
        return None


def prepare(parts: Parts, given: Given) -> Request:
    """Read the session, compact it if that is due, and make a request that fits the model."""
    budget, until = parts.trees.caches.views.get(_budget_key(given)) or (None, 0)
    budget = budget if time.monotonic() < until else None
    request = _whole_request(parts, given, RunCalls(parts.trees, given.run))
    if parts.compactor:
        overhead = request.added.tokens + request.correction
        limit = min(filter(None, (given.target.limit, budget)), default=None)
        if placed := parts.compactor.if_due(
            given.run, given.messages, request.whole, overhead, limit
        ):
            request = _whole_request(parts, given, request.calls, placed)
    return _fitting(replace(request, budget=budget))


def _budget_key(given: Given) -> tuple[object, ...]:
    return given.run.session_id, given.target.name, Request


def _whole_request(
    parts: Parts, given: Given, calls: RunCalls, placed: PlacedMessages | None = None
) -> Request:
    """The request with no cut to fit. A compaction passes on the messages that it has `placed`."""
    run, target = given.run, given.target

    def read(tree: Tree) -> tuple[PlacedMessages, Lookup, int]:
        current = placed or run.locate(tree, given.messages)
        missed = run.caller.missed_erasures(tree.session)
        return current, parts.prompts.look_up(tree, run, current), missed

    current, found, missed = parts.trees.read(run.session_id, read, run.caller)
    if missed:  # An erasure reaches only what is stored, and this run may not have saved yet.
        run.record(parts.trees, given.messages)
        placed = None
        current, found, _ = parts.trees.read(run.session_id, read, run.caller)
    calls.pending.find_answers(run.address.ns, current.items)
    added = _additions(parts, given, current, found)
    if given.blind:
        calls.adopt_request(current, added.preamble)

    style = parts.measurer.style()._replace(
        takes_late_system=target.takes_late_system,
        is_claude=target.is_claude,
        wants_turns=target.wants_turns,
    )
    costs = {current.items[i].body.digest: parts.tokens.text(n) for i, n in added.recalled.items()}
    measurer = replace(parts.measurer, recalled=costs) if costs else parts.measurer
    view = measurer.measure(current)
    sealed = _sealed(view, style, added, calls)
    # Where the model provider's summary is left out, the model reads what is before it again.
    while view.read_from is not None and sealed.forms[view.read_from] & STALE == STALE:
        view = measurer.measure(current, until=view.read_from)

    scale, correction = 1.0, seals.correction(view, sealed.reported, added.tokens)
    if target.cuts_silently:
        look_up = partial(calls.look_up, current.epoch)
        if (scale := seals.scale_of(view, sealed.reported, added.tokens, look_up)) > 1:
            correction = int((added.tokens + view.tokens) * (scale - 1))
    return Request(parts, given, calls, added, view, view, style, sealed, scale, correction)


def _additions(parts: Parts, given: Given, placed: PlacedMessages, found: Lookup) -> Additions:
    frozen = parts.prompts.for_request(given.run, placed, given.options.refresh, found)
    notes, tokens, system = frozen.notes(placed.messages), parts.tokens, given.system
    system_tokens = (tokens.message(system) if system else 0) + tokens.text(frozen.text)
    tool_tokens, tools_digest = tokens.tools(given.tools)
    tool_tokens = tool_tokens or tokens.tools(given.likely_tools)[0]
    total = system_tokens + tool_tokens + sum(map(tokens.text, notes.values()))
    held = [tools_digest, system and message_digest(system), frozen.text]
    epoch = placed.epoch if placed.erased else 0
    preamble = Preamble(number_of([given.target.client, *held]), not any(held), epoch)
    recalled = {}
    if parts.recall_notes and (budget := given.options.recall_tokens):
        recalled = parts.recall_notes.for_request(given.run, placed, budget)
    return Additions(
        frozen, notes, recalled, preamble, tools_digest, system_tokens, tool_tokens, total
    )


def _sealed(view: MeasuredView, style: Style, added: Additions, calls: RunCalls) -> SealedView:
    placed, forms, notes = view.placed, view.forms, added.notes_in(view)
    shown = rendered(placed.messages, view.roles, view.pairs, forms, style, notes, view.odd)
    look_up = partial(calls.look_up, placed.epoch)
    return seals.sealed(placed.items, shown, forms, style, added.preamble, look_up)


def _fitting(request: Request) -> Request:
    """The request, cut to its budget and to its model's stated limit if it is above either."""
    overhead, limit = request.added.tokens, request.given.target.limit or 0
    size, budgets = overhead + request.whole.tokens, []
    if request.budget is not None and size > request.budget:
        budgets.append(request.budget)
    stated = int(limit * OF_THE_LIMIT / request.scale)
    # If the tools and the prompt alone seem too large, we count what the model does not read.
    if overhead < limit and stated < size + min(request.correction, 0):
        budgets.append(stated)
    if not budgets:
        return request
    uncut = request.style._replace(cut_chars=0)
    view, style = cut_to_fit(request.whole, uncut, min(budgets) - overhead)
    sealed = _sealed(view, style, request.added, request.calls)
    return replace(request, view=view, style=style, sealed=sealed)
