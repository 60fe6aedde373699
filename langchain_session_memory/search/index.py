"""An index as it is stored: its segments, its vectors, and the claims on texts with no vector.

A corpus is a set of numbered items: a session of nodes, or a block of entries. SQL calls it a
shelf. A segment indexes 128 of them, and can be built again from those alone, so removing one
item's terms never touches another segment.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Column, ColumnElement, Table, bindparam, delete, func, select, update
from sqlalchemy.exc import DBAPIError
from zstandard import ZstdError

from ..errors import SearchUnavailableError
from ..storage import schema
from ..storage.codec import compress, decompress
from ..storage.migrations import quoted_prefix, repair
from ..storage.sql import Transaction, among, matching, upsert
from ..storage.tables.sessions import Whose, owned_by
from .terms import index_terms

SIZE = 128
"""An item's offset in its segment is a byte below 128, and every byte of a term is above that."""

ITEM = np.dtype([("to_parent", "<i4"), ("created_at", "<i8"), ("terms", "<i4"), ("chars", "<i4")])
"""What ranking needs to know of an item. It is all zeros for a hidden or missing one.

`to_parent` says how many numbers back the item's parent is, or 0 if it has none.
"""

_OFFSETS = re.compile(rb"[\x00-\x7f]*")
_TERM_AND_OFFSETS = re.compile(rb"([\x80-\xff]+)([\x00-\x7f]+)")

Scope = list[int] | Whose
"""The keys of some corpora, or whose sessions they are."""


class Text(NamedTuple):
    """What is indexed of one item."""

    item: int
    text: str
    parent: int = 0
    created_at: int = 0


class Segment(NamedTuple):
    corpus: int
    first: int
    version: int = 0
    """A random number that is new at each change, so that no cache serves an earlier form."""
    items: bytes = b""
    """An `ITEM` for each number from `first` to `last`."""
    terms: bytes = b""
    """Each term, followed by the offset of an item for each time that the term occurs in it."""
    error: Exception | None = None
    """Why an item could not be read. Such a segment is not kept: another serde may read it."""

    @property
    def last(self) -> int:
        return self.first + len(self.items) // ITEM.itemsize - 1

    def with_text(self) -> list[int]:
        """Return the numbers of the items that have any text."""
        offsets = np.flatnonzero(np.frombuffer(self.items, ITEM)["chars"])
        return [self.first + offset for offset in offsets.tolist()]

    def offsets(self, wanted: Iterable[bytes]) -> list[bytes]:
        """Return for each term the offset of an item for each time that it occurs there."""
        packed, result = self.terms, []
        for term in wanted:
            start = packed.find(term)
            found = start >= 0 and _OFFSETS.match(packed, start + len(term))
            result.append(found[0] if found else b"")
        return result

    def extended(self, texts: Iterable[Text], last: int) -> "Segment":
        """Return the segment as it is once it reaches `last`. `texts` are the items it gains."""
        padded = self.items.ljust((last - self.first + 1) * ITEM.itemsize, b"\x00")
        items = np.frombuffer(padded, ITEM).copy()
        postings = {term: bytearray(found) for term, found in _TERM_AND_OFFSETS.findall(self.terms)}
        for number, said, parent, created_at in texts:
            offset, (found, stop_words) = number - self.first, index_terms(said)
            items[offset] = (parent and number - parent, created_at, len(found), len(said))
            for term in (*found, *stop_words):
                postings.setdefault(term, bytearray()).append(offset)
        # Sorted, so that the order of the terms does not give away the order of the words.
        packed = b"".join([term + postings[term] for term in sorted(postings)])
        return Segment(self.corpus, self.first, secrets.randbits(62), items.tobytes(), packed)


class Due(NamedTuple):
    """A segment that a corpus needs, by the numbers that it must cover."""

    corpus: int
    first: int
    last: int
    version: int | None
    """The version of the stored segment, if there is one."""
    is_behind: bool


class Claim(NamedTuple):
    """Keeps every process from sending a text to the embedding model, until a time."""

    failures: int
    """How often the model has failed on the text."""
    until: int


class Index:
    """The tables that index one kind of corpus."""

    def __init__(
        self, mark: Column[Any], last_item: Any, segments: Table, vectors: Table, claims: Table
    ) -> None:
        """`mark` is the column of the corpora's table that says that one's index is out of date.

        `last_item` is SQL on a row of that table.
        """
        corpora = mark.table
        self._corpora, self._tables = corpora, (segments, vectors, claims)
        self._mark = mark.name
        s, v, c = segments.c, vectors.c, claims.c
        chosen, of_corpora = among(corpora.c.key, "keys"), among(s.shelf, "keys")
        self._all_ends = select(corpora.c.key, func.coalesce(last_item, 0), mark)
        self._ends = self._all_ends.where(chosen)
        self.read_rows = select(corpora).where(chosen)
        self.lock_rows = self.read_rows.with_for_update()
        self.lock_free_rows = self.read_rows.with_for_update(skip_locked=True)
        # Naming `terms` makes this fail on a table that has lost that column.
        sound = of_corpora, s.terms.is_not(None)
        self._reached = select(s.shelf, s.first, s.last, s.stamp).where(*sound)
        self._get = select(segments).where(of_corpora, among(s.stamp, "versions"))
        self._get_vectors = select(v.item, v.data).where(*_of_segment(vectors))
        self._get_embedded = select(v.item).where(*_of_segment(vectors))
        self._get_claims = select(c.item, c.failures, c.until).where(*_of_segment(claims))
        self._put, self._put_vector, self._put_claim = map(upsert, self._tables)
        self._release = delete(claims).where(*matching(claims, "shelf"), among(c.item, "items"))
        self._clear = [delete(table).where(among(table.c.shelf, "keys")) for table in self._tables]
        self._forgive = delete(claims).where(among(c.shelf, "keys"), c.failures > 0)
        self._unmark = update(corpora).where(chosen).values({mark: False})

    def due(self, tx: Transaction, scope: Scope) -> tuple[list[Due], list[int]]:
        """Return the segments that the scope needs, and its corpora that are marked `unindexed`."""
        if isinstance(scope, list):
            ends = tx.rows(self._ends, keys=scope)
        else:
            ends = tx.rows(self._all_ends.where(*owned_by(scope)))
        with _reading():
            rows = tx.rows(self._reached, keys=[key for key, _, _ in ends])
        stored = {(key, first): (last, version) for key, first, last, version in rows}
        due = []
        for key, end, unindexed in ends:
            for first in range(0, end + 1 if end else 0, SIZE):
                last = min(end, first + SIZE - 1)
                reached, version = (not unindexed and stored.get((key, first))) or (-1, None)
                due.append(Due(key, first, last, version, reached < last))
        return due, [key for key, _, unindexed in ends if unindexed]

    def get(self, due: Sequence[Due], tx: Transaction) -> dict[tuple[int, int], Segment]:
        """Return by corpus and first number the segments that are still stored in that version."""
        keys = list({segment.corpus for segment in due})
        versions = [segment.version for segment in due if segment.version is not None]
        with _reading():
            rows = tx.rows(self._get, keys=keys, versions=versions) if versions else []
            return {
                (key, first): Segment(key, first, version, decompress(items), terms)
                for key, first, _, version, items, terms in rows
            }

    def put(self, tx: Transaction, segments: Iterable[Segment]) -> None:
        rows = (
            _where(s) | {"stamp": s.version, "items": compress(s.items), "terms": s.terms}
            for s in segments
        )
        tx.execute_many(self._put, rows)

    def vectors(self, segment: Segment, model: int, tx: Transaction) -> dict[int, bytes]:
        """Return the vectors that this embedding model made of the segment's items."""
        with _reading():
            return dict(tx.rows(self._get_vectors, model=model, **_where(segment)))

    def put_vectors(self, tx: Transaction, key: int, model: int, data: dict[int, bytes]) -> None:
        rows = ({"shelf": key, "item": n, "model": model, "data": data[n]} for n in data)
        tx.execute_many(self._put_vector, rows)

    def unembedded(self, segment: Segment, model: int, tx: Transaction) -> dict[int, Claim]:
        """Return the segment's items that have text and no vector, each with its last claim."""
        with _reading():
            # Claims are read first, since one is released in the commit that stores its vector.
            rows = tx.rows(self._get_claims, model=model, **_where(segment))
            embedded = set(tx.column(self._get_embedded, model=model, **_where(segment)))
        claims = {item: Claim(failures, until) for item, failures, until in rows}
        return {n: claims.get(n, Claim(0, 0)) for n in segment.with_text() if n not in embedded}

    def put_claims(self, tx: Transaction, key: int, model: int, claims: dict[int, Claim]) -> None:
        rows = ({"shelf": key, "item": n, "model": model, **claims[n]._asdict()} for n in claims)
        tx.execute_many(self._put_claim, rows)

    def release(self, tx: Transaction, key: int, items: list[int]) -> None:
        tx.execute(self._release, shelf=key, items=items)

    def copy(self, tx: Transaction, source: int, target: int) -> None:
        """Give the copy of a corpus the vectors and the refusals of the items that it took over."""
        prefix, (_, vectors, claims) = quoted_prefix(tx.schema), self._tables
        stale = f"SELECT {self._mark} FROM {prefix}{self._corpora.name} WHERE key = {source:d}"
        copied = f"shelf = {source:d} AND NOT ({stale})"
        if self._corpora is schema.sessions:  # A fork may hold only one branch.
            copied += f" AND item IN (SELECT seq FROM {prefix}sm_nodes WHERE session = {target:d})"
        for table, only in ((vectors, ""), (claims, " AND failures > 0")):
            name, rest = prefix + table.name, ", ".join(f'"{c.name}"' for c in list(table.c)[1:])
            rows = f"SELECT {target:d}, {rest} FROM {name} WHERE {copied}{only}"
            tx.attempt(f"INSERT INTO {name} (shelf, {rest}) {rows}")

    def outdate(self, tx: Transaction, key: int, items: Iterable[int]) -> None:
        """Remove what the index holds of items whose text has changed. This never fails a save.

        If the index cannot be written, the corpus is marked `unindexed`, for `reset` to empty.
        """
        corpora = quoted_prefix(tx.schema) + self._corpora.name
        for removal in self._removals(tx, key, items):
            tx.attempt(removal, f"UPDATE {corpora} SET {self._mark} = TRUE WHERE key = {key:d}")

    def erase(self, tx: Transaction, key: int, items: Iterable[int] | None = None) -> None:
        """Remove every trace of these items, or of the whole corpus, which must be locked."""
        for removal in self._removals(tx, key, items):
            tx.attempt(removal)

    def reset(self, keys: list[int], tx: Transaction) -> None:
        """Empty the index of corpora that are marked `unindexed`, and remove the mark."""
        # The update comes first, since it locks the corpora.
        for statement in (self._unmark, *self._clear):
            tx.execute(statement, keys=keys)

    def start_over(self, key: int, tx: Transaction) -> None:
        """Forget a corpus's segments and refusals. Vectors stay, as making them costs money."""
        tx.rows(self.lock_rows, keys=[key])
        for statement in (self._clear[0], self._forgive):
            tx.execute(statement, keys=[key])

    def repair(self, tx: Transaction) -> None:
        for table in (*self._tables, schema.embedding_models):
            repair(tx, table)

    def _removals(self, tx: Transaction, key: int, items: Iterable[int] | None) -> list[str]:
        segments, *by_item = (
            f"DELETE FROM {quoted_prefix(tx.schema)}{table.name} WHERE shelf = {key:d}"
            for table in self._tables
        )
        if items is None:
            return [segments, *by_item]
        if not (rows := ", ".join(f"({item:d})" for item in items)):
            return []
        given = f"SELECT column1 FROM (VALUES {rows}) AS given"
        return [
            f'{segments} AND EXISTS ({given} WHERE column1 BETWEEN "first" AND "last")',
            *(f"{removal} AND item IN ({given})" for removal in by_item),
        ]


def damaged(cause: object) -> SearchUnavailableError:
    return SearchUnavailableError(
        f"The search index is damaged or out of date ({cause}). Run `session-memory reindex`, "
        "or call memory.reindex(). No message is lost."
    )


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        if error.connection_invalidated:
            raise
        raise damaged(str(error.orig).partition("\n")[0]) from error.orig
    except (ValueError, ZstdError) as error:
        raise damaged(error) from error


def _of_segment(table: Table) -> list[ColumnElement[bool]]:
    within = table.c.item.between(bindparam("first"), bindparam("last"))
    return [*matching(table, "shelf", "model"), within]


def _where(segment: Segment) -> dict[str, Any]:
    return {"shelf": segment.corpus, "first": segment.first, "last": segment.last}


MESSAGES = Index(
    schema.sessions.c.unindexed,
    schema.sessions.c.last_node,
    schema.message_index,
    schema.message_vectors,
    schema.message_claims,
)
ENTRIES = Index(
    schema.blocks.c.index_failed,
    select(func.max(schema.entries.c.number))
    .where(schema.entries.c.block == schema.blocks.c.key)
    .scalar_subquery(),
    schema.entry_index,
    schema.entry_vectors,
    schema.entry_claims,
)
