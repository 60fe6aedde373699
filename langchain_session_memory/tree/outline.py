"""A session's branches as rows to draw, with the middle of straight stretches skipped."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.storage.tables.summaries import SummaryRow
from langchain_session_memory.tree.tree import Tree


class Row(NamedTuple):
    level: int
    """How many side branches deep the node is."""
    node: NodeRow
    starts_branch: bool
    skipped: int
    """How many nodes are left out just above this row."""


def conversation(tree: Tree) -> tuple[list[NodeRow], list[SummaryRow]]:
    """The nodes of every branch and their summaries, without what only a subgraph said."""
    last = tree.session.last_node
    rows = [row for row in tree.nodes.between(1, last) if not row.hidden]
    seqs = {row.seq for row in rows}
    return rows, [s for s in tree.summaries.ending_between(0, last) if s.last in seqs]


def outline(rows: Sequence[NodeRow], marked: set[int] | None) -> Iterator[Row]:
    """The rows to draw. Forks, leaves and marked nodes always get one; with None, all nodes do.

    At a fork the largest subtree goes straight on and the others are indented, so the level stays
    below log2 of the number of nodes, however often an answer was regenerated.
    """
    children: dict[int, list[NodeRow]] = defaultdict(list)
    sizes: Counter[int] = Counter()
    for row in reversed(rows):
        children[row.parent].append(row)
        sizes[row.parent] += sizes[row.seq] + 1

    def below(seq: int, level: int) -> Iterator[Row]:
        """The rows of a node's children, last first, because a stack reverses them."""
        if children[seq]:
            main = max(children[seq], key=lambda child: sizes[child.seq])
            yield Row(level, main, False, 0)
            yield from (Row(level + 1, c, True, 0) for c in children[seq] if c is not main)

    stack = list(below(0, 0))
    plain: list[Row] = []
    while stack:
        item = stack.pop()
        seq, parent = item.node.seq, item.node.parent
        stack += below(seq, item.level)
        is_straight = parent and len(children[parent]) == len(children[seq]) == 1
        if marked is not None and is_straight and seq not in marked:
            plain.append(item)
            continue
        if len(plain) == 1:
            yield plain.pop()
        yield item._replace(skipped=len(plain))
        plain = []
