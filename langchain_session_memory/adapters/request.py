"""One model request: the frozen prompt and the view, made smaller if need be, and its record."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, get_args

from langchain_core.messages import BaseMessage, SystemMessage

from langchain_session_memory.blocks.frozen_prompt import Lookup, Refresh
from langchain_session_memory.calls.format import Call, line_of
from langchain_session_memory.calls.pending import Handout, Watcher, pending_of
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.messages import SUMMARY
from langchain_session_memory.runs.context import PlacedMessages, RunContext
from langchain_session_memory.session.parts import Parts
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.view.forms import STALE, Style, Truncation, style_of
from langchain_session_memory.view.model_rules.models import OF_THE_LIMIT, Target
from langchain_session_memory.view.seals import (
    Preamble,
    SealedView,
    Sealer,
    correction,
    place_name,
    request_digest,
    scale_of,
    seals_of,
    size_name,
    traits_of,
)
from langchain_session_memory.view.tokens import followed_by, message_digest, number_of
from langchain_session_memory.view.view import MeasuredView, fitted, in_forms, repaired, with_prompt

logger = logging.getLogger(__name__)

_CUTS = (0.9, 0.7, *[0.5] * 10)
"""After each refusal in a row, a request is cut to this much of its size."""
_REMEMBER_SECONDS = 900
"""For this long, a session's requests keep to the size that its model took after a refusal."""
_BUDGET_BYTES = 600


def check_refresh(refresh: Refresh) -> Refresh:
    if refresh not in get_args(Refresh):
        raise InvalidInputError(f"refresh is 'compaction', 'turn' or 'manual', not {refresh!r}.")
    return refresh


class Surroundings(NamedTuple):
    """What an adapter knows of a request, beside its messages."""

    target: Target
    system: SystemMessage | None = None
    tools: Sequence[Any] = ()
    likely_tools: Sequence[Any] = ()
    """Tools that are only counted, when the model's own are not visible."""
    blind: bool = False
    """Whether the answer will reach neither the adapter nor one of our commits."""


class Request:
    _whole: MeasuredView
    _sealed: SealedView
    _correction: int

    def __init__(
        self,
        parts: Parts,
        run: RunContext,
        messages: Sequence[BaseMessage],
        refresh: Refresh,
        around: Surroundings,
    ) -> None:
        self._parts, self.run, self._messages = parts, run, messages
        self._refresh, self._around = refresh, around
        self._pending = pending_of(run.caller)
        self._cuts, self._may_summarise = iter(_CUTS), True
        self._budgets = parts.trees.caches.views
        self._budget_key = (run.session_id, around.target.name, Request)
        budget, until = self._budgets.get(self._budget_key) or (None, 0)
        self._budget: int | None = budget if time.monotonic() < until else None
        self._cut_anew = False

        self._build()
        compactor, overhead = parts.compactor, self._overhead + self._correction
        limit = min(filter(None, (around.target.limit, self._budget)), default=None)
        if compactor and compactor.if_due(run, messages, self._whole, overhead, limit):
            self._build()
        self._fit()

    def summarise(self) -> bool:
        """Make a summary, as the model has refused the request. False if none comes of it."""
        if not ((compactor := self._parts.compactor) and self._may_summarise):
            return False
        self._may_summarise, before = False, self._whole.placed.summary
        limit = self._around.target.limit
        compactor.after_overflow(self.run, self._messages, self._whole, self._overhead, limit)
        self._build()
        self._fit()
        return self._whole.placed.summary != before

    def shrink(self) -> bool:
        """Make the request smaller, as the model has refused it. False if it cannot be."""
        size = self._size
        if self.summarise():
            return True
        for share in self._cuts:
            self._budget, self._cut_anew = int(size * share), True
            self._fit()
            if self._size < size:
                logger.warning(
                    "The model refused a request of session %r as too long. It is cut from about "
                    "%d tokens to %d. Storage keeps every message.",
                    *(self.run.session_id, size, self._size),
                )
                return True
        return False

    def assembled(self) -> tuple[SystemMessage | None, list[BaseMessage]]:
        """The system message, and the messages that follow it."""
        return with_prompt(self._around.system, self.frozen.text, self._sealed.messages)

    def record_attempt(self, result: Sequence[BaseMessage], seen: Watcher) -> None:
        """Note one attempt, with the messages that came of it and the model calls that it made.

        A later middleware may drop an answer, or return several, as for a turn that Claude paused.
        """
        first, ns, ids = self._call(), self.run.address.ns, [message.id for message in result]
        for other in (other for other in seen.answers if other.id not in ids):
            self._pending.add(replace(first, answer=other.model_copy(update={"id": None})), ns)
        places = [place for place, message in enumerate(result) if message.type == "ai"]
        if not places:
            self._pending.add(first, ns)
            return
        heard, call, start = {answer.id for answer in seen.answers}, first, places[0]
        for place in [start, *(place for place in places[1:] if ids[place] in heard)]:
            own, before = traits_of(result[place]), [m.model_copy() for m in result[start:place]]
            ends = ([m.id for m in sent[-len(before) :]] for sent in seen.requests)
            if not before or ids[start:place] in ends:
                more = accumulate(
                    map(message_digest, before), followed_by, initial=first.digests[-1]
                )
                call = replace(first, continued=before, digests=[*first.digests[:-1], *more])
                self._pending.seal(self._seals, seals_of(call.digests[-1], own, self._preamble))
            self._pending.add(replace(call, answer=result[place].model_copy()), ns)
        self.accepted(result[start])

    def accepted(self, answer: BaseMessage) -> None:
        """Keep what an answer says about the size of request that its model takes."""
        if self._around.target.cuts_silently and (own := traits_of(answer)).input_tokens:
            self._pending.seal(self._seals, {size_name(own): self._size})
        if self._cut_anew:
            until = time.monotonic() + _REMEMBER_SECONDS
            self._budgets.put(self._budget_key, (self._budget, until), _BUDGET_BYTES)

    def record_stopped(self) -> None:
        """Note an attempt that was stopped. A leased run ends it with the text that it keeps."""
        is_open = bool(self.run.caller.lease) and self.run.saves
        self._pending.add(replace(self._call(), is_open=is_open), self.run.address.ns)

    def hand_out(self) -> Call:
        """Note the call, whose answer will be found among the messages that are saved next."""
        placed = self._whole.placed
        last, digest = placed.items[-1].body if placed.items else None, self._sealed.digests[-1]
        address, preamble, call = self.run.address, self._preamble, self._call()
        self._pending.hand_out(
            Handout(address, last, placed.last_node, digest, preamble, self._seals, call)
        )
        if self._around.blind:
            waiting = {place_name(placed.items): request_digest(digest, preamble)}
            self._pending.seal(self._seals, waiting)
        return call

    def hand_in(self, call: Call, answer: BaseMessage | None, refused: bool = False) -> None:
        """End a call that was handed out, with what its model said."""
        call.answer, call.is_open = answer and answer.model_copy(), False
        if answer:
            self.accepted(answer)
        elif refused:
            self._pending.refused(call)
        # A chat history saves nothing after a call that failed.
        if self._around.blind or (answer is None and not self.run.saves):
            self.flush()

    def flush(self) -> None:
        """For a run that saves nothing here, so that no commit would take the record along."""
        self._pending.flush(self._parts.trees, self.run)

    @property
    def _size(self) -> int:
        return self._overhead + self._view.tokens

    def _read(self, tree: Tree) -> tuple[PlacedMessages, Lookup, int]:
        placed, missed = self.run.locate(tree, self._messages), self.run.caller.missed_erasures
        return placed, self._parts.prompts.look_up(tree, placed), missed(tree.session)

    def _build(self) -> None:
        parts, run, (target, system, tools, likely, blind) = self._parts, self.run, self._around
        placed, found, missed = parts.trees.read(run.session_id, self._read, run.caller)
        if missed:  # An erasure reaches only what is stored, and this run may not have saved yet.
            run.record(parts.trees, self._messages)
            placed, found, _ = parts.trees.read(run.session_id, self._read, run.caller)
        self._pending.link(run.address.ns, placed.items)
        self.frozen = frozen = parts.prompts.for_request(run, placed, self._refresh, found)
        self._notes = frozen.notes(placed.messages)

        tokens = parts.tokens
        self._system_tokens = (tokens.message(system) if system else 0) + tokens.text(frozen.text)
        tool_tokens, self._tools = tokens.tools(tools)
        self._tool_tokens = tool_tokens or tokens.tools(likely)[0]
        notes = sum(map(tokens.text, self._notes.values()))
        self._overhead = self._system_tokens + self._tool_tokens + notes
        preamble = [self._tools, system and message_digest(system), frozen.text]
        epoch = placed.epoch if placed.erased else 0
        self._preamble = Preamble(number_of([target.client, *preamble]), not any(preamble), epoch)
        if blind:
            parts.seals.adopt(run, placed, self._preamble, self._pending)
        self._look_up = partial(parts.seals.named, run, placed.epoch, pending=self._pending)
        self._seals = self._look_up([])

        self._measure = partial(parts.measured_view, placed)
        self._finish(whole := self._measure(), self._plain_style())
        # Where the model provider's summary is left out, the model reads what is before it again.
        while whole.read_from is not None and self._sealed.forms[whole.read_from] & STALE == STALE:
            self._measure = partial(self._measure, until=whole.read_from)
            self._view = whole = self._measure()
        self._whole, reported, self._scale = whole, self._sealed.reported, 1.0
        self._correction = correction(whole, reported, self._overhead)
        if target.cuts_silently:
            self._scale = scale_of(whole, reported, self._overhead, self._look_up)
            if self._scale > 1:
                self._correction = int(self._size * (self._scale - 1))

    def _plain_style(self) -> Style:
        target = self._around.target
        style = style_of(self._parts.truncation or Truncation(), self._parts.readable)
        return style._replace(
            takes_late_system=target.takes_late_system,
            is_claude=target.is_claude,
            wants_turns=target.wants_turns,
        )

    def _fit(self) -> None:
        size, budgets = self._overhead + self._whole.tokens, []
        if self._budget is not None and size > self._budget:
            budgets.append(self._budget)
        limit = self._around.target.limit or 0
        stated = int(limit * OF_THE_LIMIT / self._scale)
        # If the tools and the prompt alone seem too large, we count what the model does not read.
        if self._overhead < limit and stated < size + min(self._correction, 0):
            budgets.append(stated)
        if budgets:
            parts, room = self._parts, min(budgets) - self._overhead
            settings = parts.truncation or Truncation()
            self._finish(*fitted(self._measure, settings, self._plain_style(), parts.tokens, room))

    def _finish(self, view: MeasuredView, style: Style) -> None:
        placed, forms = view.placed, view.shown.forms
        shaped = in_forms(placed.messages, view.loads, forms, style)
        shown = repaired(shaped, view.roles, view.pairs, forms, style, self._notes, view.odd)
        self._view, self._style = view, style
        key, earlier = (placed.epoch, self._preamble, style), self._parts.earlier
        sealer: Sealer = earlier.get(key, view.digests) or Sealer(self._preamble, style)
        sealer, self._sealed = sealer.after(placed.items, shaped, shown, forms, self._look_up)
        earlier.put(key, view.digests, sealer)

    def _call(self) -> Call:
        view, placed, ns = self._view, self._view.placed, self.run.address.ns
        bodies, counts = [item[0] for item in placed.items], view.shown.tokens
        system = self._system_tokens + sum(counts[: view.leading])
        summary = sum(n for n, role in zip(counts, view.roles, strict=True) if role == SUMMARY)
        rest = self._size - system - self._tool_tokens - summary
        return Call(
            "answer",
            line_of(ns, placed.items),
            placed.epoch,
            placed.last_node,
            bodies,
            [system, self._tool_tokens, summary, rest],
            self.frozen.text,
            self._around.target.name,
            self._sealed.forms,
            self._sealed.digests,
            self._tools,
            self._around.system,
            self._notes,
            self._style,
        )
