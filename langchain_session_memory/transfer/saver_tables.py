"""The threads of `SqliteSaver` or `PostgresSaver`, read from their tables."""

import json
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langgraph.checkpoint.serde import event_hooks
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.types import TASKS

from langchain_session_memory.checkpoints.save import Address
from langchain_session_memory.checkpoints.update import next_version
from langchain_session_memory.errors import InvalidInputError, StorageError
from langchain_session_memory.storage.database import Database
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.transfer.foreign_tables import SaverTables, Typed
from langchain_session_memory.transfer.thread_import import Place, Saved, Write

_IN_PYTHON = "call memory.import_checkpoints(saver) in your program"
_SENDS_ARE_A_CHANNEL_FROM = 4


class TableThreads:
    def __init__(self, database: Database, tables: SaverTables, serde: SerializerProtocol) -> None:
        self._database = database
        self._tables = tables
        self._serde = serde

    def ids(self) -> list[str]:
        return self._database.inspect(self._tables.threads)

    def places(self, thread_id: str) -> list[Place]:
        return self._database.inspect(lambda tx: self._tables.addresses(tx, thread_id))

    def load(self, thread_id: str, place: Place) -> Saved | None:
        with _classes_kept():
            return self._database.inspect(lambda tx: self._load(tx, thread_id, *place))

    def _load(self, tx: Transaction, thread_id: str, checkpoint_id: str, ns: str) -> Saved | None:
        tables = self._tables

        def decoded(value: Typed) -> Any:
            return self._decode(value, checkpoint_id)

        def writes_at(at: str) -> list[Write]:
            rows = tables.writes(tx, thread_id, ns, at)
            return [Write(path, task, channel, decoded(v)) for path, task, channel, v in rows]

        if (row := tables.row(tx, thread_id, ns, checkpoint_id)) is None:
            return None
        if isinstance(row.checkpoint, dict):
            checkpoint, metadata = row.checkpoint, row.metadata
            versions = checkpoint["channel_versions"]
            values = checkpoint["channel_values"] = checkpoint.get("channel_values") or {}
            for channel, blob in tables.blobs(tx, thread_id, ns, versions).items():
                values[channel] = decoded(blob)
            is_old = checkpoint["v"] < _SENDS_ARE_A_CHANNEL_FROM
            before = writes_at(row.parent) if is_old and row.parent else []
            if sends := [write.value for write in before if write.channel == TASKS]:
                values[TASKS] = sends
                versions[TASKS] = max(versions.values(), default=next_version(None))
        else:
            checkpoint = decoded((str(row.type), row.checkpoint))
            metadata = self._decode(("", row.metadata or b"{}"), checkpoint_id)
        if not (isinstance(checkpoint, dict) and checkpoint.keys() >= {"id", "channel_values"}):
            raise InvalidInputError(f"The row of checkpoint {checkpoint_id} holds no checkpoint.")
        return Saved(Address(ns, row.parent), checkpoint, metadata, writes_at(checkpoint_id))

    def _decode(self, value: Typed, checkpoint_id: str) -> Any:
        """A value with an empty type is plain JSON, as `SqliteSaver` stores metadata."""
        try:
            return self._serde.loads_typed(value) if value[0] else json.loads(value[1])
        except Exception as error:
            if "+" not in value[0]:
                raise InvalidInputError(
                    f"Checkpoint {checkpoint_id} cannot be decoded ({error!r}). If a serde of "
                    f"your own wrote it, {_IN_PYTHON}."
                ) from error
            state = "another" if isinstance(self._serde, EncryptedSerializer) else "a"
            raise StorageError(
                f"The source is encrypted with {state} key. Set LANGGRAPH_AES_KEY to that key, "
                f"or {_IN_PYTHON}."
            ) from error


@contextmanager
def _classes_kept() -> Iterator[None]:
    """Refuse an object whose class cannot be loaded: the serde would silently make it a dict."""
    events: list[event_hooks.SerdeEvent] = []
    unregister = event_hooks.register_serde_event_listener(events.append)
    try:
        yield
    finally:
        unregister()
    for kind, name in {(event["kind"], f"{event['module']}:{event['name']}") for event in events}:
        if "blocked" in kind or not _is_importable(name):
            raise InvalidInputError(
                f"It holds an object of the class {name}, which cannot be loaded here. Put its "
                f"module on PYTHONPATH, with LANGGRAPH_STRICT_MSGPACK unset, or {_IN_PYTHON}."
            )


def _is_importable(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except Exception:
        return False
    return True
