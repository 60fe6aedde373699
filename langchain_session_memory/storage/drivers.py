"""Transactions that talk to the driver itself, on engines that this package created.

A turn is some fifty small statements, and SQLAlchemy's bookkeeping costs more than running them.
"""

import sqlite3
from collections.abc import Generator, Mapping, Sequence
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

from sqlalchemy import ClauseElement, Engine
from sqlalchemy.exc import DBAPIError

from langchain_session_memory.errors import StaleRowError
from langchain_session_memory.storage.silence import Watch
from langchain_session_memory.storage.sql import Compiled
from langchain_session_memory.storage.transaction import STALE, Transaction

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
    """Holds statements back, and sends them with the next query as one pipeline.

    It uses psycopg's libpq wrapper, because `Connection.pipeline` costs several system calls for
    each statement.
    """

    def script(self, sql: str) -> None:
        self._held.append((sql, [], (), []))

    def require(self, statement: ClauseElement, **params: Any) -> None:
        # Only an error stops the rest of a pipeline, so finding no row divides by zero.
        compiled = self._compiled(statement)
        sql = f"WITH expected_row AS ({compiled.sql}) SELECT 1 / count(*) FROM expected_row"
        self._hold(sql, compiled.bind(params))

    def flush(self) -> None:
        if self._held:
            self._round_trip()

    def close(self, *, failed: bool) -> None:
        if failed and self._driver.pgconn.pipeline_status:
            self._driver.close()  # An interrupted pipeline must not reach the next borrower.
        super().close(failed=failed)

    def _open(self, engine: Engine) -> None:
        super()._open(engine)
        self._psycopg: Any = engine.dialect.loaded_dbapi
        self._held: list[tuple[str, Any, Any, Any]] = []
        self._size = 0
        self._receipt_is_held = False
        self.watch = Watch(self._driver, engine)
        if "adapter" not in self._pooled.info:
            self._pooled.info["adapter"] = self._psycopg.adapt.Transformer(self._driver)
        self._adapter = self._pooled.info["adapter"]

    def _query(self, compiled: Compiled, params: Mapping[str, Any]) -> Sequence[Any]:
        self._hold(compiled.sql, compiled.bind(params))
        return self._load(self._round_trip())

    def _request_receipt(self, opening: ClauseElement) -> None:
        self.execute(opening)
        self._receipt_is_held = True

    def _load(self, result: Any) -> list[Any]:
        self._adapter.set_pgresult(result)
        rows: list[Any] = self._adapter.load_rows(0, result.ntuples, tuple)
        return rows

    def _send(self, compiled: Compiled, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            self._hold(compiled.sql, compiled.bind(row))
            if self._size > _MAX_HELD_BYTES:
                self.flush()

    def _hold(self, sql: str, values: Sequence[Any]) -> None:
        adapter = self._adapter
        try:
            dumped = adapter.dump_sequence(
                values, [self._psycopg.adapt.PyFormat.AUTO] * len(values)
            )
        except self._error as error:
            raise DBAPIError(None, None, error) from error
        self._held.append((sql, dumped, adapter.types, adapter.formats))
        self._size += sum(map(len, filter(None, dumped)))

    def _round_trip(self) -> Any:
        """Send the held statements, and return the result of the last."""
        try:
            return self._driver.wait(self._pipeline())
        except self._psycopg.errors.DivisionByZero:
            raise StaleRowError(STALE) from None
        except self._error as error:
            if lost := self._driver.closed:
                self._engine.dispose()  # The pool's other connections are most likely dead too.
            raise DBAPIError(None, None, error, connection_invalidated=lost) from error

    def _pipeline(self) -> Generator[int, int, Any]:
        """Yields what to wait for on the socket, as `Connection.wait` expects."""
        held, self._held, self._size = self._held, [], 0
        pg, pq, previous = self._driver.pgconn, self._psycopg.pq, None
        pg.enter_pipeline_mode()
        for sql, values, types, formats in held:
            if (sql, types) == previous:  # The server still has it as its unnamed statement.
                pg.send_query_prepared(b"", values, formats, pq.Format.BINARY)
            else:
                pg.send_query_params(sql.encode(), values, types, formats, pq.Format.BINARY)
            previous = sql, types
        pg.pipeline_sync()
        while pg.flush():
            yield EVENT_READ | EVENT_WRITE
            pg.consume_input()
        results: list[Any] = []
        while len(results) <= len(held):  # The last result is that of the sync.
            while pg.is_busy():
                yield EVENT_READ
                pg.consume_input()
            if result := pg.get_result():
                results.append(result)
            elif self._driver.closed:
                raise self._psycopg.OperationalError("the connection is lost")
        pg.exit_pipeline_mode()
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise self._psycopg.errors.error_from_result(result)
        if self._receipt_is_held:
            self.receipt, self._receipt_is_held = self._load(results[1])[0], False
        return results[-2]
