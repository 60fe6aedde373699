"""Destroying the text of messages.

A body is overwritten under its own digest, so every window, input and write that holds it now
holds the stand-in, and a run that sends the old text again stores nothing.
"""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_session_memory.errors import NotFoundError
from langchain_session_memory.index.tables import MESSAGES
from langchain_session_memory.maintenance.scrubber import Scrubber
from langchain_session_memory.messages import (
    ERASED,
    OTHER,
    SUMMARY,
    SUMMARY_KEY,
    as_message,
    calls_of,
    content_text,
    is_dumped,
    role_of,
)
from langchain_session_memory.storage.tables import blobs, checkpoints, nodes, summaries
from langchain_session_memory.storage.tables.blobs import CONTENT, BlobRow, BodyLabel
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.store import LockedTree
from langchain_session_memory.tree.body import with_content
from langchain_session_memory.tree.tree import Tree, pages
from langchain_session_memory.tree.window import unpack
from langchain_session_memory.validation import storable


def erase(tree: LockedTree, names: list[str]) -> None:
    tx, key, session = tree.tx, tree.key, tree.session
    labels = [label for label in blobs.labels(tx, key) if label.kind != OTHER]
    seqs, victims = _victims(tree, labels, names)
    victims |= _remove_summaries(tree, labels, seqs)
    scrubber = Scrubber(tree, _stand_in)
    for page in pages(label for label in labels if label.digest in victims):
        bodies = tree.bodies.load(label.digest for label in page)
        blobs.remove(tx, key, bodies)
        for digest, kind, message_id, _ in page:
            stand_in = tree.codec.dump(_stand_in(bodies[digest].value))
            blobs.add(tx, key, [BlobRow(digest, kind, message_id, None, stand_in)])
            message = bodies[digest].message()
            scrubber.add(message)
            _remove_title(tree, seqs, content_text(message.content))
    still_used = {label.content for label in labels if label.digest not in victims}
    blobs.remove(tx, key, {c.content for c in labels if c.content and c.content not in still_used})
    scrubber.run()
    MESSAGES.erase(tx, key, seqs)
    session.erased = True
    session.invalidate_caches()


def _victims(tree: Tree, labels: list[BodyLabel], names: list[str]) -> tuple[set[int], set[str]]:
    """The nodes and the bodies that lose their text."""
    rows = nodes.between(tree.tx, tree.key, 1, tree.session.last_node)
    held = {row.seq: {row.body} for row in rows}
    for seq, _, digest in nodes.revisions_of(tree.tx, tree.key, held):
        held[seq].add(digest)
    digests: set[str] = set()
    for name in names:
        found = {label.digest for label in labels if label.message_id == storable(name)}
        found.update(*(held[row.seq] for row in tree.named(name)))
        if not found:
            raise NotFoundError(f"Session {tree.session.id!r} has no message or node {name!r}.")
        digests |= found
    seqs = {seq for seq, bodies in held.items() if bodies & digests}
    seqs |= _of_subagents(tree, rows, labels, seqs)
    digests.update(*(held[seq] for seq in seqs))

    # The raw forms that a message arrived in share its content or its id, and belong to no node.
    named = [label for label in labels if label.digest in digests]
    contents, ids = {c.content for c in named} - {None}, {c.message_id for c in named} - {None}
    survivors = [row for row in rows if row.seq not in seqs and not row.hidden]
    kept = {digest for row in survivors for digest in held[row.seq]}
    kept_ids = {row.message_id for row in survivors}
    for digest, _, message_id, content in labels:
        same_text, same_id = content in contents, message_id in ids
        if digest not in kept and (
            (same_text and same_id) or ((same_text or same_id) and message_id not in kept_ids)
        ):
            digests.add(digest)
    return {seq for seq, bodies in held.items() if bodies & digests}, digests


def _of_subagents(
    tree: Tree, rows: list[NodeRow], labels: list[BodyLabel], seqs: set[int]
) -> set[int]:
    """The hidden nodes of subagents that the erased calls started, which no search can find."""
    calling: set[int] = set()
    briefs: set[str] = set()
    for row, body in tree.with_bodies(row for row in rows if row.seq in seqs):
        for call in calls_of(body.message()):
            calling.add(row.seq)
            args = call["args"].values() if isinstance(call["args"], dict) else ()
            briefs.update(tree.codec.digested(a, CONTENT)[0] for a in args if isinstance(a, str))
    # A quick subagent can be recorded before the call that started it, under an earlier node.
    starts = {label.digest for label in labels if label.content in briefs}
    found: set[int] = set()
    for row in rows:
        if row.hidden and (row.body in starts or row.parent in calling or row.parent in found):
            found.add(row.seq)
    return found


def _remove_summaries(tree: Tree, labels: list[BodyLabel], seqs: set[int]) -> set[str]:
    """Returns the bodies of the summaries that cover any of the nodes, ours and LangChain's."""

    def covers(after: int, last: int) -> bool:
        within = [seq for seq in seqs if after < seq <= last]
        return bool(within) and any(map(tree.path(last, min(within)).holds, within))

    ids = {label.digest: label.message_id for label in labels if label.kind == SUMMARY}
    found, placed = set(), set()
    for row in summaries.ending_between(tree.tx, tree.key, 0, tree.session.last_node):
        placed.add(row.body)
        if covers(row.first - 1, row.last):
            summaries.remove(tree.tx, tree.key, row)
            found.add(row.body)
    for data in {overlays for _, overlays in checkpoints.windows(tree.tx, tree.key)} if ids else ():
        for after, last, shown in unpack(data):
            among = {item for item in shown if isinstance(item, str) and item in ids}
            placed |= among
            if among and covers(after, last):
                found |= among
    # A summary that no window shows (a deep agent's, or after pruning) may cover any node.
    known = {ids[digest] for digest in placed} - {None}
    found |= {digest for digest in ids.keys() - placed if ids[digest] not in known}
    named = {ids[digest] for digest in found} - {None}
    return found | {digest for digest, message_id in ids.items() if message_id in named}


def _stand_in(item: Any) -> Any:
    """What replaces an erased message: its role, id and tool pairing, in its own form."""
    message = as_message(item)
    item = message if is_dumped(item) else item
    calls = [
        (call.get("id"), call.get("name") or "unknown")
        for call in (calls_of(message) if message else ())
    ]
    if isinstance(item, dict):
        raw = {name: item[name] for name in ("role", "type", "id", "tool_call_id") if name in item}
        if calls:
            raw["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}
                for call_id, name in calls
            ]
        return with_content(raw, ERASED)
    if not isinstance(item, BaseMessage):
        return with_content(item, ERASED)
    if isinstance(item, ToolMessage):
        return ToolMessage(ERASED, id=item.id, tool_call_id=item.tool_call_id, name=item.name)
    if role_of(message) == "ai":
        blank = [{"id": call_id, "name": name, "args": {}} for call_id, name in calls]
        return AIMessage(ERASED, id=item.id, tool_calls=blank)
    marks = {k: v for k, v in item.additional_kwargs.items() if k in (SUMMARY_KEY, "lc_source")}
    kind = SystemMessage if role_of(message) == "system" else HumanMessage
    return kind(ERASED, id=item.id, additional_kwargs=marks)


def _remove_title(tree: Tree, seqs: set[int], text: str) -> None:
    session = tree.session
    if session.title:
        title = tree.codec.load(session.title, "the title")
        quoted = not session.title_node and text and (title in text or text in title)
        if quoted or session.title_node in seqs:
            session.title, session.title_node = None, 0
