"""What an erasure has reached in one session, and the part of that which is stored."""

from dataclasses import dataclass, field
from typing import Any

from langchain_session_memory.maintenance.block_calls import BlockCalls
from langchain_session_memory.maintenance.stand_ins import stand_in
from langchain_session_memory.storage.tables import erasures
from langchain_session_memory.tree.tree import Tree


@dataclass
class Trail:
    whole: set[str] = field(default_factory=set)
    """The bodies that lose all their text."""
    blocks: BlockCalls = field(default_factory=BlockCalls)
    """The blocks whose text is taken out of tool calls. The rest of such a message stays."""
    nodes: set[int] = field(default_factory=set)
    """The nodes that lose text in either way."""
    marks: set[str] = field(default_factory=set)
    """The erased messages, as a deep agent's files show them."""
    waiting: set[str] = field(default_factory=set)
    """The ids of the erased calls that have no result yet."""

    def replacement(self, digest: str, item: Any) -> Any:
        if digest in self.whole:
            return stand_in(item, self.waiting)
        return self.blocks.taken_from(item)


def record(tree: Tree, trail: Trail, seqs: set[int], sources: set[str]) -> None:
    """Store what it takes to erase the same again, which includes none of the text."""
    tree.session.erasures += 1
    parts = [list(seqs), list(sources), list(trail.marks), list(trail.blocks.names)]
    erasures.add(tree.tx, tree.key, tree.session.erasures, tree.codec.dump(parts))


def recorded(tree: Tree, count: int) -> tuple[Trail, set[int], set[str]]:
    """All that was passed to `record` in the session's latest `count` erasures."""
    trail, seqs, sources = Trail(), set(), set()
    for data in erasures.since(tree.tx, tree.key, tree.session.erasures - count):
        nodes, quoted, marks, blocks = tree.codec.load(data, f"a row ({tree.key}) of sm_erasures")
        seqs.update(nodes)
        sources.update(quoted)
        trail.marks.update(marks)
        trail.blocks.names.update(map(tuple, blocks))
    return trail, seqs, sources
