"""SQL for the metadata of nodes, and for the tags that find sessions by theirs."""

from collections.abc import Iterable

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    and_,
    bindparam,
    delete,
    func,
    literal,
    or_,
    select,
    tuple_,
)

from ..schema import node_metadata, nodes, sessions, tags
from ..sql import SessionTable, Transaction, among, each, insert_new, matching, upsert
from .sessions import Whose, owned_by

_FEW = 5000
"""Up to this many sessions with a tag are fetched by key. With more, a scan soon fills a page."""

Place = tuple[int, int, int]
"""A node's time, its session's key and its number, by which nodes are listed."""

_mine = matching(node_metadata, "session")
_ALL = select(*node_metadata.c["seq", "data"]).where(*_mine)
_GET = each(_ALL, node_metadata.c.seq, "seqs")
_PUT = upsert(node_metadata)
_REMOVE = delete(node_metadata).where(*_mine, among(node_metadata.c.seq, "seqs"))
_TAGS = select(tags.c.tag).where(*matching(tags, "session"))
_TAG = insert_new(tags)
_UNTAG = delete(tags).where(*matching(tags, "session"))
_TAGGED = select(tags.c.session).where(*matching(tags, "tag")).limit(_FEW)


def tagged(tx: Transaction, wanted: dict[int, bool]) -> list[ColumnElement[bool]]:
    """The conditions on a session's row that it has each tag, or for False lacks it."""
    conditions: list[ColumnElement[bool]] = []
    found = []
    for tag, present in wanted.items():
        if present and len(keys := tx.column(_TAGGED, tag=tag)) < _FEW:
            found.append(set(keys))
            continue
        value = bindparam(None, tag, type_=tags.c.tag.type)
        # PostgreSQL expects most rows to pass a `!=`, so even with no statistics it walks from the
        # newest and stops at a full page. For EXISTS or `=` it may read every session first.
        own = select(tags.c.session).where(tags.c.session == sessions.c.key, tags.c.tag == value)
        key_or_zero = func.coalesce(own.scalar_subquery(), 0)
        conditions.append(key_or_zero != (0 if present else sessions.c.key))
    if found:
        conditions.append(among(sessions.c.key, list(set.intersection(*found))))
    return conditions


def _short(tag: int) -> str:
    return f"{tag % 16**6:06x} "


def nodes_with_tags(
    tx: Transaction, whose: Whose, having: Iterable[int], before: Place | None, limit: int
) -> list[tuple[Place, bytes]]:
    """The newest nodes that may have all these tags, each with its encoded metadata."""
    own, order = node_metadata.c, nodes.c["created_at", "session", "seq"]
    query = select(*order, own.data).where(nodes.c.session == own.session, nodes.c.seq == own.seq)
    found = (own.tags.contains(_short(tag)) for tag in having)
    query = query.where(or_(own.tags.is_(None), and_(*found)), ~nodes.c.hidden)
    if whose:
        query = query.where(sessions.c.key == own.session, *owned_by(whose))
    if before:
        query = query.where(tuple_(*order) < tuple_(*(literal(n, BigInteger) for n in before)))
    rows = tx.rows(query.order_by(*(column.desc() for column in order)).limit(limit))
    return [((time, key, seq), data) for time, key, seq, data in rows]


class Metadata(SessionTable):
    def of_nodes(self, seqs: Iterable[int] | None = None) -> dict[int, bytes]:
        """The encoded metadata of those of the nodes, or of all nodes, that have any."""
        rows = self.rows(_ALL if seqs is None else _GET, seqs=list(seqs or ()))
        return dict(map(tuple, rows))

    def put(self, data: dict[int, bytes], node_tags: Iterable[int] | None = None) -> None:
        """A row with no tags is read by every search for nodes."""
        listed = None if node_tags is None else "".join(map(_short, node_tags))
        rows = ({"session": self.session, "seq": n, "data": data[n], "tags": listed} for n in data)
        self.tx.execute_many(_PUT, rows)

    def remove(self, seqs: Iterable[int]) -> None:
        self.execute(_REMOVE, seqs=list(seqs))

    def tags_of(self) -> set[int]:
        return set(self.column(_TAGS))

    def set_tags(self, new: Iterable[int]) -> None:
        self.execute(_UNTAG)
        self.tx.execute_many(_TAG, ({"session": self.session, "tag": tag} for tag in new))
