"""SQL for what is stored by digest: message bodies, their content, and other channels' values."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from sqlalchemy import bindparam, delete, select

from ...errors import MissingRowError
from .. import strays
from ..schema import blobs
from ..sql import SessionTable, among, each, insert_new, matching

CONTENT, VALUE = "content", "value"
"""The kinds that are not bodies. A body's kind is its role."""


class BlobRow(NamedTuple):
    digest: str
    kind: str
    message_id: str | None
    content: str | None
    data: bytes


class BodyLabel(NamedTuple):
    digest: str
    kind: str
    message_id: str | None
    content: str | None


_mine = matching(blobs, "session")
_INSERT = insert_new(blobs)
_GET = each(select(*blobs.c[BlobRow._fields]).where(*_mine), blobs.c.digest, "digests")
_shared = blobs.alias()
_content = select(_shared.c.data).where(
    _shared.c.session == bindparam("session"), _shared.c.digest == blobs.c.content
)
_WITH_CONTENT = each(
    select(*blobs.c[BlobRow._fields], _content.scalar_subquery()).where(*_mine),
    blobs.c.digest,
    "digests",
)
_PRESENT = each(select(blobs.c.digest).where(*_mine), blobs.c.digest, "digests")
_some = (*_mine, among(blobs.c.digest, "digests"))
_REMOVE = {"postgresql": delete(blobs).where(*_some), "sqlite": strays.blanking(*_some)}
_REMOVE_ALL = {"postgresql": delete(blobs).where(*_mine), "sqlite": strays.blanking(*_mine)}
_ANY = select(blobs.c.digest).where(*_mine).limit(1)
_OF_KIND = select(blobs.c.digest).where(*_mine, blobs.c.kind == bindparam("kind"))
_LABELS = select(*blobs.c[BodyLabel._fields]).where(
    *_mine, blobs.c.kind != CONTENT, blobs.c.kind != VALUE
)


def _require(session: int, wanted: Iterable[str], found: Container[str]) -> None:
    if missing := [digest for digest in wanted if digest not in found]:
        raise MissingRowError(f"Row ({session}, {missing[0]!r}) of {blobs.name} is missing.")


class Blobs(SessionTable):
    def add(self, rows: Iterable[BlobRow]) -> None:
        self.tx.execute_many(_INSERT, ({"session": self.session, **row._asdict()} for row in rows))

    def get(self, digests: Iterable[str]) -> dict[str, BlobRow]:
        wanted = list(set(digests))
        rows = self.rows(_GET, digests=wanted) if wanted else []
        found = {row[0]: BlobRow(*row) for row in rows}
        _require(self.session, wanted, found)
        return found

    def with_content(self, digests: list[str]) -> list[tuple[BlobRow, bytes | None]]:
        """Each body, and the data of its content."""
        found = [(BlobRow(*row[:-1]), row[-1]) for row in self.rows(_WITH_CONTENT, digests=digests)]
        _require(self.session, digests, {row.digest for row, _ in found})
        _require(self.session, [row.content for row, data in found if row.content and not data], ())
        return found

    def present(self, digests: list[str]) -> set[str]:
        return set(self.column(_PRESENT, digests=digests))

    def has_any(self) -> bool:
        return bool(self.rows(_ANY))

    def of_kind(self, kind: str) -> set[str]:
        return set(self.column(_OF_KIND, kind=kind))

    def labels(self) -> list[BodyLabel]:
        """Every body of the session, without its data."""
        return [BodyLabel(*row) for row in self.rows(_LABELS)]

    def remove(self, digests: Iterable[str]) -> None:
        if unwanted := list(digests):
            self.execute(_REMOVE[self.tx.dialect], digests=unwanted)
            strays.purge_blanks(self.tx)

    def remove_all(self) -> None:
        self.execute(_REMOVE_ALL[self.tx.dialect])
        strays.purge_blanks(self.tx)
