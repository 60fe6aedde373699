"""Who is reading or writing a session, and the one check of that against the session's row."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from langchain_session_memory.checkpoints.save import LastLooks
from langchain_session_memory.errors import NotFoundError, OwnershipError, SessionBusyError
from langchain_session_memory.runs.overtaking import RunHeads
from langchain_session_memory.runs.own_edits import OwnEdits
from langchain_session_memory.storage.tables import sessions
from langchain_session_memory.storage.tables.sessions import SessionRow
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.tree.unit_of_work import Access, Trees

if TYPE_CHECKING:
    from langchain_session_memory.calls.pending import Pending


@dataclass(eq=False)
class RunState:
    """What one run has seen of its session. All the run's steps and subgraphs share it."""

    seen: tuple[int, int] | None = None
    """The session's key and `clears` when the run first found it stored."""
    erasures: int = 0
    """How many erasures the session had then."""
    checkpointed: bool = False
    """Whether the run loaded its state from our checkpointer, through any wrapper."""
    has_deltas: bool | None = None
    """Whether its graph has a DeltaChannel. Its first checkpoint tells."""
    heads: RunHeads = field(default_factory=RunHeads)
    edits: OwnEdits = field(default_factory=OwnEdits)
    looks: LastLooks = field(default_factory=LastLooks)
    pending: "Pending | None" = None
    """The records of its model calls that are not stored yet. It is made with the first."""

    def note(self, seen: tuple[int, int], erasures: int) -> None:
        if self.seen is None:
            self.erasures, self.seen = erasures, seen


@dataclass(frozen=True)
class Caller:
    user_id: str | None = None
    """None acts as the owner, whoever that is."""
    run_state: RunState | None = None
    lease: int = 0
    """The token of the lease that the caller took, or 0."""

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
            _refuse_stranger(self.user_id, row, access)
        if writes and self.lease and self.lease != row.lease:
            raise SessionBusyError(
                f"This run no longer has the lease of session {row.id!r}: the run has ended, the "
                "lease expired, or the session was cleared or deleted. Start a new session.run()."
            )
        if run_state and run_state.seen is None and row.key:
            # A row that this transaction creates may yet be rolled back.
            tx.on_success.append(partial(run_state.note, now, row.erasures))

    def missed_erasures(self, row: SessionRow) -> int:
        """How many erasures came after this run began, which may thus hold their text."""
        return (
            row.erasures - self.run_state.erasures if self.run_state and self.run_state.seen else 0
        )


def _refuse_stranger(user_id: str | None, row: SessionRow, access: Access) -> None:
    """Raise, unless the user may become the owner of a session that has none."""
    if row.user_id is not None:
        raise OwnershipError(f"Session {row.id!r} belongs to another user than {user_id!r}.")
    # Node numbers go on after a `clear`, so they show messages only if there has been none.
    if access.require_user and (row.checkpoint or row.leaf or (row.last_node and not row.clears)):
        raise OwnershipError(
            f"Session {row.id!r} has messages and no owner, so require_user=True lets no user "
            "in. Give it one with memory.session(id).set_owner(user_id)."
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

    trees.database.write_lightly(session_id, insert)
