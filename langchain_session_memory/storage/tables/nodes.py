"""SQL for the nodes of the tree, their revisions, and the summaries of their ranges."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Integer, bindparam, cast, delete, func, select, update

from ...validation import storable
from ..schema import nodes, revisions, summaries
from ..sql import SessionTable, Transaction, among, each, insert_new, matching

_BACKDATE = (
    update(nodes)
    .where(nodes.c.session == bindparam("of"), nodes.c.seq > bindparam("after"))
    .values(created_at=bindparam("time"))
)


def hash_of(message_id: str | None) -> int | None:
    """What a node is looked up by. The id itself is in its body's row, and takes six times more."""
    if not message_id:
        return None
    digest = hashlib.blake2b(storable(message_id).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


class NodeRow(NamedTuple):
    seq: int
    parent: int
    run: int
    """The first node of this node's stretch. Within a stretch, each node's parent is seq - 1."""
    depth: int
    body: str
    latest: str
    id_hash: int | None
    hidden: bool
    """Whether it is outside the conversation: only a subgraph or a summariser has seen it."""
    created_at: int

    def child(self, seq: int, body: str, message_id: str | None, created_at: int) -> "NodeRow":
        run = self.run if 0 < self.seq == seq - 1 else seq
        name = hash_of(message_id)
        return NodeRow(seq, self.seq, run, self.depth + 1, body, body, name, False, created_at)


class RevisionRow(NamedTuple):
    seq: int
    number: int
    body: str


ROOT = NodeRow(0, 0, 0, 0, "", "", None, False, 0)
"""The parent of a session's first messages. It has no row."""


def _fields(table: Any) -> dict[str, Any]:
    """A node's columns. `latest` is stored only once it differs from `body`."""
    latest = func.coalesce(table.c.latest, table.c.body).label("latest")
    return {name: table.c[name] for name in NodeRow._fields} | {"latest": latest}


_all = select(*_fields(nodes).values()).where(*matching(nodes, "session"))
_INSERT = insert_new(nodes)
_GET = each(_all, nodes.c.seq, "seqs")
_BETWEEN = _all.where(nodes.c.seq.between(bindparam("low"), bindparam("high"))).order_by("seq")
_IN_RANGE = select(nodes.c.session, *_fields(nodes).values()).where(
    among(nodes.c.session, "sessions"), nodes.c.seq.between(bindparam("low"), bindparam("high"))
)
# The next two queries ask only for what their index holds,
# or SQLite would rather read the whole session.
_seqs = select(nodes.c.seq).where(*matching(nodes, "session"))
_BY_MESSAGE = each(_seqs, nodes.c.id_hash, "ids")
_BRANCHES = each(_seqs.where(nodes.c.run == nodes.c.seq), nodes.c.parent, "parents")
_UPDATE = (
    update(nodes)
    .where(nodes.c.session == bindparam("of"), nodes.c.seq == bindparam("at"))
    .values({name: bindparam(name) for name in ("latest", "id_hash", "hidden")})
)
_ADD_REVISION = insert_new(revisions)
_REVISIONS = each(
    select(*revisions.c[RevisionRow._fields]).where(*matching(revisions, "session")),
    revisions.c.seq,
    "seqs",
)


def _column_of(name: str, seq: ColumnElement[int]) -> ColumnElement[int]:
    """A node's column, as a subquery and not a join, which a planner could turn into a scan."""
    node = nodes.alias()
    query = select(_fields(node)[name]).where(
        node.c.session == bindparam("session"), node.c.seq == seq
    )
    return query.correlate_except(node).scalar_subquery()


_ends = select(cast(bindparam("leaf"), Integer).label("seq")).cte("ends", recursive=True)
_ends = _ends.union_all(
    select(_column_of("parent", _column_of("run", _ends.c.seq))).where(
        _ends.c.seq >= bindparam("floor")
    )
)
_STRETCHES = select(_column_of("run", _ends.c.seq), _ends.c.seq).where(
    _ends.c.seq >= bindparam("floor")
)


def pack_row(session: int, row: NodeRow) -> dict[str, Any]:
    return {
        **row._asdict(),
        "session": session,
        "latest": None if row.latest == row.body else row.latest,
    }


def nodes_in_range(
    tx: Transaction, keys: list[int], low: int, high: int
) -> list[tuple[int, NodeRow]]:
    """The nodes from `low` to `high` of several sessions, each after its session's key."""
    return [
        (key, NodeRow(*row)) for key, *row in tx.rows(_IN_RANGE, sessions=keys, low=low, high=high)
    ]


class Nodes(SessionTable):
    def add(self, rows: Iterable[NodeRow]) -> None:
        self.tx.execute_many(_INSERT, (pack_row(self.session, row) for row in rows))

    def save(self, rows: Iterable[NodeRow]) -> None:
        """Write what can change: the latest revision, and whether the node is hidden."""
        self.tx.execute_many(
            _UPDATE,
            ({"of": self.session, "at": row.seq, **pack_row(self.session, row)} for row in rows),
        )

    def get(self, seqs: Iterable[int]) -> list[NodeRow]:
        wanted = list(seqs)
        return [NodeRow(*row) for row in self.rows(_GET, seqs=wanted)] if wanted else []

    def between(self, low: int, high: int) -> list[NodeRow]:
        return [NodeRow(*row) for row in self.rows(_BETWEEN, low=low, high=high)]

    def by_id_hash(self, ids: Iterable[int | None]) -> list[NodeRow]:
        """The visible nodes that have one of these hashes of an id, oldest first."""
        rows = self.get(self.column(_BY_MESSAGE, ids=list(ids)))
        return sorted(row for row in rows if not row.hidden)

    def branching_from(self, parents: Iterable[int]) -> list[int]:
        """The children of these nodes that start a stretch."""
        return self.column(_BRANCHES, parents=list(parents))

    def stretches(self, leaf: int, floor: int) -> list[tuple[int, int]]:
        """The path to `leaf` as ascending (first, last) stretches, at least from `floor` on."""
        rows = self.rows(_STRETCHES, leaf=leaf, floor=floor)
        return sorted((first, last) for first, last in rows if first)

    def add_revisions(self, rows: Iterable[RevisionRow]) -> None:
        self.tx.execute_many(
            _ADD_REVISION, ({"session": self.session, **row._asdict()} for row in rows)
        )

    def revisions_of(self, seqs: Iterable[int]) -> list[RevisionRow]:
        wanted = list(seqs)
        rows = self.rows(_REVISIONS, seqs=wanted) if wanted else []
        return sorted(RevisionRow(*row) for row in rows)

    def backdate(self, after: int, time: int) -> None:
        self.tx.execute(_BACKDATE, of=self.session, after=after, time=time)


class SummaryRow(NamedTuple):
    last: int
    first: int
    width: int
    """How many messages the range holds."""
    body: str
    created_at: int


_ADD_SUMMARY = insert_new(summaries)
_REMOVE_SUMMARY = delete(summaries).where(*matching(summaries, "session", "last", "first"))
_ENDING = (
    select(*summaries.c[SummaryRow._fields])
    .where(*matching(summaries, "session"))
    .where(summaries.c.last.between(bindparam("low"), bindparam("high")))
    .order_by(summaries.c.last, summaries.c.first)
)


class Summaries(SessionTable):
    def add(self, row: SummaryRow) -> None:
        self.execute(_ADD_SUMMARY, **row._asdict())

    def ending_between(self, low: int, high: int) -> list[SummaryRow]:
        return [SummaryRow(*row) for row in self.rows(_ENDING, low=low, high=high)]

    def remove(self, row: SummaryRow) -> None:
        self.execute(_REMOVE_SUMMARY, last=row.last, first=row.first)
