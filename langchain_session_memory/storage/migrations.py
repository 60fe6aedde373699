"""Forward-only changes to the schema, and the ledger of those applied.

Rows that SQL cannot convert are moved a page to a transaction, and deleted from their old table. So
the old tables are the only record of progress. No value is decoded, so no serde or key is needed.
"""

import json
import logging
import re
import time
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.resources import files
from itertools import groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import (
    Column,
    Dialect,
    Integer,
    MetaData,
    Table,
    bindparam,
    delete,
    func,
    inspect,
    select,
    text,
    tuple_,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateIndex, CreateTable
from zstandard import ZstdError

from ..errors import StorageError
from . import schema as tables
from . import strays
from .codec import compress, decompress
from .sql import Compiled, Transaction, insert_new
from .tables import checkpoints, nodes
from .tables.checkpoints import CheckpointRow, WriteRow, pack_writes, seeds_of
from .tables.nodes import NodeRow

logger = logging.getLogger(__name__)


PAGE = 1000


def _nodes(session: int, rows: list[Any]) -> Iterator[dict[str, Any]]:
    for row in rows:
        yield nodes.pack_row(session, NodeRow._make((*row[:6], nodes.hash_of(row[6]), *row[7:])))


def _checkpoints(session: int, rows: list[Any]) -> Iterator[dict[str, Any]]:
    for row in (CheckpointRow(*values) for values in rows):
        seeds, data = row.seeds, row.data
        # A damaged row is moved as it is, so that it costs one checkpoint and not the database.
        with suppress(ValueError, ZstdError):
            seeds, data = seeds_of(json.loads(seeds)), compress(decompress(data))
        yield checkpoints.pack_row(session, row._replace(seeds=seeds, data=data))


def _writes(session: int, rows: list[Any]) -> Iterator[dict[str, Any]]:
    # A task that is cut by the end of a page gets two rows, which read back as one.
    writes = (WriteRow(path, task, idx, ns, at, *rest) for ns, at, task, idx, path, *rest in rows)
    return pack_writes(session, writes)


class OldTable:
    """A table of version 1, which migration 2 has renamed. Its key's columns come first."""

    def __init__(
        self, name: str, key: str, rest: str, target: Table, convert: Callable[..., Any]
    ) -> None:
        table = Table(name, MetaData(), *map(Column, f"{key} {rest}".split()))
        self.name, self._names, self._convert = name, key.split(), convert
        columns = table.c[tuple(self._names)]
        place = tuple_(*columns)
        after, last = (
            tuple_(*(bindparam(f"{end}_{n}") for n in self._names)) for end in ("after", "last")
        )
        self._page = (
            select(table)
            .where(place > after)
            .order_by(*columns)
            .limit(bindparam("page", type_=Integer))
        )
        self._delete = delete(table).where(place > after, place <= last)
        self._insert = insert_new(target)
        self._any = select(table.c.session).limit(1)
        self._count = select(func.count()).select_from(table)

    def exists(self, tx: Transaction) -> bool:
        return inspect(tx.connection).has_table(self.name, tx.schema)

    def steps(self, tx: Transaction) -> range:
        """The steps of the conversion: one for each page of rows, and one that finds none."""
        return range(tx.value(self._count) // PAGE + 2 if self.exists(tx) else 0)

    def is_emptied(self, tx: Transaction) -> bool:
        return self.exists(tx) and not tx.rows(self._any)

    def move_page(self, after: Sequence[Any], tx: Transaction) -> Sequence[Any]:
        """Move the rows that follow a key. Returns the key of the last, or nothing at the end."""
        after = after or [0 if name in ("session", "seq", "idx") else "" for name in self._names]
        start = dict(zip((f"after_{name}" for name in self._names), after, strict=False))
        if not (rows := tx.rows(self._page, page=PAGE, **start) if self.exists(tx) else ()):
            return ()
        sessions = ((key, [row[1:] for row in own]) for key, own in groupby(rows, itemgetter(0)))
        tx.execute_many(self._insert, (new for own in sessions for new in self._convert(*own)))
        end = dict(zip((f"last_{name}" for name in self._names), rows[-1], strict=False))
        tx.execute(self._delete, **start, **end)
        return list(end.values())


OLD_TABLES = (
    OldTable(
        "sm_v1_nodes",
        "session seq",
        "parent run depth body latest message_id hidden created_at",
        tables.nodes,
        _nodes,
    ),
    OldTable(
        "sm_v1_checkpoints",
        "session ns id",
        "parent source run_id leaf overlays channels outside pruned data",
        tables.checkpoints,
        _checkpoints,
    ),
    OldTable(
        "sm_v1_writes",
        "session ns checkpoint task_id idx",
        "task_path channel data",
        tables.writes,
        _writes,
    ),
)


Runner = Callable[[Callable[[Transaction], Any]], Any]
"""Runs work in a transaction that has a SQLAlchemy `connection`."""

_MAY_DROP = text(
    "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = to_regclass(:name) "
    "AND NOT EXISTS (SELECT FROM pg_depend WHERE refobjid = pg_class.oid AND deptype = 'n')"
)


def quoted_prefix(schema: str | None) -> str:
    return '"{}".'.format(schema.replace('"', '""')) if schema else ""


# Version n is the nth name, and ddl/ has the SQL that leads to it. Released SQL never changes.
MIGRATIONS = ("initial", "compact rows", "quotes, groups, the store and facts")
LATEST = len(MIGRATIONS)


def migration_sql(dialect: Dialect, schema: str | None, version: int = 0) -> list[str]:
    """The statements that take a database from `version` to the latest. 0 is a new database."""
    ledger = quoted_prefix(schema) + tables.migrations.name
    statements = [] if version else _current_schema(dialect, schema)
    for number, name in list(enumerate(MIGRATIONS, 1))[version:]:
        statements += script_of(number, dialect, schema) if version else []
        statements.append(f"INSERT INTO {ledger} (version, name) VALUES ({number}, '{name}')")
    return statements


def script_of(number: int, dialect: Dialect, schema: str | None) -> list[str]:
    script = files(__package__).joinpath(f"ddl/{number}_{dialect.name}.sql").read_text("utf-8")
    return [sql.format(schema=quoted_prefix(schema)) for sql in script.split(";\n")[:-1]]


def _current_schema(dialect: Dialect, schema: str | None) -> list[str]:
    wanted = [
        *tables.metadata.tables.values(),
        *([tables.strays] if dialect.name == "sqlite" else []),
    ]
    indexes = sorted(
        (index for table in wanted for index in table.indexes), key=lambda i: str(i.name)
    )
    statements: list[Any] = [*map(CreateTable, wanted), *map(CreateIndex, indexes)]
    plain = type(dialect)(paramstyle="named")  # type: ignore[call-arg]  # It leaves % as it is.
    return [Compiled(statement, plain, schema).sql.strip() for statement in statements]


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


_COLUMNS = {
    "sqlite": text("SELECT name FROM pragma_table_info(:name)"),
    "postgresql": text("SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(:name)"),
}


def repair(tx: Transaction, table: Table) -> None:
    """Put back a table of the search index that is missing, or a column, which empties the table.

    A sound table needs no right to run DDL.
    """
    name = quoted_prefix(tx.schema) + table.name
    if not (found := tx.column(_COLUMNS[tx.dialect], name=name)):
        tx.execute(CreateTable(table, if_not_exists=True))
        return
    for column in (column for column in table.c if column.name not in found):
        kind = "BYTEA" if column.type.python_type is bytes else "BIGINT"
        kind = kind if tx.dialect == "postgresql" else str(column.type)
        tx.execute(delete(table))
        tx.script(f'ALTER TABLE {name} ADD COLUMN "{column.name}" {kind}')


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
    if (version := stored_version(tx)) == 1 and tx.dialect == "sqlite":
        for name in ("sm_message_index", "sm_entry_index"):
            _drop_fts5(tx, name)
    for statement in migration_sql(tx.connection.dialect, tx.schema, version):
        tx.script(statement)
    if version:
        _drop_old_tables(tx)
    elif tx.dialect == "sqlite":
        strays.vouch(tx)


def _drop_fts5(tx: Transaction, name: str) -> None:
    try:
        tx.script(f"DROP TABLE IF EXISTS {name}")
    except DBAPIError as error:
        if not re.search("vtable|fts5", str(error.orig)):
            raise
        # SQLite opens an FTS5 table to drop it, so a damaged one gets the header of an empty one.
        tx.script(f"CREATE TABLE IF NOT EXISTS {name}_config (k PRIMARY KEY, v)")
        tx.script(f"CREATE TABLE IF NOT EXISTS {name}_data (id INTEGER PRIMARY KEY, block)")
        tx.script(f"REPLACE INTO {name}_config VALUES ('version', 4)")
        tx.script(f"REPLACE INTO {name}_data VALUES (10, zeroblob(7))")
        tx.script(f"DROP TABLE {name}")


def _drop_old_tables(tx: Transaction) -> None:
    """One that another role owns, or that a view reads, is left empty for `migrate --sql`."""
    for old in OLD_TABLES:
        name = quoted_prefix(tx.schema) + old.name
        if old.is_emptied(tx) and (tx.dialect == "sqlite" or tx.value(_MAY_DROP, name=name)):
            tx.script(f"DROP TABLE {name}")


def migrate(
    version: int, read: Runner, write: Runner, progress: Callable[[range], Iterable[int]]
) -> None:
    """Bring the database up to date, or help the processes that are doing so."""
    if 0 < version < LATEST:
        logger.warning(
            "Migrating the database from schema version %d to %d. Calls wait until that is done.",
            version,
            LATEST,
        )
    if version < LATEST:
        write(partial(_locked, _change_schema))
    for old in OLD_TABLES:
        after: Sequence[Any] = ()
        for _ in progress(write(partial(_locked, old.steps))) if read(old.exists) else ():
            if not (after := write(partial(_locked, partial(old.move_page, after)))):
                write(partial(_locked, _drop_old_tables))
                break
            time.sleep(0.002)  # SQLite has no queue for its lock, so others need a gap to get it.
