"""Saving checkpoints and pending writes, for the graph or for a change made outside it."""

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, TASKS
from langgraph.constants import START

from ..errors import InvalidInputError, SessionBusyError
from ..langgraph_compat import (
    CHECKPOINT_FORMAT,
    COUNTERS,
    DEEP_SUMMARY,
    NULL_TASK_ID,
    TRIGGERS,
    DeltaSnapshot,
    get_overwrite,
)
from ..messages import calls_of, id_of
from ..storage.schema import UNPRUNED
from ..storage.tables import checkpoints
from ..storage.tables.checkpoints import CheckpointRow, WriteRow
from ..tree.recorder import Author, Mode, Recorder
from ..tree.tree import Tree
from ..tree.unit_of_work import NotYetError
from ..tree.window import EMPTY, LoadedWindow, Window
from ..validation import check_text, storable
from . import delta
from . import values as transcript_channel
from .values import AS_LIST, AS_SNAPSHOT, CheckpointData, Packed, Packer, data_of, slots_of

if TYPE_CHECKING:
    from ..runs.own_edits import OwnEdits

_UNAPPLIED = "unapplied_writes"
"""The key, in an update's metadata, of how many writes it holds for the graph to apply."""


class _Look(NamedTuple):
    began: str
    """An id of the kind that checkpoints have. Within one process those only ever rise."""
    messages: Sequence[Any]
    loaded: LoadedWindow


class LastLooks:
    """For each namespace of one run, the list that was last compared, and the window it gave.

    LangGraph saves in the background, so a quick graph makes several checkpoints while the first is
    being saved. A comparison that began after a checkpoint was made holds for that one too.
    """

    def __init__(self) -> None:
        self._looks: dict[str, _Look] = {}

    def record(
        self, recorder: Recorder, base: LoadedWindow, messages: list[Any], ns: str, made: str
    ) -> LoadedWindow:
        """`Recorder.record`, for the messages of the checkpoint whose id is `made`."""
        began, kept, messages = str(uuid6()), 0, list(messages)
        last = self._looks.get(ns)
        if (
            last
            and last.loaded is base
            and made < last.began
            and len(last.messages) <= len(messages)
            and all(map(is_, last.messages, messages))
        ):
            began, kept = last.began, len(last.messages)
        loaded = recorder.record(base, messages, kept)
        self._looks[ns] = _Look(began, messages, loaded)
        return loaded


class Address(NamedTuple):
    """A checkpoint within a session. With no id, the newest of its namespace, or none."""

    ns: str
    id: str | None


def window_of(tree: Tree, address: Address) -> LoadedWindow | None:
    """The window of a checkpoint, if that is stored."""
    if address == ("", tree.session.checkpoint):
        return tree.head()
    row = tree.checkpoints.get(*address) if address.id else None
    return row and tree.open(Window(row.leaf, row.overlays), row.ns)


def save_checkpoint(
    tree: Tree,
    parent: Address,
    checkpoint: Mapping[str, Any],
    metadata: Mapping[str, Any],
    *,
    can_wait: bool = False,
    looks: LastLooks | None = None,
    edits: "OwnEdits | None" = None,
    is_head: bool | None = None,
) -> None:
    """Store a checkpoint: its messages as a window on the tree, and its other channels packed.

    With `can_wait`, it waits for the step's writes where it would otherwise have to guess.
    `is_head` is as for `save_data`. A run's checkpoint whose state cannot be rebuilt is not kept.
    """
    ns = parent.ns
    stored = window_of(tree, parent)
    orphan = stored is None and bool(parent.id) and not ns
    before = stored or (tree.head() if orphan else EMPTY)
    channels = transcript_channel.expanded(tree, *parent, checkpoint["channel_values"])
    value = channels.get(tree.messages_key)
    form = AS_SNAPSHOT if isinstance(value, DeltaSnapshot) else AS_LIST
    items = value.value if isinstance(value, DeltaSnapshot) else value
    if type(items) is not list:
        items, form = None, ""
    elif form == AS_SNAPSHOT:
        items = delta.with_ids(items, before, checkpoint["id"])

    loaded, kept = before, 0
    if tree.messages_key not in channels and tree.messages_key in checkpoint["channel_versions"]:
        followed = parent.id and delta.follow(tree, ns, parent.id, tree.messages_key, before)
        items, kept = followed or (None, 0)
        if parent.id and not ns and not before.leaf.seq and metadata.get("step", 0) > 0:
            # Earlier steps ran under another `messages_key`, so their messages join the tree now.
            writes = delta.written(tree, ns, parent.id, tree.messages_key)
            items = delta.rebuilt(tree, ns, parent.id, tree.messages_key, writes)
    elif items is None and before.items and (ns or tree.messages_key in channels):
        # A root graph with no messages channel skips this, and so leaves the chat history alone.
        loaded = LoadedWindow.of(before.leaf, ())
    if edits and (form or tree.messages_key not in channels):
        held = [item.body for item in before.items] if items is None else items
        items, kept, form = edits.applied(held, checkpoint["id"]), 0, form or AS_LIST
        channels = {**channels, tree.messages_key: items}
    if items is not None:
        # A subgraph starts from the root's messages, so that it can reuse their nodes.
        base = tree.head() if ns and items and not before.items else before
        author = _author(checkpoint, metadata) if base is stored else Author.UNKNOWN
        wrote_removal = partial(_wrote_removal, tree, parent, can_wait)
        recorder = Recorder(tree, Mode.HIDDEN if ns else Mode.VISIBLE, author, wrote_removal)
        if looks and form:
            loaded = looks.record(recorder, base, items, ns, checkpoint["id"])
        else:
            loaded = recorder.record(base, items, kept)
        if edits:
            loaded = edits.after_results(loaded)
            metadata = {**metadata, **edits.marks(loaded)}
    tree.remember(ns, loaded, (items or ()) if form else ())

    packer = Packer(tree, ns, tree.messages_key, checkpoint["id"])
    values: dict[str, Packed | str] = {
        name: form if form and name == tree.messages_key else packer.pack(name, held)
        for name, held in channels.items()
    }
    if orphan and loaded.items and tree.messages_key not in channels:
        # The parent was pruned or cleared during the run, so a DeltaChannel has nothing to replay.
        values[tree.messages_key] = AS_LIST
    fields = {name: v for name, v in checkpoint.items() if name not in ("id", "channel_values")}
    replayed = metadata.get(COUNTERS, {}).keys() & checkpoint["channel_versions"].keys()
    if orphan and is_head is not None and replayed - {tree.messages_key, *channels}:
        return  # As the head, it would show those DeltaChannels as empty.
    data = CheckpointData(fields, dict(metadata), values)
    save_data(tree, parent, checkpoint["id"], data, loaded, is_head=is_head)


def _author(checkpoint: Mapping[str, Any], metadata: Mapping[str, Any]) -> Author:
    # The step that applies the input empties START, which so gets that step's version.
    versions = checkpoint["channel_versions"]
    is_input = START in versions and versions[START] == max(versions.values())
    return Author.NODE if metadata.get("source") == "loop" and not is_input else Author.CALLER


def _wrote_removal(tree: Tree, parent: Address, can_wait: bool) -> bool:
    """Whether the step asked for messages to go. With no writes to tell, it probably did."""
    writes = delta.written(tree, parent.ns, str(parent.id), tree.messages_key)
    if not writes and can_wait:
        raise NotYetError(partial(time.sleep, 0.02))
    items = (item for write in writes for item in (write if isinstance(write, list) else [write]))
    return not writes or any(isinstance(i, RemoveMessage) or get_overwrite(i)[0] for i in items)


def save_data(
    tree: Tree,
    parent: Address,
    checkpoint_id: str,
    data: CheckpointData,
    loaded: LoadedWindow,
    *,
    outside: bool = False,
    is_head: bool | None = None,
) -> None:
    """Store a checkpoint's row, and move the head if `is_head` or, with None, if it is newest."""
    session, head = tree.session, tree.session.checkpoint or ""
    is_aside = is_head is False and not parent.ns
    if parent.ns:
        is_head = False
    elif is_head is None:
        is_head = checkpoint_id >= head or _is_later(parent.id, checkpoint_id, head)
    if is_head and checkpoint_id < head:
        session.era += 1
    source, run_id = data.metadata.get("source"), data.metadata.get("run_id")
    row = CheckpointRow(
        ns=parent.ns,
        id=check_text(checkpoint_id, "checkpoint id"),
        parent=parent.id,
        source=source and storable(str(source)),
        run_id=run_id and storable(str(run_id)),
        leaf=loaded.window.leaf,
        overlays=loaded.window.overlays,
        seeds=checkpoints.seeds_of(data.values),
        outside=outside,
        pruned=False,
        data=tree.codec.dump(list(data)),
        era=session.era,
    )
    tree.checkpoints.put(row)
    session.most_kept = UNPRUNED
    if is_head:
        # Two indexes hold updated_at, so a step that leaves the messages alone does not write it.
        is_news = loaded.window != tree.head_window or source != "loop"
        tree.move_head(checkpoint_id, loaded.leaf, loaded.window.overlays, is_news=is_news)
    elif is_aside:
        make_newest(tree, "", head)


def make_newest(tree: Tree, ns: str, checkpoint_id: str) -> None:
    """Order a stored checkpoint after all the others, whatever their ids."""
    tree.session.era += 1
    tree.checkpoints.set_era(ns, checkpoint_id, tree.session.era)


def _is_later(parent_id: str | None, checkpoint_id: str, head: str) -> bool:
    """Whether a checkpoint follows a head with a higher id. Ids come from each worker's clock."""
    return parent_id == head or (bool(parent_id) and checkpoint_id <= str(uuid6()) < head)


def save_writes(
    tree: Tree,
    at: Address,
    writes: Sequence[tuple[str, Any]],
    task_id: str,
    task_path: str,
) -> None:
    packer = Packer(tree, at.ns, tree.messages_key, f"{at.id} {task_id}")
    rows = [
        WriteRow(
            task_path=check_text(task_path, "task path"),
            task_id=check_text(task_id, "task id"),
            idx=WRITES_IDX_MAP.get(channel, index),
            ns=at.ns,
            checkpoint=str(at.id),
            channel=check_text(channel, "channel name"),
            data=tree.codec.dump(packer.pack(channel, value)),
        )
        for index, (channel, value) in enumerate(writes)
    ]
    tree.checkpoints.add_writes(rows)


def save_imported_writes(
    tree: Tree, at: Address, writes: Iterable[tuple[str, str, str, Any]]
) -> None:
    """Save the writes of several tasks. Each is a task's path and id, a channel and a value."""
    for (path, task), own in groupby(writes, lambda write: write[:2]):
        # Errors and interrupts have fixed indexes. Put last, they do not shift the other writes'.
        pairs = sorted((write[2:] for write in own), key=lambda w: w[0] in WRITES_IDX_MAP)
        save_writes(tree, at, pairs, task, path)


def next_version(current: Any) -> Any:
    """A channel's next version. It sorts with the official savers', so imported threads go on."""
    if isinstance(current, int | float):
        return current + 1
    return f"{int((current or '0').partition('.')[0]) + 1:032}"


def refuse_if_paused(tree: Tree) -> None:
    """Raise if the head has pending writes that a change from outside the graph would drop."""
    head = tree.session.checkpoint
    writes = tree.checkpoints.writes_at("", [head]) if head else []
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


def refuse_if_dispatched(tree: Tree, messages: list[BaseMessage]) -> None:
    """Raise if the messages change a tool call of which a pending task has its own copy."""
    items = tree.head().items
    if not items or items[-1].body.role != "ai" or not tree.session.checkpoint:
        return
    asking = items[-1].body.message()
    ids = {call.get("id") for call in calls_of(asking)}
    edits = any(m.id == asking.id and calls_of(m) != calls_of(asking) for m in messages)
    if ids and (edits or any(getattr(m, "tool_call_id", "") in ids for m in messages)):
        row = tree.checkpoints.get("", tree.session.checkpoint)
        if row and data_of(tree, row).values.get(TASKS, [[]]) != [[]]:
            raise SessionBusyError(
                f"The tool calls of session {tree.session.id!r} are about to run as they stand. "
                "Change them with the graph's update_state(), or drop them with session.checkout()."
            )


def save_update(
    tree: Tree,
    loaded: LoadedWindow,
    *,
    keep_tasks: bool,
    parent: Address | None = None,
    unapplied: Sequence[WriteRow] = (),
    aside: str | None = None,
) -> None:
    """Make `loaded` current, with the rest of the state as it is at `parent` or the head.

    `unapplied` are writes that belong to that state. Only the graph has the reducers for them, so
    they are stored as the null task's, which it applies on loading. Later updates pass them on.
    With `aside`, the checkpoint gets that id and does not become the head.
    """
    parent = parent or Address("", tree.session.checkpoint)
    row = tree.checkpoints.get(*parent) if parent.id else None
    blank = {"v": CHECKPOINT_FORMAT, "channel_versions": {}, "versions_seen": {}}
    fields, before, values = data = data_of(tree, row) if row else CheckpointData(blank, {}, {})
    if row and _is_other_key(tree, row, data):
        raise InvalidInputError(
            f"Session {tree.session.id!r} was not saved with messages_key={tree.messages_key!r}, "
            "so this change would overwrite its graph's messages. Run the graph once first."
        )

    versions = fields["channel_versions"]
    versions[tree.messages_key] = next_version(max(versions.values(), default=None))
    fields.update(ts=datetime.now(UTC).isoformat(), updated_channels=None)
    values = {name: v for name, v in values.items() if keep_tasks or not name.startswith(TRIGGERS)}
    values[tree.messages_key] = AS_LIST
    if row and DEEP_SUMMARY in values:
        old = [item.seq for item in tree.open(Window(row.leaf, row.overlays), row.ns).items]
        if old != [item.seq for item in loaded.items[: len(old)]]:
            values[DEEP_SUMMARY] = [None]
    parents = before.get("parents", {}) if keep_tasks else {}
    metadata = {"source": "update", "step": before.get("step", -1) + 1, "parents": parents}
    if counters := {k: v for k, v in before.get(COUNTERS, {}).items() if k != tree.messages_key}:
        metadata[COUNTERS] = counters
    if row and not unapplied and _UNAPPLIED in before:
        writes = tree.checkpoints.writes_at(row.ns, [row.id])
        held = range(before[_UNAPPLIED])
        unapplied = [w for w in writes if w.task_id == NULL_TASK_ID and w.idx in held]
    if unapplied:
        metadata[_UNAPPLIED] = len(unapplied)

    checkpoint_id = aside or str(uuid6(clock_seq=metadata["step"]))
    data = CheckpointData(fields, metadata, values)
    save_data(tree, parent, checkpoint_id, data, loaded, outside=True, is_head=not aside)
    tree.remember(parent.ns, loaded)
    moved = [
        write._replace(checkpoint=checkpoint_id, task_id=NULL_TASK_ID, task_path="", idx=index)
        for index, write in enumerate(unapplied)
    ]
    tree.checkpoints.add_writes(moved)


def _is_other_key(tree: Tree, row: CheckpointRow, data: CheckpointData) -> bool:
    """Whether the checkpoint's window is not its messages, because `messages_key` has changed."""
    if any(isinstance(v, str) for name, v in data.values.items() if name != tree.messages_key):
        return True
    value = data.values.get(tree.messages_key)
    if value is not None or tree.messages_key not in data.fields["channel_versions"]:
        return isinstance(value, list) and bool(slots_of(value))
    # A DeltaChannel's window follows its writes, so one from another key differs at its start.
    held = delta.rebuilt(tree, row.ns, row.id, tree.messages_key)
    shown = tree.open(Window(row.leaf, row.overlays), row.ns).items
    return bool(held) and not (shown and id_of(held[0]) == shown[0].body.id)
