"""An index as it is stored: its segments, its vectors, and the claims on texts with no vector.

An item is a node or an entry, and its shelf is its session or its block. A segment can be built
again from its items alone, so removing one item's terms never touches another segment.
"""

import re
import secrets
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy import ColumnElement, Table, bindparam, delete, select, update
from sqlalchemy.exc import DBAPIError
from zstandard import ZstdError

from langchain_session_memory.errors import SearchUnavailableError
from langchain_session_memory.search.terms import terms
from langchain_session_memory.storage import schema
from langchain_session_memory.storage.codec import Codec, compress, decompress
from langchain_session_memory.storage.migrations import quoted_prefix, repair
from langchain_session_memory.storage.sql import among, insert_new, matching, upsert
from langchain_session_memory.storage.transaction import Transaction

SIZE = 128
"""An item's offset in its segment is a byte below 128, and every byte of a term is above that."""

ITEM = struct.Struct("<iqii")
_OFFSETS = re.compile(rb"[\x00-\x7f]*")
_TERM_AND_OFFSETS = re.compile(rb"([\x80-\xff]+)([\x00-\x7f]+)")


class Text(NamedTuple):
    """What is indexed of one item."""

    item: int
    text: str
    parent: int = 0
    created_at: int = 0


class Item(NamedTuple):
    """What ranking needs to know of an item. It is all zeros for a hidden or missing one."""

    to_parent: int
    """How many numbers back the item's parent is, or 0 if it has none."""
    created_at: int
    terms: int
    chars: int


class Segment(NamedTuple):
    shelf: int
    first: int
    stamp: int = 0
    """Random, and new at each change, so that a cache never serves an earlier form."""
    items: bytes = b""
    """An `Item` for each number from `first` to `last`, packed as `ITEM`."""
    terms: bytes = b""
    """Each term, followed by the offset of an item for each time that the term occurs in it."""

    @property
    def last(self) -> int:
        """The segment's watermark: the items up to this number are indexed."""
        return self.first + len(self.items) // ITEM.size - 1

    def with_text(self) -> list[int]:
        """Return the numbers of the items that have any text."""
        items = enumerate(ITEM.iter_unpack(self.items), self.first)
        return [number for number, (_, _, _, chars) in items if chars]

    def offsets(self, wanted: Iterable[bytes]) -> list[bytes]:
        """Return for each term the offset of an item for each time that it occurs there."""
        packed, result = self.terms, []
        for term in wanted:
            start = packed.find(term)
            found = start >= 0 and _OFFSETS.match(packed, start + len(term))
            result.append(found[0] if found else b"")
        return result

    def extended(self, texts: Iterable[Text], last: int) -> "Segment":
        """Return the segment with its watermark at `last`. `texts` are the items that it gains."""
        items = bytearray(self.items.ljust((last - self.first + 1) * ITEM.size, b"\x00"))
        postings = {term: bytearray(found) for term, found in _TERM_AND_OFFSETS.findall(self.terms)}
        for number, said, parent, created_at in texts:
            offset, found = number - self.first, terms(said)
            item = Item(parent and number - parent, created_at, len(found), len(said))
            ITEM.pack_into(items, offset * ITEM.size, *item)
            for term in found:
                postings.setdefault(term, bytearray()).append(offset)
        # Sorted, so that the order of the terms does not give away the order of the words.
        packed = b"".join([term + postings[term] for term in sorted(postings)])
        return Segment(self.shelf, self.first, secrets.randbits(62), bytes(items), packed)


def first_of(item: int) -> int:
    """Return the first number of the segment that holds an item."""
    return item - item % SIZE


_MODELS = select(schema.embedding_models).order_by(schema.embedding_models.c.key)
_ADD_MODEL = insert_new(schema.embedding_models)


class Claim(NamedTuple):
    """Keeps every process from sending a text to the embedding model, until a time."""

    failures: int
    """0 while a worker has the text at the model for the first time."""
    until: int


def known_models(tx: Transaction) -> list[tuple[int, str, bytes]]:
    """Return the key, the name and the probe of each embedding model that has been used."""
    return list(tx.rows(_MODELS))


def add_model(tx: Transaction, key: int, name: str, probe: bytes) -> None:
    tx.execute(_ADD_MODEL, key=key, name=name, probe=probe)


def damaged(cause: object) -> SearchUnavailableError:
    return SearchUnavailableError(
        f"The search index is damaged or out of date ({cause}). Run `session-memory reindex`, "
        "or call memory.reindex(). No message is lost."
    )


def require_index(codec: Codec) -> None:
    if codec.opaque:
        raise SearchUnavailableError(
            "Search is off, because the serde encrypts stored text and an index would reveal it."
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


class Index:
    """The tables that index one kind of item, and the table of that kind's shelves."""

    def __init__(self, segments: Table, vectors: Table, claims: Table, shelves: Table) -> None:
        self._segments, self._vectors, self._claims = segments, vectors, claims
        self._shelves = shelves
        s, v, c = segments.c, vectors.c, claims.c
        on_shelves = among(s.shelf, "shelves")
        self._watermarks = select(s.shelf, s.first, s.last, s.stamp).where(
            on_shelves, s.terms.is_not(None)
        )
        self._get = select(*s[Segment._fields]).where(on_shelves, among(s.stamp, "stamps"))
        self._put = upsert(segments)
        self._get_vectors = select(v.item, v.data).where(*_of_segment(vectors))
        self._get_embedded = select(v.item).where(*_of_segment(vectors))
        self._get_claims = select(c.item, c.failures, c.until).where(*_of_segment(claims))
        self._put_vector, self._put_claim = upsert(vectors), upsert(claims)
        self._release = delete(claims).where(c.shelf == bindparam("shelf"), among(c.item, "items"))
        self._clear = delete(segments).where(on_shelves)
        self._forgive = delete(claims).where(among(c.shelf, "shelves"), c.failures > 0)
        self._reset = [
            *(delete(t).where(among(t.c.shelf, "shelves")) for t in (segments, vectors, claims)),
            update(shelves).where(among(shelves.c.key, "shelves")).values(unindexed=False),
        ]

    def watermarks(
        self, tx: Transaction, shelves: list[int]
    ) -> dict[tuple[int, int], tuple[int, int]]:
        """Map the shelf and the first number of each segment to its last number and its stamp."""
        with _reading():
            rows = tx.rows(self._watermarks, shelves=shelves)
        return {(shelf, first): (last, stamp) for shelf, first, last, stamp in rows}

    def get(self, tx: Transaction, shelves: Iterable[int], stamps: list[int]) -> list[Segment]:
        with _reading():
            rows = tx.rows(self._get, shelves=list(set(shelves)), stamps=stamps) if stamps else []
            return [
                Segment(shelf, first, stamp, decompress(items), terms)
                for shelf, first, stamp, items, terms in rows
            ]

    def put(self, tx: Transaction, segments: Iterable[Segment]) -> None:
        rows = ({**s._asdict(), "last": s.last, "items": compress(s.items)} for s in segments)
        tx.execute_many(self._put, rows)

    def vectors(self, tx: Transaction, segment: Segment, model: int) -> dict[int, bytes]:
        """Return the vectors that this embedding model made of the segment's items."""
        where = {"shelf": segment.shelf, "first": segment.first, "last": segment.last}
        with _reading():
            return dict(tx.rows(self._get_vectors, model=model, **where))

    def put_vectors(self, tx: Transaction, shelf: int, model: int, data: dict[int, bytes]) -> None:
        rows = ({"shelf": shelf, "item": n, "model": model, "data": data[n]} for n in data)
        tx.execute_many(self._put_vector, rows)

    def unembedded(self, tx: Transaction, segment: Segment, model: int) -> dict[int, Claim]:
        """Return the segment's items that have text and no vector, each with its last claim."""
        where = {"shelf": segment.shelf, "first": segment.first, "last": segment.last}
        with _reading():
            # In this order, since a claim is released in the commit that stores its vector.
            claims = {
                row[0]: Claim(*row[1:]) for row in tx.rows(self._get_claims, model=model, **where)
            }
            embedded = set(tx.column(self._get_embedded, model=model, **where))
        return {n: claims.get(n, Claim(0, 0)) for n in segment.with_text() if n not in embedded}

    def put_claims(self, tx: Transaction, shelf: int, model: int, claims: dict[int, Claim]) -> None:
        rows = ({"shelf": shelf, "item": n, "model": model, **claims[n]._asdict()} for n in claims)
        tx.execute_many(self._put_claim, rows)

    def release(self, tx: Transaction, shelf: int, items: list[int]) -> None:
        tx.execute(self._release, shelf=shelf, items=items)

    def copy(self, tx: Transaction, source: int, target: int) -> None:
        """Give the copy of a shelf the vectors and the refusals of the items that it took over."""
        prefix, shelves = quoted_prefix(tx.schema), self._shelves
        stale = (
            f"SELECT {shelves.c.unindexed.name} FROM {prefix}{shelves.name} WHERE key = {source:d}"
        )
        copied = f"shelf = {source:d} AND NOT ({stale})"
        if shelves is schema.sessions:  # A fork may hold only one branch.
            copied += f" AND item IN (SELECT seq FROM {prefix}sm_nodes WHERE session = {target:d})"
        for table, only in ((self._vectors, ""), (self._claims, " AND failures > 0")):
            name, rest = prefix + table.name, ", ".join(f'"{c.name}"' for c in list(table.c)[1:])
            rows = f"SELECT {target:d}, {rest} FROM {name} WHERE {copied}{only}"
            tx.attempt(f"INSERT INTO {name} (shelf, {rest}) {rows}")

    def outdate(self, tx: Transaction, shelf: int, items: Iterable[int]) -> None:
        """Remove what the index holds of items whose text has changed. This never fails a save.

        If the index cannot be written, the shelf is marked `unindexed`, for `reset` to start over.
        """
        shelves = quoted_prefix(tx.schema) + self._shelves.name
        mark = f"UPDATE {shelves} SET {self._shelves.c.unindexed.name} = TRUE WHERE key = {shelf:d}"
        for statement in self._removals(tx, shelf, items):
            tx.attempt(statement, otherwise=mark)

    def erase(self, tx: Transaction, shelf: int, items: Iterable[int] | None = None) -> None:
        """Remove every trace of these items, or of the whole shelf. The shelf must be locked."""
        for statement in self._removals(tx, shelf, items):
            tx.attempt(statement)

    def reset(self, tx: Transaction, shelves: list[int]) -> None:
        """Empty the index of shelves that are marked `unindexed`, and remove the mark."""
        for statement in reversed(self._reset):  # Updating the shelves first locks them.
            tx.execute(statement, shelves=shelves)

    def start_over(self, tx: Transaction, shelf: int) -> None:
        """Forget a shelf's segments and refusals. Vectors stay, as making them costs money."""
        for statement in (self._clear, self._forgive):
            tx.execute(statement, shelves=[shelf])

    def repair(self, tx: Transaction) -> None:
        """Put back a table or a column that is missing. A sound index needs no right to run DDL."""
        for table in (self._segments, self._vectors, self._claims, schema.embedding_models):
            repair(tx, table)

    def _removals(self, tx: Transaction, shelf: int, items: Iterable[int] | None) -> list[str]:
        segments, *by_item = (
            f"DELETE FROM {quoted_prefix(tx.schema)}{table.name} WHERE shelf = {shelf:d}"
            for table in (self._segments, self._vectors, self._claims)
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


def _of_segment(table: Table) -> list[ColumnElement[bool]]:
    within = table.c.item.between(bindparam("first"), bindparam("last"))
    return [*matching(table, "shelf", "model"), within]


MESSAGES = Index(
    schema.message_index, schema.message_vectors, schema.message_claims, schema.sessions
)
ENTRIES = Index(schema.entry_index, schema.entry_vectors, schema.entry_claims, schema.blocks)
