"""SQL for an index: its segments and its vectors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sqlalchemy import Table, bindparam, delete, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateTable, DropTable
from zstandard import ZstdError

from langchain_session_memory.errors import SearchUnavailableError
from langchain_session_memory.index.segment import Segment
from langchain_session_memory.storage import schema
from langchain_session_memory.storage.codec import Codec, compress, decompress
from langchain_session_memory.storage.migrations import quoted_prefix
from langchain_session_memory.storage.sql import among, insert_new, upsert
from langchain_session_memory.storage.transaction import Transaction

_MODELS = select(schema.embedding_models).order_by(schema.embedding_models.c.key)
_ADD_MODEL = insert_new(schema.embedding_models)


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

    def __init__(self, segments: Table, vectors: Table, shelves: Table) -> None:
        self._segments, self._vectors, self._shelves = segments, vectors, shelves
        s, v = segments.c, vectors.c
        on_shelves = among(s.shelf, "shelves")
        self._watermarks = select(s.shelf, s.first, s.last, s.stamp).where(
            on_shelves, s.terms.is_not(None)
        )
        self._get = select(*s[Segment._fields]).where(on_shelves, among(s.stamp, "stamps"))
        self._put = upsert(segments)
        self._get_vectors = select(v.item, v.data).where(
            v.shelf == bindparam("shelf"),
            v.item.between(bindparam("first"), bindparam("last")),
            v.model == bindparam("model"),
        )
        self._put_vector = upsert(vectors)
        self._reset = [
            delete(segments).where(on_shelves),
            delete(vectors).where(among(v.shelf, "shelves")),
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

    def outdate(self, tx: Transaction, shelf: int, items: Iterable[int]) -> None:
        """Remove what the index holds of items whose text has changed. This never fails a save.

        If the index cannot be written, the shelf is marked `unindexed`, for `reset` to start over.
        """
        shelves = quoted_prefix(tx.schema) + self._shelves.name
        mark = f"UPDATE {shelves} SET {self._shelves.c.unindexed.name} = TRUE WHERE key = {shelf:d}"
        for statement in self._removals(tx, shelf, items):
            _attempt(tx, statement, otherwise=mark)

    def erase(self, tx: Transaction, shelf: int, items: Iterable[int] | None = None) -> None:
        """Remove every trace of these items, or of the whole shelf. The shelf must be locked."""
        for statement in self._removals(tx, shelf, items):
            _attempt(tx, statement, otherwise=None)

    def reset(self, tx: Transaction, shelves: list[int]) -> None:
        """Empty the index of shelves that are marked `unindexed`, and remove the mark."""
        for statement in reversed(self._reset):  # Updating the shelves first locks them.
            tx.execute(statement, shelves=shelves)

    def recreate(self, tx: Transaction) -> None:
        """Start again with no segments. Vectors stay, because making them again costs money."""
        tx.execute(DropTable(self._segments, if_exists=True))
        for table in (self._segments, self._vectors, schema.embedding_models):
            tx.execute(CreateTable(table, if_not_exists=True))

    def _removals(self, tx: Transaction, shelf: int, items: Iterable[int] | None) -> list[str]:
        segments, vectors = (
            f"DELETE FROM {quoted_prefix(tx.schema)}{table.name} WHERE shelf = {shelf:d}"
            for table in (self._segments, self._vectors)
        )
        if items is None:
            return [segments, vectors]
        if not (rows := ", ".join(f"({item:d})" for item in items)):
            return []
        given = f"SELECT column1 FROM (VALUES {rows}) AS given"
        return [
            f'{segments} AND EXISTS ({given} WHERE column1 BETWEEN "first" AND "last")',
            f"{vectors} AND item IN ({given})",
        ]


def _attempt(tx: Transaction, statement: str, otherwise: str | None) -> None:
    """Run `otherwise` if the statement fails. Without it, only a missing table is forgiven."""
    if tx.dialect == "postgresql":
        # The server handles the error, so the transaction survives and no round trip is added.
        handler = f"OTHERS THEN {otherwise}" if otherwise else "undefined_table THEN NULL"
        block = f"BEGIN {statement}; EXCEPTION WHEN {handler}; END"
        tx.script("DO '{}'".format(block.replace("'", "''")))
        return
    try:
        tx.script(statement)
    except DBAPIError as error:
        # After a full disk or an I/O error SQLite may have rolled the transaction back.
        reason = str(error.orig)
        if "no such table" not in reason and (not otherwise or "disk" in reason):
            raise
        if otherwise:
            tx.script(otherwise)


MESSAGES = Index(schema.message_index, schema.message_vectors, schema.sessions)
ENTRIES = Index(schema.entry_index, schema.entry_vectors, schema.blocks)
