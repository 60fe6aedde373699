"""What a caller is told about sessions and their nodes, a page at a time."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import Any, Literal

from langchain_core.messages import BaseMessage
from sqlalchemy import text

from ..errors import InvalidInputError, NotFoundError
from ..storage.codec import Codec
from ..storage.schema import FAILED
from ..storage.sql import Transaction
from ..storage.tables import checkpoints, leases, sessions
from ..storage.tables.metadata import Place, nodes_with_tags, tagged
from ..storage.tables.nodes import NodeRow, Nodes
from ..storage.tables.sessions import Privacy, SessionRow, Whose
from ..times import to_datetime, to_micros
from ..tree.tree import NODE_PREFIX, Tree, node_id
from ..tree.unit_of_work import Trees
from ..validation import check_count, check_id
from . import metadata

_PAGE = 256
_NODE_ID = re.compile(rf"{NODE_PREFIX}(\d{{1,18}}):(\d{{1,9}})")


@dataclass(frozen=True)
class Node:
    """A message in its latest revision, and its place in the tree."""

    id: str
    parent_id: str | None
    message: BaseMessage
    created_at: datetime
    # A node that gains a sibling or a thumbs-up still equals the one that `append` returned.
    sibling_ids: tuple[str, ...] = field(compare=False)
    """The children of its parent, itself included, oldest first."""
    metadata: dict[str, Any] = field(compare=False)
    session_id: str


def nodes_of(tree: Tree, rows: Sequence[NodeRow]) -> list[Node]:
    bodies = tree.bodies.load(row.latest for row in rows)
    noted = tree.metadata.of_nodes(row.seq for row in rows)
    # Siblings share one tuple, so that many branches take linear memory.
    siblings = {
        parent: tuple(tree.node_id(child.seq) for child in children if not child.hidden)
        for parent, children in tree.families({row.parent for row in rows}).items()
    }
    return [
        Node(
            tree.node_id(row.seq),
            tree.node_id(row.parent) if row.parent else None,
            bodies[row.latest].message(),
            to_datetime(row.created_at),
            siblings[row.parent],
            metadata.read(tree.codec, noted.get(row.seq)),
            tree.session.id,
        )
        for row in rows
    ]


def page_of(
    tree: Tree, leaf: str | None, limit: int | None, before: Node | str | None
) -> list[Node]:
    """The newest `limit` nodes of a branch, or those that precede `before`, oldest first."""
    if limit is not None:
        check_count(limit, "limit", 0)
    end = tree.session.leaf if leaf is None else tree.find(leaf).seq
    if before is not None:
        end = tree.find(before.id if isinstance(before, Node) else before, end).parent
    tree.node(end, ahead=0 if limit is None else end - limit)  # One query fetches the page.
    return nodes_of(tree, [*islice(tree.walk(end), limit)][::-1])


def newest_nodes(
    trees: Trees, whose: Whose, having: Mapping[str, Any], limit: int, before: object
) -> list[Node]:
    check_count(limit, "limit", 0)
    codec, wanted = trees.codec, metadata.checked(having)
    tags = [tag for tag, is_set in metadata.wanted_tags(wanted, codec.opaque).items() if is_set]
    if not tags:
        raise InvalidInputError('Name at least one key with its value, as in {"rating": "down"}.')

    def work(tx: Transaction) -> list[Node]:
        found, bound, size = list[Place](), _place(tx, before), max(limit, _PAGE)
        while len(found) < limit and (page := nodes_with_tags(tx, whose, tags, bound, size)):
            found += [at for at, data in page if metadata.holds(metadata.read(codec, data), wanted)]
            if len(page) < size:
                break
            bound, size = page[-1][0], 2 * size
        seqs, described = defaultdict(list), dict[str, Node]()
        for _, key, seq in found[:limit]:
            seqs[key].append(seq)
        for row in sessions.by_keys(tx, list(seqs)):
            tree = trees.tree(tx, row)
            described |= {node.id: node for node in nodes_of(tree, tree.nodes.get(seqs[row.key]))}
        return [described[node_id(key, seq)] for _, key, seq in found[:limit]]

    return trees.database.read(work, snapshot=True)


def _place(tx: Transaction, before: object) -> Place | None:
    if before is None or isinstance(before, datetime):
        return None if before is None else (to_micros(before), 0, 0)
    name = before.id if isinstance(before, Node) else before
    if not (isinstance(name, str) and (named := _NODE_ID.fullmatch(name))):
        raise InvalidInputError(f"before is a Node, its id or a datetime, not {before!r:.80}.")
    key, seq = map(int, named.groups())
    if isinstance(before, Node):  # Its session may have gone since it was listed.
        return to_micros(before.created_at), key, seq
    if not (rows := Nodes(tx, key).get([seq])):
        raise NotFoundError(f"There is no node {name!r}.")
    return rows[0].created_at, key, seq


Status = Literal["idle", "running", "paused", "failed"]

STATUS_IS: dict[Status, tuple[Any, ...]] = {
    "running": (leases.IS_RUNNING,),
    "failed": (~leases.IS_RUNNING, FAILED),
    "paused": (~leases.IS_RUNNING, text("NOT failed"), checkpoints.IS_PAUSED),
    "idle": (~leases.IS_RUNNING, text("NOT failed"), ~checkpoints.IS_PAUSED),
}


@dataclass(frozen=True)
class SessionInfo:
    id: str
    user_id: str | None
    title: str | None
    created_at: datetime
    updated_at: datetime
    message_count: int
    """The number of messages on the current branch."""
    metadata: dict[str, Any] = field(hash=False)
    status: Status
    """The first that holds: a run has the lease, the last run raised, or the graph is paused."""
    groups: dict[str, str] = field(hash=False)
    private: bool
    """Whether `keep_private` holds for the whole session."""


def newest_sessions(
    trees: Trees,
    whose: Whose,
    limit: int,
    before: object,
    having: Mapping[str, Any] | None,
    status: Status | None,
) -> list[SessionInfo]:
    check_count(limit, "limit", 0)
    if status not in (None, *STATUS_IS):
        raise InvalidInputError(f"status is one of {', '.join(STATUS_IS)}, not {status!r:.80}.")
    codec, wanted = trees.codec, {} if having is None else metadata.checked(having)

    def work(tx: Transaction) -> list[SessionInfo]:
        where, bound = tagged(tx, metadata.wanted_tags(wanted, codec.opaque)), _bound(tx, before)
        where += STATUS_IS[status] if status else ()
        if not (codec.opaque and wanted):
            return _infos(tx, codec, sessions.newest(tx, whose, limit, bound, where))
        found: list[SessionRow] = []
        while len(found) < limit and (rows := sessions.newest(tx, whose, _PAGE, bound, where)):
            found += [r for r in rows if metadata.holds(metadata.read(codec, r.metadata), wanted)]
            bound = rows[-1].updated_at, rows[-1].key
        return _infos(tx, codec, found[:limit])

    return trees.database.read(work)


def _bound(tx: Transaction, before: object) -> tuple[int, int] | None:
    if before is None:
        return None
    if isinstance(before, datetime):
        return to_micros(before), 0
    known = before if isinstance(before, SessionInfo) else None
    row = sessions.find(tx, known.id if known else check_id(before, "session id"))
    if known:
        # The session may have changed or gone since it was listed.
        return to_micros(known.updated_at), row.key if row else 0
    if row is None:
        raise NotFoundError(f"There is no session {before!r}.")
    return row.updated_at, row.key


def info_of(tree: Tree) -> SessionInfo:
    return _infos(tree.tx, tree.codec, [tree.session])[0]


def _infos(tx: Transaction, codec: Codec, rows: list[SessionRow]) -> list[SessionInfo]:
    paused = checkpoints.paused(tx, [row.key for row in rows])
    running = leases.running(tx, rows)

    def status(row: SessionRow) -> Status:
        if row.key in running:
            return "running"
        return "failed" if row.failed else "paused" if row.key in paused else "idle"

    return [
        SessionInfo(
            row.id,
            row.user_id,
            codec.load(row.title, f"the title of session {row.id!r}") if row.title else None,
            to_datetime(row.created_at),
            to_datetime(row.updated_at),
            row.message_count,
            metadata.read(codec, row.metadata),
            status(row),
            row.groups,
            row.privacy == Privacy.WHOLE,
        )
        for row in rows
    ]
