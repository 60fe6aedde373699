"""The two index back ends: FTS5 on SQLite, and a tsvector with GIN on PostgreSQL.

They only find candidates. An item is a node or an entry; its shelf is its session or its block.
"""

from collections.abc import Iterable
from functools import cache
from types import EllipsisType
from typing import Any, NamedTuple

from sqlalchemy import TextClause, text
from sqlalchemy.exc import DBAPIError

from langchain_session_memory.errors import SearchUnavailableError
from langchain_session_memory.index.analysis import terms
from langchain_session_memory.storage import schema
from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.migrations import quoted_prefix
from langchain_session_memory.storage.tables.sessions import Owner
from langchain_session_memory.storage.transaction import Transaction

_ALL_UP_TO = 5000
_PER_TERM = 1000
"""Past `_ALL_UP_TO` matches, a search takes only this many of the newest for each term."""

# On SQLite the rowid holds the shelf and the item, so that one shelf is one range of the index.
_SQLITE = {
    "put": "INSERT OR REPLACE INTO {index} (rowid, terms) VALUES ((:shelf << 32) + :item, :terms)",
    "clear": "DELETE FROM {index} WHERE rowid BETWEEN :shelf << 32 AND (:shelf << 32) + 4294967295",
    "purge": "INSERT INTO {index} ({index}) VALUES ('optimize')",
    "shelf": "(i.rowid >> 32)",
    "item": "(i.rowid & 4294967295)",
    "match": "i.{name} MATCH :match",
    "on": "i.rowid BETWEEN {key} << 32 AND ({key} << 32) + 4294967295",
    "newest": "i.rowid DESC",
    "node": "{nodes} n WHERE n.session = c.shelf AND n.seq = c.item",
}
_POSTGRES = {
    "put": "INSERT INTO {index} (shelf, item, terms) VALUES (:shelf, :item, :terms) "
    "ON CONFLICT (shelf, item) DO UPDATE SET terms = excluded.terms",
    "clear": "DELETE FROM {index} WHERE shelf = :shelf",
    "shelf": "i.shelf",
    "item": "i.item",
    "match": "i.lexemes @@ CAST(:match AS tsquery)",
    "on": "i.shelf = {key}",
    "newest": "i.shelf DESC, i.item DESC",
    "node": "LATERAL (SELECT parent, run FROM {nodes} WHERE session = c.shelf AND seq = c.item "
    "OFFSET 0) n",
}


class Candidate(NamedTuple):
    """An indexed text that has at least one of the query's terms."""

    shelf: int
    item: int
    terms: str
    parent: int = 0
    stretch: int = 0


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


class Index(NamedTuple):
    name: str

    def put(self, tx: Transaction, shelf: int, texts: Iterable[tuple[int, str]]) -> None:
        rows = ({"shelf": shelf, "item": item, "terms": " ".join(terms(t))} for item, t in texts)
        tx.execute_many(_statement(self.name, tx.dialect, tx.schema, "put"), rows)

    def clear(self, tx: Transaction, shelf: int) -> None:
        tx.execute(_statement(self.name, tx.dialect, tx.schema, "clear"), shelf=shelf)

    def purge(self, tx: Transaction) -> None:
        """Merge FTS5's segments, which until then keep the terms of removed rows."""
        if tx.dialect == "sqlite":
            tx.execute(_statement(self.name, tx.dialect, tx.schema, "purge"))

    def recreate(self, tx: Transaction) -> None:
        prefix = quoted_prefix(tx.schema)
        if tx.dialect == "sqlite":
            # DROP fails on an FTS5 table whose own tables are damaged, so it is unlisted first.
            version = tx.value(text("PRAGMA schema_version"))
            tx.script("PRAGMA writable_schema=ON")
            tx.script(f"DELETE FROM sqlite_master WHERE name = '{self.name}' AND rootpage = 0")
            tx.script(f"PRAGMA schema_version={version + 1}")
            tx.script("PRAGMA writable_schema=RESET")
            for part in ("data", "idx", "content", "config"):
                tx.script(f"DROP TABLE IF EXISTS {self.name}_{part}")
        tx.script(f"DROP TABLE IF EXISTS {prefix}{self.name}")
        for statement in schema.index_ddl(tx.dialect, prefix, self.name):
            tx.script(statement)

    def find(self, tx: Transaction, wanted: list[str], scope: int | Owner) -> list[Candidate]:
        """The items with any of the terms, on one shelf or in the sessions of an owner."""
        either, both = (" OR ", " AND ") if tx.dialect == "sqlite" else (" | ", " & ")
        kind: Any = type(scope)

        def matching(match: str, limit: int, ordered: bool) -> list[Candidate]:
            statement = _search(self.name, tx.dialect, tx.schema, kind, ordered)
            try:
                rows = tx.rows(statement, match=match, scope=scope, n=limit)
            except DBAPIError as error:
                if error.connection_invalidated:
                    raise
                raise damaged(str(error.orig).partition("\n")[0]) from error.orig
            return [Candidate(*row) for row in rows]

        if not wanted:
            return []
        found = matching(either.join(wanted), _ALL_UP_TO + 1, False)
        if len(found) <= _ALL_UP_TO:
            return found
        matches = dict.fromkeys([both.join(wanted), *wanted])
        return list({c for match in matches for c in matching(match, _PER_TERM, True)})


MESSAGES = Index(schema.MESSAGE_INDEX)
ENTRIES = Index(schema.ENTRY_INDEX)


def _prefix(schema_name: str | None) -> str:
    return quoted_prefix(schema_name).replace(":", r"\:")


@cache
def _statement(name: str, dialect: str, schema_name: str | None, action: str) -> TextClause:
    sql = _SQLITE if dialect == "sqlite" else _POSTGRES
    return text(sql[action].format(index=_prefix(schema_name) + name))


@cache
def _search(
    name: str, dialect: str, schema_name: str | None, kind: Any, ordered: bool
) -> TextClause:
    sql, prefix = _SQLITE if dialect == "sqlite" else _POSTGRES, _prefix(schema_name)
    tables, where = [f"{prefix}{name} i"], [sql["match"].format(name=name)]
    if kind is int:
        where.append(sql["on"].format(key=":scope"))
    elif kind is not EllipsisType:
        tables.insert(0, f"{prefix}{schema.sessions.name} s")
        where.append("s.user_id = :scope" if kind is str else "s.user_id IS NULL")
        where.append(sql["on"].format(key="s.key"))
    order = f" ORDER BY {sql['newest']}" if ordered else ""
    query = (
        f"SELECT {sql['shelf']} AS shelf, {sql['item']} AS item, i.terms "
        f"FROM {' CROSS JOIN '.join(tables)} WHERE {' AND '.join(where)}{order} LIMIT :n"
    )
    if name == schema.MESSAGE_INDEX:
        node = sql["node"].format(nodes=prefix + schema.nodes.name)
        query = f"SELECT c.*, n.parent, n.run FROM ({query}) c CROSS JOIN {node}"
    return text(query)
