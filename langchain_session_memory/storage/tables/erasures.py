"""SQL for the records of what each erasure of a session reached."""

from sqlalchemy import bindparam, delete, select

from langchain_session_memory.storage.schema import erasures
from langchain_session_memory.storage.sql import insert_new, matching
from langchain_session_memory.storage.transaction import SessionTable

_ADD = insert_new(erasures)
_REMOVE = delete(erasures).where(*matching(erasures, "session"))
_SINCE = select(erasures.c.data).where(
    *matching(erasures, "session"), erasures.c.number > bindparam("after")
)


class Erasures(SessionTable):
    def add(self, number: int, data: bytes) -> None:
        self.execute(_ADD, number=number, data=data)

    def remove(self) -> None:
        self.execute(_REMOVE)

    def since(self, after: int) -> list[bytes]:
        return self.column(_SINCE, after=after)
