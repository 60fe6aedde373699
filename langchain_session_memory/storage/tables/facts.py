"""SQL for a user's facts, their sources, and the row that the user's learning goes by."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import bindparam, delete, or_, select, update

from ..codec import Codec
from ..schema import fact_sources, facts, learners, sessions
from ..sql import Transaction, among, each, insert_new, matching, merge
from .leases import Now


class FactRow(NamedTuple):
    id: str
    user_id: str
    group_values: str
    replaces: str
    """The ids of the facts that it hides while it counts, with spaces between them."""
    data: bytes

    def text(self, codec: Codec) -> str:
        return str(codec.load(self.data, f"row {self.id!r} of sm_facts"))


class SourceRow(NamedTuple):
    session: int
    seq: int
    body: str
    """The revision of the node that was read."""
    fact: str
    live: bool
    """Whether the node is on its session's current branch, and still has that body."""
    first: int
    last: int
    """These two are the ends of the batch that the extractor read with it."""
    created_at: int


class Learner(NamedTuple):
    erasures: int = 0
    """It goes up when facts are destroyed."""
    version: int = 0
    """It goes up when other facts count than before."""
    lease: int = 0


_f, _s, _l = facts.c, fact_sources.c, learners.c
_ADD = insert_new(facts)
_LINK = update(facts).where(_f.id == bindparam("at")).values(replaces=bindparam("replaces"))
_BY_IDS = each(select(facts), _f.id, "ids")
_OF_USER = select(facts).where(*matching(facts, "user_id"))
# Subqueries and not a join, which a planner could start from all of the user's sessions.
_session = (
    select(column).where(sessions.c.key == _s.session).scalar_subquery()
    for column in sessions.c["id", "user_id", "group_values"]
)
_SOURCES = each(select(fact_sources, *_session), _s.fact, "ids")
_REMOVE = (
    delete(fact_sources).where(among(_s.fact, "ids")),
    delete(facts).where(among(_f.id, "ids")),
)

_LEARNER = select(*_l[Learner._fields]).where(*matching(learners, "user_id"))
_ADD_LEARNER = insert_new(learners)
_CHANGED = merge(
    learners,
    "(user_id) DO UPDATE SET version = sm_learners.version + 1, "
    "erasures = sm_learners.erasures + excluded.erasures",
)
_HOLD = (
    update(learners)
    .where(_l.user_id == bindparam("user"))
    .where(or_(_l.lease == bindparam("token"), _l.lease_until <= Now()))
    .values(lease=bindparam("token"), lease_until=Now() + bindparam("micros"))
)
_REMOVE_LEARNER = delete(learners).where(*matching(learners, "user_id"))


def add(tx: Transaction, rows: Iterable[FactRow]) -> None:
    tx.execute_many(_ADD, (row._asdict() for row in rows))


def link(tx: Transaction, fact_id: str, replaces: Iterable[str]) -> None:
    tx.execute(_LINK, at=fact_id, replaces=" ".join(replaces))


def by_ids(tx: Transaction, ids: Iterable[str]) -> list[FactRow]:
    wanted = list(ids)
    return [FactRow(*row) for row in tx.rows(_BY_IDS, ids=wanted)] if wanted else []


def of_user(tx: Transaction, user_id: str) -> list[FactRow]:
    return [FactRow(*row) for row in tx.rows(_OF_USER, user_id=user_id)]


def sources(tx: Transaction, ids: Iterable[str]) -> list[tuple[SourceRow, str, tuple[str, str]]]:
    """The facts' sources, each with its session's id, and that one's user and groups."""
    rows = tx.rows(_SOURCES, ids=list(ids))
    return [(SourceRow(*row), name, (user, groups)) for *row, name, user, groups in rows]


def remove(tx: Transaction, ids: Iterable[str]) -> None:
    wanted = list(ids)
    for statement in _REMOVE:
        tx.execute(statement, ids=wanted)


def learner(tx: Transaction, user_id: str) -> Learner:
    return Learner(*next(iter(tx.rows(_LEARNER, user_id=user_id)), ()))


def changed(tx: Transaction, user_id: str, *, erased: bool = False) -> None:
    """Tell the user's open chats. This locks a row that they all share, so call it last."""
    tx.execute(_CHANGED, user_id=user_id, **Learner(int(erased), 1)._asdict(), lease_until=0)


def take(tx: Transaction, user_id: str, token: int, seconds: float) -> bool:
    """`hold`, for a user who may have no row yet. A renewal must not bring a deleted one back."""
    tx.execute(_ADD_LEARNER, user_id=user_id, **Learner()._asdict(), lease_until=0)
    return hold(tx, user_id, token, seconds)


def hold(tx: Transaction, user_id: str, token: int, seconds: float) -> bool:
    """Take or renew the sole right to read the user's messages. 0 seconds give it up."""
    tx.execute(_HOLD, user=user_id, token=token, micros=int(seconds * 1e6))
    return learner(tx, user_id).lease == token


def remove_user(tx: Transaction, user_id: str) -> set[str]:
    """Returns the ids of the facts that the user had."""
    remove(tx, ids := {row.id for row in of_user(tx, user_id)})
    tx.execute(_REMOVE_LEARNER, user_id=user_id)
    return ids
