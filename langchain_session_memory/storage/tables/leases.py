"""SQL for the lease columns of a session's row. Expiry goes by the database's clock."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import BigInteger, Text, bindparam, case, func, or_, select, update
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from langchain_session_memory.storage.schema import sessions
from langchain_session_memory.storage.sql import among
from langchain_session_memory.storage.tables.sessions import SessionRow
from langchain_session_memory.storage.transaction import Transaction

ASKED, SEEN = 1, 2
"""The values of `stopping`: a stop was asked for, and the holder knows of it."""


class _Now(FunctionElement[int]):
    type = BigInteger()
    inherit_cache = False


@compiles(_Now)
def _compile_now(_element: _Now, compiler: SQLCompiler, **_: Any) -> str:
    if compiler.dialect.name == "sqlite":
        return "CAST((julianday('now') - 2440587.5) * 86400e6 AS INTEGER)"
    return "CAST(extract(epoch FROM clock_timestamp()) * 1e6 AS BIGINT)"


_c = sessions.c
_live = (_c.lease != 0) & (_c.lease_until > _Now())
_named, _token = _c.id == bindparam("name"), bindparam("token", type_=BigInteger)
_until = _Now() + bindparam("micros")
_user = bindparam("user", type_=Text).cast(Text)
_HOLDERS = select(_c.lease, _c.stopping, _c.key).where(among(_c.id, "names"), _live)
# A take whose answer was lost is run again, and must then find its own token acceptable.
_TAKE = (
    update(sessions)
    .where(_named, or_(~_live, _c.lease == _token), func.coalesce(_c.user_id == _user, True))
    .values(lease=_token, lease_until=_until, stopping=0, user_id=func.coalesce(_c.user_id, _user))
    # A new owner makes the cached copies of the row stale.
    .values(version=case((_c.user_id.is_(None) & _user.is_not(None), _token), else_=_c.version))
)
_RELEASE = update(sessions).where(_named, _c.lease == _token).values(lease=0)
_ASK = update(sessions).where(_named, _c.lease == _token, _c.stopping == 0).values(stopping=ASKED)
_TAKEN = select(_c.key).where(_named, _c.lease == _token)
# A row that another transaction has locked is skipped, so that it holds up no other lease.
_LOCK = (
    select(_c.lease, _c.key)
    .where(among(_c.id, "names"), among(_c.lease, "tokens"), _live)
    .with_for_update(skip_locked=True)
)
_RENEW = update(sessions).where(among(_c.key, "keys")).values(lease_until=_until)
_SEE = update(sessions).where(among(_c.key, "keys"), _c.stopping == ASKED).values(stopping=SEEN)


def holders(tx: Transaction, session_ids: list[str]) -> dict[int, int]:
    """The token of each live lease on these sessions, with its `stopping`."""
    return {token: stopping for token, stopping, _ in tx.rows(_HOLDERS, names=session_ids)}


def running(tx: Transaction, rows: Iterable[SessionRow]) -> set[int]:
    """The keys of those sessions that have a live lease."""
    names = [row.id for row in rows if row.lease]
    return {key for _, _, key in tx.rows(_HOLDERS, names=names)} if names else set()


def take(tx: Transaction, session_id: str, user_id: str | None, token: int, seconds: float) -> None:
    """Raises `StaleRowError` if another run has the lease, or another user the session."""
    tx.execute(_TAKE, name=session_id, user=user_id, token=token, micros=int(seconds * 1e6))
    tx.require(_TAKEN, name=session_id, token=token)


def release(tx: Transaction, session_id: str, token: int) -> None:
    tx.execute(_RELEASE, name=session_id, token=token)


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
