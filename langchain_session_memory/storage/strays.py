"""The stray copies of rows in a SQLite file, and how an erasure gets rid of them.

`secure_delete` zeroes a row where it is. But when SQLite moves rows between pages, it can leave a
copy in a page's unused middle, and only writing the table anew removes that. So `sm_strays` marks
the tables that are due. The bodies, which hold nearly all text, seldom are: their table grows only
at its end, and a row that shrinks stays where it is, so unwanted rows are blanked and not deleted.
"""

from sqlalchemy import (
    ColumnElement,
    Table,
    Update,
    delete,
    func,
    literal_column,
    select,
    text,
    update,
)

from langchain_session_memory.storage.schema import blobs, strays
from langchain_session_memory.storage.sql import insert_new
from langchain_session_memory.storage.transaction import Transaction

BLANK = 0
"""The session of a blanked row."""
_WHOLE_FILE = "*"
"""The mark that the upgrade from schema version 1 leaves, since that kept no marks."""

_MARK = insert_new(strays)
_MARKED = select(strays.c.name)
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


def rewrite_marked(tx: Transaction) -> bool:
    """Write the marked tables anew. Returns False if only `vacuum` will do."""
    marked = tx.column(_MARKED)
    # A user's trigger would take the rewrite for a deletion of every row.
    if _WHOLE_FILE in marked or tx.value(_HAS_TRIGGERS):
        return False
    for name in marked:
        tx.script(f"CREATE TEMP TABLE sm_kept AS SELECT * FROM {name}")
        tx.script(f"DELETE FROM {name}")
        tx.script(f"INSERT INTO {name} SELECT * FROM sm_kept")
        tx.script("DROP TABLE sm_kept")
    tx.script(f"DELETE FROM {strays.name}")
    return True


def vacuum(tx: Transaction) -> None:
    tx.script("VACUUM")
    # The other marks stay, as one of them may have been made since.
    tx.script(f"DELETE FROM {strays.name} WHERE name = '{_WHOLE_FILE}'")
