"""Finding the results of our recall tools that quote an erased message."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

from langchain_core.messages import BaseMessage

from langchain_session_memory.index.text import RECALL_TOOLS
from langchain_session_memory.maintenance.scan import Result, Scan
from langchain_session_memory.messages import ERASED, calls_of, content_text, to_json
from langchain_session_memory.storage.codec import digest_of
from langchain_session_memory.storage.tables import blobs, nodes
from langchain_session_memory.storage.times import to_datetime, to_micros
from langchain_session_memory.tree.tree import NODE_PREFIX, Tree
from langchain_session_memory.validation import storable

SOURCES = "session_memory_sources"
"""The key, in a recall result's artifact, of the messages that it quotes."""

_HIT = re.compile(rf"^\[({NODE_PREFIX}\d+:(\d+))\] (.*?):", re.MULTILINE)
_PAGING = re.compile(r"\n\[\d+ more characters\. [^\n]*\]\Z")


def source_of(node_id: str, created_at: datetime | None, message: BaseMessage) -> str:
    """Names a message without its session's key, which a fork or an import changes."""
    return _source(node_id, to_micros(created_at) if created_at else None, message.id)


def sources_in(tree: Tree) -> dict[str, str]:
    """The node id of each source in the session. No body is decoded, so one may be damaged."""
    ids = {label.digest: label.message_id for label in blobs.labels(tree.tx, tree.key)}
    rows = {
        tree.node_id(r.seq): r for r in nodes.between(tree.tx, tree.key, 1, tree.session.last_node)
    }
    return {_source(name, row.created_at, ids.get(row.latest)): name for name, row in rows.items()}


def _source(node_id: str, created_at: int | None, message_id: str | None) -> str:
    name = node_id.rpartition(":")[2], created_at, message_id and storable(message_id)
    return digest_of(ascii(name).encode())


@dataclass
class Quoted:
    """Erased messages, in each of the ways that a recall result can refer to them."""

    sources: set[str] = field(default_factory=set)
    node_ids: set[str] = field(default_factory=set)
    names: set[tuple[int, int | str | None]] = field(default_factory=set)
    """A session's key with a node's number or a message's id, which mean nothing elsewhere."""
    texts: set[str] = field(default_factory=set)

    def add(self, scan: Scan, seqs: set[int]) -> None:
        tree = scan.tree
        node_of = {digest: seq for seq in seqs for digest in scan.bodies[seq]}
        for digest, message in scan.read(node_of):
            row = scan.rows[node_of[digest]]
            self.node_ids.add(node_id := tree.node_id(row.seq))
            self.sources.add(source_of(node_id, to_datetime(row.created_at), message))
            self.names |= {(tree.key, row.seq), (tree.key, message.id)}
            calls = (f"{call['name']}({to_json(call['args'])})" for call in calls_of(message))
            self.texts.add("\n".join(filter(None, [content_text(message.content), *calls])))

    def quotes(self, scan: Scan, results: Iterable[Result]) -> Iterator[str]:
        """The digests of the results that quote any of the messages."""
        ours = (result for result in results if result.name in RECALL_TOOLS)
        return (result.digest for result in ours if self._is_in(result, scan.tree.key))

    def _is_in(self, result: Result, key: int) -> bool:
        artifact, text = result.message.artifact, content_text(result.message.content)
        if isinstance(artifact, dict) and SOURCES in artifact:
            return not self.sources.isdisjoint(artifact[SOURCES])
        # The first release recorded no sources, and a hand-written tool node drops them.
        if result.name == RECALL_TOOLS[0]:
            return any(
                node_id in self.node_ids
                or ((key, int(seq)) in self.names and "another conversation" not in who)
                for node_id, seq, who in _HIT.findall(text)
            )
        name = str(result.args.get("id") or "").strip("[] ")
        if text == ERASED or name in self.node_ids or (key, name) in self.names:
            return text != ERASED
        seq = name.rpartition(":")[2] if name.startswith(NODE_PREFIX) else ""
        # The call was erased, or names its node as it was before a fork or an import.
        unsure = not name or (seq.isdecimal() and (key, int(seq)) in self.names)
        page = _PAGING.sub("", text)
        return unsure and any(page in whole for whole in self.texts)


def is_recalling(scan: Scan) -> bool:
    """Whether the session stands at a recall call, whose result a run may be about to save."""
    asker = scan.bodies_of([scan.askers[scan.tree.session.leaf]])
    return any(c["name"] in RECALL_TOOLS for _, m in scan.read(asker) for c in calls_of(m))
