"""Transactions that talk to the driver itself, on engines of our own.

A turn is some fifty small statements, and SQLAlchemy's bookkeeping costs more than running them.
"""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from langchain_session_memory.storage.sql import Compiled
from langchain_session_memory.storage.transaction import Transaction

_MAX_HELD_BYTES = 1 << 20


class _Direct(Transaction):
    def close(self, *, failed: bool) -> None:
        try:
            if failed:
                self._driver.rollback()
        except self._error as error:
            self._pooled.invalidate(error)
        else:
            self._pooled.close()

    def _open(self, engine: Engine) -> None:
        self._engine = engine
        self._error: type[Exception] = engine.dialect.loaded_dbapi.Error
        try:
            self._pooled = engine.raw_connection()
        except self._error as error:
            raise DBAPIError(None, None, error) from error
        self._driver: Any = self._pooled.dbapi_connection


class SqliteTransaction(_Direct):
    def script(self, sql: str) -> None:
        self._execute(sql, ())

    def _query(self, compiled: Compiled, params: Mapping[str, Any]) -> Sequence[Any]:
        return self._execute(compiled.sql, compiled.bind(params))

    def _send(self, compiled: Compiled, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            self._execute(compiled.sql, compiled.bind(row))

    def _execute(self, sql: str, values: Any) -> list[Any]:
        try:
            rows: list[Any] = self._driver.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise DBAPIError(None, None, error) from error
        return rows


class PostgresTransaction(_Direct):
    """Sends what it held back with the next query, so that a save is two round trips.

    Several statements fit in one message only without server-side parameters, so psycopg quotes
    the values, as its `ClientCursor` does.
    """

    def script(self, sql: str) -> None:
        self._held += (b";", sql.encode())

    def flush(self) -> None:
        if self._held:
            self._execute(fetch=False)

    def _open(self, engine: Engine) -> None:
        super()._open(engine)
        self._held: list[bytes] = []
        self._size = 0
        info = self._pooled.info
        if "cursor" not in info:
            from psycopg.adapt import Transformer

            info["cursor"] = self._driver.cursor()
            info["quote"] = Transformer(self._driver).as_literal
        self._cursor, self._quote = info["cursor"], info["quote"]

    def _query(self, compiled: Compiled, params: Mapping[str, Any]) -> Sequence[Any]:
        self._held += (b";", self._filled(compiled, params))
        return self._execute(fetch=True)

    def _send(self, compiled: Compiled, rows: Sequence[Mapping[str, Any]]) -> None:
        for index, row in enumerate(rows):
            filled = self._filled(compiled, row)
            if index and compiled.head and self._held:
                self._held[-1:] = (b",", filled, compiled.tail)
            else:
                self._held += (b";", compiled.head, filled, compiled.tail)
            self._size += len(filled)
            if self._size > _MAX_HELD_BYTES:
                self.flush()

    def _filled(self, compiled: Compiled, params: Mapping[str, Any]) -> bytes:
        quote = self._quote
        try:
            values = [b"NULL" if v is None else quote(v) for v in compiled.values(params)]
        except self._error as error:
            raise DBAPIError(None, None, error) from error
        return compiled.template % tuple(values)

    def _execute(self, *, fetch: bool) -> list[Any]:
        held, self._held, self._size = self._held, [], 0
        try:
            self._cursor.execute(b"".join(held[1:]))
            if not fetch:
                return []
            while self._cursor.nextset():
                pass
            rows: list[Any] = self._cursor.fetchall()
        except self._error as error:
            lost = self._driver.broken or self._driver.closed
            if lost:
                self._engine.dispose()  # Its other connections are most likely gone too.
            raise DBAPIError(None, None, error, connection_invalidated=lost) from error
        return rows
