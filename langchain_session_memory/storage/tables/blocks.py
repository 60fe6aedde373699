"""SQL for blocks: the revisions of a text, the entries of a collection, and frozen prompts."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from sqlalchemy import (
    ClauseElement,
    and_,
    bindparam,
    delete,
    func,
    null,
    or_,
    select,
    union_all,
    update,
)

from ..schema import block_revisions, blocks, entries, prompts
from ..sql import SessionTable, Transaction, among, insert_new, matching, next_number, upsert


class BlockName(NamedTuple):
    scope: str
    owner: str
    """The session's or the user's id, or the group's value; empty for a global block."""
    label: str


class BlockRow(NamedTuple):
    key: int
    scope: str
    owner: str
    label: str
    leased_until: int
    index_failed: bool
    erasures: int


class BlockRevisionRow(NamedTuple):
    number: int
    call: str
    """The id of the write that made the revision, so that a repeated write changes nothing."""
    message_id: str | None
    anchor: int | None
    """The head's leaf when a message wrote this. None if the write holds on every branch."""
    data: bytes
    created_at: int


class EntryRow(NamedTuple):
    number: int
    key: str
    description: bytes
    data: bytes


_FIND = select(blocks).where(*matching(blocks, *BlockName._fields))
_LOCK = _FIND.with_for_update()
_OWNED = select(blocks).where(*matching(blocks, "scope", "owner")).order_by(blocks.c.key)
_ALL = select(blocks).order_by(blocks.c.key)
_CREATE = insert_new(blocks, omit="key")
_SAVE = (
    update(blocks)
    .where(blocks.c.key == bindparam("at"))
    .values(leased_until=bindparam("leased_until"), erasures=bindparam("erasures"))
)
_DELETE = (
    delete(blocks).where(blocks.c.key == bindparam("block")),
    delete(block_revisions).where(*matching(block_revisions, "block")),
    delete(entries).where(*matching(entries, "block")),
)

_r = block_revisions.c
_ADD_REVISION = insert_new(block_revisions)
_NEXT_REVISION = select(next_number(_r.number)).where(*matching(block_revisions, "block"))
_HAS_CALL = select(_r.number).where(*matching(block_revisions, "block", "call"))
_REVISIONS = (
    select(*_r[BlockRevisionRow._fields])
    .where(*matching(block_revisions, "block"), _r.number < bindparam("before"))
    .order_by(_r.number.desc())
    .limit(16)
)
_FOLLOWING = _REVISIONS.where(_r.anchor.is_not(None))
_DELETE_CALL = delete(block_revisions).where(*matching(block_revisions, "block", "call"))
_DELETE_FOLLOWING = delete(block_revisions).where(
    *matching(block_revisions, "block"), _r.anchor.is_not(None)
)
_DELETE_REVISIONS = delete(block_revisions).where(
    *matching(block_revisions, "block"), among(_r.number, "numbers")
)

_of_block = matching(entries, "block")
_entries = select(*entries.c[EntryRow._fields]).where(*_of_block)
_PUT_ENTRY = upsert(entries)
_ENTRY = _entries.where(*matching(entries, "key"))
_NUMBERED = _entries.where(among(entries.c.number, "numbers"))
_ENTRIES = _entries.where(entries.c.number > bindparam("after")).order_by("number").limit(100)
_IN_RANGE = select(entries.c.block, *entries.c[EntryRow._fields]).where(
    among(entries.c.block, "blocks"), entries.c.number.between(bindparam("low"), bindparam("high"))
)
_NEXT_ENTRY = select(next_number(entries.c.number)).where(*_of_block)
_DELETE_ENTRIES = delete(entries).where(*_of_block, among(entries.c.number, "numbers"))
_COUNT = select(func.count()).where(*_of_block)
_DESCRIPTIONS = select(entries.c.key, entries.c.description).where(*_of_block)


def find(tx: Transaction, name: BlockName, *, lock: bool = False) -> BlockRow | None:
    rows = tx.rows(_LOCK if lock else _FIND, **name._asdict())
    return BlockRow(*rows[0]) if rows else None


def lock_or_create(tx: Transaction, name: BlockName) -> BlockRow:
    while (row := find(tx, name, lock=True)) is None:
        tx.execute(_CREATE, **name._asdict(), leased_until=0, index_failed=False, erasures=0)
    return row


def owned_by(tx: Transaction, scope: str, owner: str) -> list[BlockRow]:
    return [BlockRow(*row) for row in tx.rows(_OWNED, scope=scope, owner=owner)]


def every(tx: Transaction) -> list[BlockRow]:
    return [BlockRow(*row) for row in tx.rows(_ALL)]


def save(tx: Transaction, row: BlockRow) -> None:
    tx.execute(_SAVE, at=row.key, leased_until=row.leased_until, erasures=row.erasures)


def remove(tx: Transaction, block: int) -> None:
    for statement in _DELETE:
        tx.execute(statement, block=block)


def next_revision(tx: Transaction, block: int) -> int:
    return int(tx.value(_NEXT_REVISION, block=block))


def add_revisions(tx: Transaction, block: int, rows: Iterable[BlockRevisionRow]) -> None:
    tx.execute_many(_ADD_REVISION, ({"block": block, **row._asdict()} for row in rows))


def has_call(tx: Transaction, block: int, call: str) -> bool:
    return bool(tx.rows(_HAS_CALL, block=block, call=call))


def remove_call(tx: Transaction, block: int, call: str) -> None:
    tx.execute(_DELETE_CALL, block=block, call=call)


def revisions(
    tx: Transaction, block: int, before: int = 2**31 - 1, *, following: bool = False
) -> Iterator[BlockRevisionRow]:
    """The revisions, or those that follow a branch, newest first, fetched as they are needed."""
    while rows := tx.rows(_FOLLOWING if following else _REVISIONS, block=block, before=before):
        yield from (BlockRevisionRow(*row) for row in rows)
        before = rows[-1][0]


def remove_following(tx: Transaction, block: int) -> None:
    """Delete the revisions that follow a branch."""
    tx.execute(_DELETE_FOLLOWING, block=block)


def remove_revisions(tx: Transaction, block: int, numbers: list[int]) -> None:
    tx.execute(_DELETE_REVISIONS, block=block, numbers=numbers)


def remove_entries(tx: Transaction, block: int, numbers: list[int]) -> None:
    tx.execute(_DELETE_ENTRIES, block=block, numbers=numbers)


def entries_by_key(tx: Transaction, block: int, after: str, limit: int | None) -> list[EntryRow]:
    query = _entries.where(entries.c.key > bindparam("after")).order_by(entries.c.key).limit(limit)
    return [EntryRow(*row) for row in tx.rows(query, block=block, after=after)]


def entry(tx: Transaction, block: int, key: str) -> EntryRow | None:
    rows = tx.rows(_ENTRY, block=block, key=key)
    return EntryRow(*rows[0]) if rows else None


def numbered_entries(tx: Transaction, block: int, numbers: list[int]) -> dict[int, EntryRow]:
    return {row[0]: EntryRow(*row) for row in tx.rows(_NUMBERED, block=block, numbers=numbers)}


def entries_in_range(
    tx: Transaction, keys: list[int], low: int, high: int
) -> list[tuple[int, EntryRow]]:
    """The entries from `low` to `high` of several blocks, each after its block's key."""
    return [
        (key, EntryRow(*row)) for key, *row in tx.rows(_IN_RANGE, blocks=keys, low=low, high=high)
    ]


def all_entries(tx: Transaction, block: int) -> Iterator[EntryRow]:
    after = 0
    while rows := tx.rows(_ENTRIES, block=block, after=after):
        yield from (EntryRow(*row) for row in rows)
        after = rows[-1][0]


def next_entry(tx: Transaction, block: int) -> int:
    return int(tx.value(_NEXT_ENTRY, block=block))


def put_entry(tx: Transaction, block: int, row: EntryRow) -> None:
    tx.execute(_PUT_ENTRY, block=block, **row._asdict())


def count_entries(tx: Transaction, block: int) -> int:
    return int(tx.value(_COUNT, block=block))


def most_entries(tx: Transaction, scope: str, label: str, owner: str | None) -> int:
    """The number of entries in the owner's block, or with None in the fullest with this label."""
    count = select(func.count()).where(entries.c.block == blocks.c.key).scalar_subquery()
    query = select(func.max(count)).where(blocks.c.scope == scope, blocks.c.label == label)
    return int(tx.value(query if owner is None else query.where(blocks.c.owner == owner)) or 0)


def descriptions(tx: Transaction, block: int) -> list[tuple[str, bytes]]:
    return list(map(tuple, tx.rows(_DESCRIPTIONS, block=block)))


_GET_PROMPT = select(prompts.c.data).where(*matching(prompts, "session"))
_PUT_PROMPT = upsert(prompts)
_newest = select(func.max(block_revisions.c.number)).where(block_revisions.c.block == blocks.c.key)


@cache
def _with_versions(scopes: tuple[str, ...]) -> ClauseElement:
    in_scope = (
        and_(blocks.c.scope == scope, blocks.c.owner == bindparam(f"owned_by_{number}"))
        for number, scope in enumerate(scopes)
    )
    versions = (blocks.c.scope, blocks.c.label, blocks.c.erasures, _newest.scalar_subquery())
    return union_all(
        select(null(), *versions).where(or_(*in_scope)),
        _GET_PROMPT.add_columns(null(), null(), null(), null()),
    )


class Prompt(SessionTable):
    def get(self) -> bytes | None:
        return next(iter(self.column(_GET_PROMPT)), None)

    def put(self, data: bytes) -> None:
        self.execute(_PUT_PROMPT, data=data)

    def with_versions(
        self, owners: Mapping[str, str]
    ) -> tuple[bytes | None, dict[tuple[str, str], list[int]]]:
        """The prompt, and each block's erasures and newest revision, by scope and label.

        `owners` has the owner in each scope. It is one statement, so that
        watching the blocks costs a request no round trip.
        """
        named = {f"owned_by_{number}": owner for number, owner in enumerate(owners.values())}
        rows = self.rows(_with_versions(tuple(owners)), **named)
        versions = {(row[1], row[2]): [row[3], row[4] or 0] for row in rows if row[1]}
        return next((row[0] for row in rows if not row[1]), None), versions
