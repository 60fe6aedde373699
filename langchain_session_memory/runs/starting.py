"""What a run's input means for the checkpoint that it starts from, before the graph loads that."""

from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import Command

from ..checkpoints import edits
from ..errors import SessionBusyError
from ..langgraph_compat import CHECKPOINT_MAP, RESUMING, has_tasks
from ..messages import as_message
from ..times import now
from ..tree.tree import Tree
from .unfinished import abandon_pause


def is_resuming(loop: Any) -> bool:
    """Whether the run goes on with its checkpoint's tasks, which any other input discards."""
    return loop.input is None or isinstance(loop.input, Command)


def refuse_late_answer(session_id: str, saved: CheckpointTuple | None, given: Any) -> None:
    """Raise if the input answers an interrupt, and none is waiting."""
    if not isinstance(given, Command) or given.resume is None or given.goto:
        return
    # LangGraph also lets an answer pass a static breakpoint, or retry a step that failed.
    if not (saved and (_is_paused(saved) or _has_tasks(saved))):
        raise SessionBusyError(
            f"Session {session_id!r} is not waiting for this answer: the interrupt was answered, "
            "a new message took its place, or the session was cleared or deleted. Nothing ran."
        )


def preparation(
    saved: CheckpointTuple, head: str | None, loop: Any, messages_key: str
) -> Callable[[Tree], None] | None:
    """The change that the session needs before a run with the loop's input, if it needs any."""
    given, run_id = loop.input, saved.metadata.get("run_id")
    if isinstance(given, Command) and given.resume is not None:
        return take_up
    if saved.checkpoint["id"] != head:
        return lambda tree: edits.start_from(tree, saved.checkpoint["id"])
    if run_id and run_id == loop.config.get("metadata", {}).get("run_id"):
        return None  # LangGraph takes this for the same run, and ignores the input.
    if is_resuming(loop):
        return take_up if _is_paused(saved) or _has_tasks(saved) else None
    if not _is_paused(saved):
        return None
    fields = given if isinstance(given, dict) else getattr(given, "__dict__", {})
    new = fields.get(messages_key)
    messages = [m for m in map(as_message, new if isinstance(new, list) else [new]) if m]
    # A caller who removes messages is rewinding, perhaps to before the calls.
    if any(isinstance(message, RemoveMessage) for message in messages):
        return None
    return partial(_abandon, head, messages)


def give_input_to_rewound(saved: CheckpointTuple, loop: Any) -> None:
    """Make a subgraph that we rewound to the end of an earlier turn take this turn's input.

    Under `invoke(None)` LangGraph would resume it, and so find nothing to do.
    """
    configurable, made = loop.config["configurable"], saved.metadata
    is_earlier = made.get("parents") != configurable.get(CHECKPOINT_MAP)
    if made.get("source") == "update" and is_earlier and not _has_tasks(saved):
        configurable.pop(RESUMING, None)


def _is_paused(saved: CheckpointTuple) -> bool:
    return any(channel == INTERRUPT for _, channel, _ in saved.pending_writes or ())


def _has_tasks(saved: CheckpointTuple) -> bool:
    return has_tasks(saved.checkpoint["channel_values"])


def take_up(tree: Tree) -> None:
    """A run that goes on saves nothing until its step ends, and its session must not look idle."""
    tree.session.failed, tree.session.updated_at = False, now()


def _abandon(head: str | None, given: list[BaseMessage], tree: Tree) -> None:
    """End a pause if the input has a new message. Other input may be the graph's way to approve."""
    known = {item.body.id for item in tree.head().items} - {None}
    if tree.session.checkpoint == head and any(message.id not in known for message in given):
        for name in ["", *(links[-1].ns for links in edits.lasting_subgraphs(tree))]:
            abandon_pause(tree, name, given)
