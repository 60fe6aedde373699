"""A run's sole right to write to a session: taking it, keeping it alive, and asking it to stop."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import inf

from langchain_session_memory.concurrency import told_of_forks
from langchain_session_memory.errors import SessionBusyError, StaleRowError, StorageError
from langchain_session_memory.storage.caller import Caller, Stamp
from langchain_session_memory.storage.database import Database
from langchain_session_memory.storage.tables import leases, sessions
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.store import Store
from langchain_session_memory.tree.tree import Tree

logger = logging.getLogger(__name__)

LEASE_SECONDS = 24.0
"""How long a lease outlives its last renewal. It is renewed when a sixth of that has passed."""
_POLL_SECONDS = 0.2
_STOP_SECONDS = 3
"""How long `stop` waits for the holder to notice. One that has died never does."""


class Lease:
    def __init__(self, store: Store, session_id: str, user_id: str | None) -> None:
        self.database, self.session_id, self._user_id = store.database, session_id, user_id
        self.token = 1 + secrets.randbits(62)
        self.stopping = self.lost = False
        self.stamp: Stamp | None = None
        """The stamp of the graph's run that last started under this lease."""
        self.renewed = -inf
        """This process's monotonic time just before the last renewal that worked."""

    @property
    def is_held(self) -> bool:
        """False by the time that the database would give the lease to another run."""
        return not self.lost and time.monotonic() < self.renewed + LEASE_SECONDS

    def take(self) -> bool:
        """Returns False if another run has the lease, or another user the session."""

        def work(tx: Transaction) -> None:
            sessions.insert(tx, self.session_id)
            leases.take(tx, self.session_id, self._user_id, self.token, LEASE_SECONDS)

        started = time.monotonic()
        try:
            self.database.write(self.session_id, work)
        except StaleRowError:
            return False
        self.renewed = started
        _keeper.add(self)
        return True

    def refresh(self) -> None:
        """Learn of a stop or a loss now. With the database out of reach, the time left decides."""
        with suppress(StorageError):
            _look(self.database, [self])

    def release(self) -> None:
        if _keeper.remove(self):
            work = partial(leases.release, session_id=self.session_id, token=self.token)
            self.database.write(self.session_id, work)


class _Keeper:
    """Renews this process's leases and watches them for stops, on one thread for each database.

    A thread, unlike a task, goes on while an event loop is blocked.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._databases: set[Database] = set()
        self.held: dict[int, Lease] = {}

    def add(self, lease: Lease) -> None:
        with self._lock:
            self.held[lease.token] = lease
            if lease.database not in self._databases:
                threading.Thread(target=self._keep, args=[lease.database], daemon=True).start()
                self._databases.add(lease.database)

    def remove(self, lease: Lease) -> bool:
        with self._lock:
            return self.held.pop(lease.token, None) is not None

    def _keep(self, database: Database) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                held = [lease for lease in self.held.values() if lease.database is database]
                if not held:
                    return self._databases.remove(database)
            try:
                _attend(database, [lease for lease in held if lease.is_held])
            except Exception as error:
                logger.warning("Leases were not renewed, and will be tried again. %s", error)


def _look(database: Database, held: list[Lease]) -> set[int]:
    """Tell the leases what the database says of them. Returns those with a stop to confirm."""
    stopping = database.read(lambda tx: leases.holders(tx, [lease.session_id for lease in held]))
    for lease in held:
        if lease.token not in stopping:
            lease.lost = True
        elif stopping[lease.token]:
            lease.stopping = True
    return {token for token, state in stopping.items() if state == leases.ASKED}


def _attend(database: Database, held: list[Lease]) -> None:
    started, stopped = time.monotonic(), _look(database, held)
    due = [one for one in held if one.token in stopped or started > one.renewed + LEASE_SECONDS / 6]
    if names := {lease.token: lease.session_id for lease in due}:
        renewed = database.write("", lambda tx: leases.renew(tx, names, stopped, LEASE_SECONDS))
        for lease in due:
            if lease.token in renewed and lease.is_held:
                lease.renewed = started


_keeper = _Keeper()
# A forked child has no keeper thread, and its parent goes on renewing the leases.
_keepers = told_of_forks(after=_Keeper.reset)
_keepers.add(_keeper)


def presented(token: int) -> int:
    """The token to write with. One that has expired matches no row, though none has replaced it."""
    lease = _keeper.held.get(token)
    return -1 if lease and not lease.is_held else token


def note_stamp(token: int, stamp: Stamp) -> None:
    """If the graph's run is cut short, the lease's holder saves the rest with its stamp."""
    if lease := _keeper.held.get(token):
        lease.stamp = stamp


def holder(store: Store, session_id: str, caller: Caller) -> int:
    """The token of the session's live lease, or 0. Raises `OwnershipError`."""

    def work(tree: Tree) -> int:
        return next(iter(leases.holders(tree.tx, [session_id])), 0)

    return store.read(session_id, work, caller)


def stop(store: Store, session_id: str, token: int) -> Iterator[float]:
    """Ask a lease's holder to stop. Yields the seconds to sleep, until the holder has noticed."""
    if lease := _keeper.held.get(token):
        lease.stopping = True
        return
    store.database.write(session_id, lambda tx: leases.ask_to_stop(tx, session_id, token))
    deadline, look = (
        time.monotonic() + _STOP_SECONDS,
        partial(leases.holders, session_ids=[session_id]),
    )
    while time.monotonic() < deadline and store.database.read(look).get(token) == leases.ASKED:
        yield _POLL_SECONDS / 4


def refuse_if_running(tree: Tree, token: int) -> None:
    """Refuse a change from outside the run that has the lease. `token` is the caller's, or 0."""
    session = tree.session
    if session.lease != token and leases.running(tree.tx, [session]):
        raise SessionBusyError(
            f"Session {session.id!r} is running. Wait for the run to end, or call session.stop()."
        )
    # If the holder of an expired lease wakes up, it must not write over this change.
    session.lease = token
