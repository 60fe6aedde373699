"""SQL for frozen system prompts."""

from sqlalchemy import ClauseElement, and_, bindparam, func, null, or_, select, union_all

from langchain_session_memory.storage.schema import block_revisions, blocks, prompts
from langchain_session_memory.storage.sql import matching, upsert
from langchain_session_memory.storage.transaction import Transaction

_GET = select(prompts.c.data).where(*matching(prompts, "session"))
_PUT = upsert(prompts)
_newest = select(func.max(block_revisions.c.number)).where(block_revisions.c.block == blocks.c.key)
_in_scope = (
    and_(blocks.c.scope == scope, blocks.c.owner == bindparam(f"{scope}_owner"))
    for scope in ("session", "user", "global")
)
_WITH_VERSIONS: ClauseElement = union_all(
    select(
        null(), blocks.c.scope, blocks.c.label, blocks.c.erasures, _newest.scalar_subquery()
    ).where(or_(*_in_scope)),
    _GET.add_columns(null(), null(), null(), null()),
)


def get(tx: Transaction, session: int) -> bytes | None:
    data: bytes | None = tx.value(_GET, session=session)
    return data


def with_versions(
    tx: Transaction, session: int, session_id: str, user_id: str | None
) -> tuple[bytes | None, dict[tuple[str, str], list[int]]]:
    """The prompt, and each block's erasures and newest revision, by scope and label.

    It is one statement, so that watching the blocks costs a request no round trip.
    """
    owners = {"session_owner": session_id, "user_owner": user_id or "", "global_owner": ""}
    rows = tx.rows(_WITH_VERSIONS, session=session, **owners)
    versions = {(row[1], row[2]): [row[3], row[4] or 0] for row in rows if row[1]}
    return next((row[0] for row in rows if not row[1]), None), versions


def put(tx: Transaction, session: int, data: bytes) -> None:
    tx.execute(_PUT, session=session, data=data)
