"""One compaction, from the decision to the stored summary. No lock is held while a model runs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from langchain_core.messages import BaseMessage

from langchain_session_memory.compaction import summary as stored
from langchain_session_memory.compaction.events import Backoff, report, report_failure
from langchain_session_memory.compaction.ranges import Range, choose, saves_enough, tail_budget
from langchain_session_memory.compaction.settings import Compaction
from langchain_session_memory.compaction.summarizer import summarise
from langchain_session_memory.compaction.summary import Summary
from langchain_session_memory.errors import CompactionError
from langchain_session_memory.messages import SummaryMark
from langchain_session_memory.run import PlacedMessages, RunContext
from langchain_session_memory.store import Store
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.view.tokens import Tokens
from langchain_session_memory.view.view import MeasuredView

Messages = Sequence[BaseMessage] | None
"""The messages at hand. None stands for the head."""


class Compactor:
    def __init__(
        self,
        store: Store,
        settings: Compaction,
        tokens: Tokens,
        measured_view: Callable[[PlacedMessages], MeasuredView],
    ) -> None:
        """`measured_view` decides what counts: a truncated view, or the messages as they are."""
        self._store = store
        self._settings = settings
        self._tokens = tokens
        self.measured_view = measured_view
        self._backoff = Backoff()

    def if_due(
        self, run: RunContext, messages: Messages, view: MeasuredView, overhead: int = 0
    ) -> bool:
        """Compact if due, and say whether it tried. `overhead` counts the prompt and the tools."""
        settings = self._settings
        if view.tokens + overhead <= settings.after_tokens:
            return False
        chosen = choose(view, settings, tail_budget(settings))
        if not chosen or not saves_enough(chosen, view, overhead, settings):
            return False
        if self._backoff.skips(run.session_id):
            return False
        with suppress(CompactionError):
            self.compact(run, messages, overhead=overhead)
        return True

    def after_overflow(
        self, run: RunContext, messages: Messages, view: MeasuredView, overhead: int
    ) -> None:
        """Compact with a shorter tail, because the model accepts less than the settings assume."""
        tail = min(tail_budget(self._settings), view.tokens // 5)
        with suppress(CompactionError):
            self.compact(run, messages, overhead=overhead, tail_tokens=tail)

    def compact(
        self,
        run: RunContext,
        messages: Messages,
        instructions: str | None = None,
        *,
        overhead: int = 0,
        tail_tokens: int | None = None,
    ) -> Summary | None:
        """Store a summary, unless all messages are protected. A failure is reported and raised."""
        settings, store = self._settings, self._store
        if messages is not None:
            run.record(store, messages)
        view = self._view(run, messages)
        chosen = choose(
            view, settings, tail_budget(settings) if tail_tokens is None else tail_tokens
        )
        mark = chosen and _mark(view, chosen)
        if not chosen or not mark:
            return None

        before = view.tokens + overhead
        report("start", run.session_id, tokens_before=before, messages=chosen.stop - chosen.start)
        try:
            summary = self._summarise(run, view, chosen, mark, instructions)
        except Exception as error:
            self._backoff.failed(run.session_id)
            report_failure(settings, run.session_id, error, before)
            if isinstance(error, CompactionError):
                raise
            raise CompactionError(f"No summary was stored: {error!r}") from error
        self._backoff.succeeded(run.session_id)
        after = self._view(run, messages).tokens + overhead
        report("end", run.session_id, tokens_before=before, tokens_after=after)
        return summary

    def _view(self, run: RunContext, messages: Messages) -> MeasuredView:
        return self.measured_view(run.read(self._store, messages))

    def _summarise(
        self,
        run: RunContext,
        view: MeasuredView,
        chosen: Range,
        mark: SummaryMark,
        instructions: str | None,
    ) -> Summary:
        # Read the tree's messages, because a run that began before an erasure holds erased text.
        messages = [item.body.message() for item in view.placed.items]
        for load in view.loads:
            # A skill can be loaded again, so its text would only crowd out what cannot.
            messages[load.result] = messages[load.result].model_copy(update={"content": "Loaded."})
        messages = messages[chosen.start : chosen.stop]
        previous = stored.text_of(messages.pop(0)) if view.placed.summary else ""
        text = summarise(self._settings, self._tokens, messages, previous, instructions)

        def save(tree: Tree) -> Summary | None:
            if tree.session.epoch != view.placed.epoch:
                return None
            return stored.save(tree, text, replace(mark, newest=tree.session.last_node))

        summary = self._store.write_existing(run.session_id, save, run.caller)
        if summary is None:
            raise CompactionError("Messages were erased or cleared while they were summarised.")
        return summary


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
