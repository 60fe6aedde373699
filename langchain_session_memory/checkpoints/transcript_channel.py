"""LangGraph's `TranscriptChannel`, which hands a saver only the messages that a step added.

The tree already stores each message once, so such a write is saved as the whole list. A channel
that loads a list behaves like `add_messages` from then on, and so needs no `get_transcript`.
"""

from collections.abc import Mapping
from typing import Any

from langchain_session_memory.checkpoints.format import channel_values, data_of
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.langgraph_compat import TranscriptRef, TranscriptWrite
from langchain_session_memory.storage.tables import checkpoints
from langchain_session_memory.tree.tree import Tree


def expanded(
    tree: Tree, ns: str, parent_id: str | None, channels: Mapping[str, Any]
) -> Mapping[str, Any]:
    """The channels' values, with a list in place of each write to a `TranscriptChannel`."""
    writes = {n: v for n, v in channels.items() if type(v) in (TranscriptWrite, TranscriptRef)}
    if not writes:
        return channels
    row = checkpoints.get(tree.tx, tree.key, ns, parent_id) if parent_id else None
    stored = {n: v for n, v in data_of(tree, row).values.items() if n in writes} if row else {}
    before = channel_values(tree, row, stored, remember=False) if row else {}
    return {**channels, **{n: _whole(n, before.get(n) or [], v) for n, v in writes.items()}}


def _whole(name: str, before: list[Any], write: TranscriptWrite | TranscriptRef) -> list[Any]:
    added = [entry.value for entry in write.entries] if isinstance(write, TranscriptWrite) else []
    kept = write.head - len(added)
    if kept > len(before):
        raise InvalidInputError(
            f"The TranscriptChannel {name!r} builds on {kept} messages that its parent checkpoint "
            "does not hold. That checkpoint may have been pruned during the run."
        )
    return [*before[:kept], *added]
