"""SQL for a session's lease, and for the runs that wait for it. Times go by the database's clock.

An expired lease stays its holder's, and can be renewed, until someone revokes it.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Text,
    and_,
    bindparam,
    delete,
    exists,
    false,
    or_,
    select,
    tuple_,
    update,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from ..schema import sessions, waiters
from ..sql import Transaction, among, upsert
from .sessions import SessionRow

ASKED, SEEN = 1, 2
"""The values of `stopping`: a stop was asked for, and the holder knows of it."""
NOT_IN_LINE = 2**62


class Holder(NamedTuple):
    stopping: int
    is_live: bool


class Place(NamedTuple):
    """A run's place in the line for a lease. One that has not joined the line comes last."""

    arrived: int
    token: int


class Now(FunctionElement[int]):
    """The database's time, in microseconds."""

    type = BigInteger()
    inherit_cache = False


@compiles(Now)
def _compile_now(_element: Now, compiler: SQLCompiler, **_: Any) -> str:
    if compiler.dialect.name == "sqlite":
        return "CAST((julianday('now') - 2440587.5) * 86400e6 AS INTEGER)"
    return "CAST(extract(epoch FROM clock_timestamp()) * 1e6 AS BIGINT)"


_c = sessions.c
_live = _c.lease_until > Now()
_named, _token = _c.id == bindparam("name"), bindparam("token", type_=BigInteger)
_until = Now() + bindparam("micros")
_user = bindparam("user", type_=Text).cast(Text)
_HOLDERS = select(_c.lease, _c.stopping, _live).where(among(_c.id, "names"), _c.lease != 0)
IS_RUNNING = and_(_c.lease != 0, _live)
_RUNNING = select(_c.key).where(among(_c.id, "names"), IS_RUNNING)
_VERSIONS = select(_c.id, _c.key, _c.version, _c.failed, IS_RUNNING)
_VERSIONS = _VERSIONS.where(among(_c.id, "names"))
_w = waiters.c
_waiting = _w.session == _c.key, _w.until > Now()
_ahead = tuple_(_w.arrived, _w.token) < tuple_(bindparam("arrived", type_=BigInteger), _token)
_LINE = select(_w.arrived, _w.token, _w.interrupts).where(_named, *_waiting)
_WAIT = upsert(waiters)
_LEAVE = delete(waiters).where(
    _w.session == select(_c.key).where(_named).scalar_subquery(),
    or_(_w.token == _token, _w.until <= Now()),
)
_NOW = select(Now())
# A take whose answer was lost is run again, and must then find its own token acceptable.
_TAKE = (
    update(sessions)
    .where(_named, or_(and_(_c.lease == 0, ~exists().where(*_waiting, _ahead)), _c.lease == _token))
    .where(or_(_user.is_(None), _c.user_id == _user))
    .values(lease=_token, lease_until=_until, stopping=0)
)
_RELEASE = update(sessions).where(_named, _c.lease == _token).values(lease=0)
_SUCCEED = _RELEASE.values(failed=false())
_REVOKE = _RELEASE.where(~_live)
_ASK = update(sessions).where(_named, _c.lease == _token, _c.stopping == 0).values(stopping=ASKED)
_TAKEN = select(_c.key).where(_named, _c.lease == _token)
# A row that another transaction has locked is skipped, so that it holds up no other lease.
_LOCK = (
    select(_c.lease, _c.key)
    .where(among(_c.id, "names"), among(_c.lease, "tokens"))
    .with_for_update(skip_locked=True)
)
_RENEW = update(sessions).where(among(_c.key, "keys")).values(lease_until=_until)
_SEE = update(sessions).where(among(_c.key, "keys"), _c.stopping == ASKED).values(stopping=SEEN)


def holders(tx: Transaction, session_ids: list[str]) -> dict[int, Holder]:
    """The leases on these sessions, by token."""
    return {token: Holder(*rest) for token, *rest in tx.rows(_HOLDERS, names=session_ids)}


def running(tx: Transaction, rows: Iterable[SessionRow]) -> set[int]:
    """The keys of those sessions that have a live lease."""
    names = [row.id for row in rows if row.lease]
    return {key for (key,) in tx.rows(_RUNNING, names=names)} if names else set()


def versions(tx: Transaction, session_ids: list[str]) -> Sequence[Any]:
    """The id, the key, the version and `failed` of each stored session, and whether it runs."""
    return tx.rows(_VERSIONS, names=session_ids)


def take(tx: Transaction, session_id: str, user_id: str | None, at: Place, seconds: float) -> None:
    """Raises `StaleRowError` if a run has the lease or is ahead, or the user is not the owner."""
    tx.execute(_TAKE, name=session_id, user=user_id, micros=int(seconds * 1e6), **at._asdict())
    tx.require(_TAKEN, name=session_id, token=at.token)


def line(tx: Transaction, session_id: str) -> dict[Place, bool]:
    """The runs that are waiting, and whether each interrupts those before it."""
    return {Place(*place): interrupts for *place, interrupts in tx.rows(_LINE, name=session_id)}


def wait(tx: Transaction, session: int, at: Place, interrupts: bool, seconds: float) -> Place:
    """Join the line, or keep the place in it for longer."""
    now = tx.value(_NOW)
    at, until = Place(min(at.arrived, now), at.token), now + int(seconds * 1e6)
    tx.execute(_WAIT, session=session, interrupts=interrupts, until=until, **at._asdict())
    return at


def leave(tx: Transaction, session_id: str, token: int) -> None:
    """Leave the line, and take out of it those who died while they waited."""
    tx.execute(_LEAVE, name=session_id, token=token)


def revoke_if_expired(tx: Transaction, session_id: str, token: int) -> None:
    tx.execute(_REVOKE, name=session_id, token=token)


def release(tx: Transaction, session_id: str, token: int, *, went_well: bool) -> None:
    tx.execute(_SUCCEED if went_well else _RELEASE, name=session_id, token=token)


def renew(tx: Transaction, held: dict[int, str], stopped: set[int], seconds: float) -> set[int]:
    """Renew leases, given as tokens with session ids, and note which holders have seen a stop.

    Returns the tokens that were renewed.
    """
    keys = dict(map(tuple, tx.rows(_LOCK, tokens=list(held), names=list(held.values()))))
    tx.execute(_RENEW, keys=list(keys.values()), micros=int(seconds * 1e6))
    if seen := [key for token, key in keys.items() if token in stopped]:
        tx.execute(_SEE, keys=seen)
    return set(keys)


def ask_to_stop(tx: Transaction, session_id: str, token: int) -> None:
    tx.execute(_ASK, name=session_id, token=token)
