"""SQL for summaries."""

from typing import NamedTuple

from sqlalchemy import bindparam, delete, select

from langchain_session_memory.storage.schema import summaries
from langchain_session_memory.storage.sql import insert_new, matching
from langchain_session_memory.storage.transaction import SessionTable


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


class Summaries(SessionTable):
    def add(self, row: SummaryRow) -> None:
        self.execute(_INSERT, **row._asdict())

    def ending_between(self, low: int, high: int) -> list[SummaryRow]:
        return [SummaryRow(*row) for row in self.rows(_ENDING, low=low, high=high)]

    def remove(self, row: SummaryRow) -> None:
        self.execute(_DELETE, last=row.last, first=row.first)
