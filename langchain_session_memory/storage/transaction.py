"""One borrowed connection, through which all SQL runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import ClauseElement, Connection, Engine, TextClause
from sqlalchemy.exc import DBAPIError

from langchain_session_memory.errors import StaleRowError
from langchain_session_memory.storage.silence import Watch
from langchain_session_memory.storage.sql import Compiled

STALE = "Another writer changed the session."


@lru_cache(maxsize=64)
def _compiler(kind: Any, style: str, schema: str | None) -> Callable[[ClauseElement], Compiled]:
    """All the memories of a process share it, so that a new one starts with its SQL compiled."""
    dialect = kind(paramstyle=style)
    known: WeakKeyDictionary[ClauseElement, Compiled] = WeakKeyDictionary()

    def compiled(statement: ClauseElement) -> Compiled:
        if found := known.get(statement):
            found.recurs = True
        return found or known.setdefault(statement, Compiled(statement, dialect, schema))

    return compiled


class Transaction:
    """Runs through SQLAlchemy, so that the events and the logging of a user's engine apply.

    A subclass may hold back a statement that returns nothing until the next one that does.
    """

    connection: Connection
    driver: Any
    """The connection of sqlite3 or psycopg."""
    watch: Watch
    paramstyle: str | None = None

    def __init__(self, engine: Engine, schema: str | None) -> None:
        self.dialect, self.schema = engine.dialect.name, schema
        self.on_success: list[Callable[[], None]] = []
        """Called once the work is committed, so that a cache never holds what was rolled back."""
        self.locked: dict[str, Any] = {}
        """The session rows that this transaction has locked, shared by all of its work."""
        self.receipt: Sequence[Any] = ()
        """What identifies a write to PostgreSQL. It arrives with the answer to the first query."""
        kind: Any = type(engine.dialect)
        self._compiled = _compiler(kind, self.paramstyle or engine.dialect.paramstyle, schema)
        self._open(engine)

    def rows(self, statement: ClauseElement, **params: Any) -> Sequence[Any]:
        return self._query(self._compiled(statement), params)

    def column(self, statement: ClauseElement, **params: Any) -> list[Any]:
        return [row[0] for row in self.rows(statement, **params)]

    def value(self, statement: ClauseElement, **params: Any) -> Any:
        return next(iter(self.column(statement, **params)), None)

    def execute(self, statement: ClauseElement, **params: Any) -> None:
        self._send(self._compiled(statement), [params])

    def execute_many(self, statement: ClauseElement, rows: Iterable[Mapping[str, Any]]) -> None:
        if listed := list(rows):
            self._send(self._compiled(statement), listed)

    def require(self, statement: ClauseElement, **params: Any) -> None:
        """Raise `StaleRowError` unless the query gives a row.

        A subclass may hold the check back, and raise from a later statement or from the commit.
        """
        if not self.rows(statement, **params):
            raise StaleRowError(STALE)

    def begin(self, opening: Sequence[TextClause]) -> None:
        """Begin a write. On PostgreSQL it starts with `opening`, whose last gives the receipt."""
        if self.dialect == "sqlite":
            return self.script("BEGIN IMMEDIATE")
        self.watch.locks_time_out = True
        self.isolate("READ COMMITTED")
        for statement in opening[:-1]:
            self.script(statement.text)
        return self._request_receipt(opening[-1])

    def isolate(self, level: Any) -> None:
        """Begin a PostgreSQL transaction at this isolation level."""
        self.connection.commit()
        self.connection.execution_options(isolation_level=level)

    def commit(self) -> None:
        """End a read or a write."""
        if self.dialect == "sqlite":
            self.script("COMMIT")
        else:
            self.connection.commit()

    def script(self, sql: str) -> None:
        """Run one statement that has no parameters."""
        self.connection.exec_driver_sql(sql, execution_options={"no_parameters": True})

    def attempt(self, sql: str, otherwise: str | None = None) -> None:
        """`script`, but a failure runs `otherwise`. Without it, only a missing table is ignored."""
        if self.dialect == "postgresql":
            # The server handles the error, so the transaction survives and no round trip is added.
            handler = f"OTHERS THEN {otherwise}" if otherwise else "undefined_table THEN NULL"
            block = f"BEGIN {sql}; EXCEPTION WHEN {handler}; END"
            self.script("DO '{}'".format(block.replace("'", "''")))
            return
        try:
            self.script(sql)
        except DBAPIError as error:
            # After a full disk or an I/O error SQLite may have rolled the transaction back.
            reason = str(error.orig)
            if "no such table" not in reason and (not otherwise or "disk" in reason):
                raise
            if otherwise:
                self.script(otherwise)

    def close(self, *, failed: bool) -> None:
        self._closing.close()

    def _request_receipt(self, query: ClauseElement) -> None:
        self.receipt = self.rows(query)[0]

    def _open(self, engine: Engine) -> None:
        with ExitStack() as stack:
            self.connection = stack.enter_context(engine.connect())
            self.driver = self.connection.connection.dbapi_connection
            if self.dialect == "sqlite":
                self._open_sqlite(stack)
            else:
                self._open_postgres(stack)
            self._closing = stack.pop_all()

    def _open_sqlite(self, stack: ExitStack) -> None:
        """We send BEGIN, COMMIT and ROLLBACK as SQL, since the driver's methods vary by mode."""
        self.connection.begin()
        if getattr(self.driver, "autocommit", None) is False:  # It keeps a transaction open.
            self.driver.autocommit = True
            stack.callback(setattr, self.driver, "autocommit", False)
        self._end_sqlite("COMMIT")  # The engine's `begin` event may have opened one.
        stack.callback(self._end_sqlite, "ROLLBACK")

    def _end_sqlite(self, sql: str) -> None:
        if not self.connection.invalidated and self.driver.in_transaction:
            self.driver.execute(sql)

    def _open_postgres(self, stack: ExitStack) -> None:
        self.watch = Watch(self.driver, self.connection.engine)
        stack.callback(self.watch.remove)
        stack.callback(self.connection.rollback)
        # A read needs no transaction, unless what a `begin` event sets must last for it.
        self.isolate("READ COMMITTED" if self.connection.dispatch.begin else "AUTOCOMMIT")

    def _query(self, compiled: Compiled, params: Mapping[str, Any]) -> Sequence[Any]:
        return self.connection.exec_driver_sql(compiled.sql, compiled.bind(params)).all()

    def _send(self, compiled: Compiled, rows: Sequence[Mapping[str, Any]]) -> None:
        self.connection.exec_driver_sql(compiled.sql, list(map(compiled.bind, rows)))


class SessionTable:
    """One session's rows of a table. Its statements get the session's key as `session`."""

    __slots__ = ("session", "tx")

    def __init__(self, tx: Transaction, session: int) -> None:
        self.tx, self.session = tx, session

    def rows(self, statement: ClauseElement, **params: Any) -> Sequence[Any]:
        return self.tx.rows(statement, session=self.session, **params)

    def column(self, statement: ClauseElement, **params: Any) -> list[Any]:
        return self.tx.column(statement, session=self.session, **params)

    def execute(self, statement: ClauseElement, **params: Any) -> None:
        self.tx.execute(statement, session=self.session, **params)
