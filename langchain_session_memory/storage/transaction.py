"""One borrowed connection, through which all SQL runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import ClauseElement, Connection, Engine
from sqlalchemy.exc import DBAPIError

from langchain_session_memory.errors import StaleRowError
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

    A turn is dozens of small statements, and SQLAlchemy's bookkeeping costs more than running them.
    So on our own engines, subclasses talk to the driver itself. They may hold back a statement
    that returns nothing until the next one that does.
    """

    connection: Connection
    driver: Any
    """The connection of sqlite3 or psycopg."""
    paramstyle: str | None = None

    def __init__(self, engine: Engine, schema: str | None) -> None:
        self.dialect, self.schema = engine.dialect.name, schema
        self.on_success: list[Callable[[], None]] = []
        """Called once the work is committed, so that a cache never holds what was rolled back."""
        self.locked: dict[str, Any] = {}
        """The session rows that this transaction has locked, shared by all of its work."""
        kind: Any = type(engine.dialect)
        self._compiled = _compiler(kind, self.paramstyle or engine.dialect.paramstyle, schema)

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
