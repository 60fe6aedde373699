"""Loading checkpoints."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.checkpoint.serde.types import INTERRUPT

from ..errors import NoCheckpointError
from ..messages import calls_of
from ..owners import Owner
from ..storage.sql import Transaction
from ..storage.tables import checkpoints
from ..storage.tables.checkpoints import Link
from ..storage.tables.nodes import NodeRow
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from .save import Address
from .values import channel_values, data_of, packed_write, unpack

if TYPE_CHECKING:
    from ..runs.state import Caller


class ParentId(str):
    """A checkpoint's id in its child's `parent_config`.

    A wrapper with no `get_delta_channel_history` rebuilds a DeltaChannel by loading parent after
    parent. By this id it gets the pruned ones too, and only the writes that the child builds on.
    """

    has_outside_child = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        """As a plain string does, let another subclass of `str` decide."""
        return str(self) == other


def config_of(thread_id: object, ns: str, checkpoint_id: str) -> RunnableConfig:
    configurable = {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}
    return {"configurable": configurable}


def load_checkpoint(
    trees: Trees,
    session_id: str,
    address: Address,
    caller: "Caller",
    where: Mapping[str, Any] | None,
    tx: Transaction,
) -> tuple[CheckpointTuple | None, str | None]:
    """The checkpoint, if its metadata has the values in `where`, and the head's id."""
    session, row, has_writes = checkpoints.with_session(tx, session_id, *address)
    caller.admit(tx, session, trees.access)
    tree = trees.tree(tx, session)
    if row is None or (row.pruned and not isinstance(address.id, ParentId)):
        return None, session.checkpoint
    fields, metadata, values = data_of(tree, row)
    if where and any(metadata.get(name) != value for name, value in where.items()):
        return None, session.checkpoint
    channels = channel_values(tree, row, values, remember=True)
    rows = tree.checkpoints.writes_at(row.ns, [row.id]) if has_writes else []
    if isinstance(address.id, ParentId) and address.id.has_outside_child:
        rows = [write for write in rows if write.idx < 0]
    writes = unpack(tree, row.ns, [packed_write(tree, write) for write in rows])
    parent = ParentId(row.parent or "")
    parent.has_outside_child = row.outside
    saved = CheckpointTuple(
        config_of(tree.session.id, row.ns, row.id),
        cast(Checkpoint, {**fields, "id": row.id, "channel_values": channels}),
        cast(CheckpointMetadata, metadata),
        config_of(tree.session.id, row.ns, parent) if parent else None,
        [(write.task_id, write.channel, v) for write, v in zip(rows, writes, strict=True)],
    )
    return saved, session.checkpoint


def checkpoint_at(tree: Tree, node: NodeRow) -> Link:
    """The checkpoint from which a graph answers the node again, or goes on after it."""
    links = tree.checkpoints.links_at(node.seq)
    body = tree.bodies.load([node.latest])[node.latest]
    is_question = body.role == "human"
    usable = [link for link in links if link.source != "input"]
    # A checkpoint made outside the graph has no task, so nothing would answer the question.
    chosen = min(usable, key=lambda link: is_question and link.outside, default=None)
    if chosen is None:
        raise NoCheckpointError(
            f"No checkpoint ends at message {body.id!r}: it was pruned, forked, or saved "
            "in one step with later messages, as durability='exit' does. Use session.checkout() "
            "to rewind the messages alone."
        )
    if is_question:
        return chosen
    steps = [chosen]
    for link in links:
        if link.parent == steps[-1].id and link.source == "loop":
            steps.append(link)
    if not _has_tasks(tree, steps[-1]):
        return steps[-1]
    # The tasks that are pending may be those that someone approved, so start where they were asked.
    asker = _asker_with_open_calls(tree, node)
    earlier = tree.checkpoints.links_at(asker.seq) if asker else steps
    for link in earlier:
        if tree.checkpoints.writes_at("", [link.id], [INTERRUPT]):
            return link
    first = next((link.parent for link in earlier), None)
    parent = tree.checkpoints.get("", first) if first else None
    if asker and (not earlier or (first and (parent is None or parent.pruned))):
        raise NoCheckpointError(
            f"The checkpoints before message {body.id!r} were pruned, so its tool calls could run "
            "without their approval. Use session.checkout() to rewind the messages alone."
        )
    return steps[-1]


def _has_tasks(tree: Tree, link: Link) -> bool:
    row = tree.checkpoints.get(link.ns, link.id)
    return row is not None and data_of(tree, row).has_tasks


def _asker_with_open_calls(tree: Tree, node: NodeRow) -> NodeRow | None:
    """The last message with tool calls, if the branch up to `node` lacks a result for one."""
    answered: set[str] = set()
    for row in tree.walk(node.seq):
        message = tree.bodies.load([row.latest])[row.latest].message()
        if not isinstance(message, ToolMessage):
            return row if {call.get("id") for call in calls_of(message)} - answered else None
        answered.add(message.tool_call_id)
    return None


def config_at(tree: Tree, node: NodeRow, named: Owner) -> RunnableConfig:
    config = config_of(tree.session.id, "", checkpoint_at(tree, node).id)
    config["configurable"].update({**tree.session.owner, **named})
    return config
