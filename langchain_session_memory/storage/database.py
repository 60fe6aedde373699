"""What both databases share: first use, reads and writes, and driver errors turned into ours."""

import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Engine, StaticPool

from ..concurrency import finishes, in_worker, new_lock, reset_after_fork
from ..errors import StorageError, UnavailableError
from . import migrations
from .group_commit import CommitQueue
from .sql import Transaction

T = TypeVar("T")
Work = Callable[[Transaction], T]

_MOST_IDLE = 16
"""How many idle connections are kept to one server, or to all SQLite files, by other memories."""
_REMEDIES = {
    "not a database": "Name a SQLite file, or a path where a new one can be made.",
    "denied for table": "Repeat the grants of docs/postgres.md, since an upgrade adds tables.",
    "permission denied": "A role with more rights can apply `session-memory migrate --sql`.",
    "must be owner": "Run this as the owner, or have it apply `session-memory migrate --sql`.",
    "is locked": "Another connection has been writing for too long. Try again.",
    "lock timeout": "Another transaction has held the lock for too long. Try again.",
    "connection": "Check the URL, and that the server is running.",
}


_last_use: weakref.WeakKeyDictionary[Engine, float] = weakref.WeakKeyDictionary()
_pools_lock = new_lock()


class Database(ABC):
    """Runs work: a function of a transaction, which may be run again after a failure.

    `locations.open_database` gives the subclass for a location. Nothing connects until first use.
    """

    is_sqlite = False
    depends_on_context = False
    """Whether the engine has a `begin` event, which may set a tenant from context variables."""

    def __init__(self, engine: Engine, schema: str | None, *, owned: bool) -> None:
        """`owned` is False for a user's engine, which is used through SQLAlchemy and left open."""
        self.engine, self.schema, self._owned = engine, schema, owned
        self._one_connection = isinstance(engine.pool, StaticPool)
        self._has_own_pool = owned and not self._one_connection
        self.identity = hash(engine if self._one_connection else (engine.url, schema))
        """The same for all objects of this process that open this database."""
        self.is_ready = False
        self._reset()
        reset_after_fork(self, Database._after_fork)
        if owned:
            weakref.finalize(self, engine.dispose).atexit = False

    def read(self, work: Work[T], *, snapshot: bool = False) -> T:
        """Run work that only reads. On PostgreSQL it sees one state only with `snapshot`."""
        self._prepare()
        return self._read(work, snapshot=snapshot)

    def write(self, session_id: str | None, work: Work[T], linger: float = 0) -> T:
        """Run in a write transaction, which other work on the same session may share.

        If the answer to the commit is lost, work that has made a query counts once. Work that
        has made none is run again, so it must be safe to repeat.
        """
        self._prepare()
        result: T = self._queue.run(None if self.is_sqlite else session_id, work, linger)
        return result

    async def awrite(self, session_id: str | None, work: Work[T], linger: float = 0) -> T:
        if not self.is_ready:
            await in_worker(self._prepare, session=self.identity)
        result: T = await self._queue.arun(None if self.is_sqlite else session_id, work, linger)
        return result

    def write_lightly(self, session_id: str, work: Work[T]) -> T:
        """Run work with a single statement that writes, which needs no transaction around it."""
        return self.write(session_id, work)

    def inspect(self, work: Work[T]) -> T:
        """Read without migrating first, and with a SQLAlchemy `connection`."""
        return self._read(work, plain=True)

    def migrate(self, progress: Callable[[range], Iterable[int]] = iter) -> None:
        """Create the tables or bring them up to date, as the first use does."""
        version = self.inspect(migrations.stored_version)
        if version == 0:
            self.inspect(migrations.warn_of_official_tables)
        self._set_up()
        write = partial(self._commit, plain=True)
        migrations.migrate(version, self.inspect, lambda work: write([work])[0], progress)
        self.is_ready = True

    def wipe(self, *, whole: bool = True) -> None:  # noqa: B027
        """Leave no stray copy of a row in a SQLite file: in all of it, or in the marked tables."""

    def empty_log(self) -> None:  # noqa: B027
        """Move SQLite's write-ahead log into the file, so that no old page stays in it."""

    def close(self) -> None:
        if self._owned:
            self.engine.dispose()
            self.is_ready = False

    @abstractmethod
    def _set_up(self) -> None:
        """Learn or change the settings of the database, before it is migrated."""

    @abstractmethod
    def _read(self, work: Work[T], *, snapshot: bool = False, plain: bool = False) -> T:
        """Run work that only reads. `plain` asks for a transaction that goes through SQLAlchemy."""

    @abstractmethod
    def _commit(
        self, works: Sequence[Work[T]], is_brief: bool = False, *, plain: bool = False
    ) -> list[T]:
        """Run the works in one write transaction."""

    def _prepare(self) -> None:
        """Migrate on first use. Callers who arrive meanwhile share that attempt and its error."""
        if self.is_ready:
            return None
        attempt: Future[None] = Future()
        if (running := self._attempts.setdefault(None, attempt)) is not attempt:
            finishes(running, None)
            return running.result()
        try:
            if not self.is_ready:
                self.migrate()
            attempt.set_result(None)
        except BaseException as error:
            attempt.set_exception(error)
            raise
        finally:
            self._attempts.clear()

    def _make_room(self) -> None:
        """Call before borrowing a connection. If it will be a new one, others may be closed.

        A memory that is dropped unclosed keeps its pool until the cycle collector runs, which may
        take long. Nothing tells it from a memory in use, so the least recently used give way.
        """
        if not self._has_own_pool:
            return
        with _pools_lock:
            _last_use[self.engine] = time.monotonic()
            if self.engine.pool.checkedin():  # type: ignore[attr-defined]
                return
            engines: list[Any] = sorted(_last_use, key=_last_use.__getitem__, reverse=True)
        idle = 0
        for other in engines:
            if _server_of(other) == _server_of(self.engine) and not other.pool.checkedout():
                idle += other.pool.checkedin()
                if idle > _MOST_IDLE and other.pool.checkedin():
                    other.dispose()  # It connects again if it is used.

    def _error(self, cause: BaseException, is_unavailable: bool) -> StorageError:
        """Our error for a driver's. `is_unavailable` says that other work would fail alike.

        Raise it from the driver's own error: SQLAlchemy's prints the parameters, with users' text.
        """
        reason = str(cause).strip().partition("\n")[0]
        remedy = next((fix for sign, fix in _REMEDIES.items() if sign in reason), "")
        where = self.engine.url.database or (":memory:" if self.is_sqlite else "server")
        kind = UnavailableError if is_unavailable else StorageError
        return kind(f"Database {where}: {reason}. {remedy}".strip())

    def _reset(self) -> None:
        self._attempts: dict[None, Future[None]] = {}
        """Holds the first use while it is under way. A dict's `setdefault` needs no lock."""
        self._queue = CommitQueue(self._commit, lambda: not self.depends_on_context)

    def _after_fork(self) -> None:
        self._reset()
        if self._has_own_pool:
            self.engine.dispose(close=False)


def _server_of(engine: Engine) -> object:
    return engine.name, engine.url.host, engine.url.port, engine.url.query.get("host")
