"""One compaction, from the decision to the stored summary. No lock is held while a model runs."""

import math
import uuid
from asyncio import CancelledError
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import partial
from inspect import iscoroutinefunction
from itertools import accumulate
from typing import NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage
from langgraph.errors import GraphBubbleUp

from langchain_session_memory.compaction.events import report, report_failure
from langchain_session_memory.compaction.flights import Flights
from langchain_session_memory.compaction.settings import Compaction, Fitted, fitted
from langchain_session_memory.compaction.summarizer import OUTDATED, Said, SummaryCalls, summarise
from langchain_session_memory.errors import CompactionError, SessionMemoryError
from langchain_session_memory.messages import SUMMARY, SUMMARY_KEY, SummaryMark, content_text
from langchain_session_memory.runs.context import PlacedMessages, RunContext
from langchain_session_memory.storage.tables.summaries import SummaryRow
from langchain_session_memory.times import ZoneOf, in_zone, now, to_datetime
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.unit_of_work import Trees
from langchain_session_memory.view.model_rules.models import OF_THE_LIMIT
from langchain_session_memory.view.tokens import Tokens
from langchain_session_memory.view.tool_pairs import LOAD_TOOL
from langchain_session_memory.view.view import MeasuredView


class Range(NamedTuple):
    """The messages to summarise, as indexes into a view."""

    start: int
    stop: int
    pinned: int | None
    """The latest human message, which stays verbatim, if the range holds it."""
    fresh_tokens: int
    """What the range costs now, without the previous summary and the pinned message."""


def choose(view: MeasuredView, settings: Fitted) -> Range | None:
    roles, cuts = view.roles, view.cuts()
    if summary := view.placed.summary:
        start = summary[0]
    else:
        systems = next((i for i, role in enumerate(roles) if role != "system"), len(roles))
        start = next(
            (cut for cut in cuts if cut >= max(settings.protect_head, systems)), len(roles)
        )

    # The tail is measured at full size, because a summary undoes the truncation of what follows.
    before = [0, *accumulate(view.shown.full_tokens)]
    allowed = [cut for cut in cuts if len(roles) - cut >= settings.min_tail_messages]
    fitting = (cut for cut in allowed if before[-1] - before[cut] <= settings.tail_tokens)
    stop = next(fitting, allowed[-1] if allowed else 0)

    human = next((i for i in reversed(range(len(roles))) if roles[i] == "human"), -1)
    if human == stop - 1:
        stop -= 1
    pinned = human if start <= human < stop else None
    covered = summary[1].last if summary else 0
    fresh = [
        index
        for index in range(start, stop)
        if roles[index] != SUMMARY
        and index != pinned
        and not (summary and index == start + 1 and 0 < view.placed.items[index].seq <= covered)
    ]
    if not fresh:
        return None
    return Range(start, stop, pinned, sum(view.shown.tokens[index] for index in fresh))


def saves_enough(chosen: Range, view: MeasuredView, overhead: int, settings: Fitted) -> bool:
    """Require a minimum saving, or a large protected part would cause a summary at every step."""
    total = view.tokens + overhead
    if total - chosen.fresh_tokens >= settings.after_tokens:
        return chosen.fresh_tokens >= max(view.tokens // 3, total // 8)
    return chosen.fresh_tokens >= settings.after_tokens // 10


_OPENING = "[Summary of earlier messages in this conversation. It is background, not a new request."


@dataclass(frozen=True)
class Summary:
    """A stored summary of the nodes from `first_id` through `last_id`."""

    text: str
    message: BaseMessage
    """The summary as a model reads it."""
    first_id: str
    last_id: str
    message_count: int
    created_at: datetime


def text_of(message: BaseMessage) -> str:
    return content_text(message.content).split("\n\n", 1)[-1]


def _store_summary(tree: Tree, text: str, mark: SummaryMark) -> Summary:
    """If the range already has a summary, that one stays."""
    same_end = tree.summaries.ending_between(mark.last, mark.last)
    row = next((row for row in same_end if row.first == mark.first), None)
    if row is None:
        opening = _OPENING
        if mark.skills:
            names = ", ".join(f"{key!r} of {block!r}" for block, key in mark.skills)
            opening += f" No longer loaded: {names}. Call {LOAD_TOOL} again if needed."
        message = HumanMessage(
            f"{opening}]\n\n{text}",
            id=f"summary-{uuid.uuid4()}",
            additional_kwargs={SUMMARY_KEY: asdict(mark)},
        )
        width = tree.width(mark.first, mark.last)
        digest = tree.bodies.keep(tree.bodies.encode(message)).digest
        row = SummaryRow(mark.last, mark.first, width, digest, now())
        tree.summaries.add(row)
    return described(tree, [row])[0]


def all_summaries(tree: Tree) -> list[Summary]:
    rows = tree.summaries.ending_between(0, tree.session.last_node)
    return described(tree, sorted(rows, key=lambda row: row.created_at))


def described(tree: Tree, rows: Sequence[SummaryRow]) -> list[Summary]:
    bodies = tree.bodies.load(row.body for row in rows)
    return [
        Summary(
            text_of(message := bodies[row.body].message()),
            message,
            tree.node_id(row.first),
            tree.node_id(row.last),
            row.width,
            to_datetime(row.created_at),
        )
        for row in rows
    ]


Messages = Sequence[BaseMessage] | None
"""The messages at hand. None stands for the head."""
_Job = Callable[[], Summary]

_PLACE_SECONDS = 30
"""How long a turn waits for other sessions' summaries, before it goes on without its own."""


class Compactor:
    def __init__(
        self,
        trees: Trees,
        settings: Compaction,
        tokens: Tokens,
        flights: Flights,
        measured_view: Callable[[PlacedMessages], MeasuredView],
        zone_of: ZoneOf,
    ) -> None:
        """`measured_view` decides what counts: a truncated view, or the messages as they are."""
        self._trees = trees
        self.settings = settings
        self._tokens = tokens
        self._flights = flights
        self.measured_view = measured_view
        self._pauses = flights.pauses
        self._zone_of = zone_of

    def if_due(
        self,
        run: RunContext,
        messages: Messages,
        view: MeasuredView,
        overhead: int = 0,
        limit: int | None = None,
    ) -> bool:
        """Compact if due, and say whether the view may have changed.

        `overhead` counts the prompt and the tools. `limit` is the input that the model takes.
        """
        settings = fitted(self.settings, limit)

        def is_due(view: MeasuredView) -> bool:
            chosen = view.tokens + overhead > settings.after_tokens and choose(view, settings)
            return bool(chosen and saves_enough(chosen, view, overhead, settings))

        if not is_due(view) or self._pauses.skips(run.session_id):
            return False
        plan = partial(self._plan, run, messages, settings, overhead, is_due)
        if settings.background and (
            limit is None or view.tokens + overhead <= limit * OF_THE_LIMIT
        ):
            is_async = iscoroutinefunction(settings.summarizer)
            self._flights.start(run.session_id, partial(plan, outlives_run=True), is_async=is_async)
            return False
        with suppress(CompactionError):
            self._now(run, plan)
        return True

    def after_overflow(
        self,
        run: RunContext,
        messages: Messages,
        view: MeasuredView,
        overhead: int,
        limit: int | None = None,
    ) -> None:
        """Compact with a shorter tail, because the model accepts less than the settings assume."""
        settings = fitted(self.settings, limit)
        settings = replace(settings, tail_tokens=min(settings.tail_tokens, view.tokens // 5))

        def is_due(newer: MeasuredView) -> bool:
            return newer.placed.summary == view.placed.summary

        with suppress(CompactionError):
            self._now(run, partial(self._plan, run, messages, settings, overhead, is_due))

    def compact(
        self, run: RunContext, messages: Messages, instructions: str | None = None
    ) -> Summary | None:
        """Store a summary, unless all messages are protected. A failure is reported and raised."""
        settings = fitted(self.settings, None)
        plan = partial(self._plan, run, messages, settings, 0, bool, instructions)
        return self._now(run, plan, insists=True)

    def _now(
        self, run: RunContext, plan: Callable[[], _Job | None], *, insists: bool = False
    ) -> Summary | None:
        with (
            self._flights.turn(run.session_id) if self.settings.background else nullcontext(),
            self._flights.place(math.inf if insists else _PLACE_SECONDS) as has_place,
        ):
            # The summariser may have failed for another session during the wait.
            job = plan() if insists or (has_place and not self._pauses.shared.left()) else None
            return job() if job else None

    def _plan(
        self,
        run: RunContext,
        messages: Messages,
        settings: Fitted,
        overhead: int,
        is_due: Callable[[MeasuredView], bool],
        instructions: str | None = None,
        *,
        outlives_run: bool = False,
    ) -> _Job | None:
        """Choose the range. `is_due` is asked again, since another summary may have been stored."""
        if messages is not None:
            messages = list(messages)
            run.record(self._trees, messages)
        view = self._view(run, messages)
        chosen = choose(view, settings) if is_due(view) else None
        if not chosen or not _mark(view, chosen):
            return None
        before = view.tokens + overhead
        report("start", run.session_id, tokens_before=before, messages=chosen.stop - chosen.start)
        if outlives_run:
            run = replace(run, caller=replace(run.caller, lease=0))

        closings = self._flights.closings

        def is_closed() -> bool:
            return closings != self._flights.closings

        def job() -> Summary:
            try:
                summary = self._summarise(run, settings, view, chosen, instructions, is_closed)
                after = self._view(run, messages).tokens + overhead
            except GraphBubbleUp:
                raise  # The run was stopped, which is no failure of the summariser.
            except Exception as error:
                self._pauses.failed(run.session_id, error)
                report_failure(settings, run.session_id, error, before)
                if isinstance(error, CompactionError):
                    raise
                raise CompactionError(f"The summary failed: {error!r}") from error
            finally:
                if is_closed():  # Storing a late summary has opened a connection again.
                    self._trees.database.close()
            self._pauses.succeeded(run.session_id)
            report("end", run.session_id, tokens_before=before, tokens_after=after)
            return summary

        return job

    def _view(self, run: RunContext, messages: Messages) -> MeasuredView:
        return self.measured_view(run.read(self._trees, messages))

    def _summarise(
        self,
        run: RunContext,
        settings: Fitted,
        view: MeasuredView,
        chosen: Range,
        instructions: str | None,
        is_closed: Callable[[], bool],
    ) -> Summary:
        """If a part fails, the summary of the parts before it is stored, for a shorter range."""
        items = view.placed.items[chosen.start : chosen.stop]
        said = self._said(run, view, chosen)
        previous = text_of(said.pop(0).message) if view.placed.summary else ""
        calls = SummaryCalls(self._trees, run, view.placed, items, self._tokens)
        cache = self._trees.caches.windows
        text, mark = "", None

        def save(tree: Tree) -> Summary | None:
            if mark is None or tree.session.epoch != view.placed.epoch:
                return None
            return _store_summary(tree, text, replace(mark, newest=tree.session.last_node))

        try:
            for stop, so_far in summarise(
                settings, self._tokens, said, previous, instructions, calls, cache, run.session_id
            ):
                if stop and (reached := _mark(view, chosen._replace(stop=stop))):
                    text, mark = so_far, reached
                if stop != chosen.stop and is_closed():
                    raise CompactionError("The memory was closed before the summary's last part.")
        except (Exception, CancelledError):
            with suppress(SessionMemoryError):  # The calls of a failed summary cost tokens too.
                calls.save_with(save)
            raise
        summary = calls.save_with(save)
        if summary is None:
            raise CompactionError(OUTDATED)
        return summary

    def _said(self, run: RunContext, view: MeasuredView, chosen: Range) -> list[Said]:
        # Read the tree's messages, because a run that began before an erasure holds erased text.
        items = view.placed.items[chosen.start : chosen.stop]
        rows = self._trees.read(
            run.session_id, lambda t: t.nodes.get(i.seq for i in items), run.caller
        )
        zone = self._zone_of(run.user_id or view.placed.owner)
        times = {row.seq: in_zone(to_datetime(row.created_at), zone) for row in rows}
        # The pinned message stays verbatim, so a range does not end with it.
        stops = {cut for cut in view.cuts() if cut - 1 != chosen.pinned} | {chosen.stop}
        # A skill can be loaded again, so its text would only crowd out what cannot.
        skills = {load.result for load in view.loads}
        said = []
        for index, item in enumerate(items, chosen.start):
            message = item.body.message()
            if index in skills:
                message = message.model_copy(update={"content": "Loaded."})
            stop = index + 1 if index + 1 in stops else None
            said.append(Said(message, times.get(item.seq), stop))
        return said


def _mark(view: MeasuredView, chosen: Range) -> SummaryMark | None:
    """The nodes that the range covers, without any that the graph has moved out of order."""
    seqs = [item.seq for item in view.placed.items]
    low = max(seqs[: chosen.start], default=0)
    high = min(filter(None, seqs[chosen.stop :]), default=view.placed.leaf + 1)
    inside = [seq for seq in seqs[chosen.start : chosen.stop] if low < seq < high]
    if not inside:
        return None
    first, last, skills = min(inside), max(inside), []
    if summary := view.placed.summary:
        previous = summary[1]
        if last <= previous.last:
            return None
        first, skills = previous.first, list(previous.skills)
    for block, key, result, unloaded in view.loads:
        skills = [skill for skill in skills if skill != [block, key] or result < chosen.start]
        if chosen.start <= result < chosen.stop and unloaded is None:
            skills.append([block, key])
    pinned = 0 if chosen.pinned is None else seqs[chosen.pinned]
    return SummaryMark(first, last, pinned if pinned in inside else 0, 0, skills)
