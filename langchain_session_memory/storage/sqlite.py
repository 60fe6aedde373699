"""SQLite: its transactions, the turns that writers take on its log, and forking a process."""

import os
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

from sqlalchemy import URL, Engine, StaticPool, create_engine, event, text
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from ..concurrency import later
from ..errors import InvalidInputError, StorageError, UnavailableError
from . import strays
from .database import Database, Work
from .group_commit import BRIEF_SECONDS
from .sql import Compiled, Transaction

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")

BUSY_SECONDS = 60
_SETTINGS = "SELECT file, timeout FROM pragma_database_list, pragma_busy_timeout WHERE seq = 0"


def sqlite_engine(url: URL) -> Engine:
    options: dict[str, Any] = {"pool_size": 8, "max_overflow": 24, "pool_use_lifo": True}
    if _is_in_memory(url):  # An in-memory database lasts only as long as its connection.
        options = {"poolclass": StaticPool}
    elif "uri" not in url.query:
        path = Path(str(url.database)).absolute()
        if not path.parent.is_dir():
            raise InvalidInputError(f"The folder {path.parent} does not exist. Create it first.")
        if path.is_dir():
            raise InvalidInputError(f"{path} is a folder. Name a database file inside it.")
        url = url.set(database=str(path))
    engine = create_engine(
        url.set(query={"timeout": str(BUSY_SECONDS), **url.query}),
        isolation_level="AUTOCOMMIT",
        pool_reset_on_return=None,
        connect_args={"check_same_thread": False},
        **options,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        connection.execute("PRAGMA synchronous=FULL")
        # Without secure_delete, every update leaves old bytes in the file that erase cannot reach.
        connection.execute("PRAGMA secure_delete=ON")

    return engine


def _is_in_memory(url: URL) -> bool:
    name, query = url.database or "", url.query
    if "uri" not in query:
        return name in ("", ":memory:")
    return (
        name.removeprefix("file:") in ("", ":memory:")
        or query.get("mode") == "memory"
        or query.get("vfs") == "memdb"
    )


class _BusyError(sqlite3.OperationalError):
    sqlite_errorname = "SQLITE_BUSY"


class _Direct(Transaction):
    def script(self, sql: str) -> None:
        self._execute(sql, ())

    def _query(self, compiled: Compiled, params: Mapping[str, Any]) -> Sequence[Any]:
        return self._execute(compiled.sql, compiled.bind(params))

    def _send(self, compiled: Compiled, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            self._execute(compiled.sql, compiled.bind(row))

    def _execute(self, sql: str, values: Any) -> list[Any]:
        try:
            rows: list[Any] = self.driver.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise DBAPIError(None, None, error) from error
        return rows


class SqliteDatabase(Database):
    is_sqlite = True
    _log_is_due = False
    """Whether another try at emptying the log is to come."""

    def __init__(self, engine: Engine, *, owned: bool) -> None:
        self._settings: tuple[str, int] | None = None
        """The file's path and the busy timeout, which all of our own connections share."""
        super().__init__(engine, None, owned=owned)
        if self._has_own_pool:
            _gate.engines.add(engine)

    def wipe(self, *, whole: bool = True) -> None:
        # A user's engine may not zero what it frees, and may enforce foreign keys to our tables.
        if whole or not self._owned or not self.write(None, strays.rewrite_marked):
            with self._borrowed(plain=True, turn=inf) as tx:
                tx.script("VACUUM")
            # The tables stay marked, since an erasure may have marked one after the VACUUM.
            self.write(None, strays.vouch)
        self.empty_log()

    def empty_log(self) -> None:
        # A reader that is in a transaction needs the old pages, so try until that has ended.
        if not self._try_emptying(BRIEF_SECONDS):
            with self._emptying:
                if not self._log_is_due:
                    later(0.05, self._empty_log_again)
                self._log_is_due = True

    def close(self) -> None:
        with self._emptying:
            self._log_is_due = False
        super().close()

    def _try_emptying(self, seconds: float) -> bool:
        """Try once to empty the log, which blocks writers. False if a connection was in the way."""
        with suppress(UnavailableError), self._borrowed(plain=True, turn=seconds) as tx:
            return not tx.value(text("PRAGMA wal_checkpoint(TRUNCATE)"))
        return False

    def _empty_log_again(self, pause: float = 0.1) -> None:
        with self._emptying:
            was_due, self._log_is_due = self._log_is_due, False
            if was_due and not self._try_emptying(0):
                self._log_is_due = True
                later(pause, partial(self._empty_log_again, min(2 * pause, BRIEF_SECONDS)))

    def _reset(self) -> None:
        super()._reset()
        self._emptying, self._log_is_due = threading.Lock(), False
        self._exclusive: AbstractContextManager[Any] = (
            threading.Lock() if self._one_connection else nullcontext()
        )

    def _set_up(self) -> None:
        if not self._owned:
            return
        with self._borrowed(plain=True) as tx:
            # Switching to WAL ignores the busy timeout when several processes do it at once.
            deadline = time.monotonic() + tx.value(text("PRAGMA busy_timeout")) / 1000
            while True:
                try:
                    tx.script("PRAGMA journal_mode=WAL")
                    return
                except DBAPIError as error:
                    if "locked" not in str(error.orig) or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)

    def _read(self, work: Work[T], *, snapshot: bool = False, plain: bool = False) -> T:
        with self._borrowed(plain) as tx:
            tx.script("BEGIN")
            result = work(tx)
            tx.script("COMMIT")
        return result

    def _commit(
        self, works: Sequence[Work[T]], is_brief: bool = False, *, plain: bool = False
    ) -> list[T]:
        results = []
        with self._borrowed(plain, turn=BRIEF_SECONDS if is_brief else inf) as tx:
            tx.script("BEGIN IMMEDIATE")
            for work in works:
                results.append(work(tx))
            if not self._owned:
                strays.stop_vouching(tx)
            tx.script("COMMIT")
        return results

    @contextmanager
    def _borrowed(self, plain: bool, turn: float | None = None) -> Iterator[Transaction]:
        """A connection, and with `turn` the turn to write, for which it waits so many seconds.

        BEGIN, COMMIT and ROLLBACK are sent as SQL, since what the driver's methods do varies.
        """
        try:
            with _gate, self._exclusive, ExitStack() as stack:
                self._make_room()
                if self._owned and not plain:
                    tx: Transaction = _Direct(self.engine, None)
                    stack.callback((pooled := self.engine.raw_connection()).close)
                    tx.driver = pooled.dbapi_connection
                else:
                    tx = self._through_sqlalchemy(stack)
                if turn is not None:
                    self._take_turn(tx, turn, stack)
                try:
                    yield tx
                except BaseException:
                    _end(tx, "ROLLBACK")
                    raise
        except (SQLAlchemyError, sqlite3.Error) as error:
            cause = getattr(error, "orig", None) or error
            is_busy = getattr(cause, "sqlite_errorname", "").startswith("SQLITE_BUSY")
            raise self._error(cause, is_busy or isinstance(error, PoolTimeoutError)) from cause
        for callback in tx.on_success:
            callback()

    def _through_sqlalchemy(self, stack: ExitStack) -> Transaction:
        tx = Transaction(self.engine, None)
        tx.connection = stack.enter_context(self.engine.connect())
        tx.driver = tx.connection.connection.dbapi_connection
        tx.connection.begin()
        # In that mode the driver always keeps a transaction open.
        if getattr(tx.driver, "autocommit", None) is False:
            tx.driver.autocommit = True
            stack.callback(setattr, tx.driver, "autocommit", False)
        _end(tx, "COMMIT")  # The engine's `begin` event may have opened one.
        return tx

    def _take_turn(self, tx: Transaction, seconds: float, stack: ExitStack) -> None:
        """Wait for the turn to write or to checkpoint the log, at most `seconds`.

        Before 3.51.3, 3.50.7 and 3.44.6, SQLite can lose commits if one connection checkpoints
        while another starts the log anew (sqlite.org/wal.html#walresetbug). Its own write lock does
        not cover the checkpoint that follows a commit, so our processes also lock the log's file.
        """
        path, usual = settings = self._settings or tx.driver.execute(_SETTINGS).fetchone()
        self._settings = settings if self._owned else None
        deadline = time.monotonic() + min(usual / 1000, seconds)
        if sys.platform != "win32" and path:
            _lock_log(path, deadline, stack)
        if (left := 1000 * (deadline - time.monotonic())) < 0.9 * usual:
            _set_busy_timeout(tx, max(left, 0))
            stack.callback(_set_busy_timeout, tx, usual)


def _end(tx: Transaction, sql: str) -> None:
    # After Ctrl-C SQLAlchemy has closed the connection. Raising here would hide the interrupt.
    with suppress(sqlite3.ProgrammingError):
        if tx.driver.in_transaction:
            tx.driver.execute(sql)


def _set_busy_timeout(tx: Transaction, milliseconds: float) -> None:
    with suppress(sqlite3.ProgrammingError):
        tx.driver.execute(f"PRAGMA busy_timeout={milliseconds:.0f}")


def _lock_log(path: str, deadline: float, stack: ExitStack) -> None:
    # Closing a file drops the process's POSIX locks on it. SQLite holds none on the log.
    with suppress(OSError):  # The database is not in WAL mode, or its disk has no such locks.
        stack.callback(os.close, log := os.open(f"{path}-wal", os.O_RDONLY))
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Closing would not unlock a file that a fork has open too.
                stack.callback(fcntl.flock, log, fcntl.LOCK_UN)
                return
            if time.monotonic() >= deadline:
                raise _BusyError("database is locked")
            time.sleep(0.005)


class _ForkGate:
    """Makes `os.fork` wait until no SQLite file is open. Enter it for each transaction.

    SQLite keeps its locks in the memory of the process. A child that inherits a transaction would
    wait for it for ever, and one that inherits an idle connection would write without real locks.
    """

    def __init__(self) -> None:
        self.engines: WeakSet[Engine] = WeakSet()
        """The engines whose idle connections are closed before a fork."""
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._forks = 0
        self._inherited = False

    def __enter__(self) -> None:
        if self._inherited:
            raise StorageError(
                "This process was forked during a SQLite transaction, so it cannot use SQLite "
                "safely. Start it with multiprocessing's 'spawn' method."
            )
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._forks or thread in self._inside)
            self._inside.append(thread)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._inside.remove(threading.get_ident())
            if self._forks:
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(
                lambda: set(self._inside) <= {threading.get_ident()}, BUSY_SECONDS
            )
            for engine in list(self.engines):
                engine.dispose()

    def in_parent(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def in_child(self) -> None:
        self._changed, self._forks, self._inherited = threading.Condition(), 0, bool(self._inside)


_gate = _ForkGate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_gate.before_fork, after_in_parent=_gate.in_parent, after_in_child=_gate.in_child
    )
