"""SQL for what is marked on a session's nodes: read for facts, a fact's source, or private."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import bindparam, delete, exists, func, select, update

from ..schema import blobs, fact_sources, nodes, private, readings, sessions, unread
from ..sql import SessionTable, Transaction, among, each, insert_new, matching, merge, upsert
from .facts import SourceRow


class Private(NamedTuple):
    seq: int
    forgotten: bool = False
    """Whether it holds a forgotten fact. Then its own session's tools pass over it too."""
    cues: bytes | None = None


class Unread(NamedTuple):
    """A session's place in the queue of those that the background is to read."""

    after: int
    """The background reads no node up to this number."""
    written_at: int = 0
    """When a message was last added. It is 0 for what is to be read again at once."""
    failures: int = 0
    failed: int = 0
    """The last node that the extractor has failed on."""
    rest_until: int = 0

    def start(self, now: int) -> int:
        """The number after which to read. What failed is passed over while it rests."""
        return max(self.after, self.failed) if now < self.rest_until else self.after


_n, _r, _s, _u = nodes.c, readings.c, fact_sources.c, unread.c
_PRIVATE = select(*private.c[Private._fields]).where(*matching(private, "session"))
_PRIVATE_AMONG = each(_PRIVATE, private.c.seq, "seqs")
_CUES = select(private.c.cues).where(*matching(private, "session"), private.c.cues.is_not(None))
_PUT_PRIVATE, _ADD_READING = upsert(private), insert_new(readings)

_READINGS = select(_r.seq, _r.body).where(*matching(readings, "session"))
_READINGS_AMONG = each(_READINGS, _r.seq, "seqs")
_REMOVE_READINGS = delete(readings).where(*matching(readings, "session"), among(_r.seq, "seqs"))
_latest = func.coalesce(_n.latest, _n.body)
_kind = select(blobs.c.kind).where(blobs.c.session == _n.session, blobs.c.digest == _latest)
_UNREAD = (
    select(_n.seq)
    .where(*matching(nodes, "session"), _n.seq > bindparam("after"), ~_n.hidden)
    .where(~exists().where(_r.session == _n.session, _r.seq == _n.seq, _r.body == _latest))
    .where(_kind.scalar_subquery() == "human")
    .order_by(_n.seq)
)

_SOURCES = select(fact_sources).where(*matching(fact_sources, "session"))
_PUT_SOURCE = upsert(fact_sources)
_REBIND = [
    update(table)
    .where(table.c.session == bindparam("of"), table.c.seq == bindparam("at"))
    .where(table.c.body == bindparam("old"))
    .values(body=bindparam("new"))
    for table in (readings, fact_sources)
]

_ENQUEUE = merge(
    unread,
    '(session) DO UPDATE SET written_at = excluded.written_at, "after" = CASE WHEN '
    'excluded."after" < sm_unread."after" THEN excluded."after" ELSE sm_unread."after" END',
)
_PUT_UNREAD = upsert(unread)
_DEQUEUE = delete(unread).where(*matching(unread, "session"))
_QUEUED = select(*_u[Unread._fields]).where(*matching(unread, "session"))
_id = select(sessions.c.id).where(sessions.c.key == _u.session).scalar_subquery()
_QUEUE = select(_id, *_u[Unread._fields]).where(*matching(unread, "user_id")).order_by(_u.session)
_WAITING = select(_u.user_id).where(_u.written_at <= bindparam("since")).distinct()


class Marks(SessionTable):
    def private(self, seqs: Iterable[int] | None = None) -> dict[int, Private]:
        query = _PRIVATE if seqs is None else _PRIVATE_AMONG
        return {row[0]: Private(*row) for row in self.rows(query, seqs=list(seqs or ()))}

    def cues(self) -> set[bytes]:
        return set(self.column(_CUES))

    def put_private(self, rows: Iterable[Private]) -> None:
        self.tx.execute_many(_PUT_PRIVATE, ({"session": self.session, **r._asdict()} for r in rows))

    def readings(self, seqs: Iterable[int] | None = None) -> list[tuple[int, str]]:
        """The number and the body of each revision that has been read."""
        query = _READINGS if seqs is None else _READINGS_AMONG
        return [(seq, body) for seq, body in self.rows(query, seqs=list(seqs or ()))]

    def add_readings(self, read: Iterable[tuple[int, str]]) -> None:
        rows = ({"session": self.session, "seq": seq, "body": body} for seq, body in read)
        self.tx.execute_many(_ADD_READING, rows)

    def remove_readings(self, seqs: Iterable[int]) -> None:
        self.execute(_REMOVE_READINGS, seqs=list(seqs))

    def unread(self, after: int) -> list[int]:
        """The human nodes, on any branch, whose latest revision has not been read."""
        return self.column(_UNREAD, after=after)

    def sources(self) -> list[SourceRow]:
        return [SourceRow(*row) for row in self.rows(_SOURCES)]

    def put_sources(self, rows: Iterable[SourceRow]) -> None:
        self.tx.execute_many(_PUT_SOURCE, (row._asdict() for row in rows))

    def rebind(self, seq: int, old: str, new: str) -> None:
        """Have what was read of one revision hold for another."""
        for statement in _REBIND:
            self.tx.execute(statement, of=self.session, at=seq, old=old, new=new)

    def queued(self) -> Unread | None:
        return next((Unread(*row) for row in self.rows(_QUEUED)), None)

    def enqueue(self, user_id: str, after: int, written_at: int) -> None:
        self.execute(_ENQUEUE, user_id=user_id, **Unread(after, written_at)._asdict())

    def requeue(self, user_id: str, place: Unread) -> None:
        self.execute(_PUT_UNREAD, user_id=user_id, **place._asdict())

    def dequeue(self) -> None:
        self.execute(_DEQUEUE)


def queue_of(tx: Transaction, user_id: str) -> dict[str, Unread]:
    """The user's sessions in the queue, by id, oldest first."""
    return {name: Unread(*place) for name, *place in tx.rows(_QUEUE, user_id=user_id)}


def waiting_users(tx: Transaction, since: int) -> list[str]:
    """The users with a session in the queue that has had no new message since a time."""
    return tx.column(_WAITING, since=since)
