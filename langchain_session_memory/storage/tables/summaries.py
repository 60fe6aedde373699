"""SQL for summaries."""

from typing import NamedTuple

from sqlalchemy import bindparam, delete, select

from langchain_session_memory.storage.schema import summaries
from langchain_session_memory.storage.sql import insert_new, matching
from langchain_session_memory.storage.transaction import Transaction


class SummaryRow(NamedTuple):
    last: int
    first: int
    width: int
    """How many messages the range holds."""
    body: str
    created_at: int


_INSERT = insert_new(summaries)
_DELETE = delete(summaries).where(*matching(summaries, "session", "last", "first"))
_ENDING = (
    select(*summaries.c[SummaryRow._fields])
    .where(*matching(summaries, "session"))
    .where(summaries.c.last.between(bindparam("low"), bindparam("high")))
    .order_by(summaries.c.last, summaries.c.first)
)


def add(tx: Transaction, session: int, row: SummaryRow) -> None:
    tx.execute(_INSERT, session=session, **row._asdict())


def ending_between(tx: Transaction, session: int, low: int, high: int) -> list[SummaryRow]:
    return [SummaryRow(*row) for row in tx.rows(_ENDING, session=session, low=low, high=high)]


def remove(tx: Transaction, session: int, row: SummaryRow) -> None:
    tx.execute(_DELETE, session=session, last=row.last, first=row.first)
