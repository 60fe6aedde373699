"""Showing a branch with its stored summary in place of the range that it covers."""

from collections.abc import Sequence

from ..messages import ERASED, SUMMARY, SummaryMark, is_summary_id, mark_of
from ..storage.tables.nodes import NodeRow, SummaryRow
from .bodies import Body
from .tree import Tree
from .window import LoadedWindow, WindowItem

FOLD_AFTER = 1000
"""A graph's state is folded above this many messages. Clients draw it, so it is not before."""


def stored_mark(tree: Tree, body: Body) -> SummaryMark | None:
    """The mark of a summary that this session stores. An erased or foreign one's means nothing."""
    mark = mark_of(body.value) if body.role == SUMMARY else None
    rows = tree.summaries.ending_between(mark.last, mark.last) if mark else []
    return mark if _row_of(body, rows) else None


def _row_of(body: Body, rows: list[SummaryRow]) -> SummaryRow | None:
    return next((row for row in rows if row.body == body.digest), None)


def _stored_with_id(tree: Tree, message_id: str | None) -> Body | None:
    last = tree.session.last_node
    rows = tree.summaries.ending_between(0, last) if is_summary_id(message_id) else []
    bodies = (tree.bodies.load([row.body])[row.body] for row in reversed(rows))
    return next((body for body in bodies if body.id == message_id), None)


def on_branch(tree: Tree, leaf: int, rows: list[SummaryRow]) -> list[SummaryRow]:
    """The summaries whose whole range is on the path to `leaf`."""
    if not rows:
        return []
    path = tree.path(leaf, rows[0].last)
    return [row for row in rows if path.holds(row.last)]


def branch(tree: Tree, leaf: NodeRow) -> LoadedWindow:
    """The window of the path to `leaf`. The summarised range is not read."""
    rows = on_branch(tree, leaf.seq, tree.summaries.ending_between(0, leaf.seq))
    if not rows:
        return LoadedWindow.of(leaf, tree.latest(leaf.seq))
    row = _widest(rows)
    head, tail = tree.latest(tree.node(row.first).parent), tree.latest(leaf.seq, row.last)
    return LoadedWindow.of(leaf, [*head, *_shown(tree, row, tail)])


def with_summary(tree: Tree, loaded: LoadedWindow) -> Sequence[WindowItem]:
    """The window's items with the widest summary applied, or `loaded.items` itself if none is."""
    items, leaf = loaded.items, loaded.leaf.seq
    ours = []
    for index in [index for index, item in enumerate(items) if item[0].role == SUMMARY]:
        body = items[index].body
        if not mark_of(body.value) and (stored := _stored_with_id(tree, body.id)):
            # A client sent the summary back without its mark.
            body, items = stored, [*items[:index], WindowItem(stored), *items[index + 1 :]]
        if mark := mark_of(body.value):
            ours.append((index, mark))
    index, mark = ours[-1] if ours else (0, None)
    rows = tree.summaries.ending_between(mark.last if mark else 0, leaf)
    current = _row_of(items[index].body, rows) if mark else None
    if current and any(current.first <= item.seq for item in items[:index]):
        # A client sent the summary to a graph that still held its range, so it came last.
        return with_summary(tree, loaded._replace(items=[*items[:index], *items[index + 1 :]]))
    if current:
        items = _without_repeats(items, index, current)
    if (current and rows == [current]) or not (rows or mark):
        return items
    if mark and not current:
        # The window's summary was erased or is another session's, so its range cannot be trusted.
        rows = tree.summaries.ending_between(0, leaf)
    oldest = min((item.seq for item in items if item.seq), default=0)
    rows = on_branch(tree, leaf, [row for row in rows if row == current or row.last >= oldest])
    erased = mark and not current and items[index].body.value.content == ERASED
    rows = [row for row in rows if not (mark and erased and row.last < mark.last)]
    if rows and (row := _widest(rows)) != current:
        covered = [i for i, item in enumerate(items) if row.first <= item.seq <= row.last]
        covered += [i for i, other in ours if other.last <= row.last and (current or erased)]
        if covered:
            return [*items[: min(covered)], *_shown(tree, row, items[max(covered) + 1 :])]
    if mark and erased and tree.path(leaf, mark.last).holds(mark.last):
        # The range of an erased summary is shown again, until it is summarised anew.
        restored = branch(tree, tree.node(mark.last)).items
        start = next(i for i, item in enumerate(restored) if not 0 < item.seq < mark.first)
        after = (item for item in items[index + 1 :] if not 0 < item.seq <= mark.last)
        return [*items[:index], *restored[start:], *after]
    return items


def _widest(rows: list[SummaryRow]) -> SummaryRow:
    return max(rows, key=lambda row: (row.width, row.last))


def _without_repeats(
    items: Sequence[WindowItem], index: int, row: SummaryRow
) -> Sequence[WindowItem]:
    """Drop summarised messages that a client sent again, but keep the summary's pinned one."""
    start = index + 1 + (index + 1 < len(items) and items[index + 1].body.role == "human")
    rest = [item for item in items[start:] if not row.first <= item[1] <= row.last]
    return items if start + len(rest) == len(items) else [*items[:start], *rest]


def _is_tool_step(item: WindowItem) -> bool:
    return item.body.role == "tool" or bool(getattr(item.body.value, "tool_calls", None))


def _shown(tree: Tree, row: SummaryRow, tail: Sequence[WindowItem]) -> list[WindowItem]:
    """The summary and what follows it. The latest human message stays verbatim."""
    body = tree.bodies.load([row.body])[row.body]
    mark = mark_of(body.value)
    pinned = mark.pinned if mark else 0
    if not pinned and all(map(_is_tool_step, tail)):
        pinned = row.last  # On this branch the range may end in a question that is still open.
    kept = tree.latest(pinned, pinned - 1) if pinned else []
    return [WindowItem(body), *(item for item in kept if item.body.role == "human"), *tail]


def window_at(tree: Tree, leaf: NodeRow | None) -> LoadedWindow:
    """The window of the branch that ends at `leaf`, or of the head, with its summary applied."""
    loaded = tree.head()
    if leaf is not None and leaf.seq != loaded.leaf.seq:
        loaded = _cut(loaded, leaf) or branch(tree, leaf)
    items = with_summary(tree, loaded)
    return loaded if items is loaded.items else LoadedWindow.of(loaded.leaf, items)


def state_at(tree: Tree, leaf: NodeRow | None) -> LoadedWindow:
    """`window_at`, for a graph's state, which is folded only when it has to be."""
    head = tree.head()
    if leaf is None or leaf.seq == head.leaf.seq:
        return as_state(tree, head)
    if cut := _cut(head, leaf):
        return as_state(tree, cut)
    if leaf.depth <= FOLD_AFTER and _may_stay_whole(head):
        return LoadedWindow.of(leaf, tree.latest(leaf.seq))
    return window_at(tree, leaf)


def as_state(tree: Tree, loaded: LoadedWindow) -> LoadedWindow:
    items = loaded.items if _may_stay_whole(loaded) else with_summary(tree, loaded)
    return loaded if items is loaded.items else LoadedWindow.of(loaded.leaf, items)


def _may_stay_whole(loaded: LoadedWindow) -> bool:
    items = loaded.items
    return len(items) <= FOLD_AFTER and all(item.body.role != SUMMARY for item in items)


def _cut(head: LoadedWindow, leaf: NodeRow) -> LoadedWindow | None:
    """The head up to `leaf`, with what the graph trimmed still left out. None if not shown."""
    for index, item in enumerate(head.items):
        mark = mark_of(item.body.value)
        if max(item.seq, mark.last if mark else 0) > leaf.seq:
            break
        if 0 < item.seq == leaf.seq:
            return LoadedWindow.of(leaf, head.items[: index + 1])
    return None


def conversation(tree: Tree) -> tuple[list[NodeRow], list[SummaryRow]]:
    """The nodes of every branch and their summaries, without what only a subgraph said."""
    last = tree.session.last_node
    rows = [row for row in tree.nodes.between(1, last) if not row.hidden]
    seqs = {row.seq for row in rows}
    return rows, [s for s in tree.summaries.ending_between(0, last) if s.last in seqs]
