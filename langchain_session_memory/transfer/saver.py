"""The threads of any checkpointer, read through its own interface."""

from collections.abc import Iterable
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, get_checkpoint_id

from langchain_session_memory.checkpoints.load import config_of
from langchain_session_memory.checkpoints.save import Address
from langchain_session_memory.concurrency import resolved
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.langgraph_compat import TranscriptRef
from langchain_session_memory.transfer.thread_import import Place, Saved, Write
from langchain_session_memory.validation import Id


class SaverThreads:
    def __init__(self, saver: BaseCheckpointSaver[Any], thread_ids: Iterable[Id] | None) -> None:
        if not isinstance(saver, BaseCheckpointSaver):
            raise InvalidInputError(
                f"A {type(saver).__name__} is not a checkpointer. Pass an open one, or give a "
                "path or a URL to `session-memory import`."
            )
        self._saver = saver
        self._places: dict[str, list[Place]] = {}
        self._given_as: dict[str, Any] = {}
        # Listing is finished before anything is loaded: SqliteSaver holds its lock while it lists.
        if thread_ids is None:
            self._list(None)
        for thread_id in [thread_ids] if isinstance(thread_ids, Id) else thread_ids or ():
            self._list({"configurable": {"thread_id": thread_id}})

    def ids(self) -> list[str]:
        return sorted(self._places)

    def places(self, thread_id: str) -> list[Place]:
        return self._places[thread_id]

    def load(self, thread_id: str, place: Place) -> Saved | None:
        checkpoint_id, ns = place
        config = config_of(self._given_as[thread_id], ns, checkpoint_id)
        item: CheckpointTuple | None = self._call("get_tuple", config)
        if item is None:
            return None
        values = item.checkpoint["channel_values"]
        for name, value in values.items():
            if isinstance(value, TranscriptRef):
                entries = self._call("get_transcript", config=config, ref=value).entries
                values[name] = [entry.value for entry in entries]
        # A saver gives writes in order but with no task paths, so made-up paths keep that order.
        paths: dict[str, str] = {}
        writes = [
            Write(paths.setdefault(task, f"{len(paths):06}"), task, channel, value)
            for task, channel, value in item.pending_writes or ()
        ]
        parent = get_checkpoint_id(item.parent_config) if item.parent_config else None
        return Saved(Address(ns, parent), item.checkpoint, item.metadata, writes)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(self._saver, method)(*args, **kwargs)
        except NotImplementedError:
            return resolved(getattr(self._saver, f"a{method}")(*args, **kwargs))

    def _list(self, config: RunnableConfig | None) -> None:
        async def list_async() -> None:
            async for item in self._saver.alist(config):
                self._note(item)

        try:
            for item in self._saver.list(config):
                self._note(item)
        except NotImplementedError:
            resolved(list_async())  # type: ignore[arg-type]

    def _note(self, item: CheckpointTuple) -> None:
        at = item.config["configurable"]
        name = str(at["thread_id"])
        self._given_as[name] = at["thread_id"]
        self._places.setdefault(name, []).append((at["checkpoint_id"], at.get("checkpoint_ns", "")))
