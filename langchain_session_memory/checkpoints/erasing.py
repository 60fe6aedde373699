"""Destroying the text of messages.

A body is overwritten under its own digest, so every window, input and write that holds it now
holds the stand-in, and a run that sends the old text again stores nothing.
"""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.types import INTERRUPT, TASKS

from langchain_session_memory.checkpoints.pruning import drop_unused_values, records
from langchain_session_memory.checkpoints.record import packed_write
from langchain_session_memory.checkpoints.store import LockedTree
from langchain_session_memory.checkpoints.values import Packed, skeleton_of, slots_of, with_skeleton
from langchain_session_memory.errors import NotFoundError
from langchain_session_memory.ids import storable
from langchain_session_memory.search.index import MESSAGES
from langchain_session_memory.storage import blobs, checkpoints, nodes, summaries
from langchain_session_memory.storage.blobs import BlobRow, BodyLabel
from langchain_session_memory.tree.body import Body, with_content
from langchain_session_memory.tree.messages import (
    ERASED,
    OTHER,
    SUMMARY,
    SUMMARY_KEY,
    calls_of,
    content_text,
)
from langchain_session_memory.tree.tree import Tree, pages
from langchain_session_memory.tree.window import unpack


def erase(tree: LockedTree, names: list[str]) -> None:
    tx, key, session = tree.tx, tree.key, tree.session
    labels = [label for label in blobs.labels(tx, key) if label.kind != OTHER]
    seqs, victims = _victims(tree, labels, names)
    victims |= _remove_summaries(tree, labels, seqs)
    calls: list[Any] = []
    for page in pages(label for label in labels if label.digest in victims):
        bodies = tree.bodies.load(label.digest for label in page)
        blobs.remove(tx, key, bodies)
        for digest, kind, message_id, _ in page:
            stand_in = tree.codec.dump(_stand_in(bodies[digest]))
            blobs.add(tx, key, [BlobRow(digest, kind, message_id, None, stand_in)])
            message = bodies[digest].message()
            calls += [(call["name"], call["args"]) for call in calls_of(message) if call["args"]]
            _remove_title(tree, seqs, content_text(message.content))
    still_used = {label.content for label in labels if label.digest not in victims}
    blobs.remove(tx, key, {c.content for c in labels if c.content and c.content not in still_used})
    if calls:
        _blank_calls(tree, calls)
    spoken = [(row.seq, "") for row in nodes.get(tx, key, seqs) if not row.hidden]
    if not tree.indexer.put(tx, MESSAGES, key, spoken):
        session.unindexed = True
    tree.indexer.purge(tx, MESSAGES)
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


def _remove_summaries(tree: Tree, labels: list[BodyLabel], seqs: set[int]) -> set[str]:
    """Returns the bodies of the summaries that cover any of the nodes, ours and LangChain's."""

    def covers(after: int, last: int) -> bool:
        within = [seq for seq in seqs if after < seq <= last]
        return bool(within) and any(map(tree.path(last, min(within)).holds, within))

    ids = {label.digest: label.message_id for label in labels if label.kind == SUMMARY}
    found = set()
    for row in summaries.ending_between(tree.tx, tree.key, 0, tree.session.last_node):
        if covers(row.first - 1, row.last):
            summaries.remove(tree.tx, tree.key, row)
            found.add(row.body)
    for data in {overlays for _, overlays in checkpoints.windows(tree.tx, tree.key)} if ids else ():
        for after, last, shown in unpack(data):
            if (among := {s for s in shown if isinstance(s, str) and s in ids}) and covers(
                after, last
            ):
                found |= among
    named = {ids[digest] for digest in found} - {None}
    return found | {digest for digest, message_id in ids.items() if message_id in named}


def _stand_in(body: Body) -> Any:
    """The same role, id and tool pairing, in the same form, and nothing else."""
    item, message = body.value, body.message()
    calls = [(call.get("id"), call.get("name") or "unknown") for call in calls_of(message)]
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
    if body.role == "ai":
        blank = [{"id": call_id, "name": name, "args": {}} for call_id, name in calls]
        return AIMessage(ERASED, id=item.id, tool_calls=blank)
    marks = {k: v for k, v in item.additional_kwargs.items() if k in (SUMMARY_KEY, "lc_source")}
    kind = SystemMessage if body.role == "system" else HumanMessage
    return kind(ERASED, id=item.id, additional_kwargs=marks)


def _remove_title(tree: Tree, seqs: set[int], text: str) -> None:
    session = tree.session
    if session.title:
        title = tree.codec.load(session.title, "the title")
        quoted = not session.title_node and text and (title in text or text in title)
        if quoted or session.title_node in seqs:
            session.title, session.title_node = None, 0


def _blank_calls(tree: Tree, calls: list[Any]) -> None:
    """Tasks and approval requests carry copies of tool calls."""

    def blanked(packed: Packed) -> Packed | None:
        skeleton = skeleton_of(tree, packed)
        copies = [d for d in _dicts(skeleton) if (d.get("name"), d.get("args")) in calls]
        for copy in copies:
            copy.update(args={}, **({"description": ERASED} if "description" in copy else {}))
        return with_skeleton(tree, skeleton, slots_of(packed)) if copies else None

    for write in checkpoints.all_writes(tree.tx, tree.key):
        if write.channel in (TASKS, INTERRUPT) and (new := blanked(packed_write(tree, write))):
            changed = write._replace(data=tree.codec.dump(new))
            checkpoints.add_writes(tree.tx, tree.key, [changed], replace=True)
    for row, record in records(tree):
        tasks = record.values.get(TASKS)
        if isinstance(tasks, list) and (new := blanked(tasks)):
            record.values[TASKS] = new
            checkpoints.put(tree.tx, tree.key, row._replace(data=tree.codec.dump(list(record))))
    drop_unused_values(tree)


def _dicts(value: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _dicts(inner)
    elif inner := getattr(value, "arg", None) or getattr(value, "value", None):
        yield from _dicts(inner)
