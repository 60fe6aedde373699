"""Noticing that another writer has moved the head since a run began.

Such a run is overtaken. It never takes the head back: its step is saved off the current branch,
and it fails.
"""

from collections.abc import Callable, Iterable
from typing import Any

from langgraph.checkpoint.base.id import uuid6

from langchain_session_memory.checkpoints.save import Address, save_update, window_of
from langchain_session_memory.errors import SessionBusyError
from langchain_session_memory.tree.tree import Tree


class RunHeads:
    """The heads and the pending writes that one run knows of. Any others are another writer's."""

    def __init__(self) -> None:
        self.ids: set[str | None] = set()
        """The head that the run found, and those that it made. Empty outside a graph's run."""
        self.last = ""
        """The id of the last root checkpoint that the graph saved."""
        self.loop: Callable[[], Any] | None = None
        """A weak reference to the root graph's loop, which has the state that is not saved yet."""
        self._tasks: set[tuple[str | None, str]] = set()
        """The checkpoint and the task of each pending write that the run loaded or saved."""
        self._yielded: str | None = None
        """A head on which another run has stored its writes first."""
        self._copies: dict[str | None, str] = {}
        """For a checkpoint, the id of the copy that takes the run's writes in its place."""

    def note_writes(self, checkpoint_id: str | None, task_ids: Iterable[str]) -> None:
        self._tasks.update((checkpoint_id, task_id) for task_id in task_ids)

    def is_overtaken(self, tree: Tree) -> bool:
        head = tree.session.checkpoint
        return bool(self.ids and head) and (head not in self.ids or head == self._yielded)

    def yield_to_rival(self, tree: Tree, at: Address) -> None:
        """Of two runs that go on from the head, the first to store a write there has it.

        A DeltaChannel replays all of a checkpoint's writes, so it would mix those of both.
        """
        if self.ids and at.id and at == ("", tree.session.checkpoint):
            stored = tree.checkpoints.writes_at("", [at.id])
            if any((at.id, write.task_id) not in self._tasks for write in stored):
                self._yielded = at.id

    def own_copy(self, tree: Tree, at: Address) -> Address:
        """Where an overtaken run goes on from, since the other writer may have built on `at`."""
        if at.ns or not at.id or at.id not in self.ids or not (loaded := window_of(tree, at)):
            return at
        copy = Address("", name := self._copies.setdefault(at.id, str(uuid6())))
        if not window_of(tree, copy):
            save_update(tree, loaded, keep_tasks=True, parent=at, aside=name)
            for write in tree.checkpoints.writes_at("", [at.id]):
                if write.idx >= 0 and (at.id, write.task_id) in self._tasks:
                    tree.checkpoints.add_writes([write._replace(checkpoint=name)])
        return copy

    def place(self, tree: Tree, parent: Address, checkpoint_id: str) -> tuple[Address, bool | None]:
        """The parent to give a new checkpoint, and whether it becomes the head.

        That is None for a subgraph's checkpoint, and for one that no run is saving.
        """
        if parent.ns or not self.ids:
            return parent, None
        is_head = not self.is_overtaken(tree)
        self.ids.add(checkpoint_id)
        self.last = checkpoint_id
        # The transaction that made a copy may have been rolled back.
        copy = Address("", self._copies.get(parent.id))
        return copy if copy.id and window_of(tree, copy) else parent, is_head


def overtaken_error(session_id: str) -> SessionBusyError:
    return SessionBusyError(
        f"Another writer changed or pruned session {session_id!r} during this run, so the run has "
        "ended. What it did is saved off the current branch. To make turns wait for each other, "
        'run each inside `with session.run(if_busy="wait") as run`, with `run.config`.'
    )
