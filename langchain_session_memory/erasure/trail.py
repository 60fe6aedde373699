"""The two things that every step of an erasure works on.

A `Scan` is what one session holds. A `Trail` is the part of it that the erasure has reached.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from ..checkpoints.prune import all_checkpoints
from ..checkpoints.values import digests_in, packed_write
from ..langgraph_compat import DEEP_READ
from ..messages import ERASED, OTHER, as_message, calls_of
from ..search.terms import RECALL_TOOLS
from ..tree import stand_ins
from ..tree.citations import BLOCK_TOOL_NAMES
from ..tree.tree import Tree, pages

WRITE_TOOL, SEARCH_TOOL, _ = BLOCK_TOOL_NAMES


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
    """One reading of a session. A body is named by its digest, and a node by its number."""

    def __init__(self, tree: Tree) -> None:
        tree.bodies.flush()
        self.tree = tree
        self.labels = {b.digest: b for b in tree.blobs.labels() if b.kind != OTHER}
        self.rows = {r.seq: r for r in tree.nodes.between(1, tree.session.last_node)}
        self.visible = {seq for seq, row in self.rows.items() if not row.hidden}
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

    def results(self, tools: Collection[str]) -> Iterator[Result]:
        """The results of these tools. A graph may leave a result unnamed, so its call is read."""
        asking = self.bodies_of(asker for seq, asker in self.askers.items() if asker != seq)
        calls = defaultdict(list)
        for digest, message in self.read(asking):
            for call in calls_of(message):
                if (tool := stand_ins.tool_of(message, call)) in tools:
                    args = call["args"] if isinstance(call["args"], dict) else {}
                    calls[digest, call["id"]].append((tool, args))
        node_of = {digest: seq for seq, held in self.bodies.items() for digest in held}
        for digest, message in self.read(self.of_kind("tool")):
            asker = self.bodies.get(self.askers[node_of.get(digest, 0)], ())
            call_id = getattr(message, "tool_call_id", None)
            if found := [call for body in asker for call in calls.get((body, call_id), ())]:
                yield Result(digest, message, *found[0])
            elif message.name in tools:
                yield Result(digest, message, message.name, {})

    @cached_property
    def readings(self) -> list[Result]:
        """The results of the tools that read other messages or facts: ours, and a deep agent's."""
        return list(self.results([*RECALL_TOOLS, SEARCH_TOOL, DEEP_READ]))

    @cached_property
    def loose(self) -> dict[str, tuple[str | None, str | None]]:
        """The id and `said_by` of each body that no visible node holds.

        Those are inputs, writes, summaries and subagents' messages.
        """
        found = self.read(self.labels.keys() - self.bodies_of(self.visible))
        return {digest: (message.id, stand_ins.said_by(message)) for digest, message in found}

    @cached_property
    def provider_summaries(self) -> dict[str, set[str]]:
        """For each answer in which a model provider summarised, those blocks' fingerprints."""
        answers = self.read(self.of_kind("ai"))
        return {d: set(found) for d, answer in answers if (found := stand_ins.summaries_in(answer))}

    @cached_property
    def steps(self) -> dict[tuple[str, str], Step]:
        """The step of each checkpoint, by namespace and id."""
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
        """A checkpoint's step. One that is not stored yet is taken to follow the head."""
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


@dataclass
class Quoted:
    """Erased messages, in each of the ways that a recall result can refer to them.

    It grows as an erasure goes from session to session.
    """

    sources: set[str] = field(default_factory=set)
    """The messages' node ids, their names as `source_of` gives them, and their facts' ids."""
    names: set[tuple[int, int | str | None]] = field(default_factory=set)
    """A session's key with a node's number or a message's id, which mean nothing elsewhere."""
    texts: set[str] = field(default_factory=set)


class Trail:
    """What an erasure has reached in one session. Finders add to it, and removers act on it."""

    def __init__(self, tree: Tree, quoted: Quoted | None = None, *, again: bool = False) -> None:
        self.tree, self.scan, self.quoted = tree, Scan(tree), quoted or Quoted()
        self.again = again
        """Whether this repeats earlier erasures, for a run that began before them."""
        self.whole: set[str] = set()
        """The bodies that lose all their text."""
        self.results: set[str] = set()
        """The bodies in `whole` that are results of our own tools."""
        self.partly: set[str] = set()
        """The bodies that lose a block's text in a call, or a model provider's summary."""
        self.summaries: set[str] = set()
        """The fingerprints of the model provider's summaries that go."""
        self.blocks: set[tuple[str, str | None]] = set()
        """The label of each erased block, and the key if only one entry is erased."""
        self.searches: set[str] = set()
        """The ids of the calls that searched a block and found such an entry."""
        self.marks: set[str] = set()
        """What identifies the erased messages in a deep agent's files."""
        self.messages: dict[str, BaseMessage] = {}
        """The messages of `whole` and `partly`, as of the last `read`."""
        self.nodes: set[int] = set()
        """The nodes that hold any of `messages`."""

    def size(self) -> int:
        return len(self.whole) + len(self.partly) + len(self.summaries)

    def read(self) -> None:
        """Load the bodies that were added. An erased node loses all of its revisions."""
        scan = self.scan
        self.whole |= scan.bodies_of(scan.nodes_with(self.whole))
        self.messages.update(scan.read((self.whole | self.partly) - self.messages.keys()))
        self.nodes = scan.nodes_with(set(self.messages))

    def erased(self) -> dict[str, BaseMessage]:
        """Those of `messages` that lose all their text."""
        return {d: message for d, message in self.messages.items() if d in self.whole}

    def add_result(self, digest: str) -> None:
        self.whole.add(digest)
        self.results.add(digest)

    def arguments_left(self, call: Mapping[str, Any]) -> Any:
        """The call's arguments without the text of the erased blocks."""
        name, args = call.get("name"), call["args"]
        found_entry = name == SEARCH_TOOL and call.get("id") in self.searches
        for label, key in self.blocks if name in (WRITE_TOOL, SEARCH_TOOL) else ():
            if not isinstance(args, dict):  # The model wrote arguments that do not parse.
                if label in str(args) and (key or "") in str(args):
                    return ERASED
            elif names_block(args, label) and (found_entry or key in (None, args.get("key"))):
                return stand_ins.without_text(args)
        return args

    def block_calls(self, message: BaseMessage | None) -> set[str]:
        """The fingerprints of the message's calls that hold the text of an erased block."""
        calls = calls_of(message) if message else ()
        return {stand_ins.call_fingerprint(c) for c in calls if self.arguments_left(c) != c["args"]}

    def replacement(self, digest: str, item: Any) -> Any:
        """What is left of a message on the trail, which `item` is in any of its forms."""
        if digest in self.whole:
            return stand_ins.stand_in(item)
        return stand_ins.without_parts(item, self.summaries | self.block_calls(as_message(item)))

    def fingerprints(self) -> set[str]:
        """Some models repeat call ids, so only our own tools' messages are known by one."""
        found = set(self.summaries)
        for digest, message in self.messages.items():
            if digest in self.whole and message.id:
                found.add(stand_ins.fingerprint(message, message.id))
            if digest in self.results:
                found.add(stand_ins.fingerprint(message, getattr(message, "tool_call_id", None)))
            found |= self.block_calls(message)
        return found


def names_block(args: Mapping[str, Any], label: str) -> bool:
    """Whether a call names the block, in any letter case: the prompt shows labels in capitals."""
    return str(args.get("block")).strip().upper() == label.upper()
