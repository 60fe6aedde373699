"""A run's sole right to write to a session: taking it, keeping it alive, and asking it to stop."""

import logging
import secrets
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from math import inf
from weakref import WeakValueDictionary

from ..concurrency import reset_after_fork
from ..errors import StaleRowError, StorageError
from ..storage.database import Database
from ..storage.sql import Transaction
from ..storage.tables import leases, sessions
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from .state import Caller, RunState

logger = logging.getLogger(__name__)

LEASE_SECONDS = 24.0
"""How long a lease outlives its last renewal. It is renewed when a sixth of that has passed."""
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 1
"""How long the holder of an expired lease gets to renew it, once the database can be written."""
_STOP_SECONDS = 3
"""How long `stop` waits for the holder to notice. One that has died never does."""
_UNNOTICED = leases.Holder(leases.ASKED, is_live=True)


class Lease:
    def __init__(self, trees: Trees, session_id: str, user_id: str | None) -> None:
        self.database, self.session_id, self._user_id = trees.database, session_id, user_id
        self._owner = None if trees.access.shared_sessions else user_id
        self.token = 1 + secrets.randbits(62)
        self.context = copy_context() if self.database.depends_on_context else Context()
        self.is_held = False
        """Whether the session's row had the token when it was last seen."""
        self.stopped_at = inf
        """This process's monotonic time when it learned of a stop."""
        self.renewed = -inf
        """The same, just before the last renewal that worked."""
        self.run_state: RunState | None = None
        """The run state of the graph's run that last started under this lease."""

    @property
    def is_expired(self) -> bool:
        return time.monotonic() > self.renewed + LEASE_SECONDS

    def note_stop(self) -> None:
        self.stopped_at = min(self.stopped_at, time.monotonic())

    def take(self) -> bool:
        """Take the lease. False if another run has it, or the session is not yet this user's."""

        def work(tx: Transaction) -> float:
            sessions.insert(tx, self.session_id, self._user_id)
            started = time.monotonic()
            leases.take(tx, self.session_id, self._owner, self.token, LEASE_SECONDS)
            return started

        try:
            self.renewed = self.database.write(self.session_id, work)
        except StaleRowError:
            return False
        self.is_held = True
        _keeper.add(self)
        return True

    def refresh(self) -> None:
        """Learn of a stop or a loss now. With the database out of reach, the time left decides."""
        with suppress(StorageError):
            _look(self.database, [self])
            if self.is_expired:
                _renew(self.database, [self], set(), self.session_id)
        if self.is_expired:
            self.is_held = False

    def release(self) -> None:
        if _keeper.remove(self):
            work = partial(leases.release, session_id=self.session_id, token=self.token)
            self.database.write(self.session_id, work)


class _Keeper:
    """Renews this process's leases and watches them for stops, on one thread for each database.

    A thread, unlike a task, goes on while an event loop is blocked. It ends with the last lease,
    and a lease whose run was dropped unfinished is left to expire.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._databases: set[Database] = set()
        self.held: WeakValueDictionary[int, Lease] = WeakValueDictionary()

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
        is_failing = False
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                held = [one for one in self.held.values() if one.database is database]
                if not held:
                    return self._databases.remove(database)
            try:
                _attend_all(database, [lease for lease in held if lease.is_held])
                is_failing = False
            except Exception as error:
                if not is_failing:
                    logger.warning("Leases were not renewed, and will be tried again. %s", error)
                is_failing = True
            del held  # So that the sleep keeps no lease alive.


def _look(database: Database, held: list[Lease]) -> set[int]:
    """Tell the leases what the database says of them. Returns those with a stop to confirm."""
    found = database.read(lambda tx: leases.holders(tx, [lease.session_id for lease in held]))
    for lease in held:
        if lease.token not in found:
            lease.is_held = False
        elif found[lease.token].stopping:
            lease.note_stop()
    return {token for token, holder in found.items() if holder.stopping == leases.ASKED}


def _attend_all(database: Database, held: list[Lease]) -> None:
    if database.depends_on_context:
        for lease in held:  # Only in its own context is the session's row sure to be visible.
            lease.context.run(_attend, database, [lease])
    else:
        _attend(database, held)


def _attend(database: Database, held: list[Lease]) -> None:
    stopped, stale = _look(database, held), time.monotonic() - LEASE_SECONDS / 6
    if due := [lease for lease in held if lease.token in stopped or lease.renewed < stale]:
        _renew(database, due, stopped)


def _renew(database: Database, due: list[Lease], stopped: set[int], queue: str = "") -> None:
    names = {lease.token: lease.session_id for lease in due}
    # The time is read in the transaction, which may have waited long for its lock.
    started, renewed = database.write(
        queue, lambda tx: (time.monotonic(), leases.renew(tx, names, stopped, LEASE_SECONDS))
    )
    for lease in due:
        if lease.token in renewed:
            lease.renewed = started


_keeper = _Keeper()
# A forked child has no keeper thread, and its parent goes on renewing the leases.
reset_after_fork(_keeper, _Keeper.reset)


def presented(token: int) -> int:
    """The token to write with. One that its run has given up for lost matches no row."""
    lease = _keeper.held.get(token)
    return -1 if lease and not lease.is_held else token


def note_state(token: int, run_state: RunState) -> None:
    """Give the lease its graph's state, with which the rest is saved if the run is cut short."""
    if lease := _keeper.held.get(token):
        lease.run_state = run_state


def holder(trees: Trees, session_id: str, caller: Caller) -> Generator[float, None, int]:
    """The token of the session's lease, or 0. Yields seconds to sleep. Raises `OwnershipError`.

    A lease also expires while another writer keeps its holder from renewing it. So it is revoked
    only after a moment in which its holder could have written.
    """

    def look(tree: Tree) -> dict[int, leases.Holder]:
        return leases.holders(tree.tx, [session_id])

    def revoke(token: int, free_since: float, tx: Transaction) -> float:
        sessions.find(tx, session_id, lock=True)
        # After a longer time, this write has waited for another writer too.
        if time.monotonic() < free_since + 3 * _GRACE_SECONDS:
            leases.revoke_if_expired(tx, session_id, token)
        return time.monotonic()

    free_since = -inf
    while found := trees.read(session_id, look, caller):
        ((token, lease),) = found.items()
        if lease.is_live or ((ours := _keeper.held.get(token)) and ours.is_held):
            return token
        if free_since > -inf:  # The first write only waits until the session can be written.
            yield _GRACE_SECONDS
        free_since = trees.database.write(session_id, partial(revoke, token, free_since))
    return 0


def stop(trees: Trees, session_id: str, token: int) -> Iterator[float]:
    """Ask a lease's holder to stop. Yields the seconds to sleep, until the holder has noticed."""
    if lease := _keeper.held.get(token):
        lease.note_stop()
        return
    trees.database.write(session_id, lambda tx: leases.ask_to_stop(tx, session_id, token))
    deadline = time.monotonic() + _STOP_SECONDS
    look = partial(leases.holders, session_ids=[session_id])
    while time.monotonic() < deadline and trees.database.read(look).get(token) == _UNNOTICED:
        yield _POLL_SECONDS / 4


def is_live(tree: Tree) -> bool:
    return bool(leases.running(tree.tx, [tree.session]))
