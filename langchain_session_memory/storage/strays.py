"""The stray copies of rows in a SQLite file, and how an erasure gets rid of them.

`secure_delete` zeroes a row where it is. But when SQLite moves rows between pages, it can leave a
copy in a page's unused middle, and only writing the table anew removes that. So `sm_strays` marks
the tables that are due. The bodies, which hold nearly all text, seldom are: their table grows only
at its end, and a row that shrinks stays where it is, so unwanted rows are blanked and not deleted.

All that holds only for what our own connections wrote. Others may lack `secure_delete`, and then
even their `VACUUM` leaves copies. So `sm_strays` also vouches for the file at one value of SQLite's
`schema_version`, which every `VACUUM` raises. A file that it does not vouch for is vacuumed.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import ColumnElement, Table, Update, delete, func, literal_column, text, update

from .schema import blobs, strays
from .sql import Transaction, insert_new

BLANK = 0
"""The session of a blanked row."""

_MARK = insert_new(strays)
_IS_VOUCHER = "name GLOB '[0-9]*'"
_VOUCHER = "SELECT CAST(schema_version AS TEXT) FROM pragma_schema_version"
_IS_VOUCHED = text(f"SELECT 1 FROM sm_strays WHERE name = ({_VOUCHER})")
_MARKED = text(f"SELECT name FROM sm_strays WHERE NOT {_IS_VOUCHER}")
_PURGE = delete(blobs).where(blobs.c.session == BLANK)
# Blank rows go once they are a quarter of the table, or at once if it is quick to write anew.
_PURGE_IS_DUE = text(
    f"SELECT 4 * (SELECT count(*) FROM sm_blobs WHERE session = {BLANK}) + 2000 "
    "> (SELECT max(rowid) FROM sm_blobs)"
)
_HAS_TRIGGERS = text("SELECT 1 FROM sqlite_master WHERE type = 'trigger'")


def blanking(*where: ColumnElement[bool]) -> Update:
    """The statement that blanks these rows of `sm_blobs`. Follow it with `purge_blanks`."""
    digest = func.hex(func.randomblob(8))
    empty = {"kind": "", "message_id": None, "content": None, "data": func.zeroblob(0)}
    # A plain value would be bound under the column's name, which the conditions use.
    blank = literal_column(str(BLANK), blobs.c.session.type)
    return update(blobs).where(*where).values(session=blank, digest=digest, **empty)


def purge_blanks(tx: Transaction) -> None:
    if tx.dialect == "sqlite" and tx.value(_PURGE_IS_DUE):
        tx.execute(_PURGE)
        mark(tx, blobs)


def mark(tx: Transaction, *tables: Table) -> None:
    """Have the next erasure write these tables anew."""
    if tx.dialect == "sqlite":
        tx.execute_many(_MARK, ({"name": table.name} for table in tables))


def vouch(tx: Transaction) -> None:
    """Record that all of the file was written with `secure_delete`."""
    stop_vouching(tx)
    tx.script(f"INSERT INTO sm_strays {_VOUCHER}")


def stop_vouching(tx: Transaction) -> None:
    tx.script(f"DELETE FROM sm_strays WHERE {_IS_VOUCHER}")


@contextmanager
def own_schema_change(tx: Transaction) -> Iterator[None]:
    """Keep vouching across statements of ours that raise `schema_version`."""
    was_vouched = tx.dialect == "sqlite" and tx.value(_IS_VOUCHED)
    yield
    if was_vouched:
        vouch(tx)


def rewrite_marked(tx: Transaction) -> bool:
    """Write the marked tables anew. Returns False if only `VACUUM` will do."""
    # A user's trigger would take the rewrite for a deletion of every row.
    if not tx.value(_IS_VOUCHED) or tx.value(_HAS_TRIGGERS):
        return False
    for name in tx.column(_MARKED):
        tx.script(f"CREATE TEMP TABLE sm_kept AS SELECT * FROM {name}")
        tx.script(f"DELETE FROM {name}")
        tx.script(f"INSERT INTO {name} SELECT * FROM sm_kept")
        tx.script("DROP TABLE sm_kept")
    tx.script(f"DELETE FROM sm_strays WHERE NOT {_IS_VOUCHER}")
    return True
