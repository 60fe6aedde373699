"""Showing a branch with its stored summary in place of the range that it covers."""

from collections.abc import Sequence

from langchain_session_memory.messages import ERASED, SUMMARY, mark_of
from langchain_session_memory.storage.tables import summaries
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.storage.tables.summaries import SummaryRow
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import Contents, Entry


def on_branch(tree: Tree, leaf: int, rows: list[SummaryRow]) -> list[SummaryRow]:
    """The summaries whose whole range is on the path to `leaf`."""
    if not rows:
        return []
    path = tree.path(leaf, rows[0].last)
    return [row for row in rows if path.holds(row.last)]


def branch(tree: Tree, leaf: NodeRow) -> Contents:
    """The window of the path to `leaf`. The summarised range is not read."""
    rows = on_branch(tree, leaf.seq, summaries.ending_between(tree.tx, tree.key, 0, leaf.seq))
    if not rows:
        return Contents.of(leaf, tree.latest(leaf.seq))
    row = _widest(rows)
    head, tail = tree.latest(tree.node(row.first).parent), tree.latest(leaf.seq, row.last)
    return Contents.of(leaf, [*head, *_shown(tree, row, tail)])


def folded(tree: Tree, contents: Contents) -> Sequence[Entry]:
    """The window's entries, with the widest summary applied. The same object if none applies."""
    entries, leaf = contents.entries, contents.leaf.seq
    ours = [
        (index, mark)
        for index, entry in enumerate(entries)
        if entry[0].role == SUMMARY and (mark := mark_of(entry.body.value))
    ]
    index, mark = ours[-1] if ours else (0, None)
    rows = summaries.ending_between(tree.tx, tree.key, mark.last if mark else 0, leaf)
    current = next((row for row in rows if mark and row.body == entries[index].body.digest), None)
    if current:
        entries = _without_repeats(entries, index, current)
    if current and rows == [current]:
        return entries
    if mark and not current:
        # It was erased, or pasted in from another session, so its numbers mean nothing here.
        rows = summaries.ending_between(tree.tx, tree.key, 0, leaf)
    oldest = min((entry.seq for entry in entries if entry.seq), default=0)
    rows = on_branch(tree, leaf, [row for row in rows if row == current or row.last >= oldest])
    erased = mark and not current and entries[index].body.value.content == ERASED
    rows = [row for row in rows if not (mark and erased and row.last < mark.last)]
    if rows and (row := _widest(rows)) != current:
        covered = [i for i, entry in enumerate(entries) if row.first <= entry.seq <= row.last]
        covered += [i for i, other in ours if other.last <= row.last and (current or erased)]
        if covered:
            return [*entries[: min(covered)], *_shown(tree, row, entries[max(covered) + 1 :])]
    if mark and erased and tree.path(leaf, mark.last).holds(mark.last):
        # Its summary was erased, so the range is shown again until it is summarised anew.
        unfolded = branch(tree, tree.node(mark.last)).entries
        start = next(i for i, entry in enumerate(unfolded) if not 0 < entry.seq < mark.first)
        after = (entry for entry in entries[index + 1 :] if not 0 < entry.seq <= mark.last)
        return [*entries[:index], *unfolded[start:], *after]
    return entries


def _widest(rows: list[SummaryRow]) -> SummaryRow:
    return max(rows, key=lambda row: (row.width, row.last))


def _without_repeats(entries: Sequence[Entry], index: int, row: SummaryRow) -> Sequence[Entry]:
    """Drop summarised messages that were sent again. A pinned one is right after the summary."""
    start = index + 1 + (index + 1 < len(entries) and entries[index + 1].body.role == "human")
    rest = [entry for entry in entries[start:] if not row.first <= entry[1] <= row.last]
    return entries if start + len(rest) == len(entries) else [*entries[:start], *rest]


def _is_tool_step(entry: Entry) -> bool:
    return entry.body.role == "tool" or bool(getattr(entry.body.value, "tool_calls", None))


def _shown(tree: Tree, row: SummaryRow, tail: Sequence[Entry]) -> list[Entry]:
    """The summary and what follows it. The latest human message stays verbatim."""
    body = tree.bodies.load([row.body])[row.body]
    mark = mark_of(body.value)
    pinned = mark.pinned if mark else 0
    if not pinned and all(map(_is_tool_step, tail)):
        pinned = row.last  # On this branch the range may end in a question that is still open.
    kept = tree.latest(pinned, pinned - 1) if pinned else []
    return [Entry(body), *(entry for entry in kept if entry.body.role == "human"), *tail]


def contents_at(tree: Tree, leaf: NodeRow | None) -> Contents:
    """The window of the branch that ends at `leaf`, or of the head, with its summary applied."""
    contents = tree.head()
    if leaf is not None and leaf.seq != contents.leaf.seq:
        contents = _cut(contents, leaf) or branch(tree, leaf)
    entries = folded(tree, contents)
    return contents if entries is contents.entries else Contents.of(contents.leaf, entries)


def _cut(head: Contents, leaf: NodeRow) -> Contents | None:
    """The head as far as `leaf`, which keeps what the graph removed or summarised before it."""
    for index, entry in enumerate(head.entries):
        mark = mark_of(entry.body.value)
        if max(entry.seq, mark.last if mark else 0) > leaf.seq:
            break
        if 0 < entry.seq == leaf.seq:
            return Contents.of(leaf, head.entries[: index + 1])
    return None
