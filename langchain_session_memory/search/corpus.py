"""The kinds of corpus: sessions of messages, and blocks of entries.

A new kind needs an `Index` and a subclass of `Corpora`. Indexing, embedding and ranking follow.
"""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

from langchain_core.messages import BaseMessage
from sqlalchemy import Select
from sqlalchemy.exc import DBAPIError

from ..errors import StorageError, UnavailableError
from ..storage.sql import Transaction
from ..storage.tables import blocks, nodes, sessions
from ..storage.tables.blocks import EntryRow
from ..storage.tables.nodes import NodeRow
from ..storage.tables.sessions import SessionRow
from ..times import to_datetime
from ..tree.bodies import Body
from ..tree.marks import private_among
from ..tree.tree import Path, Tree
from ..tree.unit_of_work import Trees
from .index import ENTRIES, MESSAGES, SIZE, Index, Text
from .ranking import Found, Rank
from .terms import entry_text, searchable_text

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Hit:
    """A message that a search found."""

    session_id: str
    node_id: str
    message: BaseMessage
    snippet: str
    score: float
    """Higher is better. Comparable only within one search."""
    on_branch: bool
    """Whether the message is on its session's current branch."""
    created_at: datetime
    """When the message was first saved, in UTC."""


class Asker(NamedTuple):
    """The run for which a model searches. It sees only current branches."""

    session: int
    leaf: int
    """The run's branch, which its session's head may lag behind."""
    turn: Set[int]
    """The nodes of the turn that is asking, which would otherwise be the best matches."""
    sees_private: bool = True
    """Whether it may find its own session's private turns, but for forgotten ones."""


class Rows(NamedTuple):
    """A corpus's row, and by number the rows of its items in one segment."""

    corpus: Any
    items: dict[int, Any]
    errors: list[Exception]
    """One for each item whose text could not be read."""

    def numbered(self, numbers: Iterable[int]) -> list[Any]:
        return [self.items[number] for number in numbers if number in self.items]


class Corpora(ABC, Generic[T]):
    """The corpora of one kind in a database. A search of them gives values of type `T`."""

    index: Index
    in_range: Callable[[Transaction, list[int], int, int], Iterable[tuple[int, Any]]]
    """Reads the items of some corpora between two numbers. A row starts with its number."""

    def __init__(self, trees: Trees) -> None:
        self.trees = trees

    @abstractmethod
    def texts(self, tx: Transaction, rows: Rows, numbers: Iterable[int]) -> Iterable[Text]:
        """Read the text of those of the items that a search may find."""

    @abstractmethod
    def read(self, ranks: list[Rank]) -> Iterable[Found[T]]:
        """Read those of the ranked items that still exist."""

    def rows(
        self, tx: Transaction, keys: list[int], first: int, lock: Select[Any] | None = None
    ) -> dict[int, Rows]:
        """Read the segment that starts at `first` of each of these corpora that still exists."""
        query = self.index.read_rows if lock is None else lock
        found = {row[0]: Rows(row, {}, []) for row in tx.rows(query, keys=keys)}
        for key, row in self.in_range(tx, list(found), first, first + SIZE - 1):
            found[key].items[row[0]] = row
        return found

    def unchanged(self, before: Rows, now: Rows | None, numbers: Iterable[int]) -> bool:
        """Whether what was made of these items may be stored: none was changed or erased since."""
        return now is not None and all(before.items.get(n) == now.items.get(n) for n in numbers)


class Sessions(Corpora[Hit]):
    index = MESSAGES
    in_range = staticmethod(nodes.nodes_in_range)

    def texts(self, tx: Transaction, rows: Rows, numbers: Iterable[int]) -> Iterable[Text]:
        def text(row: NodeRow, body: Body) -> Text:
            return Text(row.seq, searchable_text(body), row.parent, row.created_at)

        visible = [row for row in rows.numbered(numbers) if not row.hidden]
        return _each(self.trees.tree(tx, SessionRow(*rows.corpus)), visible, text, rows.errors)

    def read(self, ranks: list[Rank], asker: Asker | None = None) -> list[Found[Hit]]:
        """Read the ranked messages as hits, which have no snippet and no score yet."""
        by_session: dict[int, dict[int, Rank]] = defaultdict(dict)
        for rank in ranks:
            by_session[rank.corpus][rank.item] = rank

        def work(tx: Transaction) -> list[Found[Hit]]:
            trees = (self.trees.tree(tx, row) for row in sessions.by_keys(tx, list(by_session)))
            return [hit for tree in trees for hit in _hits(tree, by_session[tree.key], asker)]

        return self.trees.database.read(work, snapshot=True)

    def unchanged(self, before: Rows, now: Rows | None, numbers: Iterable[int]) -> bool:
        # Erasure leaves a node's row as it was, and changes the session's epoch.
        epochs = {SessionRow(*rows.corpus).epoch for rows in (before, now) if rows}
        return len(epochs) == 1 and super().unchanged(before, now, numbers)


class Blocks(Corpora[EntryRow]):
    index = ENTRIES
    in_range = staticmethod(blocks.entries_in_range)

    def texts(self, tx: Transaction, rows: Rows, numbers: Iterable[int]) -> Iterable[Text]:
        return (Text(e.number, entry_text(self.trees.codec, e)) for e in rows.numbered(numbers))

    def read(self, ranks: list[Rank]) -> Iterator[Found[EntryRow]]:
        """A search covers one block, so the ranks are all of the same."""
        block, numbers = ranks[0].corpus, [rank.item for rank in ranks]
        entries = self.trees.database.read(lambda tx: blocks.numbered_entries(tx, block, numbers))
        for rank in ranks:
            if entry := entries.get(rank.item):
                yield Found(rank, entry_text(self.trees.codec, entry), entry)


def _hits(tree: Tree, ranks: dict[int, Rank], asker: Asker | None) -> list[Found[Hit]]:
    session = tree.session
    leaf = asker.leaf if asker and asker.session == tree.key else session.leaf
    # A head as deep as its number has every earlier node on its path, which saves a query.
    path = Path([(1, leaf)]) if leaf == session.leaf == session.message_count else tree.path(leaf)

    def read(row: NodeRow, body: Body) -> Found[Hit]:
        node_id, when = tree.node_id(row.seq), to_datetime(row.created_at)
        hit = Hit(session.id, node_id, body.message(), "", 0, path.holds(row.seq), when)
        return Found(ranks[row.seq], searchable_text(body), hit)

    wanted = [seq for seq in ranks if not asker or path.holds(seq)]
    if asker:
        is_own = asker.session == tree.key and asker.sees_private
        wanted = sorted(set(wanted) - private_among(tree, wanted, to_itself=is_own))
    rows = list(tree.nodes.get(wanted)) if wanted else []
    # A message that was erased since the ranking has no text.
    return [found for found in _each(tree, rows, read, []) if found.text]


def _each(
    tree: Tree, rows: list[NodeRow], read: Callable[[NodeRow, Body], T], errors: list[Exception]
) -> list[T]:
    """Apply `read` to each node's message. One that cannot be read only adds to `errors`.

    The transaction needs a snapshot, or a message that is being deleted would count as unreadable.
    """
    try:
        return [read(row, body) for row, body in tree.with_bodies(rows)]
    except (DBAPIError, UnavailableError):
        raise
    except Exception as error:
        if len(rows) > 1:
            return [found for row in rows for found in _each(tree, [row], read, errors)]
        node = tree.node_id(rows[0].seq)
        problem = f"Search cannot read {node} of session {tree.session.id!r}: {error!r:.300}"
        logger.warning(problem)
        errors.append(StorageError(problem))
        return []
