"""SQL for the records of model calls, the parts that they share, and the seals of answers."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import bindparam, select

from langchain_session_memory.storage.schema import call_parts, calls, seals
from langchain_session_memory.storage.sql import each, matching, upsert
from langchain_session_memory.storage.transaction import Transaction


class CallRow(NamedTuple):
    number: int
    created_at: int
    data: bytes


_ADD, _PUT_PART, _PUT_SEAL = map(upsert, (calls, call_parts, seals))
_BETWEEN = (
    select(*calls.c[CallRow._fields])
    .where(*matching(calls, "session"), calls.c.number.between(bindparam("low"), bindparam("high")))
    .order_by(calls.c.number)
)
_ALL_PARTS = select(call_parts.c.digest, call_parts.c.data).where(*matching(call_parts, "session"))
_PARTS = each(_ALL_PARTS, call_parts.c.digest, "digests")
_ALL_SEALS = select(seals.c.answer, seals.c.digest).where(*matching(seals, "session"))
_SEALS = each(_ALL_SEALS, seals.c.answer, "answers")


def add(tx: Transaction, session: int, row: CallRow) -> None:
    tx.execute(_ADD, session=session, **row._asdict())


def between(tx: Transaction, session: int, low: int, high: int) -> list[CallRow]:
    return [CallRow(*row) for row in tx.rows(_BETWEEN, session=session, low=low, high=high)]


def put_parts(tx: Transaction, session: int, parts: Mapping[int, bytes]) -> None:
    rows = ({"session": session, "digest": digest, "data": data} for digest, data in parts.items())
    tx.execute_many(_PUT_PART, rows)


def parts(tx: Transaction, session: int, digests: Iterable[int] | None = None) -> dict[int, bytes]:
    if digests is None:
        return dict(tx.rows(_ALL_PARTS, session=session))
    return dict(tx.rows(_PARTS, session=session, digests=list(digests)))


def put_seals(tx: Transaction, session: int, new: Mapping[int, int]) -> None:
    rows = ({"session": session, "answer": name, "digest": digest} for name, digest in new.items())
    tx.execute_many(_PUT_SEAL, rows)


def seals_of(tx: Transaction, session: int, answers: Iterable[int] | None = None) -> dict[int, int]:
    if answers is None:
        return dict(tx.rows(_ALL_SEALS, session=session))
    return dict(tx.rows(_SEALS, session=session, answers=list(answers)))
