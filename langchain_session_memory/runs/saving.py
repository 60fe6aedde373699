"""What a graph saves while it runs, each as one write: a checkpoint, or the output of a task.

The work of these writes returns the error that the graph is to get. Raising it would roll back the
step of an overtaken run, which is to be kept.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from ..checkpoints.edits import is_lasting, rewind_subgraphs
from ..checkpoints.save import Address, save_checkpoint, save_writes
from ..errors import SessionBusyError
from ..langgraph_compat import COUNTERS, fails_run
from ..tree.tree import Tree
from ..tree.unit_of_work import Write
from .state import Caller, RunState

_EMPTY_STEP = -2
_LINGER_SECONDS = 0.01
_WRITES_SECONDS = 2.0
"""How long a checkpoint may wait for its step's writes, which LangGraph saves on other threads."""


def checkpoint_write(
    session_id: str,
    parent: Address,
    caller: Caller,
    checkpoint: Checkpoint,
    metadata: Mapping[str, Any],
) -> Write:
    deadline, state = time.monotonic() + _WRITES_SECONDS, caller.run_state or RunState()
    state.has_deltas, heads = state.has_deltas or COUNTERS in metadata, state.heads

    def work(tree: Tree) -> Exception | None:
        if is_lasting(parent.ns) and heads.is_overtaken(tree):
            return None  # The subgraph's newest checkpoint belongs to the current branch.
        left = tree.session.checkpoint
        at, is_head = heads.place(tree, parent, checkpoint["id"])
        save_checkpoint(
            tree,
            at,
            checkpoint,
            metadata,
            can_wait=time.monotonic() < deadline,
            looks=state.looks,
            edits=state.edits if state.edits and state.edits.made and not parent.ns else None,
            is_head=is_head,
        )
        moved = tree.session.checkpoint == checkpoint["id"]
        if moved and caller.run_state:
            tree.session.failed = state.has_failed
        if moved and metadata.get("source") == "update" and parent.id not in (None, left):
            rewind_subgraphs(tree, str(parent.id))
        # With durability="exit", an empty checkpoint may come before the one that has the run.
        goes_on = moved or is_head is None or metadata.get("step") == _EMPTY_STEP
        return None if goes_on else _overtaken(session_id)

    due = state.pending.due(Address(parent.ns, checkpoint["id"])) if state.pending else None
    return Write(session_id, work, caller, calls=due, repeatable=True)


def task_write(
    session_id: str,
    at: Address,
    caller: Caller,
    writes: Sequence[tuple[str, Any]],
    task_id: str,
    task_path: str,
) -> Write:
    state, channels = caller.run_state or RunState(), {channel for channel, _ in writes}
    heads, ends_run = state.heads, ERROR in channels or INTERRUPT in channels
    state.has_failed |= (fails := not at.ns and fails_run(writes, task_path))

    def work(tree: Tree) -> Exception | None:
        if state.has_deltas is not False:
            heads.yield_to_rival(tree, at)
        if not heads.is_overtaken(tree):
            heads.note_writes(at.id, [task_id])
            save_writes(tree, at, writes, task_id, task_path)
            if fails:
                tree.session.fail()
            elif caller.run_state:
                tree.session.failed = state.has_failed
            if ends_run and not at.ns and state.edits:
                state.edits.keep_resumable(tree, str(at.id))
            return None
        if not is_lasting(at.ns):
            # Pauses and errors name their tasks, whose ids are not the same in a copy.
            output = [write for write in writes if write[0] not in WRITES_IDX_MAP]
            save_writes(tree, heads.own_copy(tree, at), output, task_id, task_path)
        return _overtaken(session_id) if INTERRUPT in channels and not at.ns else None

    write = Write(session_id, work, caller, repeatable=True)
    if ends_run:  # No checkpoint follows a step that failed or paused.
        write.calls = state.pending.due(Address(at.ns, None)) if state.pending else None
    elif state.has_deltas is False and channels.isdisjoint(WRITES_IDX_MAP):
        # The step's checkpoint is about to follow. With a DeltaChannel it would wait for us.
        write.linger = _LINGER_SECONDS
    return write


def _overtaken(session_id: str) -> SessionBusyError:
    return SessionBusyError(
        f"Another writer changed or pruned session {session_id!r} during this run, so the run has "
        "ended. What it did is saved off the current branch. To make turns wait for each other, "
        'run each inside `with session.run(if_busy="wait") as run`, with `run.config`.'
    )
