"""Saves what a run had said when it was cut short, and leaves nothing pending."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from langchain_session_memory.checkpoints import delta
from langchain_session_memory.checkpoints.format import data_of
from langchain_session_memory.checkpoints.update import save_update
from langchain_session_memory.messages import calls_of
from langchain_session_memory.storage.tables import checkpoints
from langchain_session_memory.tree.recorder import Recorder
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import LoadedWindow

_NO_RESULT = "The run was stopped before this call had a result. It may or may not have run."


class Unfinished(NamedTuple):
    """What a run was seen to do. The graph may have saved any part of it."""

    step: int
    state: list[Any] | None
    """The root graph's messages at the start of `step`."""
    finished: Sequence[BaseMessage]
    """The whole messages that its nodes and tools gave since."""
    drafts: Sequence[AIMessage]
    """The answers that were still being written."""


def save_unfinished(tree: Tree, messages_key: str, seen: Unfinished) -> None:
    loaded = _reached(tree, messages_key, seen)
    saved = [item.body.message() for item in loaded.items if item.body.is_message]
    bodies = [tree.bodies.encode(message) for message in ending(saved, seen.finished, seen.drafts)]
    save_update(tree, messages_key, Recorder(tree).extend(loaded, bodies), keep_tasks=False)


def _reached(tree: Tree, messages_key: str, seen: Unfinished) -> LoadedWindow:
    """The head with its pending writes, or the run's own state if its checkpoint was not saved."""
    head, name = tree.head(), tree.session.checkpoint
    row = checkpoints.get(tree.tx, tree.key, "", name) if name else None
    if seen.state and (not row or data_of(tree, row).metadata.get("step", -1) < seen.step - 1):
        return Recorder(tree).record(head, seen.state)
    followed = row and delta.follow(tree, "", row.id, messages_key, head)
    return Recorder(tree).record(head, *followed) if followed else head


def ending(
    saved: Sequence[BaseMessage], finished: Sequence[BaseMessage], drafts: Sequence[AIMessage]
) -> Iterator[BaseMessage]:
    """The messages that `saved` lacks, with exactly one result for each open tool call."""
    known = {message.id for message in saved}
    waiting: dict[str | None, Any] = {}
    for index, message in enumerate([*saved, *finished, *drafts]):
        is_new = index >= len(saved)
        if is_new and message.id in known:
            continue
        known.add(message.id)
        if not isinstance(message, ToolMessage):
            yield from map(_no_result, waiting.values() if is_new else ())
            waiting = {call["id"]: call for call in calls_of(message) if call.get("id")}
        elif not waiting.pop(message.tool_call_id, None):
            continue
        if is_new:
            yield message
    yield from map(_no_result, waiting.values())


def _no_result(call: Any) -> ToolMessage:
    names = {"id": str(uuid4()), "name": call.get("name"), "tool_call_id": call["id"]}
    return ToolMessage(_NO_RESULT, status="error", **names)
