"""Talking to PostgreSQL: many statements in one round trip, and noticing a silent connection."""

import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any, NamedTuple

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult
from sqlalchemy import Engine

_MOST_PREPARED = 200
_REPLAN_EVERY = 500
"""A plan that was made for a small table is slow on a large one, so none is kept for long."""
_OUTDATED = "RevalidateCachedQuery"
"""The server's function that refuses a prepared query once its columns have changed their types."""

_Key = tuple[bytes, tuple[int, ...]]


SILENCE_SECONDS = 15
_MOST_REFUSALS = 40
"""A server that refuses our question is alive, but may never say that the statement is lost."""

# Behind a pooler the server's process id is unknown, so any long statement of this role counts.
# Without `track_activities` the state is 'disabled', but what a process waits for still shows.
_AT_WORK = """
SELECT 1 FROM pg_stat_activity
WHERE state IN ('active', 'disabled') AND pid <> pg_backend_pid()
AND coalesce(wait_event, '') NOT IN ('ClientRead', 'ClientWrite', 'SyncRep')
AND (%(locks_time_out)s OR wait_event_type IS DISTINCT FROM 'Lock')
AND CASE WHEN pg_backend_pid() = %(probe)s THEN pid = %(pid)s
    ELSE datname = current_database() AND usename = session_user
        AND (xact_start < now() - %(seconds)s * interval '0.9 s' OR state = 'disabled') END
"""


class Statement(NamedTuple):
    key: _Key
    """The SQL, and the types of its values."""
    values: Sequence[Any]
    formats: Sequence[Format] | None
    recurs: bool
    given: Sequence[Any]
    """The values before they were encoded."""


class Pipeline:
    """Sends several statements at once, and prepares those that recur. One for each connection.

    It uses psycopg's libpq wrapper, because `Connection.pipeline` costs several system calls for
    each statement. Only a connection that a tracing agent watches pays those.
    """

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection, self._adapter = connection, Transformer(connection)
        self._names: dict[_Key, bytes] = {}
        self._named = self._trips = 0
        # A pooler hands each transaction to any server process, and so makes up a process id.
        pid = connection.execute("SELECT pg_backend_pid()").fetchone()
        self._room = _MOST_PREPARED if pid == (connection.info.backend_pid,) else 0
        self._traced: Any = None
        if (cursor := connection.cursor_factory) is not psycopg.Cursor:
            # An instrumentor has put its own class there. A raw cursor takes our placeholders.
            self._traced = type(cursor.__name__, (cursor, psycopg.RawCursor), {})

    def statement(self, sql: str, values: Sequence[Any] = (), *, recurs: bool = False) -> Statement:
        adapter = self._adapter
        dumped = adapter.dump_sequence(values, [PyFormat.AUTO] * len(values))
        return Statement(
            (sql.encode(), adapter.types or ()), dumped, adapter.formats, recurs, values
        )

    def rows(self, result: PGresult) -> list[Any]:
        self._adapter.set_pgresult(result)
        return self._adapter.load_rows(0, result.ntuples, tuple)

    def run(self, statements: list[Statement]) -> list[PGresult]:
        """Return each statement's result, or raise the first error."""
        if self._traced:
            return self._run_traced(statements)
        self._trips += 1
        replans = bool(self._names) and self._trips % _REPLAN_EVERY == 0
        # It goes last, because no statement may precede one that sets the isolation level.
        last = [self.statement("DISCARD PLANS")] if replans else []
        return self._connection.wait(self._exchange([*statements, *last]))[: len(statements)]

    def _run_traced(self, statements: list[Statement]) -> list[PGresult]:
        cursors = [self._traced(self._connection) for _ in statements]
        with self._connection.pipeline():
            for cursor, statement in zip(cursors, statements, strict=True):
                cursor.execute(statement.key[0].decode(), statement.given or None, binary=True)
        return [cursor.pgresult for cursor in cursors]

    def _exchange(self, statements: list[Statement]) -> Generator[Any, Any, list[PGresult]]:
        """Send the statements and collect their results, as a generator for `Connection.wait`."""
        pg = self._connection.pgconn
        pg.enter_pipeline_mode()
        preparing = self._send(statements)
        pg.pipeline_sync()
        while pg.flush():
            yield EVENT_READ | EVENT_WRITE
            pg.consume_input()
        results: list[PGresult] = []
        # The end of the pipeline gives a result too.
        while len(results) <= len(statements) + len(preparing):
            while pg.is_busy():
                yield EVENT_READ
                pg.consume_input()
            if result := pg.get_result():
                results.append(result)
            elif self._connection.closed:
                raise psycopg.OperationalError("the connection is lost")
        pg.exit_pipeline_mode()
        for place, key in preparing.items():
            if results[place].status != ExecStatus.COMMAND_OK:
                del self._names[key]
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                error = psycopg.errors.error_from_result(result)
                if error.diag.source_function == _OUTDATED:
                    self._connection.close()  # The work is then tried again on a new connection.
                raise error
        return [result for place, result in enumerate(results[:-1]) if place not in preparing]

    def _send(self, statements: list[Statement]) -> dict[int, _Key]:
        """Return what is being prepared, by the place that its result will have."""
        pg, names, unnamed = self._connection.pgconn, self._names, None
        preparing: dict[int, _Key] = {}
        for place, (key, values, formats, recurs, _) in enumerate(statements):
            if recurs and key not in names and len(names) < self._room:
                self._named += 1
                names[key], preparing[place + len(preparing)] = b"sm_%d" % self._named, key
                pg.send_prepare(names[key], *key)
            if key in names or key == unnamed:  # The server keeps its last unnamed statement.
                pg.send_query_prepared(names.get(key, b""), values, formats, Format.BINARY)
            else:
                pg.send_query_params(key[0], values, key[1], formats, Format.BINARY)
                unnamed = key
        return preparing


class Watch:
    """Closes a psycopg connection that has gone silent, unless the server is at work for it.

    TCP's own limits do not notice a proxy or a frozen server that still acknowledges packets, and
    psycopg has none. So this takes the place of `Connection.wait`, through which psycopg waits.
    """

    def __init__(self, connection: Any, engine: Engine, *, asks_server: bool = True) -> None:
        self.locks_time_out = False
        """Whether the server ends a wait for a lock. If not, that wait counts as silence."""
        # Tracing agents wrap connections in a proxy, through which this gives psycopg's own.
        connection = connection.connection
        self._refusals = 0
        self._connection, self._engine, self._asks_server = connection, engine, asks_server
        self._wait = partial(type(connection).wait, connection)
        given = engine.url.query.get("tcp_user_timeout")
        self._seconds = int(str(given)) / 1000 if given else SILENCE_SECONDS
        connection.wait = lambda steps, *args, **more: self._wait(self._timed(steps), *args, **more)

    def remove(self) -> None:
        del self._connection.wait

    def _timed(self, steps: Generator[int, int, Any]) -> Generator[int, int, Any]:
        """psycopg sends what the socket is ready for, or 0 after each tenth of a second."""
        heard, idle = time.monotonic(), False
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard, idle, self._refusals = time.monotonic(), False, 0
                elif idle:
                    self._connection.close()
                    raise psycopg.OperationalError(
                        f"the connection gave no answer for {self._seconds:g} seconds"
                    )
                elif 0 < self._seconds < time.monotonic() - heard:
                    # The socket gets one more look, since the answer may arrive meanwhile.
                    idle, heard = not self._may_be_at_work(), time.monotonic()
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    def _may_be_at_work(self) -> bool:
        try:
            return self._asks_server and self._ask_server()
        except psycopg.Error as error:
            # The server's own refusal, as at a limit on connections, has no code but says FATAL.
            is_up = "FATAL:" in str(error) and "the database system is" not in str(error)
            self._refusals += 1
            return is_up and self._refusals < _MOST_REFUSALS

    def _ask_server(self) -> bool:
        with ExitStack() as stack:
            # The pool's other connections may be silent too, so the question needs a new one.
            pool = self._engine.pool.recreate()
            stack.callback(pool.dispose)
            probe: Any = stack.enter_context(closing(pool.connect())).dbapi_connection
            Watch(probe, self._engine, asks_server=False)
            values = {
                "pid": self._connection.info.backend_pid,
                "probe": probe.info.backend_pid,
                "seconds": self._seconds,
                "locks_time_out": self.locks_time_out,
            }
            with probe.transaction():
                # After SET ROLE, the sessions of the role that logged in are hidden.
                probe.execute("SET LOCAL ROLE NONE")
                return probe.execute(_AT_WORK, values).fetchone() is not None
