"""SQL for the session rows. A session's row is also its write lock."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Select, Table, bindparam, delete, func, select, tuple_, update

from ...owners import USER, Owner, owner_of, packed, unpacked
from ...times import now
from ..schema import (
    MARK_TABLES,
    SESSION_TABLES,
    UNCOUNTED,
    UNPRUNED,
    call_parts,
    calls,
    groups,
    nodes,
    prompts,
    sessions,
    waiters,
)
from ..sql import Transaction, among, insert_new, matching
from .blobs import Blobs

Whose = Mapping[str, str | None]
"""Chooses the sessions that have these values of an `Owner`'s keys. None is for having no value."""
EVERYONE: Whose = {}


class Privacy(IntEnum):
    """How much of a session is kept out of facts, recall and the tools of other sessions."""

    NONE = 0
    TURNS = 1
    WHOLE = 2


@dataclass
class SessionRow:
    key: int
    id: str
    user_id: str | None = None
    title: bytes | None = None
    title_node: int = 0
    epoch: int = 0
    last_node: int = 0
    checkpoint: str | None = None
    leaf: int = 0
    overlays: bytes = b""
    message_count: int = 0
    erased: bool = False
    unindexed: bool = False
    created_at: int = 0
    updated_at: int = 0
    clears: int = 0
    lease: int = 0
    lease_until: int = 0
    stopping: int = 0
    era: int = 0
    metadata: bytes | None = None
    version: int = 0
    erasures: int = 0
    last_call: int = 0
    secret: bytes | None = None
    quotes_recorded: bool = True
    group_values: str = ""
    privacy: int = Privacy.NONE.value
    is_read: bool = False
    is_counted: bool = True
    failed: bool = False
    most_kept: int = UNPRUNED

    @property
    def groups(self) -> dict[str, str]:
        return unpacked(self.group_values)

    @property
    def owner(self) -> Owner:
        return owner_of(self.user_id, self.groups)

    def claim(self, user_id: str | None, groups: Mapping[str, str]) -> None:
        """Take the user and the groups that the session lacks. Those that it has stay."""
        self.user_id = self.user_id or user_id
        if groups:
            self.group_values = packed({**groups, **self.groups})

    def fail(self) -> None:
        """A failure is news, also one that added no message."""
        self.failed, self.updated_at = True, now()

    def copy(self) -> "SessionRow":
        return SessionRow(*vars(self).values())

    def invalidate_caches(self) -> None:
        # The epoch is random, so that a database restored from a backup cannot repeat an epoch.
        self.epoch = secrets.randbits(62)


_FIND = select(sessions).where(*matching(sessions, "id"))
_LOCK = _FIND.with_for_update()
# One statement takes a lease, and one releases it and clears `failed`. Neither changes the version.
_UNCHANGED = (
    select(sessions.c.key)
    .where(*matching(sessions, "key", "version", "epoch", "lease", "failed"))
    .where(func.coalesce(sessions.c.user_id, "") == bindparam("owner"))
    .with_for_update()
)
_BY_KEYS = select(sessions).where(among(sessions.c.key, "keys"))
_HOLDING_MORE = select(sessions.c.id).where(sessions.c.most_kept > bindparam("keep"))
_UNCOUNTED = select(sessions.c.id).where(*matching(sessions, "user_id"), UNCOUNTED)
_CREATE = insert_new(sessions, omit="key")
_DELETE = delete(sessions).where(*matching(sessions, "key"))
_JOIN = insert_new(groups)
_LEAVE = delete(groups).where(*matching(groups, "session"))
_DISMISS = delete(waiters).where(*matching(waiters, "session"))
_TOUCH = update(groups).where(groups.c.session == bindparam("at"))
_TOUCH = _TOUCH.values(updated_at=bindparam("updated_at"))
# Blobs have a removal of their own, and a cleared session still knows what was erased.
_EMPTY = [
    delete(table).where(*matching(table, "session"))
    for table in SESSION_TABLES
    if table.name not in ("sm_blobs", "sm_erasures")
]


def find(tx: Transaction, session_id: str, *, lock: bool = False) -> SessionRow | None:
    if session_id in tx.locked:
        known: SessionRow = tx.locked[session_id]
        return known
    rows = tx.rows(_LOCK if lock else _FIND, id=session_id)
    row = SessionRow(*rows[0]) if rows else None
    if row and lock:
        tx.locked[session_id] = row
    return row


def assume(tx: Transaction, row: SessionRow) -> None:
    """Lock a row that was read earlier. If it has changed, the transaction fails as stale."""
    # On SQLite, reading the row again is just as quick.
    if row.key and row.id not in tx.locked and tx.dialect != "sqlite":
        tx.require(_UNCHANGED, owner=row.user_id or "", **vars(row))
        tx.locked[row.id] = row.copy()


def by_keys(tx: Transaction, keys: list[int]) -> list[SessionRow]:
    return [SessionRow(*row) for row in tx.rows(_BY_KEYS, keys=keys)] if keys else []


def lock_or_create(tx: Transaction, session_id: str) -> SessionRow:
    while (row := find(tx, session_id, lock=True) or create(tx, session_id)) is None:
        pass
    return row


def insert(tx: Transaction, session_id: str, user_id: str | None = None) -> int:
    """Add the row unless the id is taken. Returns the epoch that a new row gets."""
    new = SessionRow(0, session_id, user_id, created_at=now(), updated_at=now())
    new.invalidate_caches()
    new.version = new.epoch
    tx.execute(_CREATE, **vars(new))
    return new.epoch


def create(tx: Transaction, session_id: str) -> SessionRow | None:
    """The new row, locked. None if the id is taken, also by a transaction that raced with this."""
    epoch = insert(tx, session_id)
    row = find(tx, session_id, lock=True)
    return row if row and row.epoch == epoch else None


@cache
def _update(names: tuple[str, ...]) -> Any:
    values: dict[str, Any] = {name: bindparam(name) for name in names}
    return update(sessions).where(sessions.c.key == bindparam("at")).values(values)


def save(tx: Transaction, row: SessionRow, before: SessionRow) -> None:
    """Write the fields that differ from `before`."""
    old = vars(before)
    changed = {name: value for name, value in vars(row).items() if value != old[name]}
    tx.execute(_update(tuple(changed)), at=row.key, **changed)
    if "group_values" in changed:
        tx.execute(_LEAVE, session=row.key)
        for name, value in row.groups.items():
            tx.execute(_JOIN, session=row.key, name=name, value=value, updated_at=row.updated_at)
    elif row.group_values and "updated_at" in changed:
        tx.execute(_TOUCH, at=row.key, updated_at=row.updated_at)


def empty(tx: Transaction, key: int) -> None:
    """Delete the session's rows in every table that is keyed by session."""
    Blobs(tx, key).remove_all()
    for statement in _EMPTY:
        tx.execute(statement, session=key)


def remove(tx: Transaction, row: SessionRow) -> None:
    tx.execute(_DELETE, key=row.key)
    tx.execute(_LEAVE, session=row.key)
    tx.execute(_DISMISS, session=row.key)
    del tx.locked[row.id]


def copy_rows(tx: Transaction, source: int, target: int) -> None:
    for table in SESSION_TABLES:
        # A copy has made no calls of its own.
        if table not in (prompts, calls, call_parts, *MARK_TABLES):
            _copy(tx, table, source, target)


def copy_marks(tx: Transaction, source: int, target: int) -> None:
    """Call it once the target has its nodes."""
    held = select(nodes.c.seq).where(nodes.c.session == bindparam("target"))
    for table in MARK_TABLES:
        _copy(tx, table, source, target, *([table.c.seq.in_(held)] if "seq" in table.c else []))


def _copy(tx: Transaction, table: Table, source: int, target: int, *where: Any) -> None:
    rest = [column for column in table.c if column.name != "session"]
    rows = select(bindparam("target", type_=sessions.c.key.type), *rest)
    rows = rows.where(*matching(table, "session"), *where)
    tx.execute(table.insert().from_select(list(table.c), rows), session=source, target=target)


def _leading_group(whose: Whose) -> str | None:
    """The group whose index finds the sessions. A user's index finds fewer, so it goes first."""
    named = (key for key, value in whose.items() if value)
    return None if whose.get(USER) else next(named, None)


def owned_by(whose: Whose) -> list[ColumnElement[bool]]:
    """The conditions on a session's row. They join `sm_groups` if there is a leading group."""
    conditions = []
    for key, value in whose.items():
        if key == USER:
            conditions.append(sessions.c.user_id == value)
            continue
        own = (groups if key == _leading_group(whose) else groups.alias()).c
        of_session = [own.session == sessions.c.key, own.name == key]
        if key == _leading_group(whose):
            conditions += [*of_session, own.value == value]
        else:
            conditions.append(select(own.value).where(*of_session).scalar_subquery() == value)
    return conditions


def newest(
    tx: Transaction,
    whose: Whose,
    limit: int,
    before: tuple[int, int] | None,
    where: Sequence[ColumnElement[bool]] = (),
) -> list[SessionRow]:
    """The sessions that changed last. `before` is a session's time of last change and its key."""
    query: Select[Any] = select(sessions).where(*owned_by(whose), *where)
    by_group = _leading_group(whose)
    order = groups.c["updated_at", "session"] if by_group else sessions.c["updated_at", "key"]
    if before:
        time, key = (bindparam(None, part, type_=sessions.c.key.type) for part in before)
        query = query.where(tuple_(*order) < tuple_(time, key))
    query = query.order_by(*(column.desc() for column in order)).limit(limit)
    return [SessionRow(*row) for row in tx.rows(query)]


def ids(
    tx: Transaction, whose: Whose = EVERYONE, where: Sequence[ColumnElement[bool]] = ()
) -> list[str]:
    return tx.column(select(sessions.c.id).where(*owned_by(whose), *where).order_by(sessions.c.key))


def unchanged_since(time: int) -> ColumnElement[bool]:
    return sessions.c.updated_at < time


def holding_more(tx: Transaction, checkpoints: int) -> list[str]:
    """The sessions that may have more checkpoints than so many."""
    return tx.column(_HOLDING_MORE, keep=min(checkpoints, UNPRUNED))


def uncounted(tx: Transaction, user_id: str | None) -> list[str]:
    return tx.column(_UNCOUNTED, user_id=user_id)
