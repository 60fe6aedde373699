"""Aligning a message list, one to one, with the items of a window."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from langchain_session_memory.messages import id_of
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.window import CHUNK, LoadedWindow, WindowItem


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
    while kept < end:
        stop = kept + CHUNK
        if kept % CHUNK == 0 and stop <= end and loaded.chunk(kept)[0].matches(values[kept:stop]):
            kept = stop
        elif items[kept][0].matches(values[kept]):
            kept += 1
        else:
            break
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
