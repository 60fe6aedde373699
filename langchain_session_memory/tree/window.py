"""Windows, and aligning a message list with one.

A window is what a messages channel held: a leaf, and the overlays on the path to it.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..errors import StorageError
from ..messages import id_of
from ..storage.codec import compress, decompress
from ..storage.tables.nodes import ROOT, NodeRow
from .bodies import Body

_VERSION = 1


class Window(NamedTuple):
    leaf: int
    overlays: bytes


class Overlay(NamedTuple):
    """Shows the path after node `after`, through node `last`, as other messages."""

    after: int
    last: int
    shown: list[str | tuple[int, int]]
    """The digest of a body that is not a node, or a node and its revision number."""


class WindowItem(NamedTuple):
    """One message of a window. `seq` is 0 if it is not a node."""

    body: Body
    seq: int = 0
    parent: int = 0
    revision: int = 0


class LoadedWindow(NamedTuple):
    """A window with its messages read."""

    window: Window
    leaf: NodeRow
    items: Sequence[WindowItem]

    def size(self) -> int:
        return sum([item[0].size for item in self.items])

    @classmethod
    def of(cls, leaf: NodeRow, items: Sequence[WindowItem]) -> "LoadedWindow":
        return cls(Window(leaf.seq, pack(overlays_of(leaf.seq, items))), leaf, items)


EMPTY = LoadedWindow(Window(0, b""), ROOT, ())


def overlays_of(leaf: int, items: Iterable[WindowItem]) -> list[Overlay]:
    """The overlays that turn the path to `leaf` into these items. No two are adjacent."""
    overlays = []
    previous = 0
    shown: list[str | tuple[int, int]] = []
    for body, seq, parent, revision in items:
        if seq <= previous or revision:
            shown.append((seq, revision) if seq else body.digest)
            continue
        if shown or parent != previous:
            overlays.append(Overlay(previous, parent, shown))
            shown = []
        previous = seq
    if shown or previous != leaf:
        overlays.append(Overlay(previous, leaf, shown))
    return overlays


def pack(overlays: list[Overlay]) -> bytes:
    # Nodes are written as differences, so that a graph that revises every answer compresses well.
    if not overlays:
        return b""
    packed: list[object] = [_VERSION]
    position = 0
    for after, last, shown in overlays:
        parts: list[object] = []
        previous = after
        for part in shown:
            if isinstance(part, str):
                parts.append(part)
            else:
                parts.append([part[0] - previous, part[1]])
                previous = part[0]
        packed.append([after - position, last - after, *parts])
        position = last
    return compress(json.dumps(packed, separators=(",", ":")).encode())


def unpack(data: bytes) -> list[Overlay]:
    if not data:
        return []
    try:
        version, *packed = json.loads(decompress(data))
        if version != _VERSION:
            raise ValueError(f"unknown version {version}")
    except Exception as error:
        raise StorageError(f"Cannot decode the overlays {data[:40]!r}: {error!r}.") from error
    overlays = []
    position = 0
    for gap, width, *parts in packed:
        after = previous = position + gap
        shown: list[str | tuple[int, int]] = []
        for part in parts:
            if not isinstance(part, str):
                previous += part[0]
                part = (previous, part[1])
            shown.append(part)
        position = after + width
        overlays.append(Overlay(after, position, shown))
    return overlays


class Match(NamedTuple):
    """A message of the list, and the window item that it continues. A new message has none."""

    body: Body
    item: WindowItem | None

    @property
    def seq(self) -> int:
        return self.item.seq if self.item else 0

    @property
    def is_edit(self) -> bool:
        """Whether the message gives a node new content. Gaining an id is not an edit."""
        if self.item is None or not self.item.seq:
            return False
        return self.body.digest != self.item.body.digest and self.body.id == self.item.body.id


def shared_prefix(loaded: LoadedWindow, values: Sequence[Any], kept: int = 0) -> int:
    """How many leading values certainly equal the window's. The first `kept` are not compared."""
    items, end = loaded.items, min(len(loaded.items), len(values))
    while kept < end and items[kept][0].matches(values[kept]):
        kept += 1
    return kept


def bodies_of(
    values: Sequence[Any], items: Sequence[WindowItem], encode: Callable[[Any], Body]
) -> list[Body]:
    """The values' bodies. Encoding is slow, so the body of an equal window item is reused."""
    known = {item.body.id: item.body for item in items}
    return [
        body if (body := known.get(id_of(value))) and body.matches(value) else encode(value)
        for value in values
    ]


def align(items: Sequence[WindowItem], bodies: Sequence[Body]) -> list[Match]:
    """Match equal bodies first, then those that share an id, then those that only gained one."""
    places: list[int | None] = [None] * len(bodies)
    by_digest: dict[str, deque[int]] = defaultdict(deque)
    for place, item in enumerate(items):
        by_digest[item.body.digest].append(place)

    cursor = -1
    for index, body in enumerate(bodies):
        equal = by_digest[body.digest]
        # A message with no id matches only in order, or a second "yes" would pass for the first.
        while equal and not body.has_own_id and equal[0] < cursor:
            equal.popleft()
        if equal:
            places[index] = cursor = equal.popleft()

    free = set(range(len(items))).difference(places)
    by_id: dict[str | None, deque[int]] = defaultdict(deque)
    for place in sorted(free):
        if items[place].body.id is not None:
            by_id[items[place].body.id].append(place)

    cursor = -1
    for index, body in enumerate(bodies):
        found = places[index]
        if found is None and by_id[body.id]:
            found = by_id[body.id].popleft()
        elif found is None and cursor + 1 in free and _gained_id(items[cursor + 1].body, body):
            found = cursor + 1
        if found is not None:
            places[index] = cursor = found
            free.discard(found)
    return [
        Match(body, None if place is None else items[place])
        for body, place in zip(bodies, places, strict=True)
    ]


def _gained_id(old: Body, new: Body) -> bool:
    return not old.has_own_id and (old.role, old.content) == (new.role, new.content)
