"""A graph's state in an export: the newest checkpoint of each namespace, and storing it again."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..checkpoints import delta
from ..checkpoints.edits import is_lasting
from ..checkpoints.save import Address, save_data, save_imported_writes, save_writes
from ..checkpoints.values import (
    AS_LIST,
    CheckpointData,
    Packed,
    Packer,
    channel_values,
    data_of,
    packed_write,
    unpack,
)
from ..langgraph_compat import COUNTERS, NULL_TASK_ID, TRIGGERS
from ..storage.codec import digest_of
from ..storage.tables.checkpoints import CheckpointRow
from ..tree.tree import Tree
from ..tree.window import LoadedWindow, Window, WindowItem
from .lines import Replay, Shown, StateLine, TaskWrite, Value, dumps

_BOOKKEEPING = {"source", "step", "parents", COUNTERS}


def shown(tree: Tree, window: Window, ns: str) -> list[Shown] | None:
    """A window's items. None if it shows its whole path, each node in its latest revision."""
    items = [item for item in tree.open(window, ns).items if item.body.is_message]
    latest = {row.seq: row.latest for row in tree.nodes.get(item.seq for item in items)}

    def form(item: WindowItem) -> Shown:
        if not item.seq:
            return item.body.message()
        return item.seq if item.body.digest == latest[item.seq] else (item.seq, item.body.message())

    forms = list(map(form, items))
    is_whole = len(forms) == tree.node(window.leaf).depth and all(type(f) is int for f in forms)
    return None if is_whole and sorted(latest) == forms else forms


def state_lines(tree: Tree) -> Iterator[StateLine]:
    newest = {link.ns: link for link in tree.checkpoints.links() if not link.pruned}
    head, written = newest.get(""), set[str]()

    def keeps(is_over: bool, name: str, value: Value) -> bool:
        """Note a channel's value, and say whether its line is to hold it."""
        is_new = (digest := digest_of(dumps([name, value]).encode())) not in written
        written.add(digest)
        return is_new or not is_over

    for ns, link in newest.items():
        # A subgraph that has served its one task never runs again. Each holds a copy of much that
        # the graph has, such as a deep agent's files, which is left out.
        is_over = bool(ns and head and not is_lasting(ns) and link.order < head.order)
        if row := tree.checkpoints.get(ns, link.id):
            line = _line(tree, row, is_over)
            line.values = {n: v for n, v in line.values.items() if keeps(is_over, n, v)}
            for name, replay in line.replays.items():
                if replay.seed and not keeps(is_over, name, replay.seed):
                    replay.seed = None
                replay.writes = [v for v in replay.writes if keeps(is_over, name, v)]
            line.replays = {n: r for n, r in line.replays.items() if r.seed or r.writes}
            # A subgraph's messages, or the run's own metadata, are worth a line by themselves.
            has_more = not is_over and (ns or line.metadata.data.keys() - _BOOKKEEPING)
            if line.values or line.replays or line.writes or has_more:
                yield line


def _line(tree: Tree, row: CheckpointRow, is_over: bool) -> StateLine:
    fields, metadata, values = data_of(tree, row)
    packed = {name: held for name, held in values.items() if not isinstance(held, str)}
    # A DeltaChannel has no value of its own between two snapshots.
    absent = [
        n for n in fields["channel_versions"] if n not in values and not n.startswith(TRIGGERS)
    ]
    listed = [*(values.keys() - packed.keys()), *(n for n in absent if n == tree.messages_key)]
    conversation = next(iter(listed), None)
    if COUNTERS in metadata:
        metadata[COUNTERS] = {k: v for k, v in metadata[COUNTERS].items() if k != conversation}
    replayed = delta.history(tree, row.ns, row.id, [n for n in absent if n != conversation])
    rows = tree.checkpoints.writes_at(row.ns, [row.id])
    written = unpack(tree, row.ns, [packed_write(tree, write) for write in rows])
    has_window = row.ns and not is_over
    return StateLine(
        ns=row.ns,
        id=row.id,
        parent=row.parent,
        checkpoint=Value.of(fields),
        metadata=Value.of(metadata),
        conversation=None if is_over else conversation,
        node=row.leaf if has_window else 0,
        window=shown(tree, Window(row.leaf, row.overlays), row.ns) if has_window else None,
        values={
            name: Value.of(held)
            for name, held in channel_values(tree, row, dict(packed), remember=False).items()
        },
        replays={
            name: Replay(
                seed=Value.of(found["seed"]) if "seed" in found else None,
                writes=[Value.of(write[2]) for write in found["writes"]],
            )
            for name, found in replayed.items()
        },
        writes=[
            TaskWrite(
                task_path=w.task_path, task_id=w.task_id, channel=w.channel, value=Value.of(v)
            )
            for w, v in zip(rows, written, strict=True)
        ],
    )


def check_state(line: StateLine) -> None:
    """Raise `ValueError` unless a graph could load the line."""
    fields = line.checkpoint.read()
    parts = (
        [fields.get(n) for n in ("channel_versions", "versions_seen")]
        if isinstance(fields, dict)
        else [None]
    )
    if not all(isinstance(part, dict) for part in [*parts, line.metadata.read()]):
        raise ValueError("its checkpoint or its metadata is not as LangGraph makes them")
    if line.parent == line.id or (line.replays and not line.parent):
        raise ValueError("it needs another checkpoint for its parent")
    replayed = (v for replay in line.replays.values() for v in (replay.seed, *replay.writes) if v)
    for value in (*line.values.values(), *replayed, *(write.value for write in line.writes)):
        value.read()


def store_state(tree: Tree, line: StateLine, loaded: LoadedWindow) -> None:
    """Store the checkpoint under its own id, so that a pause in it can be resumed."""
    fields, metadata = line.checkpoint.read(), line.metadata.read()

    def packed(values: Mapping[str, Value | None], salt: str) -> dict[str, Packed | str]:
        packer = Packer(tree, line.ns, tree.messages_key, salt)
        found: dict[str, Any] = {n: packer.pack(n, v.read()) for n, v in values.items() if v}
        return found | ({line.conversation: AS_LIST} if line.conversation else {})

    if line.replays and line.parent:
        # One hidden parent stands for all the ancestors that the DeltaChannels replay.
        seeds = packed({name: replay.seed for name, replay in line.replays.items()}, line.parent)
        data = CheckpointData(fields, {"source": "loop"}, seeds)
        save_data(tree, Address(line.ns, None), line.parent, data, loaded, is_head=not line.ns)
        writes = [(name, v.read()) for name, replay in line.replays.items() for v in replay.writes]
        save_writes(tree, Address(line.ns, line.parent), writes, NULL_TASK_ID, "")
        tree.checkpoints.mark_pruned(line.ns, [line.parent])
    data = CheckpointData(fields, metadata, packed(line.values, line.id))
    outside = metadata.get("source") == "update" and not line.replays
    save_data(
        tree, Address(line.ns, line.parent), line.id, data, loaded, outside=outside, is_head=True
    )
    pending = ((w.task_path, w.task_id, w.channel, w.value.read()) for w in line.writes)
    save_imported_writes(tree, Address(line.ns, line.id), pending)
