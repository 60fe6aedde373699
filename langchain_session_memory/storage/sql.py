"""Building statements that work on both databases, and running them on a borrowed connection."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Connection,
    Dialect,
    Engine,
    Insert,
    Select,
    Selectable,
    Table,
    bindparam,
    func,
    literal_column,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import Function

from ..errors import StaleRowError

STALE = "Another writer changed the session."


def matching(table: Table, *names: str) -> list[ColumnElement[bool]]:
    """Each named column equals the parameter of the same name."""
    return [table.c[name] == bindparam(name) for name in names]


class _Among(Function[bool]):
    inherit_cache = False


def among(column: ColumnElement[Any], values: str | list[int]) -> ColumnElement[bool]:
    """The column is in a list, or the list parameter so named. Any length gives the same SQL."""
    listed: Any = bindparam(values) if isinstance(values, str) else bindparam(None, values)
    return _Among("among", column, listed)


@compiles(_Among)
def _compile_among(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(part, **options) for part in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY({values})"


class _Each(ClauseElement):
    inherit_cache = False

    def __init__(self, query: Select[Any], column: ColumnElement[Any], name: str) -> None:
        self.query, self.column, self.name = query, column, name


def each(query: Select[Any], column: ColumnElement[Any], name: str) -> ClauseElement:
    """The query with `among`, as one index lookup for each value.

    With plain `among`, PostgreSQL scans all of a session's rows when it estimates them to be few.
    """
    return _Each(query, column, name)


@compiles(_Each)
def _compile_each(element: _Each, compiler: SQLCompiler, **options: Any) -> str:
    query, column = element.query, element.column
    if compiler.dialect.name == "sqlite":
        return compiler.process(query.where(among(column, element.name)), **options)
    kind = "text" if column.type.python_type is str else "bigint"
    values = f"CAST({compiler.process(bindparam(element.name), **options)} AS {kind}[])"
    one = compiler.process(query.where(column == literal_column("wanted.value")), **options)
    return (
        f"SELECT found.* FROM (SELECT DISTINCT unnest({values}) AS value) wanted, "
        f"LATERAL ({one} OFFSET 0) found"
    )


class _Merge(Insert):
    inherit_cache = False
    on_conflict = "DO NOTHING"


@compiles(_Merge)
def _compile_merge(element: _Merge, compiler: Any, **options: Any) -> str:
    return f"{compiler.visit_insert(element, **options)} ON CONFLICT {element.on_conflict}"


def insert_new(table: Table, *, omit: str = "", source: Selectable | None = None) -> _Merge:
    """Insert a row, or the rows that `source` selects, unless the key is taken."""
    if source is not None:
        return _Merge(table).from_select(list(table.c), source)
    values: dict[str, Any] = {
        column.key: bindparam(column.key) for column in table.c if column.key != omit
    }
    return _Merge(table).values(values).inline()


def upsert(table: Table) -> Insert:
    key = ", ".join(f'"{column.name}"' for column in table.primary_key)
    rest = ", ".join(f'"{c.name}" = excluded."{c.name}"' for c in table.c if not c.primary_key)
    return merge(table, f"({key}) DO UPDATE SET {rest}")


def merge(table: Table, on_conflict: str, *, omit: str = "") -> Insert:
    """Insert a row, or do what the SQL `on_conflict` says."""
    insert = insert_new(table, omit=omit)
    insert.on_conflict = on_conflict
    return insert


def next_number(column: ColumnElement[int]) -> ColumnElement[int]:
    return func.coalesce(func.max(column), 0) + 1


class Compiled:
    """A statement's SQL, kept because compiling it costs more than running it."""

    def __init__(self, statement: ClauseElement, dialect: Dialect, schema: str | None) -> None:
        options: dict[str, Any] = {}
        if schema:
            options = {"schema_translate_map": {None: schema}, "render_schema_translate": True}
        compiled: Any = statement.compile(dialect=dialect, **options)
        self.sql: str = compiled.string
        self.recurs = False
        """Whether it was asked for again, unlike a statement that is built for one call."""
        names = getattr(compiled, "bind_names", {})
        self._constants = {name: bind.value for bind, name in names.items() if not bind.required}
        self._order: list[str] | None = getattr(compiled, "positiontup", None)
        self._has_lists = "json_each" in self.sql

    def bind(self, params: Mapping[str, Any]) -> Any:
        """The parameters as the driver takes them: by name, or by position."""
        if self._constants:
            params = {**self._constants, **params}
        if self._order is None:
            return params
        values = tuple(map(params.__getitem__, self._order))
        if self._has_lists:
            return tuple([json.dumps(value) if type(value) is list else value for value in values])
        return values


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
        """Run a statement, and `otherwise` if it fails. A missing table is no failure."""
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
