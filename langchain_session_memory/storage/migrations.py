"""Forward-only changes to the schema, and the ledger of those applied."""

import re
import time
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

from sqlalchemy import Dialect, func, inspect, select, text
from sqlalchemy.schema import CreateColumn, CreateIndex, CreateTable

from langchain_session_memory.errors import StorageError
from langchain_session_memory.storage import schema as tables
from langchain_session_memory.storage.conversion import OLD_TABLES
from langchain_session_memory.storage.sql import Compiled
from langchain_session_memory.storage.transaction import Transaction

Runner = Callable[[Callable[[Transaction], Any]], Any]
"""Runs work in a transaction that has a SQLAlchemy `connection`."""

_MAY_DROP = text(
    "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = to_regclass(:name)"
)


def quoted_prefix(schema: str | None) -> str:
    return '"{}".'.format(schema.replace('"', '""')) if schema else ""


def _initial(dialect: Dialect, schema: str | None) -> list[str]:
    sql = files(__package__).joinpath(f"ddl/1_{dialect.name}.sql").read_text()
    return [part.format(schema=quoted_prefix(schema)) for part in sql.split(";\n")[:-1]]


def _second(dialect: Dialect, schema: str | None) -> list[str]:
    """Whatever `schema.py` has that version 1 has not."""
    initial, prefix = " ".join(";".join(_initial(dialect, None)).split()), quoted_prefix(schema)
    # The search indexes start again empty, and catch up by themselves.
    indexes = (tables.message_index, tables.entry_index)
    statements = [f"DROP TABLE IF EXISTS {prefix}{table.name}" for table in indexes]

    statements += [
        *(
            f"ALTER TABLE {prefix}sm_{name} RENAME TO sm_v1_{name}"
            for name in ("nodes", "checkpoints", "writes")
        ),
        *(
            f"DROP INDEX {prefix}sm_{name}"
            for name in ("nodes_branch", "nodes_message", "checkpoints_run")
        ),
        f"ALTER TABLE {prefix}sm_blocks RENAME COLUMN unindexed TO index_failed",
    ]
    if dialect.name == "postgresql":
        statements += [
            f"ALTER INDEX {prefix}sm_{name}_pkey RENAME TO sm_v1_{name}_pkey"
            for name in ("nodes", "checkpoints")
        ]
    initial = re.sub("(TABLE|INDEX) sm_(checkpoints|nodes)", "", initial)
    initial = re.sub("(leased_until BIGINT NOT NULL, )unindexed", r"\1index_failed", initial)

    def sql(element: "CreateTable | CreateIndex") -> str:
        return Compiled(element, dialect, schema).sql.strip().replace("%%", "%")

    for table in tables.metadata.tables.values():
        found = re.search(rf"CREATE TABLE {table.name} (\([^;]*)", initial)
        if found and table not in indexes:
            old = re.findall(r'(?:\(|, )"?([a-z_]+)"? [A-Z]', found[1])
            alter = f"ALTER TABLE {prefix}{table.name}"
            statements += [
                f"{alter} DROP COLUMN {name}"
                for name in old
                if name not in [c.name for c in table.c]
            ]
            added = (CreateColumn(c).compile(dialect=dialect) for c in table.c if c.name not in old)
            statements += [f"{alter} ADD COLUMN {column}" for column in added]
        else:
            statements.append(sql(CreateTable(table)))
        new = (index for index in table.indexes if f"INDEX {index.name} " not in initial)
        statements += sorted(sql(CreateIndex(index)) for index in new)
    return [*statements, f"DROP INDEX {prefix}sm_sessions_user"]


# Version n is the nth entry. The SQL of a released entry never changes; a test holds its digest.
MIGRATIONS: dict[str, Callable[[Dialect, str | None], list[str]]] = {
    "initial": _initial,
    "second": _second,
}
LATEST = len(MIGRATIONS)


def migration_sql(dialect: Dialect, schema: str | None, version: int = 0) -> list[str]:
    """The statements that take a database from `version` to the latest."""
    ledger = quoted_prefix(schema) + tables.migrations.name
    statements = []
    for number, (name, migration) in list(enumerate(MIGRATIONS.items(), 1))[version:]:
        statements += migration(dialect, schema)
        statements.append(f"INSERT INTO {ledger} (version, name) VALUES ({number}, '{name}')")
    return statements


def stored_version(tx: Transaction) -> int:
    """0 for a database that has none of our tables."""
    if not inspect(tx.connection).has_table(tables.migrations.name, tx.schema):
        return 0
    version: int = tx.value(select(func.max(tables.migrations.c.version))) or 0
    if version > LATEST:
        raise StorageError(
            f"The database has schema version {version}, from a newer release; this one reads up "
            f"to version {LATEST}. Upgrade langchain-session-memory."
        )
    return version


def warn_of_official_tables(tx: Transaction) -> None:
    names = set(inspect(tx.connection).get_table_names(tx.schema))
    if "checkpoints" in names and names & {"writes", "checkpoint_writes"}:
        warnings.warn(
            "This database holds the threads of LangGraph's SqliteSaver or PostgresSaver. They are "
            "left untouched, and are not visible until you run `session-memory import`.",
            stacklevel=2,
        )


def _locked(work: Callable[[Transaction], Any], tx: Transaction) -> Any:
    """Run the work under the migration lock. On SQLite that is the write transaction itself."""
    if tx.dialect == "postgresql":
        lock = zlib.crc32(f"langchain-session-memory {tx.schema}".encode())
        tx.script(f"SELECT pg_advisory_xact_lock({lock})")
    return work(tx)


def _change_schema(tx: Transaction) -> None:
    # IF NOT EXISTS would need the right to create schemas even when this one exists.
    if tx.schema and not inspect(tx.connection).has_schema(tx.schema):
        tx.script(f"CREATE SCHEMA {quoted_prefix(tx.schema)[:-1]}")
    for statement in migration_sql(tx.connection.dialect, tx.schema, stored_version(tx)):
        tx.script(statement)
    _drop_old_tables(tx)


def _drop_old_tables(tx: Transaction) -> None:
    """A role that does not own them leaves them, empty, for `migrate --sql` to drop."""
    for old in OLD_TABLES:
        name = quoted_prefix(tx.schema) + old.name
        if old.is_emptied(tx) and (tx.dialect == "sqlite" or tx.value(_MAY_DROP, name=name)):
            tx.script(f"DROP TABLE {name}")


def migrate(
    version: int, read: Runner, write: Runner, progress: Callable[[range], Iterable[int]]
) -> None:
    """Bring the database up to date, or help the processes that are doing so."""
    if version < LATEST:
        write(partial(_locked, _change_schema))
    for old in OLD_TABLES:
        after: Sequence[Any] = ()
        for _ in progress(write(partial(_locked, old.steps))) if read(old.exists) else ():
            if not (after := write(partial(_locked, partial(old.move_page, after)))):
                write(partial(_locked, _drop_old_tables))
                break
            time.sleep(0.002)  # SQLite has no queue for its lock, so others need a gap to get it.
