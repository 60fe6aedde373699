"""SQL for the records of model calls, the parts that they share, and the seals of answers.

The digests of parts and seals are hashes of text, so the session's secret hides them.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import bindparam, select

from ..codec import NO_SECRET, Secret
from ..schema import call_parts, calls, seals
from ..sql import SessionTable, each, matching, upsert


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


class Calls(SessionTable):
    def add(self, row: CallRow) -> None:
        self.execute(_ADD, **row._asdict())

    def between(self, low: int, high: int) -> list[CallRow]:
        return [CallRow(*row) for row in self.rows(_BETWEEN, low=low, high=high)]

    def put_parts(self, parts: Mapping[int, bytes], secret: Secret = NO_SECRET) -> None:
        rows = (
            {"session": self.session, "digest": secret.hide(d), "data": parts[d]} for d in parts
        )
        self.tx.execute_many(_PUT_PART, rows)

    def parts(
        self, digests: Iterable[int] | None = None, secret: Secret = NO_SECRET
    ) -> dict[int, bytes]:
        query, wanted = _ALL_PARTS if digests is None else _PARTS, map(secret.hide, digests or ())
        rows = self.rows(query, digests=list(wanted))
        return {secret.reveal(digest): data for digest, data in rows}

    def put_seals(self, new: Mapping[int, int], secret: Secret = NO_SECRET) -> None:
        hidden = (map(secret.hide, seal) for seal in new.items())
        self.tx.execute_many(
            _PUT_SEAL, ({"session": self.session, "answer": a, "digest": d} for a, d in hidden)
        )

    def seals_of(
        self, answers: Iterable[int] | None = None, secret: Secret = NO_SECRET
    ) -> dict[int, int]:
        query, wanted = _ALL_SEALS if answers is None else _SEALS, map(secret.hide, answers or ())
        rows = self.rows(query, answers=list(wanted))
        return {secret.reveal(answer): secret.reveal(digest) for answer, digest in rows}
