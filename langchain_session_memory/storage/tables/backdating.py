"""SQL that gives imported nodes the time at which they were said."""

from sqlalchemy import bindparam, update

from langchain_session_memory.storage.schema import nodes
from langchain_session_memory.storage.transaction import Transaction

_BACKDATE = (
    update(nodes)
    .where(nodes.c.session == bindparam("of"), nodes.c.seq > bindparam("after"))
    .values(created_at=bindparam("time"))
)


def backdate_nodes(tx: Transaction, session: int, after: int, time: int) -> None:
    tx.run(_BACKDATE, of=session, after=after, time=time)
