"""A database: first use, transactions, reconnection, and driver errors turned into ours."""

import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Engine, StaticPool, text
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from langchain_session_memory.concurrency import told_of_forks
from langchain_session_memory.errors import InvalidInputError, MissingRowError, StorageError
from langchain_session_memory.storage import migrations
from langchain_session_memory.storage.drivers import PostgresTransaction, SqliteTransaction
from langchain_session_memory.storage.engine import BUSY_SECONDS, Location, open_engine
from langchain_session_memory.storage.group_commit import Batcher
from langchain_session_memory.storage.transaction import Statements, Transaction
from langchain_session_memory.validation import check_id

T = TypeVar("T")
Work = Callable[[Transaction], T]
_Opener = Callable[[], Transaction]

_REMEDIES = {
    "not a database": "Name a SQLite file, or a path where a new one can be made.",
    "permission denied": "A role with more rights can apply `session-memory migrate --sql`.",
    "must be owner": "Run this as the role that owns the tables.",
    "connection": "Check the URL, and that the server is running.",
}


class Database:
    """Runs work: a function of a transaction, which may be run again after a failure."""

    def __init__(self, location: Location, schema: str | None = None) -> None:
        self.engine = open_engine(location)
        self.is_sqlite = self.engine.name == "sqlite"
        if schema is not None and (self.is_sqlite or len(check_id(schema, "schema").encode()) > 63):
            raise InvalidInputError("schema= names a PostgreSQL schema, in at most 63 bytes.")
        self.schema = schema
        self._owned = not isinstance(location, Engine)
        self._one_connection = isinstance(self.engine.pool, StaticPool)
        self.identity = hash(self.engine if self._one_connection else (self.engine.url, schema))
        """The same for all objects of this process that open this database."""
        direct = SqliteTransaction if self.is_sqlite else PostgresTransaction
        style = None if self.is_sqlite else "numeric_dollar"
        self._plain = partial(Transaction, Statements(self.engine, schema))
        self._fast = (
            partial(direct, Statements(self.engine, schema, style)) if self._owned else self._plain
        )
        self._begin_read = "BEGIN" if self.is_sqlite else None
        self._begin_write = (
            "BEGIN IMMEDIATE" if self.is_sqlite else "BEGIN ISOLATION LEVEL READ COMMITTED"
        )
        self._ready = False
        self._new_locks()
        _databases.add(self)

    def read(self, work: Work[T]) -> T:
        self._prepare()
        try:
            results: list[T] = self._run([work], self._begin_read, self._fast)
        except MissingRowError:
            # Reads on PostgreSQL take no snapshot, so a deletion can fall between two of them.
            results = self._run([work], self._begin_read, self._fast)
        return results[0]

    def write(self, session_id: str | None, work: Work[T]) -> T:
        """Run in a write transaction, which other work on the same session may share."""
        self._prepare()
        result: T = self._batcher.run(None if self.is_sqlite else session_id, work)
        return result

    def inspect(self, work: Work[T]) -> T:
        """Read without migrating first, and with a SQLAlchemy `connection`."""
        result: T = self._run([work], self._begin_read)[0]
        return result

    def empty_log(self) -> None:
        """Move SQLite's write-ahead log into the file, so that no old page stays in it."""
        if self.is_sqlite:
            self._run([_empty_log], None)

    def close(self) -> None:
        if self._owned:
            self.engine.dispose()
            self._ready = False

    def _prepare(self) -> None:
        if self._ready:
            return
        with self._preparing:
            if self._ready:
                return
            version = self.inspect(migrations.stored_version)
            if version == 0:
                self.inspect(migrations.warn_of_official_tables)
            if self.is_sqlite and self._owned:
                self._run([_enable_wal], None)
            if version < migrations.LATEST:
                self._run([migrations.migrate], self._begin_write)
            self._ready = True

    def _commit(self, works: Sequence[Work[Any]]) -> list[Any]:
        return self._run(works, self._begin_write, self._fast)

    def _run(
        self, works: Sequence[Work[Any]], begin: str | None, kind: _Opener | None = None
    ) -> list[Any]:
        try:
            try:
                return self._attempt(works, begin, kind)
            except DBAPIError as error:
                if not error.connection_invalidated:
                    raise
                return self._attempt(works, begin, kind)
        except (SQLAlchemyError, sqlite3.Error) as error:
            cause = getattr(error, "orig", None) or error
            reason = str(cause).strip().partition("\n")[0]
            remedy = next((fix for sign, fix in _REMEDIES.items() if sign in reason), "")
            where = self.engine.url.database or ":memory:"
            # SQLAlchemy's error prints the parameters, which hold users' text, so skip it.
            raise StorageError(f"Database {where}: {reason}. {remedy}".strip()) from cause

    def _attempt(
        self, works: Sequence[Work[Any]], begin: str | None, kind: _Opener | None
    ) -> list[Any]:
        with self._exclusive:
            tx, failed = (kind or self._plain)(), True
            try:
                if begin:
                    tx.script(begin)
                results = [work(tx) for work in works]
                if begin:
                    tx.script("COMMIT")
                tx.flush()
                failed = False
            finally:
                tx.close(failed=failed)
        for callback in tx.on_success:
            callback()
        return results

    def _new_locks(self) -> None:
        self._preparing = threading.Lock()
        self._batcher = Batcher(self._commit)
        self._exclusive: AbstractContextManager[Any] = (
            threading.Lock() if self._one_connection else nullcontext()
        )

    def before_fork(self) -> None:
        # SQLite's locks break if a child inherits an open file, even one that it never uses.
        if self._owned and self.is_sqlite and not self._one_connection:
            self.engine.dispose()

    def after_fork(self) -> None:
        self._new_locks()
        if self._owned and not self._one_connection:
            self.engine.dispose(close=False)


def _empty_log(tx: Transaction) -> None:
    # Writers are blocked while a WAL checkpoint waits for readers, so it waits only a second.
    # If it gives up, SQLite empties the log when the last connection closes.
    timeout = tx.value(text("PRAGMA busy_timeout"))
    tx.script("PRAGMA busy_timeout=1000")
    try:
        tx.script("PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        tx.script(f"PRAGMA busy_timeout={timeout}")


def _enable_wal(tx: Transaction) -> None:
    # Switching to WAL ignores the busy timeout when several processes do it at once, so retry.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            return tx.script("PRAGMA journal_mode=WAL")
        except DBAPIError as error:
            if "locked" not in str(error.orig) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


_databases = told_of_forks(after=Database.after_fork, before=Database.before_fork)
