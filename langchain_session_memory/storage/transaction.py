"""One borrowed connection, through which all SQL runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import ClauseElement, Connection

from langchain_session_memory.storage.sql import Compiled

Statements = WeakKeyDictionary[ClauseElement, Compiled]


class Transaction:
    def __init__(self, connection: Connection, schema: str | None, statements: Statements) -> None:
        self.connection = connection
        self.dialect = connection.dialect.name
        self.schema = schema
        self.on_success: list[Callable[[], None]] = []
        """Called once the work is committed, so that a cache never holds what was rolled back."""
        self._statements = statements

    def rows(self, statement: ClauseElement, **params: Any) -> Sequence[Any]:
        compiled = self._compiled(statement)
        return self.connection.exec_driver_sql(compiled.sql, compiled.bind(params)).all()

    def column(self, statement: ClauseElement, **params: Any) -> list[Any]:
        return [row[0] for row in self.rows(statement, **params)]

    def value(self, statement: ClauseElement, **params: Any) -> Any:
        return next(iter(self.column(statement, **params)), None)

    def run(self, statement: ClauseElement, **params: Any) -> None:
        self.run_many(statement, [params])

    def run_many(self, statement: ClauseElement, rows: Iterable[Mapping[str, Any]]) -> None:
        compiled = self._compiled(statement)
        if bound := [compiled.bind(row) for row in rows]:
            self.connection.exec_driver_sql(compiled.sql, bound)

    def script(self, sql: str) -> None:
        """Run SQL that has no parameters."""
        self.connection.exec_driver_sql(sql, execution_options={"no_parameters": True})

    def _compiled(self, statement: ClauseElement) -> Compiled:
        compiled = self._statements.get(statement)
        if compiled is None:
            compiled = Compiled(statement, self.connection.dialect, self.schema)
            self._statements[statement] = compiled
        return compiled
