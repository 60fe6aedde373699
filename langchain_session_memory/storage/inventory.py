"""SQL about the database as a whole: is it there, what does it hold, is it sound."""

from pathlib import Path

from sqlalchemy import URL, exists, func, inspect, select, text

from ..errors import NotFoundError
from . import migrations, schema, strays
from .database import Database
from .locks import LOCK_SCOPE
from .migrations import OLD_TABLES
from .sql import Transaction

_COUNTED = (
    schema.sessions,
    schema.nodes,
    schema.revisions,
    schema.checkpoints,
    schema.writes,
    schema.summaries,
    schema.blocks,
    schema.entries,
    schema.items,
    schema.facts,
)
_SIZE = {
    "sqlite": text("SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()"),
    "postgresql": text(
        "SELECT sum(pg_total_relation_size(CAST(name AS regclass))) "
        "FROM unnest(CAST(:names AS text[])) AS name"
    ),
}


def is_missing(url: URL) -> bool:
    """Whether connecting would create the database."""
    is_path = url.drivername == "sqlite" and "uri" not in url.query
    return is_path and not Path(url.database or "").is_file()


def require_file(url: URL) -> None:
    if is_missing(url):
        raise NotFoundError(f"There is no file {url.database or ':memory:'}. Check the path.")


def version(database: Database) -> int:
    """The stored schema's version, or 0. Creates nothing."""
    return 0 if is_missing(database.engine.url) else database.inspect(migrations.stored_version)


def is_current(database: Database) -> bool:
    """Whether background work may use the database, which it must not create or migrate."""
    return database.is_ready or version(database) == migrations.LATEST


def pending_sql(database: Database) -> list[str]:
    """The statements that would bring the database up to date."""
    name = database.schema
    stored = version(database)
    statements = migrations.migration_sql(database.engine.dialect, name, stored)
    # The old tables can go once they are empty.
    empty = [old for old in OLD_TABLES if stored and database.inspect(old.is_emptied)]
    statements += [f"DROP TABLE {migrations.quoted_prefix(name)}{old.name}" for old in empty]
    if name and not database.inspect(lambda tx: inspect(tx.connection).has_schema(name)):
        statements.insert(0, f"CREATE SCHEMA {migrations.quoted_prefix(name)[:-1]}")
    return statements


def newest_data(tx: Transaction) -> bytes | None:
    """A stored value, from whose type tag the caller can tell which serde wrote the database."""
    for table in (schema.checkpoints, schema.block_revisions, schema.items):
        newest = (column.desc() for column in table.primary_key)
        if data := tx.value(select(table.c.data).order_by(*newest).limit(1)):
            return bytes(data)
    return None


def figures(tx: Transaction) -> dict[str, int]:
    """Counts of rows, and the bytes of the SQLite file or of our PostgreSQL tables and indexes."""
    found = {}
    for table in _COUNTED:
        name = table.name.removeprefix("sm_").removeprefix("task_")
        rows = [table.c.scope != LOCK_SCOPE] if table is schema.blocks else []
        found[name] = tx.value(select(func.count()).select_from(table).where(*rows))
    names = [migrations.quoted_prefix(tx.schema) + name for name in schema.metadata.tables]
    size = int(tx.value(_SIZE[tx.dialect], names=names))
    return found | {"bytes": size, "schema_version": migrations.LATEST}


def damaged_pages(tx: Transaction) -> list[str]:
    found = tx.column(text("PRAGMA quick_check")) if tx.dialect == "sqlite" else []
    return [line for line in found if line != "ok"]


def orphans(tx: Transaction) -> dict[str, int]:
    """For each table that has any, the number of rows whose session or block is gone."""
    by_session = (*schema.SESSION_TABLES, schema.tags, schema.groups, schema.waiters)
    links = [(table.c.session, schema.sessions) for table in by_session]
    links += [(table.c.block, schema.blocks) for table in (schema.block_revisions, schema.entries)]
    links += [
        (t.c.shelf, schema.sessions)
        for t in (schema.message_index, schema.message_vectors, schema.message_claims)
    ]
    links += [
        (t.c.shelf, schema.blocks)
        for t in (schema.entry_index, schema.entry_vectors, schema.entry_claims)
    ]
    found = {}
    for column, owner in links:
        query = select(func.count()).where(column != strays.BLANK)
        if count := tx.value(query.where(~exists().where(owner.c.key == column))):
            found[column.table.name] = count
    return found
