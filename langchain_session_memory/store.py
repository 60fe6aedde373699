"""Opens a session's tree in a transaction, and keeps its title and index current after a write."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from langgraph.checkpoint.serde.base import SerializerProtocol

from langchain_session_memory.index.segment import first_of
from langchain_session_memory.index.tables import MESSAGES, Index
from langchain_session_memory.storage.caller import OPERATOR, Caller
from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.database import Database
from langchain_session_memory.storage.tables import sessions
from langchain_session_memory.storage.tables.sessions import SessionRow
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.tree import titles
from langchain_session_memory.tree.cache import Cache
from langchain_session_memory.tree.tree import Caches, Tree

Progress = Callable[[list[str]], Iterable[str]]
"""Wraps the list of session ids that a long job goes through."""

T = TypeVar("T")


class LockedTree(Tree):
    """A tree whose session is locked for writing."""

    def __init__(self, tx: Transaction, row: SessionRow, store: "Store") -> None:
        super().__init__(tx, row, store.codec, store.caches)
        self._store = store
        self._before = dict(vars(row))

    def finish(self) -> None:
        """Write all that is still pending."""
        self.bodies.flush()
        before, last = self._before["last_node"], self.session.last_node
        if self.changed_nodes or last != before:
            MESSAGES.outdate(self.tx, self.key, {n for n, _ in self.changed_nodes if n <= before})
            filled = first_of(last) > before
            self.tx.on_success.append(partial(self._store.on_write, MESSAGES, self.key, filled))
        if self.changed_nodes or self.session.leaf != self._before["leaf"]:
            titles.keep_current(self, self._before["leaf"])
            self.changed_nodes = []
        if vars(self.session) != self._before:
            sessions.save(self.tx, self.session, self._before)
            self._before = dict(vars(self.session))


class Store:
    def __init__(
        self,
        database: Database,
        serde: SerializerProtocol,
        *,
        messages_key: str,
        max_message_bytes: int,
        cache_bytes: int,
        require_user: bool = False,
    ) -> None:
        self.require_user = require_user
        self.database = database
        self.codec = Codec(serde, max_message_bytes)
        self.messages_key = messages_key
        recent = cache_bytes // 16
        self.caches = Caches(windows=Cache(cache_bytes - recent), recent=Cache(recent))
        self.on_write: Callable[[Index, int, bool], None] = lambda index, shelf, filled: None
        """Told after a commit which shelf has text to index, and whether it filled a segment."""

    def tree(self, tx: Transaction, row: SessionRow) -> Tree:
        return Tree(tx, row, self.codec, self.caches)

    def read(self, session_id: str, work: Callable[[Tree], T], caller: Caller = OPERATOR) -> T:
        """Run `work` on the tree. A session that is not stored reads as empty, with the key 0."""

        def run(tx: Transaction) -> T:
            row = sessions.find(tx, session_id) or SessionRow(0, session_id)
            caller.admit(tx, row)
            return work(self.tree(tx, row))

        return self.database.read(run)

    def write(
        self, session_id: str, work: Callable[[LockedTree], T], caller: Caller = OPERATOR
    ) -> T:
        """Creates the session if need be. One with no owner becomes the caller's."""

        def run(tx: Transaction) -> T:
            tree = LockedTree(tx, sessions.lock_or_create(tx, session_id), self)
            caller.admit(tx, tree.session, writes=True)
            tree.session.user_id = tree.session.user_id or caller.user_id
            result = work(tree)
            tree.finish()
            return result

        return self.database.write(session_id, run)

    def write_existing(
        self, session_id: str, work: Callable[[LockedTree], T], caller: Caller = OPERATOR
    ) -> T | None:
        """Does nothing if the session is not stored, and never gives it an owner."""

        def run(tx: Transaction) -> T | None:
            row = sessions.find(tx, session_id, lock=True) or SessionRow(0, session_id)
            caller.admit(tx, row, writes=True)
            if not row.key:
                return None
            tree = LockedTree(tx, row, self)
            result = work(tree)
            tree.finish()
            return result

        return self.database.write(session_id, run)
