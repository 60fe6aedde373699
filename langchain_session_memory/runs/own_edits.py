"""What a run's own nodes and tools change through `Session.append` and `Session.update`.

The graph's state knows nothing of such a change, so its next checkpoint would undo it. The change
is therefore made again in each list that the run saves.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from ..checkpoints.save import refuse_if_paused, save_update
from ..checkpoints.values import AS_LIST, data_of
from ..concurrency import new_lock
from ..errors import SessionBusyError
from ..langgraph_compat import CHECKPOINT_MAP, NS_SEP, READ, root_state
from ..messages import SUMMARY, as_message, calls_of, id_of, role_of
from ..storage.tables import checkpoints
from ..tree.bodies import DERIVED_ID, Body
from ..tree.recorder import Recorder
from ..tree.tree import Tree
from ..tree.unit_of_work import PendingCalls, Trees, Work
from ..tree.window import LoadedWindow
from .context import RunContext, state_of
from .run import edit, streaming_state
from .state import RunHeads
from .unfinished import EARLY, results_first

T = TypeVar("T")

_making = new_lock()


class _Edit(NamedTuple):
    step: str
    """The root checkpoint that the step which made the edit started from."""
    revised: list[tuple[Body, Body]]
    added: list[Body]
    after: Sequence[Body]
    """The messages that the added ones follow."""


class OwnEdits:
    def __init__(self) -> None:
        self.made: dict[str | None, _Edit] = {}
        """Each edit, oldest first, under the id of the checkpoint that it made."""

    def note(self, tree: Tree, before: LoadedWindow, step: str) -> None:
        """Remember the change from `before` to the head."""
        old, new = {item.seq: item.body for item in before.items if item.seq}, tree.head().items
        self.made[tree.session.checkpoint] = _Edit(
            step,
            [(old[i.seq], i.body) for i in new if old.get(i.seq, i.body).digest != i.body.digest],
            [item.body for item in new if item.seq > before.leaf.seq],
            [item.body for item in before.items],
        )

    def applied(self, values: Sequence[Any], checkpoint_id: str) -> list[Any]:
        """A checkpoint's messages with the edits. One that the graph has since changed stays."""
        values = [value.copy() if isinstance(value, Body) else value for value in values]
        for step, revised, added, after in list(self.made.values()):
            values[: len(after)] = map(_as_stored, values, after)
            ids = list(map(id_of, values))
            for old, new in revised:
                if old.id in ids and old.matches(values[ids.index(old.id)]):
                    values[ids.index(old.id)] = new.copy()
            has_id = bool(after) and after[-1].has_own_id
            if checkpoint_id < step and not (has_id and after[-1].id in ids):
                continue  # LangGraph saves in the background, and this list is from before.
            place = len(after)
            if has_id:  # The graph may have trimmed or summarised any of them since.
                earlier = {body.id for body in after if body.id}
                places = (n + 1 for n, name in enumerate(ids) if name in earlier)
                place = max(places, default=len([*takewhile(_is_preamble, values)]))
            values[place:place] = [body.copy() for body in added if body.id not in ids]
        return values

    @property
    def added(self) -> set[str | None]:
        """The ids of the messages that the run has appended."""
        return {body.id for edit in list(self.made.values()) for body in edit.added}

    def after_results(self, loaded: LoadedWindow) -> LoadedWindow:
        return results_first(loaded, self.added)

    def marks(self, loaded: LoadedWindow) -> dict[str, list[str | None]]:
        """Checkpoint metadata that lists what a tool appended before its call had a result.

        A later run that gives the call its result must put these messages after it.
        """
        added, early, answered = self.added, list[str | None](), set[str]()
        for body in (item.body for item in reversed(loaded.items) if item.body.is_message):
            if isinstance(message := body.message(), ToolMessage):
                answered.add(message.tool_call_id)
            if body.id in added:
                early.append(body.id)
            elif body.role != "tool":
                is_open = {call.get("id") for call in calls_of(message)} - answered
                return {EARLY: early} if early and is_open else {}
        return {}

    def take_over(self, tree: Tree, saved: CheckpointTuple) -> None:
        """For a resuming run: take what a tool appended out of its state, and make it an edit.

        Left in the state, those messages would stand between the tool's call and its result.
        """
        metadata: Mapping[str, Any] = saved.metadata
        early, values = metadata[EARLY], saved.checkpoint["channel_values"]
        bodies = [item.body for item in tree.head().items]
        added = [body for body in bodies if body.id in early]
        after = [body for body in bodies if body.id not in early]
        self.made[saved.checkpoint["id"]] = _Edit(saved.checkpoint["id"], [], added, after)
        values[tree.messages_key] = [m for m in values[tree.messages_key] if id_of(m) not in early]

    def keep_resumable(self, tree: Tree, step: str) -> None:
        """Store in the head's checkpoint what another run needs to resume after an edit.

        If the step has paused or failed, its own checkpoint becomes the head again, with the edits.
        A copy would not do, since its tasks have other ids than those of the pending writes.
        """
        session = tree.session
        if session.checkpoint not in self.made:
            return
        has_ended = tree.checkpoints.writes_at("", [step], [INTERRUPT, ERROR])
        marks = self.marks(tree.head())
        name = step if has_ended else session.checkpoint
        if (has_ended or marks) and (row := tree.checkpoints.get("", name)):
            data = data_of(tree, row)
            data.values[tree.messages_key] = AS_LIST
            data.metadata.update(marks)
            tree.move_head(name, tree.head().leaf, session.overlays, is_news=False)
            session.era += 1
            row = row._replace(leaf=session.leaf, overlays=session.overlays, era=session.era)
            seeds, dumped = checkpoints.seeds_of(data.values), tree.codec.dump(list(data))
            tree.checkpoints.put(row._replace(seeds=seeds, data=dumped))


def _is_preamble(value: Any) -> bool:
    return role_of(as_message(value)) in ("system", SUMMARY)


def _as_stored(value: Any, stored: Body) -> Any:
    """A raw input that an edit stored from the graph's state has no id. Its replay gets one."""
    if stored.id is None and (id_of(value) or "").startswith(DERIVED_ID):
        plain = value.model_copy(update={"id": None}) if isinstance(value, BaseMessage) else value
        return plain if stored.matches(plain) else value
    return value


def edit_messages(
    trees: Trees,
    handle: RunContext,
    step: "OwnStep | None",
    work: Work[T],
    calls: PendingCalls | None = None,
) -> T:
    return step.edit(work, calls) if step else edit(trees, handle, work, calls)


@dataclass
class OwnStep:
    """The step of a graph from which `Session.append` or `Session.update` is called."""

    trees: Trees
    run: RunContext
    heads: RunHeads
    edits: OwnEdits
    step: str
    """The root checkpoint that the running step started from."""
    state: Any
    """The root graph's messages at that checkpoint, if they can be had."""

    @classmethod
    def of(cls, trees: Trees, run: RunContext) -> "OwnStep | None":
        """The step of this session's graph from which the caller is calling, or None.

        That is in one of its nodes, or in its `with` block while the graph streams.
        """
        config, key = ensure_config(), trees.messages_key
        configurable = config["configurable"]
        in_node = CHECKPOINT_MAP in configurable and state_of(config, trees, run.session_id)
        run_state = in_node or streaming_state(run)
        if not run_state or not (heads := run_state.heads).ids:
            return None
        step, state = root_state(heads.loop and heads.loop(), key)
        if in_node and (own := configurable[CHECKPOINT_MAP][""]) != step:
            step, state = own, None  # The loop is not known, or has gone on without this node.
            if NS_SEP not in configurable["checkpoint_ns"]:
                with suppress(KeyError):
                    state = configurable[READ]([key])[key]
        with _making:
            run_state.edits = run_state.edits or OwnEdits()
        return cls(trees, run, heads, run_state.edits, step, state)

    def edit(self, work: Work[T], calls: PendingCalls | None) -> T:
        """Make the change, so that the run keeps it and is not overtaken by it."""
        step, made = self.step, []

        def change(tree: Tree) -> T:
            if self.heads.is_overtaken(tree):
                refuse_if_paused(tree)
                return work(tree)
            self._catch_up(tree)
            before, head, result = tree.head(), tree.session.checkpoint, work(tree)
            if not tree.path(tree.session.leaf, before.leaf.seq).holds(before.leaf.seq):
                raise SessionBusyError(
                    f"A run of session {self.run.session_id!r} cannot start another branch from "
                    "one of its own nodes. Append with no parent, or after the run."
                )
            if tree.session.checkpoint != head:
                made.append(tree.session.checkpoint)
                self.heads.ids.add(tree.session.checkpoint)
                self.edits.note(tree, before, step)
            self.edits.keep_resumable(tree, max(step, self.heads.last))
            return result

        try:
            return edit(self.trees, self.run, change, calls)
        except Exception:
            for checkpoint_id in made:
                self.edits.made.pop(checkpoint_id, None)
            raise

    def _catch_up(self, tree: Tree) -> None:
        """Store the step's messages, which LangGraph saves later, or only as the run ends."""
        step, state = self.step, self.state
        if isinstance(state, list) and step not in self.heads.ids and step > self.heads.last:
            loaded = Recorder(tree).record(tree.head(), self.edits.applied(state, step))
            save_update(tree, loaded, keep_tasks=True)
            self.heads.ids.add(tree.session.checkpoint)
