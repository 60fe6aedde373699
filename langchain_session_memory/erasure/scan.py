"""One reading of everything that a session holds, from which an erasure traces its copies."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from langchain_session_memory.checkpoints.prune import all_checkpoints
from langchain_session_memory.checkpoints.values import digests_in, packed_write
from langchain_session_memory.messages import OTHER, calls_of
from langchain_session_memory.tree.stand_ins import tool_of
from langchain_session_memory.tree.tree import Tree, pages


class Step(NamedTuple):
    """A checkpoint's place in the tree."""

    leaf: int
    added: list[int]
    """The nodes that its tasks added to the conversation."""


class Result(NamedTuple):
    """A tool's result, with the name and the arguments of its call as far as they are known."""

    digest: str
    message: Any
    name: str | None
    args: dict[str, Any]


class Scan:
    def __init__(self, tree: Tree) -> None:
        tree.bodies.flush()
        self.tree = tree
        self.labels = {b.digest: b for b in tree.blobs.labels() if b.kind != OTHER}
        self.rows = {r.seq: r for r in tree.nodes.between(1, tree.session.last_node)}
        self.bodies = {seq: {row.body} for seq, row in self.rows.items()}
        """The digests of each node's revisions."""
        for revision in tree.nodes.revisions_of(self.rows):
            self.bodies[revision.seq].add(revision.body)
        self.askers: dict[int, int] = {0: 0}
        """For a tool result the node that made its call, and for any other node itself."""
        for seq, row in self.rows.items():
            is_result = self.labels[row.body].kind == "tool"
            self.askers[seq] = self.askers[row.parent] if is_result else seq

    def read(self, digests: Iterable[str]) -> Iterator[tuple[str, BaseMessage]]:
        """The messages, a page at a time, since a session may not fit in memory."""
        for page in pages(digests):
            bodies = self.tree.bodies.load(page)
            yield from ((digest, bodies[digest].message()) for digest in page)

    def of_kind(self, kind: str) -> list[str]:
        return [digest for digest, label in self.labels.items() if label.kind == kind]

    def bodies_of(self, seqs: Iterable[int]) -> set[str]:
        return {digest for seq in seqs for digest in self.bodies.get(seq, ())}

    def nodes_with(self, digests: set[str]) -> set[int]:
        return {seq for seq, held in self.bodies.items() if held & digests}

    def below(self, seqs: Collection[int]) -> set[int]:
        """These nodes and all their descendants."""
        found = set(seqs)
        for seq, row in self.rows.items():
            if row.parent in found:
                found.add(seq)
        return found

    def results(self, names: Collection[str]) -> Iterator[Result]:
        """The results of these tools. A graph may leave a result unnamed, so its call is read."""
        results = self.of_kind("tool")
        asking = self.bodies_of(asker for seq, asker in self.askers.items() if asker != seq)
        calls = {
            digest: [{**c, "name": name} for c in calls_of(m) if (name := tool_of(m, c)) in names]
            for digest, m in self.read(asking)
        }
        node_of = {digest: seq for seq, held in self.bodies.items() for digest in held}
        for digest, message in self.read(results):
            asker = self.bodies.get(self.askers[node_of.get(digest, 0)], ())
            call_id = getattr(message, "tool_call_id", None)
            if call := next((c for d in asker for c in calls[d] if c["id"] == call_id), None):
                args = call["args"] if isinstance(call["args"], dict) else {}
                yield Result(digest, message, call["name"], args)
            elif message.name in names:
                yield Result(digest, message, message.name, {})

    @cached_property
    def steps(self) -> dict[tuple[str, str], Step]:
        """By namespace and checkpoint id."""
        links = self.tree.checkpoints.links()
        steps = {(link.ns, link.id): Step(link.leaf, []) for link in links}
        for link in links:
            if parent := steps.get((link.ns, link.parent or "")):
                seq = link.leaf
                while seq > parent.leaf:
                    parent.added.append(seq)
                    seq = self.rows[seq].parent
        return steps

    def step(self, ns: str, checkpoint_id: str) -> Step:
        """A run can save a write before its checkpoint, which then follows the head."""
        return self.steps.get((ns, checkpoint_id)) or Step(self.tree.session.leaf, [])

    @cached_property
    def holders(self) -> dict[str, list[Step]]:
        """For each body, the steps that hold it in a write or in a channel's value."""
        tree, found = self.tree, defaultdict(list)
        for write in tree.checkpoints.all_writes():
            for digest in digests_in(packed_write(tree, write)):
                found[digest].append(self.step(write.ns, write.checkpoint))
        for row, data in all_checkpoints(tree):
            for packed in data.values.values():
                for digest in () if isinstance(packed, str) else digests_in(packed):
                    found[digest].append(self.step(row.ns, row.id))
        return found
