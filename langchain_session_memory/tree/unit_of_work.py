"""Reading a session, and the unit of work, which is the only way to write one.

`Trees.apply` is the sequence that every write goes through. `Trees.write` gives it a transaction,
and `Write.after` decides when it is run again.
"""

import logging
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar, overload

from langgraph.checkpoint.serde.base import SerializerProtocol

from ..concurrency import in_worker
from ..errors import (
    MissingRowError,
    NotFoundError,
    OwnershipError,
    SessionBusyError,
    StaleRowError,
    UnavailableError,
)
from ..storage.codec import Codec
from ..storage.database import Database
from ..storage.sql import Transaction
from ..storage.tables import erasures, sessions
from ..storage.tables.sessions import SessionRow
from . import marks, titles
from .cache import Caches
from .tree import Tree

if TYPE_CHECKING:
    from ..runs.state import Caller

logger = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[Tree], T]
"""A function of a tree. It may be run again, so it must have no effect outside its transaction."""
Progress = Callable[[list[str]], Iterable[str]]
"""Wraps the list of session ids that a long job goes through."""

_MAYBE_STALE = (StaleRowError, MissingRowError, NotFoundError, OwnershipError, SessionBusyError)


class Access(NamedTuple):
    """A memory's rules for who may use a session."""

    require_user: bool = False
    shared_sessions: bool = False
    groups: tuple[str, ...] = ()
    """The keys under which a run names its groups."""


class PendingCalls(Protocol):
    """The records of model calls that are waiting for a commit to take them along."""

    def store(self, tree: Tree) -> None: ...

    def has_any(self) -> bool:
        """Whether `store` found anything to store."""


class NotYetError(Exception):
    """Work raises this to be run again after `wait`, which is called outside any transaction."""

    def __init__(self, wait: Callable[[], object]) -> None:
        self.wait = wait


class Trees:
    """The sessions of one database. A `caller` of None is the program, which may use any."""

    def __init__(
        self,
        database: Database,
        serde: SerializerProtocol,
        *,
        erase_again: Callable[[Tree, "Caller"], None],
        index: Callable[[Tree], None],
        extend_privacy: Callable[[Tree], None],
        move_usage: Callable[[Tree], None],
        messages_key: str,
        max_message_bytes: int,
        cache_bytes: int,
        access: Access = Access(),  # noqa: B008
    ) -> None:
        self.database, self.access, self.messages_key = database, access, messages_key
        self.codec = Codec(serde, max_message_bytes)
        self.caches = Caches(cache_bytes)
        self._erase_again, self._index = erase_again, index
        self._extend_privacy, self._move_usage = extend_privacy, move_usage
        self.wake: marks.Wake | None = None
        """It is set in a memory that learns facts."""

    def tree(self, tx: Transaction, row: SessionRow, *, locked: bool = False) -> Tree:
        return Tree(tx, row, self.codec, self.caches, self.messages_key, locked=locked)

    def read(
        self,
        session_id: str,
        work: Work[T],
        caller: "Caller | None" = None,
        *,
        snapshot: bool = False,
    ) -> T:
        """Run `work` on the tree. A session that is not stored reads as empty, with the key 0."""

        def run(tx: Transaction) -> T:
            row = sessions.find(tx, session_id) or SessionRow(0, session_id)
            if caller:
                caller.admit(tx, row, self.access)
            return work(self.tree(tx, row))

        return self.database.read(run, snapshot=snapshot)

    @overload
    def write(
        self,
        session_id: str,
        work: Work[T],
        caller: "Caller | None" = None,
        *,
        create: Literal[True] = True,
        calls: PendingCalls | None = None,
    ) -> T: ...

    @overload
    def write(
        self,
        session_id: str,
        work: Work[T],
        caller: "Caller | None" = None,
        *,
        create: Literal[False],
        calls: PendingCalls | None = None,
    ) -> T | None: ...

    def write(
        self,
        session_id: str,
        work: Work[T],
        caller: "Caller | None" = None,
        *,
        create: bool = True,
        calls: PendingCalls | None = None,
    ) -> T | None:
        """Run `work` on the locked tree, in a transaction that other writes to it may share."""
        result: T | None = self.commit(Write(session_id, work, caller, create, calls))
        return result

    def commit(self, write: "Write", failure: Exception | None = None) -> Any:
        """Run a write until it commits, or its policy gives up. `failure` is an earlier try's."""
        while True:
            if failure is not None:
                write.after(failure)
            try:
                work = partial(self.apply, write)
                return self.database.write(write.session_id, work, write.linger)
            except Exception as error:
                failure = error

    async def acommit(self, write: "Write") -> Any:
        """`commit`, for an event loop. The first try holds no thread while it waits its turn."""
        name = write.session_id
        try:
            return await self.database.awrite(name, partial(self.apply, write), write.linger)
        except Exception as error:
            return await in_worker(partial(self.commit, write, error), session=name)

    def write_between_erasures(self, user_id: str, work: Callable[[Transaction], T]) -> T:
        """Run `work` in a transaction, under the lock that each of the user's erasures takes."""

        def run(tx: Transaction) -> T:
            erasures.lock(tx, user_id)
            return work(tx)

        return self.database.write(erasures.line(user_id), run)

    def apply(self, write: "Write", tx: Transaction) -> Any:
        """Write one session within a transaction, which may go on to write others."""
        name, caller = write.session_id, write.caller
        # Lock the session's row.
        if write.repeatable and (cached := self.caches.row(name)):
            sessions.assume(tx, cached)
        row = (
            sessions.lock_or_create(tx, name)
            if write.create
            else sessions.find(tx, name, lock=True)
        )
        # Admit the caller.
        if caller:
            caller.admit(tx, row or SessionRow(0, name), self.access, writes=True)
        if row is None:
            return None
        tree = self.tree(tx, row, locked=True)
        if caller and write.create:
            row.claim(caller.user_id, caller.groups)

        result = write.work(tree)

        if write.calls:
            write.calls.store(tree)
        # A run that began before an erasure still holds the text, and may just have stored it.
        if caller and caller.missed_erasures(row):
            self._erase_again(tree, caller)
        tree.bodies.flush()
        if tree.changed_nodes or row.last_node != tree.found.last_node:
            self._index(tree)
        if tree.changed_nodes or row.leaf != tree.found.leaf:
            titles.keep_current(tree)
        if row.privacy and tree.changed_nodes:
            self._extend_privacy(tree)
        is_given = row.user_id != tree.found.user_id or row.group_values != tree.found.group_values
        if is_given and (row.last_node or row.last_call):
            self._move_usage(tree)
        if row.is_read or self.wake:
            # An import or a copy has no caller. What it brings is old, and waits for `learn`.
            marks.keep_current(tree, self.wake if caller else None)
        # A new version tells other processes that what they have cached may be out of date.
        if tree.bodies.changed or tree.changed_nodes or row != tree.found:
            row.version = secrets.randbits(62)
            tree.streak.versions.append(row.version)
            sessions.save(tx, row, tree.found)
        tx.on_success.append(partial(self.caches.committed, tree.streak, row.copy()))
        return result


@dataclass
class Write:
    """One write to a session."""

    session_id: str
    work: Work[Any]
    caller: "Caller | None" = None
    create: bool = True
    """Whether a missing session is made, and one with no owner becomes the caller's. If not, the
    work is skipped for a missing one."""
    calls: PendingCalls | None = None
    repeatable: bool = False
    """Whether committing it twice does no harm. It then starts from the cached row, which the
    commit checks, so that on PostgreSQL work that reads nothing takes one round trip."""
    linger: float = 0
    """How many seconds it may wait to share the commit of a write that follows."""

    def after(self, error: Exception) -> None:
        """The retry policy: get ready to be run again, or raise the error."""
        self.linger = 0
        if isinstance(error, NotYetError):
            error.wait()
        elif self.repeatable and isinstance(error, _MAYBE_STALE):
            self.repeatable = False
        elif self.calls and self.calls.has_any() and not isinstance(error, UnavailableError):
            # Failing to record a call must not lose the messages.
            self.calls = _Dropped(error)
        else:
            raise error


class _Dropped(NamedTuple):
    """Takes the place of calls that could not be stored, and says so if the rest can be."""

    error: Exception

    def store(self, tree: Tree) -> None:
        warn = partial(logger.warning, "A model call was not recorded: %s", self.error)
        tree.tx.on_success.append(warn)

    def has_any(self) -> bool:
        return False
