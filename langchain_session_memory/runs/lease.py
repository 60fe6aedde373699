"""A run's sole right to write to a session: taking it, keeping it alive, and asking it to stop."""

import secrets
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from ..errors import StaleRowError, StorageError
from ..storage.database import Database
from ..storage.sql import Transaction
from ..storage.tables import leases, sessions
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from .rounds import Polled, Rounds
from .state import Caller, RunState

if TYPE_CHECKING:
    from ..calls.pending import Pending

LEASE_SECONDS = 24.0
"""How long a lease outlives its last renewal. It is renewed when a sixth of that has passed."""
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 1
"""How long the holder of an expired lease gets to renew it, once the database can be written."""
_LINE_SECONDS = 6.0
"""How long a waiting run that has died holds up those behind it."""
_STOP_SECONDS = 3
"""How long `stop` waits for the holder to notice. One that has died never does."""
_UNNOTICED = leases.Holder(leases.ASKED, is_live=True)


class Lease(Polled):
    def __init__(
        self, trees: Trees, session_id: str, user_id: str | None, pending: "Pending"
    ) -> None:
        super().__init__(trees.database, session_id)
        self.pending = pending
        self._user_id = user_id
        self._owner = None if trees.access.shared_sessions else user_id
        self.token = 1 + secrets.randbits(62)
        self._place = leases.Place(leases.NOT_IN_LINE, self.token)
        self._waited: float | None = None
        """While it is in the line, this process's monotonic time when it last said so."""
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
        """False if another run has the lease or is ahead, or the session is not yet this user's."""
        name = self.session_id

        def work(tx: Transaction) -> tuple[float, bool]:
            sessions.insert(tx, name, self._user_id)
            started = time.monotonic()
            leases.take(tx, name, self._owner, self._place, LEASE_SECONDS)
            if self._waited is None:
                return started, False
            leases.leave(tx, name, self.token)
            return started, any(leases.line(tx, name).values())

        try:
            self.renewed, is_interrupted = self.database.write(name, work)
        except StaleRowError:
            return False
        self.is_held, self._waited = True, None
        if is_interrupted:  # A newer send is already waiting to stop this one.
            self.note_stop()
        _keeper.add(self.token, self)
        return True

    def ahead(self) -> int:
        """How many waiting runs come before this one."""
        line = self.database.read(partial(leases.line, session_id=self.session_id))
        return sum(place < self._place for place in line)

    def wait(self, *, interrupts: bool) -> None:
        """Join the line, or stay in it."""

        def work(tx: Transaction) -> leases.Place:
            if not (row := sessions.find(tx, self.session_id)):
                return self._place
            return leases.wait(tx, row.key, self._place, interrupts, _LINE_SECONDS)

        if self._waited is None or time.monotonic() > self._waited + _LINE_SECONDS / 3:
            self._waited = time.monotonic()
            self._place = self.database.write(self.session_id, work)

    def refresh(self) -> None:
        """Learn of a stop or a loss now. With the database out of reach, the time left decides."""
        with suppress(StorageError):
            _look(self.database, [self])
            if self.is_expired:
                _renew(self.database, [self], set(), self.session_id)
        if self.is_expired:
            self.is_held = False

    def release(self, *, went_well: bool = False) -> None:
        """Give up the lease, or the place in the line. A run that `went_well` ends a failure."""
        if _keeper.remove(self.token) or self._waited is not None:
            release = partial(leases.release, went_well=went_well)
            step = release if self._waited is None else leases.leave
            self._waited = None
            self.database.write(self.session_id, lambda tx: step(tx, self.session_id, self.token))


def _look(database: Database, held: list[Lease]) -> set[int]:
    """Tell the leases what the database says of them. Returns those with a stop to confirm."""
    found = database.read(lambda tx: leases.holders(tx, [lease.session_id for lease in held]))
    for lease in held:
        if lease.token not in found:
            lease.is_held = False
        elif found[lease.token].stopping:
            lease.note_stop()
    return {token for token, holder in found.items() if holder.stopping == leases.ASKED}


def _attend(database: Database, taken: list[Lease]) -> None:
    held = [lease for lease in taken if lease.is_held]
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


_keeper = Rounds(_attend, lambda _: _POLL_SECONDS, "Leases were not renewed")
"""Renews this process's leases, and watches them for stops. One that was dropped expires."""


def presented(token: int) -> int:
    """The token to write with. One that its run has given up for lost matches no row."""
    lease = _keeper.held.get(token)
    return -1 if lease and not lease.is_held else token


def note_state(token: int, run_state: RunState) -> None:
    """Give the lease its graph's state, with which the rest is saved if the run is cut short."""
    if lease := _keeper.held.get(token):
        lease.run_state, run_state.pending = run_state, lease.pending


def pending_under(token: int) -> "Pending | None":
    return lease.pending if (lease := _keeper.held.get(token)) else None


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
