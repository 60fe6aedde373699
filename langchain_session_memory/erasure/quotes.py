"""Finding the results of our recall tools that quote an erased message.

`sm_quotes` says which sessions to look in. A session is listed there when a tool hands it a quote,
so that a result which is not yet stored is reached too, and again when a result is stored.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

from langchain_core.messages import BaseMessage

from langchain_session_memory.erasure.scan import Result, Scan
from langchain_session_memory.errors import StorageError, UnavailableError
from langchain_session_memory.messages import ERASED, calls_of, content_text, readable, to_json
from langchain_session_memory.search.terms import RECALL_TOOLS
from langchain_session_memory.storage.codec import digest_of
from langchain_session_memory.storage.tables import quotes, sessions
from langchain_session_memory.storage.tables.quotes import Quotes
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.times import to_datetime, to_micros
from langchain_session_memory.tree.bodies import HIT, asked_id, cited_by, sources_of
from langchain_session_memory.tree.tree import NODE_PREFIX, Tree
from langchain_session_memory.tree.unit_of_work import Trees
from langchain_session_memory.validation import storable

_PAGING = re.compile(r"\n\[\d+ more characters\. [^\n]*\]\Z")


def source_of(node_id: str, created_at: datetime | None, message: BaseMessage) -> str:
    """Names a message without its session's key, which a fork or an import changes."""
    return _source(node_id, to_micros(created_at) if created_at else None, message.id)


def quoting(tx: Transaction, owner: str, sources: Iterable[str]) -> list[tuple[str, str]]:
    """The id of each session that quotes one of the owner's sources, with that source.

    Two users' copies of a session share the names that `source_of` gives, but never a node id.
    So that also finds a quote after either session was given to another user.
    """
    found = quotes.quoting(tx, sources)
    return [(name, s) for name, user, s in found if user == owner or s.startswith(NODE_PREFIX)]


def quoted_from(trees: Trees, tree: Tree) -> set[str]:
    """The sources that other sessions quote, and that go if this session's messages do."""
    tx, me = tree.tx, tree.session
    if not (owner := me.user_id):
        return set()
    own = _sources_in(tree)
    gone = {source for name, source in quoting(tx, owner, [*own, *own.values()]) if name != me.id}
    gone |= {source for source, node_id in own.items() if node_id in gone}
    # A message that a fork still holds is not gone. Every fork has one of the first messages.
    for first in tree.children(0) if gone else ():
        for name in quotes.holding(tx, owner, first.seq, first.created_at):
            if name != me.id and (fork := sessions.find(tx, name)):
                gone -= _sources_in(trees.tree(tx, fork)).keys()
    return gone


def _sources_in(tree: Tree) -> dict[str, str]:
    """The node id of each source in the session. No body is decoded, so one may be damaged."""
    ids = {label.digest: label.message_id for label in tree.blobs.labels()}
    rows = {tree.node_id(r.seq): r for r in tree.nodes.between(1, tree.session.last_node)}
    return {_source(name, row.created_at, ids.get(row.latest)): name for name, row in rows.items()}


def _source(node_id: str, created_at: int | None, message_id: str | None) -> str:
    name = node_id.rpartition(":")[2], created_at, message_id and storable(message_id)
    return digest_of(ascii(name).encode())


@dataclass
class Quoted:
    """Erased messages, in each of the ways that a recall result can refer to them."""

    sources: set[str] = field(default_factory=set)
    """Their node ids, and their names as `source_of` gives them."""
    names: set[tuple[int, int | str | None]] = field(default_factory=set)
    """A session's key with a node's number or a message's id, which mean nothing elsewhere."""
    texts: set[str] = field(default_factory=set)

    def add(self, scan: Scan, seqs: set[int]) -> None:
        tree = scan.tree
        node_of = {digest: seq for seq in seqs for digest in scan.bodies[seq]}
        for digest, message in scan.read(node_of):
            row = scan.rows[node_of[digest]]
            node_id = tree.node_id(row.seq)
            self.sources |= {node_id, source_of(node_id, to_datetime(row.created_at), message)}
            self.names |= {(tree.key, row.seq), (tree.key, message.id)}
            calls = (f"{call['name']}({to_json(call['args'])})" for call in calls_of(message))
            self.texts.add("\n".join(filter(None, [content_text(message.content), *calls])))

    def quotes(self, scan: Scan, results: Iterable[Result]) -> Iterator[str]:
        """The digests of the results that quote any of the messages."""
        ours = (r for r in results if r.name in RECALL_TOOLS and r.message.status != "error")
        return (result.digest for result in ours if self._is_in(result, scan.tree.key))

    def _is_in(self, result: Result, key: int) -> bool:
        if (sources := sources_of(result.message)) is not None:
            return not self.sources.isdisjoint(sources)
        text = content_text(result.message.content)
        if result.name == RECALL_TOOLS[0]:
            return any(
                node_id in self.sources
                or ((key, int(seq)) in self.names and "another conversation" not in who)
                for node_id, seq, who in HIT.findall(text)
            )
        name = asked_id(result.args)
        if text == ERASED or name in self.sources or (key, name) in self.names:
            return text != ERASED
        seq = name.rpartition(":")[2] if name.startswith(NODE_PREFIX) else ""
        # The call was erased, or names its node as it was before a fork or an import.
        unsure = not name or (seq.isdecimal() and (key, int(seq)) in self.names)
        page = _PAGING.sub("", text)
        return unsure and any(page in whole for whole in self.texts)


def note_quotes(
    trees: Trees, session_id: str, found: Iterable[tuple[str, BaseMessage]]
) -> set[str]:
    """Record that a tool is about to quote these messages, each given after its node id.

    Returns the ids of those that were erased or deleted since they were read.
    """
    asking = trees.read(session_id, lambda tree: tree.session)
    # The session's own erasures reach its runs in any case.
    own = f"{NODE_PREFIX}{asking.key}:"
    foreign = {name: m for name, m in found if name.startswith(NODE_PREFIX) and own not in name}

    def run(tx: Transaction) -> set[str]:
        quotes.lock(tx, asking.user_id or "")
        sources: dict[str, str] = {}
        for session in sessions.by_keys(tx, [int(name.split(":")[1]) for name in foreign]):
            tree = trees.tree(tx, session)
            for name, message in foreign.items():
                for row, body in tree.with_bodies(tree.named(name)):
                    if readable(body.message()) == readable(message):
                        sources[name] = _source(name, row.created_at, message.id)
        if row_now := sessions.find(tx, session_id, lock=True):
            Quotes(tx, row_now.key).add([*sources, *sources.values()])
        return foreign.keys() - sources

    return trees.database.write(quotes.line(asking.user_id or ""), run) if foreign else set()


def note_block_tool(trees: Trees, session_id: str) -> None:
    """Record that a tool is about to read or write a block, as its call may not be stored yet."""
    if trees.read(session_id, lambda t: t.key and not t.quotes.has(quotes.BLOCK_TOOLS)):
        trees.write(session_id, lambda t: t.quotes.add([quotes.BLOCK_TOOLS]), create=False)


def read_old_sessions(trees: Trees, owner: str) -> None:
    """Record the quotes of the owner's sessions that were stored before quotes were recorded."""
    for name in trees.database.read(lambda tx: quotes.unrecorded(tx, owner)):
        # A damaged session stays unrecorded, so the erasure tries it again, and reports it.
        with unless_damaged(name, []):
            trees.write(name, record_quotes, create=False)


def record_quotes(tree: Tree) -> None:
    if not tree.session.quotes_recorded:
        scan = Scan(tree)
        messages = scan.read([*scan.of_kind("ai"), *scan.of_kind("tool")])
        tree.quotes.add({name for _, m in messages for name in cited_by(m)})
        tree.session.quotes_recorded = True


@contextmanager
def unless_damaged(session_id: str, failures: list[StorageError]) -> Iterator[None]:
    """Add an error to `failures` if the session cannot be decoded, and go on."""
    try:
        yield
    except UnavailableError:
        raise
    except StorageError as error:
        failures.append(StorageError(f"Session {session_id!r} may still quote the text. {error}"))
