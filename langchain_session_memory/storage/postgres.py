"""PostgreSQL: its transactions, their time limits, and a commit whose answer is lost."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import psycopg
from sqlalchemy import URL, ClauseElement, Engine, TextClause, create_engine, event, text
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from ..errors import (
    InvalidInputError,
    MissingRowError,
    SessionMemoryError,
    StaleRowError,
    StorageError,
    UnavailableError,
)
from .database import Database, Work
from .group_commit import BRIEF_SECONDS
from .sql import STALE, Compiled, Transaction
from .wire import Pipeline, Statement, Watch

T = TypeVar("T")

LOCK_SECONDS = 20
_PATIENT_WRITES = 8
"""So many writes may hold a connection while they wait for a lock. Any more ask again and again."""
_MAX_HELD_BYTES = 1 << 20
_DIVISION_BY_ZERO, _SERIALIZATION_FAILURE, _LOCK_NOT_AVAILABLE = "22012", "40001", "55P03"
_DEADLOCK = "40P01"
_LIMITS = {
    "lock_timeout": f"{LOCK_SECONDS}s",
    # A worker that freezes or loses its network in mid-write must not keep a session locked.
    "idle_in_transaction_session_timeout": "30s",
}
_UNSET = text("SELECT name FROM pg_settings WHERE name = ANY(:names) AND source = 'default'")
_SERVER = text("SELECT pg_backend_pid(), to_regrole('rdsadmin') IS NOT NULL")
_RECEIPT = (
    "SELECT txid_current(), date_part('epoch', pg_postmaster_start_time()), "
    "date_part('epoch', now())"
)

# After a crash or a failover the server may give out a transaction id again, so the second column
# says whether neither has happened. A crash keeps the start time, but resets the statistics.
_OUTCOME = text(
    "SELECT CASE WHEN :id < txid_current() THEN txid_status(:id) END, "
    "date_part('epoch', pg_postmaster_start_time()) = :started "
    "AND coalesce(date_part('epoch', stats_reset), 0) < :began FROM pg_stat_bgwriter"
)


def postgres_engine(url: URL) -> Engine:
    defaults = {"connect_timeout": "10", "keepalives_idle": "60"}
    if "," in str(url.query.get("host") or url.query.get("hostaddr")):
        defaults["target_session_attrs"] = "read-write"  # After a failover, skip the standbys.
    if not str(url.query.get("tcp_user_timeout", 0)).isdecimal():
        raise InvalidInputError("tcp_user_timeout is a whole number of milliseconds.")
    try:
        engine = create_engine(
            url.set(query={**defaults, **url.query}),
            isolation_level="AUTOCOMMIT",
            # psycopg would prepare statements behind a transaction pooler too, which loses them.
            connect_args={"prepare_threshold": None, "client_encoding": "utf8"},
            pool_reset_on_return=None,
            pool_size=10,
            max_overflow=10,
            pool_use_lifo=True,
        )
    except ArgumentError:
        raise InvalidInputError("The database URL needs one port, or one for each host.") from None

    # SQLAlchemy's own first queries run before any transaction of ours can watch the connection.
    @event.listens_for(engine, "connect", insert=True)
    def watch(connection: Any, _record: object) -> None:
        Watch(connection, engine, asks_server=False)

    @event.listens_for(engine, "connect")
    def add_pipeline(connection: Any, record: Any) -> None:
        record.info["pipeline"] = Pipeline(connection.connection)

    return engine


class _LostError(UnavailableError):
    """The connection broke, so a new one may do better."""


class _Plain(Transaction):
    watch: Watch
    receipt: Sequence[Any] = ()
    """What identifies a write to the server. It arrives with the answer to the first query."""

    def open(self, engine: Engine, stack: ExitStack) -> None:
        self.connection = stack.enter_context(engine.connect())
        self.driver = self.connection.connection.dbapi_connection
        self.watch = Watch(self.driver, engine)
        stack.callback(self.watch.remove)
        stack.callback(self.connection.rollback)
        # A read needs no transaction, unless what a `begin` event sets must last for it.
        self.begin("READ COMMITTED" if self.connection.dispatch.begin else "AUTOCOMMIT")

    def begin(self, isolation: Any) -> None:
        self.connection.commit()
        self.connection.execution_options(isolation_level=isolation)

    def request_receipt(self, query: ClauseElement) -> None:
        self.receipt = self.rows(query)[0]

    def commit(self) -> None:
        self.connection.commit()


class _Pipelined(_Plain):
    """Holds statements back, and sends them with the next query in one round trip."""

    paramstyle = "numeric_dollar"

    def open(self, engine: Engine, stack: ExitStack) -> None:
        self._engine, self._pooled = engine, engine.raw_connection()
        self.driver = self._pooled.dbapi_connection
        stack.push(self._close)
        self._pipeline: Pipeline = self._pooled.info["pipeline"]
        self._held: list[Statement] = []
        self._size = 0
        self._began = False
        self._receipt_at: int | None = None
        """Which of the held statements gives the receipt."""
        self.watch = Watch(self.driver, engine)

    def _close(self, failure: object, *_: object) -> None:
        try:
            if failure and self.driver.pgconn.pipeline_status:
                self.driver.close()  # An interrupted pipeline must not reach the next borrower.
            if failure:
                self.driver.rollback()
        except psycopg.Error as error:
            self._pooled.invalidate(error)
        else:
            self._pooled.close()

    def script(self, sql: str) -> None:
        self._held.append(self._pipeline.statement(sql))

    def require(self, statement: ClauseElement, **params: Any) -> None:
        # Only an error stops the rest of a pipeline, so finding no row divides by zero.
        sql = "WITH expected_row AS ({}) SELECT 1 / count(*) FROM expected_row"
        self._hold(self._compiled(statement), params, sql)

    def begin(self, isolation: Any) -> None:
        self._began = True
        self.script(f"BEGIN ISOLATION LEVEL {isolation}")

    def commit(self) -> None:
        if self._began:
            self.script("COMMIT")
        if self._held:
            self._round_trip()

    def _query(self, compiled: Compiled, params: Mapping[str, Any]) -> Sequence[Any]:
        self._hold(compiled, params)
        return self._pipeline.rows(self._round_trip())

    def request_receipt(self, query: ClauseElement) -> None:
        self._receipt_at = len(self._held)
        self._hold(self._compiled(query), {})

    def _send(self, compiled: Compiled, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            self._hold(compiled, row)
            if self._size > _MAX_HELD_BYTES:
                self._round_trip()

    def _hold(self, compiled: Compiled, params: Mapping[str, Any], around: str = "{}") -> None:
        sql, values = around.format(compiled.sql), compiled.bind(params)
        try:
            statement = self._pipeline.statement(sql, values, recurs=compiled.recurs)
        except psycopg.Error as error:
            raise DBAPIError(None, None, error) from error
        self._held.append(statement)
        self._size += sum(map(len, filter(None, statement.values)))

    def _round_trip(self) -> Any:
        """Send the held statements, and return the result of the last."""
        held, self._held, self._size = self._held, [], 0
        try:
            results = self._pipeline.run(held)
        except psycopg.Error as error:
            if error.sqlstate == _DIVISION_BY_ZERO:
                raise StaleRowError(STALE) from None
            if lost := self.driver.closed:
                self._engine.dispose()  # The pool's other connections are most likely dead too.
            raise DBAPIError(None, None, error, connection_invalidated=lost) from error
        if (place := self._receipt_at) is not None:
            self.receipt, self._receipt_at = self._pipeline.rows(results[place])[0], None
        return results[-1]


class PostgresDatabase(Database):
    _limits: tuple[tuple[str, str], ...] = ()
    """Our defaults for the time limits that neither the URL, the role nor the server sets."""
    _rds_proxy = False

    @property
    def depends_on_context(self) -> bool:  # type: ignore[override]
        return bool(self.engine.dispatch.begin)

    def read(self, work: Work[T], *, snapshot: bool = False) -> T:
        self._prepare()
        try:
            return self._read(work, snapshot=snapshot)
        except Exception as error:
            is_ours = isinstance(error, SessionMemoryError)
            if snapshot or (is_ours and not isinstance(error, MissingRowError)):
                raise
        # A deletion may have fallen between two statements, and left rows that do not agree.
        return self._read(work, snapshot=True)

    def write_lightly(self, session_id: str, work: Work[T]) -> T:
        try:  # One statement needs no transaction around it, which would cost another round trip.
            return self.read(work)
        except StorageError as error:
            # Where the server's default isolation is stricter than ours, losing a race fails.
            if _state_of(error) != _SERIALIZATION_FAILURE:
                raise
        return self.write(session_id, work)

    def _reset(self) -> None:
        super()._reset()
        self._patient = threading.Semaphore(_PATIENT_WRITES)

    def _set_up(self) -> None:
        def ask(tx: Transaction) -> None:
            self._limits = tuple((n, _LIMITS[n]) for n in tx.column(_UNSET, names=list(_LIMITS)))
            # A pooler makes up a process id, and one in front of Amazon's server may be RDS Proxy.
            pid, is_rds = tx.rows(_SERVER)[0]
            self._rds_proxy = bool(is_rds and pid != tx.driver.info.backend_pid)

        self.inspect(ask)

    def _read(
        self, work: Work[T], *, snapshot: bool = False, plain: bool = False, again: bool = True
    ) -> T:
        try:
            with self._borrowed(plain) as tx:
                if snapshot:
                    tx.begin("REPEATABLE READ")
                result = work(tx)
                tx.commit()
        except _LostError:
            if not again:
                raise
            return self._read(work, snapshot=snapshot, plain=plain, again=False)
        return result

    def _commit(
        self, works: Sequence[Work[T]], is_brief: bool = False, *, plain: bool = False
    ) -> list[T]:
        is_patient = not is_brief and self._patient.acquire(blocking=False)
        polls = not is_patient and "lock_timeout" in dict(self._limits)
        opening = _opening(self._limits, polls, self._rds_proxy)
        deadline = time.monotonic() + (BRIEF_SECONDS if is_brief else LOCK_SECONDS)
        results: list[T] = []
        unanswered: _Plain | None = None
        may_reconnect = True
        try:
            while True:
                try:
                    with self._borrowed(plain) as tx:
                        if unanswered and _was_committed(tx, unanswered.receipt):
                            tx.on_success = unanswered.on_success
                            break
                        tx.watch.locks_time_out, unanswered, results = True, None, []
                        tx.begin("READ COMMITTED")
                        for statement in opening[:-1]:
                            tx.script(statement.text)
                        tx.request_receipt(opening[-1])
                        for work in works:
                            results.append(work(tx))
                        unanswered = tx
                        tx.commit()
                    break
                except UnavailableError as error:
                    is_locked = _state_of(error) == _LOCK_NOT_AVAILABLE
                    if isinstance(error, _LostError) and may_reconnect:
                        may_reconnect = False
                    elif is_locked and polls and time.monotonic() < deadline:
                        unanswered = None
                        time.sleep(0.5)  # Meanwhile the write holds no connection.
                    else:
                        raise
                except StorageError as error:
                    # Writes that share a commit lock a store's items in the order of their arrival.
                    if _state_of(error) != _DEADLOCK or time.monotonic() > deadline:
                        raise
                    unanswered = None
        finally:
            if is_patient:
                self._patient.release()
        return results

    @contextmanager
    def _borrowed(self, plain: bool) -> Iterator[_Plain]:
        tx = (_Pipelined if self._owned and not plain else _Plain)(self.engine, self.schema)
        try:
            with ExitStack() as stack:
                self._make_room()
                tx.open(self.engine, stack)
                yield tx
        except (SQLAlchemyError, psycopg.Error) as error:
            cause = getattr(error, "orig", None) or error
            if getattr(error, "connection_invalidated", False):
                raise _LostError(*self._error(cause, True).args) from cause
            # A failure to connect has no SQLSTATE code.
            is_down = isinstance(cause, psycopg.OperationalError) and cause.sqlstate in (
                None,
                _LOCK_NOT_AVAILABLE,
            )
            raise self._error(cause, is_down or isinstance(error, PoolTimeoutError)) from cause
        for callback in tx.on_success:
            callback()


def _state_of(error: StorageError) -> str | None:
    return getattr(error.__cause__, "sqlstate", None)


@cache
def _opening(
    limits: tuple[tuple[str, str], ...], polls: bool, rds_proxy: bool
) -> tuple[TextClause, ...]:
    """The first statements of a write. They set the limits, and the last gives the receipt.

    The limits end with the transaction, because a pooler or a user's engine shares the connection.
    `set_config` needs no statement of its own, but RDS Proxy stops sharing a connection that has
    called it ("Avoiding pinning an RDS Proxy" in Amazon's guide). It allows SET LOCAL.
    """
    if polls:
        limits = tuple({**dict(limits), "lock_timeout": "100ms"}.items())
    if rds_proxy:
        return *(text(f"SET LOCAL {name} = '{value}'") for name, value in limits), text(_RECEIPT)
    settings = "".join(f", set_config('{name}', '{value}', true)" for name, value in limits)
    return (text(_RECEIPT + settings),)


def _was_committed(tx: Transaction, receipt: Sequence[Any]) -> bool:
    """Ask on a new connection what became of a write. Raises if the server cannot tell."""
    if not receipt:  # The work made no query, and so is safe to repeat.
        return False
    deadline = time.monotonic() + LOCK_SECONDS
    values = dict(zip(("id", "started", "began"), receipt, strict=False))
    while time.monotonic() < deadline:
        status, same_server = tx.rows(_OUTCOME, **values)[0]
        if status == "committed" and not same_server:
            break
        if status != "in progress":
            return bool(status == "committed")
        time.sleep(0.05)
    raise UnavailableError(
        "A commit got no answer, and the server cannot tell whether it was stored. "
        "Look before you repeat it."
    )
