"""One compaction, from the decision to the stored summary. No lock is held while a model runs."""

import logging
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
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage
from langgraph.config import get_stream_writer
from langgraph.errors import GraphBubbleUp

from ..calls.log import Call
from ..calls.pending import RunCalls
from ..calls.usage import count_rest
from ..checkpoints.save import Address
from ..concurrency import resolved
from ..errors import CompactionError, SessionMemoryError
from ..messages import SUMMARY, SUMMARY_KEY, SummaryMark, content_text
from ..owners import USER
from ..runs.context import PlacedMessages, RunContext
from ..storage.tables.nodes import SummaryRow
from ..times import ZoneOf, in_zone, now, to_datetime
from ..tracing import span
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from ..view.model_rules.models import OF_THE_LIMIT
from ..view.tokens import Tokens
from ..view.tool_pairs import LOAD_TOOL
from ..view.view import MeasuredView, Measurer
from .flights import Flights, Pauses
from .settings import Compaction, Sized, sized_for
from .summarizer import OUTDATED, Said, SummaryWriter

# The docs give this name to users, so it is not the module's.
logger = logging.getLogger("langchain_session_memory.compaction.events")

Messages = Sequence[BaseMessage] | None
"""The messages at hand. None stands for the head."""

_OPENING = "[Summary of earlier messages in this conversation. It is background, not a new request."
_PLACE_SECONDS = 30
"""How long a turn waits for other sessions' summaries, before it goes on without its own."""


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


class Range(NamedTuple):
    """The messages to summarise, as indexes into a view."""

    start: int
    stop: int
    pinned: int | None
    """The latest human message, which stays verbatim, if the range holds it."""
    fresh_tokens: int
    """What the range costs now, without the previous summary and the pinned message."""


class _Order(NamedTuple):
    """What a caller wants summarised."""

    run: RunContext
    messages: Messages
    measurer: Measurer
    """What counts the messages: as a truncated view, or as they are."""
    settings: Sized
    is_due: Callable[[MeasuredView], bool]
    """Tells if a summary is still due, since another may have been stored during a wait."""
    overhead: int = 0
    """The tokens of the prompt and the tools."""
    instructions: str | None = None


class _Done(NamedTuple):
    summary: Summary
    placed: PlacedMessages
    """The order's messages, with the summary applied."""


class Compactor:
    def __init__(self, trees: Trees, settings: Compaction, tokens: Tokens, zone_of: ZoneOf) -> None:
        self._trees, self._tokens, self._zone_of = trees, tokens, zone_of
        self.settings, self.flights, self._pauses = settings, Flights(), Pauses()

    def if_due(
        self,
        run: RunContext,
        messages: Messages,
        view: MeasuredView,
        overhead: int = 0,
        limit: int | None = None,
    ) -> PlacedMessages | None:
        """Compact if due. Returns the messages placed anew, or None if the view still holds.

        `overhead` counts the prompt and the tools. `limit` is the input that the model takes.
        """
        settings = sized_for(self.settings, limit)

        def is_due(view: MeasuredView) -> bool:
            chosen = view.tokens + overhead > settings.after_tokens and choose(view, settings)
            return bool(chosen and saves_enough(chosen, view, overhead, settings))

        if not is_due(view) or self._pauses.skips(run.session_id):
            return None
        order = _Order(run, messages, view.measurer, settings, is_due, overhead)
        fits = limit is None or view.tokens + overhead <= limit * OF_THE_LIMIT
        if not (settings.background and fits):
            return self._for_turn(order)
        plan = partial(self._plan, order, outlives_run=True)
        self.flights.start(run.session_id, plan, is_async=iscoroutinefunction(settings.summarizer))
        return None

    def after_overflow(
        self,
        run: RunContext,
        messages: Messages,
        view: MeasuredView,
        overhead: int,
        limit: int | None,
    ) -> PlacedMessages:
        """Compact with a shorter tail, because the model accepts less than the settings assume."""
        settings = sized_for(self.settings, limit)
        settings = replace(settings, tail_tokens=min(settings.tail_tokens, view.tokens // 5))

        def is_due(newer: MeasuredView) -> bool:
            return newer.placed.summary == view.placed.summary

        return self._for_turn(_Order(run, messages, view.measurer, settings, is_due, overhead))

    def compact(self, run: RunContext, instructions: str | None) -> Summary | None:
        """Summarise the head, unless all of it is protected. A failure is reported and raised."""
        settings, whole = sized_for(self.settings, None), Measurer(self._tokens)
        order = _Order(run, None, whole, settings, lambda _: True, instructions=instructions)
        done = self._now(order, insists=True)
        return done.summary if done else None

    def _for_turn(self, order: _Order) -> PlacedMessages:
        """Compact now, and place the messages anew. If the summary fails, the turn goes on."""
        with suppress(CompactionError):
            if done := self._now(order, insists=False):
                return done.placed
        return order.run.read(self._trees, order.messages)

    def _now(self, order: _Order, *, insists: bool) -> _Done | None:
        with (
            self.flights.turn(order.run.session_id) if self.settings.background else nullcontext(),
            self.flights.place(math.inf if insists else _PLACE_SECONDS) as has_place,
        ):
            # The summariser may have failed for another session during the wait.
            may_start = insists or (has_place and not self._pauses.shared.left())
            job = self._plan(order) if may_start else None
            return job() if job else None

    def _plan(self, order: _Order, *, outlives_run: bool = False) -> Callable[[], _Done] | None:
        """Choose the range on the caller's thread, and return the job that summarises it."""
        run = order.run
        if order.messages is not None:
            messages = list(order.messages)  # The graph may change its list while the job runs.
            run.record(self._trees, messages)
            order = order._replace(messages=messages)
        view = order.measurer.measure(run.read(self._trees, order.messages))
        chosen = choose(view, order.settings) if order.is_due(view) else None
        if not chosen or not _mark(view, chosen):
            return None
        before = view.tokens + order.overhead
        report("start", run.session_id, tokens_before=before, messages=chosen.stop - chosen.start)
        if outlives_run:
            order = order._replace(run=replace(run, caller=replace(run.caller, lease=0)))
        return partial(self._job, order, view, chosen, self.flights.closings)

    def _job(self, order: _Order, view: MeasuredView, chosen: Range, closings: int) -> _Done:
        session_id, before = order.run.session_id, view.tokens + order.overhead
        try:
            with span("summarize", session_id):
                summary = self._summarise(order, view, chosen, closings)
            placed = order.run.read(self._trees, order.messages)
            after = order.measurer.measure(placed).tokens + order.overhead
        except GraphBubbleUp:
            raise  # The run was stopped, which is no failure of the summariser.
        except Exception as error:
            self._pauses.failed(session_id, error)
            report("error", session_id, tokens_before=before, error=repr(error))
            try:
                if self.settings.on_error:
                    resolved(self.settings.on_error(error))
            except Exception:
                logger.exception("on_error failed.")
            if isinstance(error, CompactionError):
                raise
            raise CompactionError(f"The summary failed: {error!r}") from error
        finally:
            if closings != self.flights.closings:  # A late summary has opened a connection again.
                self._trees.database.close()
        self._pauses.succeeded(session_id)
        report("end", session_id, tokens_before=before, tokens_after=after)
        return _Done(summary, placed)

    def _summarise(
        self, order: _Order, view: MeasuredView, chosen: Range, closings: int
    ) -> Summary:
        """Write and store the summary. If a part fails, the parts before it are stored."""
        trees, run, placed = self._trees, order.run, view.placed
        said, pending = self._said(run, view, chosen), RunCalls(trees, run).pending
        previous = _text_of(said.pop(0).message) if placed.summary else ""
        call = Call.of("summary", run.address.ns, placed, tokens=[], prompt="")
        call.bodies = call.bodies[chosen.start : chosen.stop]
        writer = SummaryWriter(
            trees, self._tokens, order.settings, order.instructions, run.session_id, pending, call
        )
        text, mark = "", None

        def work(tree: Tree) -> Summary | None:
            if mark is None or tree.session.epoch != placed.epoch:
                return None
            return _store_summary(tree, text, replace(mark, newest=tree.session.last_node))

        due = pending.due(Address(run.address.ns, ""))
        save = partial(trees.write, run.session_id, work, run.caller, create=False, calls=due)
        try:
            for stop, so_far in writer.parts(said, previous):
                if stop and (reached := _mark(view, chosen._replace(stop=stop))):
                    text, mark = so_far, reached
                if stop != chosen.stop and closings != self.flights.closings:
                    raise CompactionError("The memory was closed before the summary's last part.")
        except (Exception, CancelledError):
            with suppress(SessionMemoryError):  # The calls of a failed summary cost tokens too.
                save()
            raise
        else:
            summary: Summary | None = save()
        finally:
            count_rest(trees, run.session_id, placed.owner, writer.made)
        if summary is None:
            raise CompactionError(OUTDATED)
        return summary

    def _said(self, run: RunContext, view: MeasuredView, chosen: Range) -> list[Said]:
        # Read the tree's messages, because a run that began before an erasure holds erased text.
        items = view.placed.items[chosen.start : chosen.stop]
        rows = self._trees.read(
            run.session_id, lambda t: t.nodes.get(i.seq for i in items), run.caller
        )
        zone = self._zone_of(view.placed.owner.get(USER))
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


def report(status: str, session_id: str, **facts: Any) -> None:
    """Tell the log and the graph's stream how a compaction is going."""
    level = logging.WARNING if status == "error" else logging.INFO
    logger.log(level, "Compaction %s in session %r: %s", status, session_id, facts)
    with suppress(RuntimeError, KeyError):  # Outside a graph there is no stream.
        event = {"type": "compaction", "status": status, "session_id": session_id, **facts}
        get_stream_writer()(event)


def choose(view: MeasuredView, settings: Sized) -> Range | None:
    """All that lies between the protected first messages and the tail. None if nothing is new."""
    roles, cuts = view.roles, view.cuts()
    if summary := view.placed.summary:
        start = summary[0]
    else:
        head = max(settings.protect_head, view.leading)
        start = next((cut for cut in cuts if cut >= head), len(roles))

    # The tail is measured at full size, because a summary undoes the truncation of what follows.
    before = [0, *accumulate(view.full_counts)]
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
    return Range(start, stop, pinned, sum(view.counts[index] for index in fresh))


def saves_enough(chosen: Range, view: MeasuredView, overhead: int, settings: Sized) -> bool:
    """Require a minimum saving, or a large protected part would cause a summary at every step."""
    total = view.tokens + overhead
    if total - chosen.fresh_tokens >= settings.after_tokens:
        return chosen.fresh_tokens >= max(view.tokens // 3, total // 8)
    return chosen.fresh_tokens >= settings.after_tokens // 10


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


def all_summaries(tree: Tree) -> list[Summary]:
    rows = tree.summaries.ending_between(0, tree.session.last_node)
    return described(tree, sorted(rows, key=lambda row: row.created_at))


def described(tree: Tree, rows: Sequence[SummaryRow]) -> list[Summary]:
    bodies = tree.bodies.load(row.body for row in rows)
    return [
        Summary(
            _text_of(message := bodies[row.body].message()),
            message,
            tree.node_id(row.first),
            tree.node_id(row.last),
            row.width,
            to_datetime(row.created_at),
        )
        for row in rows
    ]


def _text_of(message: BaseMessage) -> str:
    return content_text(message.content).split("\n\n", 1)[-1]


def _store_summary(tree: Tree, text: str, mark: SummaryMark) -> Summary:
    """Store the summary of a range, unless the range has one, and return the one that stays."""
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
