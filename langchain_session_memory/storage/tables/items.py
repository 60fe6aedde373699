"""SQL for the items of the store."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Select, bindparam, delete, or_, select, update

from ...owners import USER, KeyAndValue, Owner, groups_in, owner_of, packed, unpacked
from ..schema import items
from ..sql import Transaction, among, each, matching, merge

Namespace = tuple[str, ...]
Listed = tuple[int, int, str]
"""An item's id, version and namespace."""
ALL = 2**62


class ItemRow(NamedTuple):
    id: int
    namespace: str
    key: str
    user_id: str
    group_values: str
    version: int
    """A random number that is new at each put, under which caches keep what they make of it."""
    created_at: int
    updated_at: int
    ttl: int | None
    expires_at: int | None
    data: bytes

    @property
    def owner(self) -> Owner:
        return owner_of(self.user_id, unpacked(self.group_values))

    def is_live(self, now: int) -> bool:
        return self.expires_at is None or self.expires_at > now


def name_of(namespace: Sequence[str]) -> str:
    """A namespace as it is stored. The names of those below it start with this text."""
    return ".".join(["", *namespace, ""])


def labels_of(name: str) -> Namespace:
    return tuple(name.split(".")[1:-1])


def owner_columns(owner: Owner) -> dict[str, str]:
    return {"user_id": owner.get(USER, ""), "group_values": packed(groups_in(owner))}


class Reach(NamedTuple):
    """The live items at or below a namespace. With an `owner`, those that nobody else owns."""

    prefix: str
    owner: Owner
    now: int
    but: list[int]
    """The ids of items to leave out."""

    def rows(self, tx: Transaction, query: Select[Any], **params: Any) -> Sequence[Any]:
        if self.owner:
            groups = groups_in(self.owner).items()
            subsets = (some for n in range(len(groups) + 1) for some in combinations(groups, n))
            params["users"] = ["", self.owner.get(USER, "")]
            params["groups"] = [packed(dict(some)) for some in subsets]
        query = _within(query, bool(self.owner), bool(self.but))
        return tx.rows(query, **_range(self.prefix), now=self.now, but=self.but, **params)


_c = items.c
_rows = select(*_c[ItemRow._fields])
_live = or_(_c.expires_at.is_(None), _c.expires_at > bindparam("now"))
_below = (_c.namespace >= bindparam("low"), _c.namespace < bindparam("high"))
_named = (_c.namespace == bindparam("in_namespace"), _c.key == bindparam("at_key"))
_unchanged = (*_named, _c.version == bindparam("of_version"))
_GET = _rows.where(*_named, _live)
_BY_IDS = each(_rows, _c.id, "ids")
_VECTORS = each(select(_c.version, _c.vectors), _c.id, "ids")
_LIST = (
    select(_c.id, _c.version, _c.namespace)
    .order_by(_c.updated_at.desc(), _c.id.desc())
    .limit(bindparam("most", type_=BigInteger))
)
_NAMESPACES = select(_c.namespace).distinct()
_OWNER = ("user_id", "group_values")
_OWNERS = select(*_c["namespace", *_OWNER]).where(*_below).distinct()
_CLAIM = (
    update(items)
    .where(*(_c[name] == bindparam(f"old_{name}") for name in ("namespace", *_OWNER)))
    .values(user_id=bindparam("user_id"), group_values=bindparam("group_values"))
)
_REMOVE = delete(items).where(*_named)
_REFRESH = update(items).where(*_unchanged).values(expires_at=_c.ttl + bindparam("now"))
_PUT_VECTORS = update(items).where(*_unchanged).values(vectors=bindparam("vectors"))
_expired = _c.expires_at <= bindparam("now")
_EXPIRED = select(_c.id).where(_expired).limit(1000).with_for_update(skip_locked=True)
_REMOVE_IF_EXPIRED = _REMOVE.where(_expired)
_REMOVE_IDS = delete(items).where(among(_c.id, "ids"))
_EXPIRING = select(_c.expires_at).where(_c.expires_at.is_not(None)).order_by(_c.expires_at).limit(1)
_OF_USER = select(_c.id).where(*matching(items, "user_id"))
_IN_GROUPS = select(_c.id).where(among(_c.group_values, "groups"))
_GROUPS = select(_c.group_values).where(_c.group_values > "").distinct()
_EVERY = select(_c.id)


def _replacing(changes: dict[str, str], only_if: str = "TRUE") -> Any:
    """An insert that replaces the item with the same key. `excluded` is the new row."""
    new = {name: f"excluded.{name}" for name in ItemRow._fields[3:]} | changes
    new["vectors"] = "CASE WHEN sm_items.data = excluded.data THEN sm_items.vectors END"
    assignments = ", ".join(f"{name} = {value}" for name, value in new.items())
    return merge(
        items, f'(namespace, "key") DO UPDATE SET {assignments} WHERE {only_if}', omit="id"
    )


_NAMES_NOBODY = "excluded.user_id || excluded.group_values = ''"
# A store that knows no owner for the namespace must not take away the one that an item has.
_PUT = _replacing(
    {
        **{name: f"coalesce(nullif(excluded.{name}, ''), sm_items.{name})" for name in _OWNER},
        "created_at": "CASE WHEN sm_items.expires_at <= excluded.updated_at "
        "THEN excluded.created_at ELSE sm_items.created_at END",
    }
)
# One that is just as new is the same item imported again, perhaps to correct its owner.
_PUT_IF_NEWER = _replacing(
    {n: f"CASE WHEN {_NAMES_NOBODY} THEN sm_items.{n} ELSE excluded.{n} END" for n in _OWNER},
    "sm_items.updated_at = excluded.updated_at OR sm_items.updated_at < excluded.updated_at AND "
    f"({_NAMES_NOBODY} OR sm_items.user_id IN ('', excluded.user_id) "
    "AND sm_items.group_values IN ('', excluded.group_values))",
)


@cache
def _within(query: Select[Any], by_owner: bool, leaves_out: bool) -> Select[Any]:
    query = query.where(*_below, _live)
    if by_owner:
        query = query.where(among(_c.user_id, "users"), among(_c.group_values, "groups"))
    return query.where(~among(_c.id, "but")) if leaves_out else query


def _range(prefix: str) -> dict[str, str]:
    return {"low": prefix, "high": f"{prefix[:-1]}/"}  # A slash is the character after a dot.


def _same(row: ItemRow) -> dict[str, Any]:
    return {"in_namespace": row.namespace, "at_key": row.key, "of_version": row.version}


def get(tx: Transaction, namespace: str, key: str, now: int) -> ItemRow | None:
    rows = tx.rows(_GET, in_namespace=namespace, at_key=key, now=now)
    return ItemRow(*rows[0]) if rows else None


def by_ids(tx: Transaction, ids: list[int]) -> dict[int, ItemRow]:
    return {row[0]: ItemRow(*row) for row in tx.rows(_BY_IDS, ids=ids)}


def newest(tx: Transaction, reach: Reach, most: int = ALL) -> Sequence[Listed]:
    return reach.rows(tx, _LIST, most=most)


def namespaces(tx: Transaction, reach: Reach) -> list[str]:
    return [name for (name,) in reach.rows(tx, _NAMESPACES)]


def put(tx: Transaction, row: ItemRow) -> None:
    tx.execute(_PUT, **row._asdict(), vectors=None)


def put_if_newer(tx: Transaction, rows: Sequence[ItemRow], now: int) -> None:
    """Add items from elsewhere, with their times. One that is newer here, or another's, stays."""
    tx.execute_many(_REMOVE_IF_EXPIRED, ({**_same(row), "now": now} for row in rows))
    tx.execute_many(_PUT_IF_NEWER, ({**row._asdict(), "vectors": None} for row in rows))


def remove(tx: Transaction, namespace: str, key: str) -> None:
    tx.execute(_REMOVE, in_namespace=namespace, at_key=key)


def refresh(tx: Transaction, row: ItemRow, now: int) -> None:
    """Start the item's time to live again, unless it was replaced since it was read."""
    tx.execute(_REFRESH, **_same(row), now=now)


def vectors(tx: Transaction, ids: list[int]) -> dict[int, bytes]:
    """By version, the stored vectors of those of the items that have any."""
    return {version: data for version, data in tx.rows(_VECTORS, ids=ids) if data}


def put_vectors(tx: Transaction, row: ItemRow, data: bytes) -> None:
    tx.execute(_PUT_VECTORS, **_same(row), vectors=data)


def next_expiry(tx: Transaction) -> int | None:
    first: int | None = tx.value(_EXPIRING)
    return first


def remove_expired(tx: Transaction, now: int) -> int:
    """Delete some of the items that have expired, and count them."""
    if ids := tx.column(_EXPIRED, now=now):
        tx.execute(_REMOVE_IDS, ids=ids)
    return len(ids)


def owners(tx: Transaction, prefix: str) -> list[tuple[str, Owner]]:
    """Each namespace at or below a prefix, with each owner that its items have."""
    rows = tx.rows(_OWNERS, **_range(prefix))
    return [(name, owner_of(user_id, unpacked(groups))) for name, user_id, groups in rows]


def claim(namespace: str, old: Owner, new: Owner, tx: Transaction) -> None:
    before = {f"old_{name}": value for name, value in owner_columns(old).items()}
    tx.execute(_CLAIM, old_namespace=namespace, **before, **owner_columns(new))


def ids(tx: Transaction, owner: KeyAndValue | None = None) -> list[int]:
    """The items of one user or group, or with None all."""
    if owner is None:
        return sorted(tx.column(_EVERY))
    key, value = owner
    if key == USER:
        return sorted(tx.column(_OF_USER, user_id=value))
    groups = [text for text in tx.column(_GROUPS) if unpacked(text).get(key) == value]
    return sorted(tx.column(_IN_GROUPS, groups=groups)) if groups else []


def remove_owned(tx: Transaction, key: str, value: str) -> None:
    if owned := ids(tx, (key, value)):
        tx.execute(_REMOVE_IDS, ids=owned)
