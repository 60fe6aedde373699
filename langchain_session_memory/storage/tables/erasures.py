"""SQL for erasure: what each one reached, and which sessions quote which messages or blocks."""

from collections.abc import Iterable, Sequence

from sqlalchemy import bindparam, delete, exists, func, or_, select

from ..schema import UNRECORDED, erasures, nodes, prompts, quotes, sessions
from ..sql import SessionTable, Transaction, among, each, insert_new, matching

_ADD_RECORD = insert_new(erasures)
_REMOVE_RECORDS = delete(erasures).where(*matching(erasures, "session"))
_SINCE = select(erasures.c.data).where(
    *matching(erasures, "session"), erasures.c.number > bindparam("after")
)


class Erasures(SessionTable):
    def add(self, number: int, data: bytes) -> None:
        self.execute(_ADD_RECORD, number=number, data=data)

    def remove(self) -> None:
        self.execute(_REMOVE_RECORDS)

    def since(self, after: int) -> list[bytes]:
        return self.column(_SINCE, after=after)


BLOCK_TOOLS = "block tools"
"""The source of every call and result of a block's tool."""

_ADD = insert_new(quotes)
_REMOVE = delete(quotes).where(*matching(quotes, "session"), among(quotes.c.source, "sources"))
_OF = select(quotes.c.source).where(*matching(quotes, "session"))
_HAS = _OF.where(*matching(quotes, "source"))
# Subqueries and not a join, which a planner could start from all of the owner's sessions.
_id, _owner = (
    select(column).where(sessions.c.key == quotes.c.session).scalar_subquery()
    for column in (sessions.c.id, sessions.c.user_id)
)
_QUOTING = each(select(_id, _owner, quotes.c.source), quotes.c.source, "sources")
_owned = select(sessions.c.id).where(*matching(sessions, "user_id"))
_UNRECORDED = _owned.where(UNRECORDED)
_HOLDING = _owned.where(
    select(nodes.c.created_at)
    .where(nodes.c.session == sessions.c.key, *matching(nodes, "seq"))
    .scalar_subquery()
    == bindparam("time")
)
_LOCK = select(func.pg_advisory_xact_lock(func.hashtextextended(bindparam("name"), 0)))


def quoting(tx: Transaction, sources: Iterable[str]) -> Sequence[tuple[str, str | None, str]]:
    """The id and the owner of each session that quotes one of the sources, with that source."""
    return tx.rows(_QUOTING, sources=list(sources))


def unrecorded(tx: Transaction, owner: str) -> list[str]:
    """The owner's sessions whose quotes are not in the table yet."""
    return tx.column(_UNRECORDED, user_id=owner)


def using_blocks(tx: Transaction, ids: list[str], *, prompted: bool) -> list[str]:
    """Those of the sessions that may have called a block's tool, or if `prompted` have a prompt."""
    called = exists().where(quotes.c.session == sessions.c.key, quotes.c.source == BLOCK_TOOLS)
    # An imported session has prompts only in the records of its calls.
    sent = [exists().where(prompts.c.session == sessions.c.key), sessions.c.last_call > 0]
    wanted = or_(UNRECORDED, called, *(sent if prompted else ()))
    return tx.column(select(sessions.c.id).where(among(sessions.c.id, "ids"), wanted), ids=ids)


def holding(tx: Transaction, owner: str, seq: int, created_at: int) -> list[str]:
    """The owner's sessions that have this node. A fork keeps a node's number and its time."""
    return tx.column(_HOLDING, user_id=owner, seq=seq, time=created_at)


def line(owner: str) -> str:
    """The queue for writes that take `lock`. Another write in their commit could lock first."""
    return f"\0{owner}"


def lock(tx: Transaction, owner: str) -> None:
    """Wait for the owner's other erasures and deletions. Take it before any session's lock."""
    if tx.dialect != "sqlite":
        tx.rows(_LOCK, name=f"sm_quotes {tx.schema} {owner}")


class Quotes(SessionTable):
    def add(self, sources: Iterable[str]) -> None:
        self.tx.execute_many(
            _ADD, ({"session": self.session, "source": source} for source in sources)
        )

    def remove(self, sources: Iterable[str]) -> None:
        self.execute(_REMOVE, sources=list(sources))

    def of_session(self) -> list[str]:
        return self.column(_OF)

    def has(self, source: str) -> bool:
        return bool(self.rows(_HAS, source=source))
