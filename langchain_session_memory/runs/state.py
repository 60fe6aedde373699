"""Who is reading or writing a session, and what their run has seen of it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from langgraph.checkpoint.base.id import uuid6

from ..checkpoints.save import Address, LastLooks, save_update, window_of
from ..errors import NotFoundError, OwnershipError, SessionBusyError
from ..owners import USER, Owner, groups_in, owner_of, scope_of
from ..storage.sql import Transaction
from ..storage.tables import sessions
from ..storage.tables.sessions import SessionRow
from ..tree.tree import Tree
from ..tree.unit_of_work import Access, Trees

if TYPE_CHECKING:
    from ..calls.pending import Pending
    from .own_edits import OwnEdits


class RunHeads:
    """The heads and the pending writes that one run knows of. Any others are another writer's.

    A run is *overtaken* once another writer has moved the head. It never takes the head back: its
    step is saved off the current branch, and it fails.
    """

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
        """Count the run as overtaken if another run has stored a write at the head first.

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


@dataclass(eq=False)
class RunState:
    """What one run has seen of its session. All the run's steps and subgraphs share it."""

    seen: tuple[int, int] | None = None
    """The session's key and `clears` when the run first found it stored."""
    erasures: int = 0
    """How many erasures the session had then."""
    owner: Owner = field(default_factory=dict)
    """Whose the session was then, so that a call can be billed after its deletion."""
    checkpointed: bool = False
    """Whether the run loaded its state from our checkpointer, through any wrapper."""
    has_deltas: bool | None = None
    """Whether its graph has a DeltaChannel. Its first checkpoint tells."""
    has_failed: bool = False
    """Whether a node of the root graph has raised."""
    heads: RunHeads = field(default_factory=RunHeads)
    edits: "OwnEdits | None" = None
    """What its own nodes and tools have changed through `Session`. It is made with the first."""
    looks: LastLooks = field(default_factory=LastLooks)
    pending: "Pending | None" = None
    """The records of its model calls that are not stored yet. It is made with the first."""

    def note(self, seen: tuple[int, int], erasures: int, owner: Owner) -> None:
        if self.seen is None:
            self.erasures, self.owner, self.seen = erasures, owner, seen


@dataclass(frozen=True)
class Caller:
    user_id: str | None = None
    """The user who is calling. None is the program, which acts as the session's owner."""
    groups: Mapping[str, str] = field(default_factory=dict)
    """The groups that the caller names. For any other key, the session's own value counts."""
    run_state: RunState | None = None
    lease: int = 0
    """The token of the lease that the caller took, or 0."""

    @classmethod
    def of(cls, owner: Owner) -> "Caller":
        return cls(owner.get(USER), groups_in(owner))

    @property
    def owner(self) -> Owner:
        return owner_of(self.user_id, self.groups)

    def acting_for(self, owner: Owner) -> "Caller":
        """The caller, with this owner's user and groups wherever it names none."""
        groups = {**groups_in(owner), **self.groups}
        return replace(self, user_id=self.user_id or owner.get(USER), groups=groups)

    def admit(
        self, tx: Transaction, row: SessionRow, access: Access, *, writes: bool = False
    ) -> None:
        """Raise unless the caller may use the session. One that is not stored has the key 0."""
        run_state, now = self.run_state, (row.key, row.clears)
        if run_state and run_state.seen not in (None, now):
            raise NotFoundError(
                f"Session {row.id!r} was deleted or cleared during this run, so the run cannot "
                "go on. Start a new one."
            )
        if self.user_id not in (None, row.user_id) and not access.shared_sessions:
            _refuse_stranger(USER, self.user_id, row, access)
        for key, value in self.groups.items():
            if value != row.groups.get(key):
                _refuse_stranger(key, value, row, access)
        if writes and self.lease and self.lease != row.lease:
            raise SessionBusyError(
                f"This run no longer has the lease of session {row.id!r}: the run has ended, the "
                "lease expired, or the session was cleared or deleted. Start a new session.run()."
            )
        if run_state and run_state.seen is None and row.key:
            # A row that this transaction creates may yet be rolled back.
            tx.on_success.append(partial(run_state.note, now, row.erasures, row.owner))

    def missed_erasures(self, row: SessionRow) -> int:
        """How many erasures came after this run began, which may thus hold their text."""
        return (
            row.erasures - self.run_state.erasures if self.run_state and self.run_state.seen else 0
        )


def _refuse_stranger(key: str, value: str | None, row: SessionRow, access: Access) -> None:
    """Raise, unless the session has no value for the key, and may take the caller's."""
    if key in row.owner:
        raise OwnershipError(
            f"Session {row.id!r} belongs to another {scope_of(key)} than {value!r}."
        )
    # Node numbers go on after a `clear`, so they show messages only if there has been none.
    if access.require_user and (row.checkpoint or row.leaf or (row.last_node and not row.clears)):
        lack, more = ("owner", "") if key == USER else (key, f", groups={{{key!r}: ...}}")
        raise OwnershipError(
            f"Session {row.id!r} has messages and no {lack}, so require_user=True lets no user "
            f"in. Give it one with memory.session(id).set_owner(user_id{more})."
        )


OPERATOR = Caller()
"""The program itself, which may use any session."""


def store_new_session(trees: Trees, session_id: str, caller: Caller) -> None:
    """Store the empty session that a run has found missing, so that a deletion can find it."""

    def insert(tx: Transaction) -> None:
        sessions.insert(tx, session_id, caller.user_id)
        row = sessions.find(tx, session_id) or SessionRow(0, session_id)
        caller.admit(tx, row, trees.access)
        trees.caches.streak(row, locked=False)

    if caller.groups:  # They have rows of their own, so one statement will not do.
        trees.write(session_id, lambda _: None, caller)
    else:
        trees.database.write_lightly(session_id, insert)
