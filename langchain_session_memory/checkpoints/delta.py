"""DeltaChannel, which stores a value only now and then, and otherwise replays its writes."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.checkpoint.base import DeltaChannelHistory
from langgraph.constants import START
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from ..langgraph_compat import NULL_TASK_ID, get_overwrite
from ..messages import OTHER, as_message, id_of
from ..storage.codec import digest_of
from ..storage.tables.checkpoints import CheckpointRow, Link, WriteRow
from ..tree.bodies import DERIVED_ID, Body
from ..tree.tree import Tree
from ..tree.window import LoadedWindow, Window
from .values import channel_values, data_of, packed_write, unpack


def follow(
    tree: Tree, ns: str, parent_id: str, channel: str, before: LoadedWindow
) -> tuple[list[Any], int] | None:
    """The list after the parent's writes, if any, and how many leading items they left alone.

    Those leading items are not read, and stand in the list as their bodies.
    """
    writes = written(tree, ns, parent_id, channel)
    if not writes:
        return None
    bodies = [item[0] for item in before.items]
    messages, kept = _reduced(bodies, [body.id for body in bodies], writes)
    messages[kept:] = [m.value if isinstance(m, Body) else m for m in messages[kept:]]
    return messages, kept


def written(tree: Tree, ns: str, checkpoint_id: str, channel: str) -> list[Any]:
    """What the step that started at the checkpoint wrote to the messages channel."""
    rows = tree.checkpoints.writes_at(ns, [checkpoint_id], [channel])
    return unpack(tree, ns, [packed_write(tree, row) for row in rows], _coerced)


def rebuilt(
    tree: Tree, ns: str, checkpoint_id: str, channel: str, later: Sequence[Any] = ()
) -> list[Any]:
    """The checkpoint's list, and `later` writes applied to it, without trusting its window."""
    found = history(tree, ns, checkpoint_id, [channel])[channel]
    seed = found.get("seed")
    messages = list(getattr(seed, "value", seed) or ())
    writes = [*(write[2] for write in found["writes"]), *later]
    messages, _ = _reduced(messages, list(map(id_of, messages)), writes)
    return [as_message(item) or item for item in messages]


def _reduced(
    messages: list[Any], ids: list[str | None], writes: list[Any]
) -> tuple[list[Any], int]:
    """The messages after the writes, and how many leading ones those left alone.

    The graph's reducer is unknown here, so the rules are those that LangGraph's and deep agents'
    reducers share. The list only keeps the tree current: the graph replays the writes themselves.
    """
    kept, seen = len(messages), set(ids)
    for write in writes:
        overwrites, value = get_overwrite(write)
        if overwrites:
            messages, ids, seen, kept, write = [], [], set(), 0, value or []
        for message in write if isinstance(write, list) else [write]:
            known, removes = id_of(message), isinstance(message, RemoveMessage)
            if removes and known == REMOVE_ALL_MESSAGES:
                messages, ids, seen, kept = [], [], set(), 0
            elif known and known in seen and known in ids:
                place = len(ids) - 1 - ids[::-1].index(known)
                messages[place], kept = message, min(kept, place)
                if removes:
                    del messages[place], ids[place]
            elif not removes:
                messages.append(message)
                ids.append(known)
                seen.add(known)
    return messages, kept


def _coerced(body: Body) -> Any:
    return body.copy() if body.role == OTHER else body.message()


def _with_id(body: Body) -> Any:
    """The item as a replay needs it: a raw form becomes a message with the transcript's id."""
    return body.copy() if body.has_own_id else _coerced(body)


def with_ids(snapshot: list[Any], before: LoadedWindow, checkpoint_id: str) -> list[Any]:
    """The snapshot, in which each message made from a raw form has the id that its replay has."""
    places = [i for i, m in enumerate(snapshot) if isinstance(m, BaseMessage) and m.id is None]
    if not places:
        return snapshot
    named, taken = list(snapshot), set(map(id_of, snapshot))
    free = [item.body for item in before.items if item.body.id not in taken]
    free = [body for body in free if not body.has_own_id]
    for place in places:
        message = snapshot[place]
        for body in free:
            copy = message.model_copy(update={"id": body.id})
            if body.matches(copy):
                free.remove(body)
                break
        else:
            new_id = DERIVED_ID + digest_of(f"{checkpoint_id} {place}".encode())
            copy = message.model_copy(update={"id": new_id})
        named[place] = copy
    return named


def replayed(
    start: Link | CheckpointRow, channels: Iterable[str], parent_of: Callable[[str], Link | None]
) -> Iterator[tuple[Link, set[str], set[str]]]:
    """Newest first, each ancestor to replay, the channels it writes to, and those it seeds."""
    child, remaining = start, set(channels)
    while remaining and child.parent and (link := parent_of(child.parent)):
        seeded = remaining.intersection(json.loads(link.seeds))
        yield link, set() if child.outside else remaining, seeded
        child, remaining = link, remaining - seeded


def _items_in(found: DeltaChannelHistory) -> Iterator[Any]:
    """The items of the history's lists, newest first."""
    seed = found.get("seed")
    for value in (*(write[2] for write in found["writes"][::-1]), getattr(seed, "value", seed)):
        yield from value if isinstance(value, list) else ()


def history(
    tree: Tree, ns: str, checkpoint_id: str | None, channels: Sequence[str]
) -> dict[str, DeltaChannelHistory]:
    result: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
    target = tree.checkpoints.get(ns, checkpoint_id)
    if target is None:
        return result
    links: dict[str, Link] = {}

    def parent_of(parent_id: str) -> Link | None:
        if parent_id not in links:
            page = tree.checkpoints.links_from(ns, parent_id, 128 + len(links))
            links.update((link.id, link) for link in page)
        return links.get(parent_id)

    # Caching the target's window first spares decoding most bodies of the seed and the writes.
    loaded = tree.open(Window(target.leaf, target.overlays), ns, remember=True)
    counted: dict[str, set[str]] = {}
    for link, unseeded, seeded in replayed(target, channels, parent_of):
        counted[link.id] = unseeded
        if seeded and (row := tree.checkpoints.get(ns, link.id)):
            seeds = {name: v for name, v in data_of(tree, row).values.items() if name in seeded}
            for name, seed in channel_values(tree, row, seeds, remember=False).items():
                result[name]["seed"] = seed
    age = {link_id: index for index, link_id in enumerate(counted)}
    rows = tree.checkpoints.writes_at(ns, list(counted), list(channels))
    rows = [row for row in rows if row.channel in counted[row.checkpoint]]
    rows.sort(key=lambda row: -age[row.checkpoint])

    chain: list[Link | CheckpointRow] = [target, *(links[link_id] for link_id in counted)]
    given = {link.id for link in chain if link.source == "input"}
    given |= {link.parent or "" for link in chain if link.source == "update"}

    def is_input(row: WriteRow) -> bool:
        # A node's write stays as it is, since the reducer may keep dicts that are no messages.
        # A wrapper may pass no task paths, so the checkpoints' sources are asked too.
        return row.channel == tree.messages_key and (
            row.checkpoint in given or row.task_id == NULL_TASK_ID or row.task_path.endswith(START)
        )

    packed: dict[bool, list[Any]] = {True: [], False: []}
    for write in rows:
        packed[is_input(write)].append(packed_write(tree, write))
    inputs, rest = (
        iter(unpack(tree, ns, packed[True], _with_id)),
        iter(unpack(tree, ns, packed[False])),
    )
    for write in rows:
        value = next(inputs if is_input(write) else rest)
        result[write.channel]["writes"].append((write.task_id, write.channel, value))
    for channel in channels:
        tree.remember(ns, loaded, _items_in(result[channel]))
    return result
