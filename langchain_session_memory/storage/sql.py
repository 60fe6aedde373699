"""Builds statements that work on both databases, and compiles each once."""

import json
from collections.abc import Mapping
from typing import Any

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Dialect,
    Insert,
    Select,
    Table,
    bindparam,
    func,
    literal_column,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import Function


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


def insert_new(table: Table, *, omit: str = "") -> _Merge:
    """Insert a row unless its key is taken."""
    values: dict[str, Any] = {
        column.key: bindparam(column.key) for column in table.c if column.key != omit
    }
    return _Merge(table).values(values).inline()


def upsert(table: Table) -> Insert:
    insert = insert_new(table)
    key = ", ".join(f'"{column.name}"' for column in table.primary_key)
    rest = ", ".join(f'"{c.name}" = excluded."{c.name}"' for c in table.c if not c.primary_key)
    insert.on_conflict = f"({key}) DO UPDATE SET {rest}"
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
