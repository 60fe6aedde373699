"""What a run's own nodes and tools change through `Session.append` and `Session.update`.

The graph's state knows nothing of such a change, so its next checkpoint would undo it. The change
is therefore made again in each list that the run saves.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from langchain_session_memory.checkpoints.values import AS_LIST, data_of
from langchain_session_memory.messages import SUMMARY, as_message, calls_of, id_of, role_of
from langchain_session_memory.storage.tables import checkpoints
from langchain_session_memory.tree.bodies import DERIVED_ID, Body
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import LoadedWindow

EARLY = "appended_before_results"
"""The key, in a checkpoint's metadata, of the ids that were appended behind open tool calls."""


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


def results_first(loaded: LoadedWindow, added: Collection[str | None]) -> LoadedWindow:
    """Show what a tool appended after its result, as model providers require."""
    items, held = [], []
    for item in loaded.items:
        if item.body.id in added:
            held.append(item)
        elif item.body.role == "tool":
            items.append(item)
        else:
            items += [*held, item]
            held = []
    return LoadedWindow.of(loaded.leaf, items + held) if added else loaded


def _is_preamble(value: Any) -> bool:
    return role_of(as_message(value)) in ("system", SUMMARY)


def _as_stored(value: Any, stored: Body) -> Any:
    """A raw input that an edit stored from the graph's state has no id. Its replay gets one."""
    if stored.id is None and (id_of(value) or "").startswith(DERIVED_ID):
        plain = value.model_copy(update={"id": None}) if isinstance(value, BaseMessage) else value
        return plain if stored.matches(plain) else value
    return value
