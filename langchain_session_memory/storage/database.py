"""A database: first use, transactions, reconnection, and driver errors turned into ours."""

import contextvars
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import inf
from typing import Any, TypeVar

from sqlalchemy import Engine, StaticPool
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from langchain_session_memory.concurrency import later, told_of_forks
from langchain_session_memory.errors import (
    MissingRowError,
    SessionMemoryError,
    StorageError,
    UnavailableError,
)
from langchain_session_memory.storage import engine, migrations, postgres, sqlite, strays
from langchain_session_memory.storage.drivers import PostgresTransaction, SqliteTransaction
from langchain_session_memory.storage.engine import Location, open_engine, schema_of
from langchain_session_memory.storage.forks import gate
from langchain_session_memory.storage.group_commit import Batcher
from langchain_session_memory.storage.transaction import Transaction

T = TypeVar("T")
Work = Callable[[Transaction], T]
_Opener = Callable[[], Transaction]

_BRIEF_SECONDS = 1
_PATIENT_WRITES = 8
"""So many writes may hold a connection while they wait for a lock. Any more ask again and again."""
_STUCK_SECONDS = 120
"""A write is queued no longer behind one that is stuck, as in a serde that never returns."""
_REMEDIES = {
    "not a database": "Name a SQLite file, or a path where a new one can be made.",
    "denied for table": "Repeat the grants of docs/postgres.md, since an upgrade adds tables.",
    "permission denied": "A role with more rights can apply `session-memory migrate --sql`.",
    "must be owner": "Run this as the owner, or have it apply `session-memory migrate --sql`.",
    "is locked": "Another connection has been writing for too long. Try again.",
    "lock timeout": "Another transaction has held the lock for too long. Try again.",
    "connection": "Check the URL, and that the server is running.",
}


class Database:
    """Runs work: a function of a transaction, which may be run again after a failure."""

    _log_is_due: bool
    """Whether another try at emptying SQLite's log is to come."""

    def __init__(self, location: Location, schema: str | None = None) -> None:
        self.engine = open_engine(location)
        self.is_sqlite = self.engine.name == "sqlite"
        self.schema = schema = schema_of(self.engine, schema)
        self._owned = not isinstance(location, Engine)
        self._one_connection = isinstance(self.engine.pool, StaticPool)
        self.identity = hash(self.engine if self._one_connection else (self.engine.url, schema))
        """The same for all objects of this process that open this database."""
        direct = SqliteTransaction if self.is_sqlite else PostgresTransaction
        self._plain = partial(Transaction, self.engine, schema)
        self._fast = partial(direct if self._owned else Transaction, self.engine, schema)
        self._limits: dict[str, str] = {}
        """PostgreSQL's time limits that nobody has set, with our defaults."""
        self._rds_proxy = self._ready = False
        self._new_locks()
        _databases.add(self)
        if self._owned:
            weakref.finalize(self, self.engine.dispose).atexit = False
        if self._owned and self.is_sqlite and not self._one_connection:
            gate.engines.add(self.engine)

    @property
    def depends_on_context(self) -> bool:
        """Whether the engine has a `begin` event, which may set a tenant from context variables."""
        return not self.is_sqlite and bool(self.engine.dispatch.begin)

    def read(self, work: Work[T], *, snapshot: bool = False) -> T:
        """On PostgreSQL the work sees one state of the database only with `snapshot`."""
        self._prepare()
        try:
            return self._run(self._fast, self._reading(work, snapshot))
        except Exception as error:
            is_ours = isinstance(error, SessionMemoryError)
            if self.is_sqlite or snapshot or (is_ours and not isinstance(error, MissingRowError)):
                raise
        # A deletion may have fallen between two statements, and left rows that do not agree.
        return self._run(self._fast, self._reading(work, snapshot=True))

    def write(self, session_id: str | None, work: Work[T], linger: float = 0) -> T:
        """Run in a write transaction, which other work on the same session may share.

        If the answer to the commit is lost, work that has made a query counts once. Work that
        has made none is run again, so it must be safe to repeat.
        """
        self._prepare()
        # Another caller's thread may run the work, and a serde may take its key from the context.
        context, line = contextvars.copy_context(), None if self.is_sqlite else session_id
        if self.depends_on_context:  # Then callers cannot share a transaction.
            return self._commit(line, [work])[0]
        result: T = self._batcher.run(line, lambda tx: context.run(work, tx), linger)
        return result

    def write_once(self, session_id: str, work: Work[T]) -> T:
        """`write`, for work in which only one statement changes anything."""
        if not self.is_sqlite:
            try:  # It needs no transaction around it, which would cost another round trip.
                return self.read(work)
            except StorageError as error:
                # Where the server's default isolation is stricter than ours, losing a race fails.
                if getattr(error.__cause__, "sqlstate", None) != "40001":
                    raise
        return self.write(session_id, work)

    def inspect(self, work: Work[T]) -> T:
        """Read without migrating first, and with a SQLAlchemy `connection`."""
        return self._run(self._plain, self._reading(work))

    def migrate(self, progress: Callable[[range], Iterable[int]] = iter) -> None:
        """Create the tables or bring them up to date, as the first use does."""
        version = self.inspect(migrations.stored_version)
        if version == 0:
            self.inspect(migrations.warn_of_official_tables)
        if not self.is_sqlite:
            self._limits = self.inspect(postgres.unset_limits)
            self._rds_proxy = self.inspect(postgres.may_be_rds_proxy)
        elif self._owned:
            self._run(self._plain, sqlite.enable_wal)
        migrations.migrate(version, self.inspect, partial(self._write, self._plain), progress)
        self._ready = True

    def wipe(self, *, whole: bool = True) -> None:
        """Leave no stray copy of a row in a SQLite file: in all of it, or in the marked tables."""
        # A user's engine may not zero what it frees, and may enforce foreign keys to our tables.
        whole = whole or not self._owned
        if self.is_sqlite and (whole or not self.write(None, strays.rewrite_marked)):
            self._run(self._plain, sqlite.vacuum)
            self.write(None, strays.vouch)  # The marks stay, as one may have been made since.
        self.empty_log()

    def empty_log(self) -> None:
        """Move SQLite's write-ahead log into the file, so that no old page stays in it.

        A reader that is in a transaction needs the old pages, so it is tried until that has ended.
        """
        if self.is_sqlite and not self._try_emptying(_BRIEF_SECONDS):
            with self._emptying:
                if not self._log_is_due:
                    later(0.05, self._empty_log_again)
                self._log_is_due = True

    def _try_emptying(self, seconds: float) -> bool:
        return self._run(self._plain, partial(sqlite.empty_log, seconds=seconds))

    def _empty_log_again(self, pause: float = 0.1) -> None:
        with self._emptying:
            was_due, self._log_is_due = self._log_is_due, False
            if was_due and not self._try_emptying(0):
                self._log_is_due = True
                later(pause, partial(self._empty_log_again, min(2 * pause, _BRIEF_SECONDS)))

    def close(self) -> None:
        with self._emptying:
            self._log_is_due = False
        if self._owned:
            self.engine.dispose()
            self._ready = False

    def _prepare(self) -> None:
        if not self._ready:
            self._first_use.run(None, None)

    def _set_up(self, _line: Hashable, callers: Sequence[None]) -> list[None]:
        if not self._ready:
            self.migrate()
        return list(callers)

    def _reading(self, work: Work[T], snapshot: bool = False) -> Work[T]:
        def read(tx: Transaction) -> T:
            if self.is_sqlite:
                tx.script("BEGIN")
            elif snapshot:
                tx.isolate("REPEATABLE READ")
            result = work(tx)
            tx.commit()
            return result

        return read

    def _commit(self, line: Hashable, works: Sequence[Work[T]]) -> list[T]:
        # LangGraph saves a run's checkpoints one after another, even once one has failed. So a
        # write that follows a timeout waits only briefly, or the run would wait out each limit.
        brief = self._timed_out.pop(line, 0) + _BRIEF_SECONDS > time.monotonic()
        patient = not brief and self._patient.acquire(blocking=False)
        write = partial(self._write, self._fast, lambda tx: [work(tx) for work in works])
        try:
            if patient or "lock_timeout" not in self._limits:
                return write(brief=brief)
            seconds = _BRIEF_SECONDS if brief else postgres.LOCK_SECONDS
            return postgres.until_unlocked(partial(write, brief=True), seconds)
        except UnavailableError:
            self._timed_out[line] = time.monotonic()
            raise
        finally:
            if patient:
                self._patient.release()

    def _write(self, opener: _Opener, work: Work[T], *, brief: bool = False) -> T:
        limits = self._limits
        if brief and "lock_timeout" in limits:
            limits = {**limits, "lock_timeout": "100ms"}
        opening = postgres.opening(*limits.items(), rds_proxy=self._rds_proxy)
        seconds = _BRIEF_SECONDS if brief else inf
        unanswered: list[tuple[Transaction, T]] = []

        def commit(tx: Transaction) -> T:
            if unanswered:
                lost, result = unanswered.pop()
                if lost.receipt and postgres.was_committed(tx, lost.receipt):
                    tx.on_success = lost.on_success
                    return result
            with sqlite.writing(tx, seconds) if self.is_sqlite else nullcontext():
                tx.begin(opening)
                result = work(tx)
                if self.is_sqlite and not self._owned:
                    strays.stop_vouching(tx)
                unanswered.append((tx, result))
                tx.commit()
            return result

        return self._run(opener, commit)

    def _run(self, opener: _Opener, work: Work[T]) -> T:
        try:
            try:
                return self._attempt(opener, work)
            except DBAPIError as error:
                if not error.connection_invalidated:
                    raise
                return self._attempt(opener, work)
        except (SQLAlchemyError, sqlite3.Error) as error:
            cause = getattr(error, "orig", None) or error
            reason = str(cause).strip().partition("\n")[0]
            remedy = next((fix for sign, fix in _REMEDIES.items() if sign in reason), "")
            where = self.engine.url.database or (":memory:" if self.is_sqlite else "server")
            kind = UnavailableError if _is_unavailable(error, cause) else StorageError
            # SQLAlchemy's error prints the parameters, which hold users' text, so skip it.
            raise kind(f"Database {where}: {reason}. {remedy}".strip()) from cause

    def _attempt(self, opener: _Opener, work: Work[T]) -> T:
        with gate.transaction() if self.is_sqlite else nullcontext(), self._exclusive:
            if self._owned and not self._one_connection:
                engine.make_room(self.engine)
            tx, failed = opener(), True
            try:
                result = work(tx)
                failed = False
            finally:
                tx.close(failed=failed)
        for callback in tx.on_success:
            callback()
        return result

    def _new_locks(self) -> None:
        self._batcher = Batcher(self._commit, _STUCK_SECONDS)
        self._patient = threading.Semaphore(_PATIENT_WRITES)
        self._first_use = Batcher(self._set_up)
        """A queue and not a lock, so that callers who arrive together share one time limit."""
        self._emptying, self._log_is_due = threading.Lock(), False
        self._timed_out: dict[Hashable, float] = {}
        self._exclusive: AbstractContextManager[Any] = (
            threading.Lock() if self._one_connection else nullcontext()
        )

    def after_fork(self) -> None:
        self._new_locks()
        if self._owned and not self._one_connection:
            self.engine.dispose(close=False)


def _is_unavailable(error: Exception, cause: Any) -> bool:
    """Whether a lock or a connection is to blame, so that other work would fail alike."""
    if isinstance(cause, sqlite3.Error):
        return getattr(cause, "sqlite_errorname", "").startswith("SQLITE_BUSY")
    if isinstance(error, DBAPIError):
        return error.connection_invalidated or postgres.is_unavailable(cause)
    return isinstance(error, PoolTimeoutError)


_databases = told_of_forks(after=Database.after_fork)
