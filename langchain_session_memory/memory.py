from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langchain_session_memory.adapters.checkpointer import SessionCheckpointer
from langchain_session_memory.checkpoints.store import Store
from langchain_session_memory.storage.database import Database


class SessionMemory:
    def __init__(self, database, *, serde=None, schema=None):
        self._store = Store(
            Database(database, schema),
            serde or JsonPlusSerializer(),
            messages_key="messages",
            max_message_bytes=64 << 20,
            cache_bytes=128 << 20,
        )
        self.checkpointer = SessionCheckpointer(self._store)

    def close(self):
        self._store.database.close()

    def __enter__(self):
        return self

    def __exit__(self, *a):
        self.close()
