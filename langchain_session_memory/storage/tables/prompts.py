"""SQL for frozen system prompts."""

from sqlalchemy import select

from langchain_session_memory.storage.schema import prompts
from langchain_session_memory.storage.sql import matching, upsert
from langchain_session_memory.storage.transaction import Transaction

_GET = select(prompts.c.data).where(*matching(prompts, "session"))
_PUT = upsert(prompts)


def get(tx: Transaction, session: int) -> bytes | None:
    data: bytes | None = tx.value(_GET, session=session)
    return data


def put(tx: Transaction, session: int, data: bytes) -> None:
    tx.execute(_PUT, session=session, data=data)
