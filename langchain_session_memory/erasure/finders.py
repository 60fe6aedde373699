"""Finding the messages to erase in one session, and then each kind of copy of them.

A finder takes the trail, and adds the bodies that copy what is on it. `follow` runs the finders
until none adds anything, so a copy of a copy is found too, and their order does not matter.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.messages import BaseMessage

from ..errors import NotFoundError
from ..messages import ERASED, SUMMARY, calls_of, content_text
from ..tree.bodies import DERIVED_ID
from ..tree.citations import BLOCK_TOOL_NAMES, sources_of
from ..tree.stand_ins import hashed, said_by, summaries_in, summary_fingerprint
from ..tree.window import Overlay, unpack
from .deep_files import find_file_reads
from .facts import find_facts
from .quotes import find_quotes
from .trail import SEARCH_TOOL, WRITE_TOOL, Result, Scan, Trail, names_block

ANY_LISTING = ""
"""In place of an entry's key: every search result and listing, whichever entries it shows."""

_NOT_SAID = re.compile(
    r"(.*_)?(type|id|index|signature)|encrypted_.*|base64|cache_control|deepagents_blob"
    r"|lc_.*|session_memory_.*|__.*__"
)
"""Fields that a program filled in. A short text would match their random characters by chance."""
_OWN_DATA = ("args", "input", "json")
_ENCODED = re.compile(r"data:[^,]*;base64,.*|[A-Za-z0-9+/=]{200,}", re.DOTALL)


def start_at_names(trail: Trail, names: list[str]) -> None:
    """Add the bodies that these ids of nodes and messages stand for."""
    tree, scan, by_id = trail.tree, trail.scan, dict[str | None, set[str]]()
    for digest, (message_id, _) in scan.loose.items():
        by_id.setdefault(message_id, set()).add(digest)
    for name in names:
        digests = scan.bodies_of(row.seq for row in tree.named(name)) | by_id.get(name, set())
        if not digests:
            raise NotFoundError(f"Session {tree.session.id!r} has no message or node {name!r}.")
        trail.whole |= digests


def start_at_text(trail: Trail, text: str) -> None:
    """Add each body that holds the text, in a node or not."""
    # A tool's result is often JSON, in which quotes and accents are escaped.
    forms = {text, *(json.dumps(text, ensure_ascii=escape)[1:-1] for escape in (True, False))}

    def is_in(parts: Iterator[str]) -> bool:
        return any(form in part for part in parts if part != ERASED for form in forms)

    for digest, message in trail.scan.read(trail.scan.labels):
        if is_in(_texts_of(message)):
            trail.whole.add(digest)
        trail.summaries.update(f for f, b in summaries_in(message).items() if is_in(_texts(b)))


def start_at_blocks(trail: Trail, blocks: set[tuple[str, str | None]]) -> None:
    """Add the calls and results of block tools that hold the text of these blocks or entries."""
    scan, trail.blocks = trail.scan, blocks
    for result in scan.results(BLOCK_TOOL_NAMES):
        if any(_shows(result, label, key) for label, key in blocks):
            trail.add_result(result.digest)
            trail.searches.add(result.message.tool_call_id)
    trail.partly.update(d for d, m in scan.read(scan.of_kind("ai")) if trail.block_calls(m))


def follow(trail: Trail) -> None:
    """Extend the trail until it reaches nothing new."""
    size = None
    while size != trail.size():
        size = trail.size()
        trail.read()
        for find in _FINDERS:
            find(trail)


def _find_other_forms(trail: Trail) -> None:
    """An erased message as an input or a write held it, or as a subagent repeated it."""
    scan, erased = trail.scan, trail.erased()
    seqs, hidden = scan.nodes_with(set(erased)), scan.bodies_of(scan.rows.keys() - scan.visible)
    forms = {(message.id, said_by(message)) for message in erased.values()}
    texts = {said for _, said in forms} - {None}
    # An edit shares its id with the message that it replaced, and either may stay.
    staying = {scan.labels[scan.rows[seq].latest].message_id for seq in scan.visible - seqs}
    ids = {message_id for message_id, _ in forms} - staying

    def became_others(digest: str, said: str | None) -> bool:
        """Whether an input or write with no id became only messages that are not erased."""
        added = {seq for step in scan.holders.get(digest, ()) for seq in step.added}
        equal = {d for d, message in scan.read(scan.bodies_of(added)) if said_by(message) == said}
        return bool(equal) and equal.isdisjoint(scan.bodies_of(seqs))

    for digest, (message_id, said) in scan.loose.items():
        if message_id and (message_id in ids or (message_id, said) in forms):
            trail.whole.add(digest)
        elif said in texts and digest not in erased:
            nameless = not message_id or message_id.startswith(DERIVED_ID)
            if digest in hidden or (nameless and not became_others(digest, said)):
                trail.whole.add(digest)


def _find_subagents(trail: Trail) -> None:
    """What the subagents that the erased calls started were told and said."""
    scan, erased = trail.scan, trail.erased()
    seqs = scan.nodes_with(set(erased))
    calling = scan.nodes_with({digest for digest, message in erased.items() if calls_of(message)})
    briefs = {brief for message in erased.values() for brief in _briefs(message)}
    found: set[int] = set()
    for row in (row for row in scan.rows.values() if row.hidden):
        if row.parent in calling or row.parent in found:
            found.add(row.seq)
        elif row.body in scan.loose and (said := scan.loose[row.body][1]) in briefs:
            # A quick subagent can be recorded before its call, under an earlier node.
            above = scan.read(scan.bodies_of({row.parent} - seqs))
            if not any(said in _briefs(message) for _, message in above):
                found.add(row.seq)
    trail.whole |= scan.bodies_of(found)


def _find_summaries(trail: Trail) -> None:
    """The summaries, ours or another summariser's, that may repeat an erased node."""
    if not trail.nodes:
        return
    tree, scan, below = trail.tree, trail.scan, trail.scan.below(trail.nodes)
    rows = tree.summaries.ending_between(0, tree.session.last_node)
    ours = {row.body for row in rows}

    def covers(after: int, last: int) -> bool:
        within = [seq for seq in trail.nodes if after < seq <= last] if last in below else []
        return bool(within) and any(map(tree.path(last, min(within)).holds, within))

    shown = _shown(scan)
    ids = {digest: scan.labels[digest].message_id for digest in {*scan.of_kind(SUMMARY), *shown}}
    placed = {ids[digest] for digest in (*shown, *ours)} - {None}
    ends: dict[str, int] = {}
    """For each of the other summarisers' summaries that go, the last node that it stands for."""
    for digest in ids.keys() - ours:
        if overlays := shown.get(digest):
            # A hand-written summariser marks nothing, but its message always replaces some nodes.
            is_summary = scan.labels[digest].kind == SUMMARY or all(o[0] < o[1] for o in overlays)
            if lasts := [o.last for o in overlays if is_summary and covers(o.after, o.last)]:
                ends[digest] = max(lasts)
        elif ids[digest] not in placed:
            # No window shows a deep agent's summary. It is older than any step that holds it.
            first = min((step.leaf for step in scan.holders.get(digest, ())), default=None)
            if first is None or first in below:
                ends[digest] = tree.session.last_node
    found, end = set(ends), max(ends.values(), default=-1)
    # Our own summariser reads from the tree, so a summary made since an erasure is clean.
    for row in () if trail.again else rows:
        # Our range starts at a node, and takes in another summariser's message right before it.
        after = scan.rows[row.first].parent
        if covers(0 if after <= end else after, row.last):
            found.add(row.body)
    named = {ids[digest] for digest in found} - {None}
    trail.whole |= found | {digest for digest, message_id in ids.items() if message_id in named}


def _find_provider_summaries(trail: Trail) -> None:
    """The blocks in which a model provider summarised all that came before its answer."""
    scan, held = trail.scan, trail.scan.provider_summaries
    if trail.nodes:
        # An answer that has no node yet may follow any node, so it never counts as unrelated.
        unrelated = scan.bodies_of(scan.rows) - scan.bodies_of(scan.below(trail.nodes))
        clean = {summary for digest in held.keys() & unrelated for summary in held[digest]}
        trail.summaries |= set[str]().union(*held.values()) - clean
    trail.partly.update(digest for digest in held if held[digest] & trail.summaries)


_FINDERS: tuple[Callable[[Trail], None], ...] = (
    _find_other_forms,
    _find_subagents,
    find_facts,
    find_quotes,
    find_file_reads,
    _find_summaries,
    _find_provider_summaries,
)


def _texts_of(message: BaseMessage) -> Iterator[str]:
    """All that a message holds, apart from a model provider's summary, which goes by itself."""
    yield message.text
    if isinstance(message.content, list):
        yield from _texts([block for block in message.content if not summary_fingerprint(block)])
    yield from _texts(message.additional_kwargs)
    if message.type == "human":
        yield message.name or ""
    artifact = getattr(message, "artifact", None) if sources_of(message) is None else None
    yield from _texts([artifact, *(call["args"] for call in calls_of(message))], whole=True)


def _texts(value: Any, *, whole: bool = False) -> Iterator[str]:
    """The texts in a value. If it is `whole`, as a call's arguments are, every field counts."""
    if isinstance(value, dict):
        for name, inner in value.items():
            if whole:
                yield str(name)
            if whole or not _NOT_SAID.fullmatch(str(name)):
                yield from _texts(inner, whole=whole or name in _OWN_DATA)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, whole=whole)
    elif not isinstance(value, bytes | None) and not _ENCODED.fullmatch(text := str(value)):
        yield text


def _shows(result: Result, label: str, key: str | None) -> bool:
    """Whether a block tool's result shows the text. If its call was erased earlier, any may."""
    text, args = content_text(result.message.content), result.args
    if text == ERASED or (args and not names_block(args, label)):
        return False
    if result.name == WRITE_TOOL and text.startswith(("Saved ", "Deleted ", "Already in ")):
        return False
    # `load_context` also takes a key in the form of a link, as in `./deploy`.
    asked = posixpath.normpath(str(args.get("key")))
    if key is None or not args or asked == posixpath.normpath(key):
        return True
    # A search shows an entry under its key, and a failed load lists every skill's description.
    listed = result.name == SEARCH_TOOL or result.message.status == "error"
    line = rf"^(\[{re.escape(key)}\]|- {re.escape(key)}:)"
    return listed and (key == ANY_LISTING or bool(re.search(line, text, re.M)))


def _briefs(message: BaseMessage) -> set[str]:
    """The `said_by` of a subagent's first message, if one of this message's calls started it."""
    arguments = (call["args"] for call in calls_of(message) if isinstance(call["args"], dict))
    values = (value for args in arguments for value in args.values())
    return {hashed((value.strip(), [])) for value in values if isinstance(value, str)}


def _shown(scan: Scan) -> dict[str, list[Overlay]]:
    """The overlays that show each message that is not a node."""
    tree, found = scan.tree, dict[str, list[Overlay]]()
    windows = (*tree.checkpoints.windows(), tree.head_window)
    for overlay in (o for data in {overlays for _, overlays in windows} for o in unpack(data)):
        for digest in overlay.shown:
            if isinstance(digest, str) and digest in scan.labels:
                found.setdefault(digest, []).append(overlay)
    return found
