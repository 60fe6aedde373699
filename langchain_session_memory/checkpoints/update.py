"""The `update` checkpoint through which the graph sees a change made outside it."""

from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from langchain_session_memory.checkpoints.format import AS_LIST, CheckpointData, data_of
from langchain_session_memory.checkpoints.save import Address, save_data
from langchain_session_memory.errors import SessionBusyError
from langchain_session_memory.langgraph_compat import (
    CHECKPOINT_FORMAT,
    COUNTERS,
    DEEP_SUMMARY,
    TRIGGERS,
)
from langchain_session_memory.storage.tables import checkpoints
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import LoadedWindow


def next_version(current: Any) -> Any:
    """Versions sort with those of the official savers, so that imported threads go on.

    They need no random part, as values are stored by content.
    """
    if isinstance(current, int | float):
        return current + 1
    return f"{int((current or '0').partition('.')[0]) + 1:032}"


def refuse_if_paused(tree: Tree) -> None:
    head = tree.session.checkpoint
    writes = checkpoints.writes_at(tree.tx, tree.key, "", [head]) if head else []
    failed = {write.task_id for write in writes if write.channel == ERROR}
    if failed and any(write.idx >= 0 and write.task_id not in failed for write in writes):
        raise SessionBusyError(
            f"Session {tree.session.id!r} has a step that failed halfway, whose finished tasks "
            "would run again. Resume it with invoke(None), or abandon it with session.checkout()."
        )
    if any(write.channel == INTERRUPT for write in writes):
        raise SessionBusyError(
            f"Session {tree.session.id!r} is paused at an interrupt. Resume it with "
            "Command(resume=...), or abandon the pause with session.checkout()."
        )


def save_update(tree: Tree, messages_key: str, loaded: LoadedWindow, *, keep_tasks: bool) -> None:
    """Make `contents` the head, with the rest of the graph's state as it is."""
    parent = tree.session.checkpoint
    row = checkpoints.get(tree.tx, tree.key, "", parent) if parent else None
    blank = CheckpointData(
        {"v": CHECKPOINT_FORMAT, "channel_versions": {}, "versions_seen": {}}, {}, {}
    )
    fields, before, values = data_of(tree, row) if row else blank

    versions = fields["channel_versions"]
    versions[messages_key] = next_version(max(versions.values(), default=None))
    fields.update(ts=datetime.now(UTC).isoformat(), updated_channels=None)
    values = {name: v for name, v in values.items() if keep_tasks or not name.startswith(TRIGGERS)}
    values[messages_key] = AS_LIST
    if DEEP_SUMMARY in values:
        old = [item.seq for item in tree.head().items]
        if old != [item.seq for item in loaded.items[: len(old)]]:
            values[DEEP_SUMMARY] = [None]
    metadata = {"source": "update", "step": before.get("step", -1) + 1, "parents": {}}
    if counters := {k: v for k, v in before.get(COUNTERS, {}).items() if k != messages_key}:
        metadata[COUNTERS] = counters

    checkpoint_id = str(uuid6(clock_seq=metadata["step"]))
    if parent and checkpoint_id <= parent:
        # The parent comes from a machine whose clock is ahead, and the newest id is the head.
        checkpoint_id = str(UUID(int=UUID(parent).int + 1))
    data = CheckpointData(fields, metadata, values)
    save_data(tree, Address("", parent), checkpoint_id, data, loaded, outside=True)
    tree.remember("", loaded)
