"""Finding the results of our recall tools that quote an erased message.

`sm_quotes` says which sessions to look in. A session is listed there when a tool hands it a quote,
so that a result which is not yet stored is reached too, and again when a result is stored. It is
listed under *sources*: the quoted message's node id, and the name that `source_of` gives it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from ..errors import StorageError
from ..messages import ERASED, calls_of, content_text, readable, to_json
from ..runs.context import RunContext
from ..search.terms import RECALL_TOOLS
from ..storage.codec import on_damage
from ..storage.sql import Transaction
from ..storage.tables import erasures, sessions
from ..times import to_micros
from ..tree.citations import FACT_LINE, FACT_PREFIX, HIT, asked_id, cited_by, sources_of
from ..tree.marks import private_among
from ..tree.stand_ins import hashed
from ..tree.tree import NODE_PREFIX, Tree
from ..tree.unit_of_work import Trees, Write
from ..validation import storable
from .trail import SEARCH_TOOL, Quoted, Result, Scan, Trail

_PAGING = re.compile(r"\n\[\d+ more characters\. [^\n]*\]\Z")


def find_quotes(trail: Trail) -> None:
    """The recall results that quote an erased message, of this session or of another."""
    tree, scan, quoted = trail.tree, trail.scan, trail.quoted
    node_of = {digest: seq for seq in trail.nodes for digest in scan.bodies[seq]}
    for digest, message in scan.read(node_of):
        row = scan.rows[node_of[digest]]
        node_id = tree.node_id(row.seq)
        quoted.sources |= {node_id, _source(node_id, row.created_at, message.id)}
        quoted.names |= {(tree.key, row.seq), (tree.key, message.id)}
        calls = (f"{call['name']}({to_json(call['args'])})" for call in calls_of(message))
        quoted.texts.add("\n".join(filter(None, [content_text(message.content), *calls])))
    for result in scan.readings:
        is_recall = result.name in RECALL_TOOLS and result.message.status != "error"
        if is_recall and _quotes_any(result, quoted, tree.key):
            trail.add_result(result.digest)
        elif result.name == SEARCH_TOOL:
            shown = FACT_LINE.findall(content_text(result.message.content))
            if not quoted.sources.isdisjoint(shown):
                trail.add_result(result.digest)


def source_of(node_id: str, created_at: datetime | None, message: BaseMessage) -> str:
    """Names a message without its session's key, which a fork or an import changes."""
    return _source(node_id, to_micros(created_at) if created_at else None, message.id)


def quoting(tx: Transaction, owner: str, sources: Iterable[str]) -> list[tuple[str, str]]:
    """The id of each session that quotes one of the owner's sources, with that source.

    Two users' copies of a session share the names that `source_of` gives, so those count only in
    the owner's sessions. The id of a node or a fact is unique, and counts also in a session that
    has changed hands.
    """
    found = erasures.quoting(tx, sources)
    unique = (NODE_PREFIX, FACT_PREFIX)
    return [(name, s) for name, user, s in found if user == owner or s.startswith(unique)]


def quoted_sources(
    tree: Tree, seqs: Iterable[int] | None = None, *, here: bool = False
) -> set[str]:
    """The sources under which other sessions quote these nodes, or any of the session's.

    With `here`, the session's own quotes count too.
    """
    me, own = tree.session, _sources_in(tree)
    if seqs is not None:
        wanted = set(map(tree.node_id, seqs))
        own = {source: node_id for source, node_id in own.items() if node_id in wanted}
    quoted = quoting(tree.tx, me.user_id or "", [*own, *own.values()])
    found = {source for name, source in quoted if here or name != me.id}
    return found | {source for source, node_id in own.items() if node_id in found}


def quoted_from(trees: Trees, tree: Tree) -> set[str]:
    """The sources that other sessions quote, and that go if this session's messages do."""
    tx, me = tree.tx, tree.session
    if not (owner := me.user_id):
        return set()
    gone = quoted_sources(tree)
    # A message that a fork still holds is not gone. Every fork has one of the first messages.
    for first in tree.children(0) if gone else ():
        for name in erasures.holding(tx, owner, first.seq, first.created_at):
            if name != me.id and (fork := sessions.find(tx, name)):
                gone -= _sources_in(trees.tree(tx, fork)).keys()
    return gone


class Quotable(NamedTuple):
    node_id: str
    created_at: datetime
    message: BaseMessage


def note_quotes(
    trees: Trees, run: RunContext, found: Collection[Quotable], *, create: bool = False
) -> set[str]:
    """Record that a tool or a note is about to quote these messages.

    Returns the node ids of those that were erased, deleted or made private since they were read.
    """
    if not found:
        return set()
    asking = trees.read(run.session_id, lambda tree: tree.session)
    owner, foreign = asking.user_id or run.user_id or "", defaultdict[int, list[Quotable]](list)
    for quote in found:
        # The session's own erasures reach its runs in any case.
        if (key := int(quote.node_id.split(":")[1])) != asking.key:
            foreign[key].append(quote)

    def work(tx: Transaction) -> set[str]:
        trees_of = (trees.tree(tx, row) for row in sessions.by_keys(tx, list(foreign)))
        kept = [quote for tree in trees_of for quote in foreign[tree.key] if _stands(tree, quote)]
        names = [name for quote in kept for name in (quote.node_id, source_of(*quote))]
        trees.apply(Write(run.session_id, lambda t: t.quotes.add(names), run.caller, create), tx)
        return {quote.node_id for quotes in foreign.values() for quote in quotes}.difference(names)

    return trees.write_between_erasures(owner, work) if foreign else set()


def _stands(tree: Tree, quote: Quotable) -> bool:
    session = tree.session
    if not (session.erased or session.clears or session.privacy):
        return True
    return any(
        readable(body.message()) == readable(quote.message) and not private_among(tree, [row.seq])
        for row, body in tree.with_bodies(tree.named(quote.node_id))
    )


def note_block_tool(trees: Trees, session_id: str) -> None:
    """Record that a tool is about to read or write a block, as its call may not be stored yet."""
    if trees.read(session_id, lambda t: t.key and not t.quotes.has(erasures.BLOCK_TOOLS)):
        trees.write(session_id, lambda t: t.quotes.add([erasures.BLOCK_TOOLS]), create=False)


def read_old_sessions(trees: Trees, owner: str) -> None:
    """Record the quotes of the owner's sessions that were stored before quotes were recorded."""
    for name in trees.database.read(lambda tx: erasures.unrecorded(tx, owner)):
        # A damaged session stays unrecorded, so the erasure tries it again, and reports it.
        with unless_damaged(name, []):
            trees.write(name, record_quotes, create=False)


def record_quotes(tree: Tree) -> None:
    if not tree.session.quotes_recorded:
        scan = Scan(tree)
        messages = scan.read([*scan.of_kind("ai"), *scan.of_kind("tool")])
        tree.quotes.add({name for _, m in messages for name in cited_by(m)})
        tree.session.quotes_recorded = True


def unless_damaged(session_id: str, failures: list[StorageError]) -> AbstractContextManager[None]:
    """Add an error to `failures` if the session cannot be decoded, and go on."""
    what = f"Session {session_id!r} may still quote the text."
    return on_damage(lambda error: failures.append(StorageError(f"{what} {error}")))


def _quotes_any(result: Result, quoted: Quoted, key: int) -> bool:
    """A result that names no sources is told by the ids in its text or call, or by its text."""
    if (sources := sources_of(result.message)) is not None:
        return not quoted.sources.isdisjoint(sources)
    text = content_text(result.message.content)
    if result.name == RECALL_TOOLS[0]:
        return any(
            node_id in quoted.sources
            or ((key, int(seq)) in quoted.names and "another conversation" not in who)
            for node_id, seq, who in HIT.findall(text)
        )
    name = asked_id(result.args)
    if text == ERASED or name in quoted.sources or (key, name) in quoted.names:
        return text != ERASED
    seq = name.rpartition(":")[2] if name.startswith(NODE_PREFIX) else ""
    # The call was erased, or names its node as it was before a fork or an import.
    unsure = not name or (seq.isdecimal() and (key, int(seq)) in quoted.names)
    page = _PAGING.sub("", text)
    return unsure and any(page in whole for whole in quoted.texts)


def _sources_in(tree: Tree) -> dict[str, str]:
    """The node id of each source in the session. No body is decoded, so one may be damaged."""
    ids = {label.digest: label.message_id for label in tree.blobs.labels()}
    rows = {tree.node_id(r.seq): r for r in tree.nodes.between(1, tree.session.last_node)}
    return {_source(name, row.created_at, ids.get(row.latest)): name for name, row in rows.items()}


def _source(node_id: str, created_at: int | None, message_id: str | None) -> str:
    return hashed((node_id.rpartition(":")[2], created_at, message_id and storable(message_id)))
