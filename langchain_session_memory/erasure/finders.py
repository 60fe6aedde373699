"""Finding each kind of copy of an erased text among a session's messages."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_session_memory.erasure.scan import Result, Scan
from langchain_session_memory.errors import InvalidInputError, NotFoundError
from langchain_session_memory.messages import ERASED, SUMMARY, calls_of, content_text
from langchain_session_memory.storage.codec import digest_of
from langchain_session_memory.tree.bodies import BLOCK_TOOL_NAMES, DERIVED_ID, sources_of
from langchain_session_memory.tree.stand_ins import (
    call_fingerprint,
    fingerprint,
    stand_in,
    summary_fingerprint,
    with_arguments,
    without_summaries,
    without_text,
)
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import Overlay, unpack

_WRITE, _SEARCH, _ = BLOCK_TOOL_NAMES
ANY_LISTING = ""
"""In place of a key: every search result and listing, whichever entries it shows."""


@dataclass
class BlockCalls:
    names: set[tuple[str, str | None]] = field(default_factory=set)
    """The label of each erased block, and the key if only one entry is erased."""
    _searches: set[str] = field(default_factory=set)
    """The ids of the searches that found such an entry."""

    def results(self, scan: Scan) -> Iterator[str]:
        """The digests of the results that show the text. Ask for these before `calls`."""
        found = scan.results(BLOCK_TOOL_NAMES) if self.names else ()
        return (result.digest for result in found if self._reaches(result))

    def calls(self, scan: Scan) -> Iterator[str]:
        """The digests of the messages that have the text in a call."""
        for digest, message in scan.read(scan.of_kind("ai") if self.names else ()):
            if any(self.arguments(call) != call["args"] for call in calls_of(message)):
                yield digest

    def arguments(self, call: Mapping[str, Any]) -> Any:
        """The call's arguments without the text."""
        name, args = call.get("name"), call["args"]
        for label, key in self.names if name in (_WRITE, _SEARCH) else ():
            if not isinstance(args, dict):  # The model wrote them, and they do not parse.
                if label in str(args) and (key or "") in str(args):
                    return ERASED
            elif _names(args, label) and (
                key in (None, args.get("key"))
                or (name == _SEARCH and call.get("id") in self._searches)
            ):
                return without_text(args)
        return args

    def _reaches(self, result: Result) -> bool:
        if shows := any(_shows(result, *name) for name in self.names):
            self._searches.add(result.message.tool_call_id)
        return shows


def _names(args: Mapping[str, Any], label: str) -> bool:
    """A model may copy the label from the prompt's header, which is in capitals."""
    return str(args.get("block")).strip().upper() == label.upper()


def _shows(result: Result, label: str, key: str | None) -> bool:
    """A result whose call was erased earlier may be of any block."""
    text, args = content_text(result.message.content), result.args
    if text == ERASED or (args and not _names(args, label)):
        return False
    if result.name == _WRITE and text.startswith(("Saved ", "Deleted ")):
        return False
    # `load_context` also takes a key in the form of a link, as in `./deploy`.
    if (
        key is None
        or not args
        or posixpath.normpath(str(args.get("key"))) == posixpath.normpath(key)
    ):
        return True
    # A search shows an entry under its key, and a failed load lists every skill's description.
    listed = result.name == _SEARCH or result.message.status == "error"
    line = rf"^(\[{re.escape(key)}\]|- {re.escape(key)}:)"
    return listed and (key == ANY_LISTING or bool(re.search(line, text, re.M)))


@dataclass
class Trail:
    whole: set[str] = field(default_factory=set)
    """The bodies that lose all their text."""
    results: set[str] = field(default_factory=set)
    """Those of them that are results of our own tools."""
    blocks: BlockCalls = field(default_factory=BlockCalls)
    """The blocks whose text is taken out of tool calls. The rest of such a message stays."""
    nodes: set[int] = field(default_factory=set)
    """The nodes that lose text in either way."""
    marks: set[str] = field(default_factory=set)
    """The erased messages, as a deep agent's files show them."""
    summaries: set[str] = field(default_factory=set)
    """The fingerprints of a model provider's summaries. The rest of such an answer stays."""

    def replacement(self, digest: str, item: Any) -> Any:
        if digest in self.whole:
            return stand_in(item)
        return with_arguments(without_summaries(item, self.summaries), self.blocks.arguments)

    def fingerprints(self, messages: Mapping[str, BaseMessage]) -> set[str]:
        """Some models repeat call ids, so only our own tools' messages are known by one."""
        found = set(self.summaries)
        for digest, message in messages.items():
            if digest in self.whole and message.id:
                found.add(fingerprint(message, message.id))
            if digest in self.results:
                found.add(fingerprint(message, getattr(message, "tool_call_id", None)))
            calls = (c for c in calls_of(message) if self.blocks.arguments(c) != c["args"])
            found.update(map(call_fingerprint, calls))
        return found


def record(
    tree: Tree, fingerprints: set[str], trail: Trail, seqs: set[int], sources: set[str]
) -> None:
    """Store what it takes to erase the same again, which includes none of the text."""
    tree.session.erasures += 1
    tree.session.erased = True
    tree.session.invalidate_caches()
    parts = [[*fingerprints], [*seqs], [*sources], [*trail.marks], [*trail.blocks.names]]
    tree.erasures.add(tree.session.erasures, tree.codec.dump(parts))


def recorded(tree: Tree, count: int) -> tuple[Trail, set[int], set[str]]:
    """All that was passed to `record` in the session's latest `count` erasures."""
    trail, seqs, sources = Trail(), set(), set()
    for data in tree.erasures.since(tree.session.erasures - count):
        _, nodes, quoted, marks, blocks = tree.codec.load(data, "a row of sm_erasures")
        seqs.update(nodes)
        sources.update(quoted)
        trail.marks.update(marks)
        trail.blocks.names.update(map(tuple, blocks))
    return trail, seqs, sources


_NOT_SAID = re.compile(
    r"(.*_)?(type|id|index|signature)|encrypted_.*|base64|cache_control|deepagents_blob"
    r"|lc_.*|session_memory_.*|__.*__"
)
"""Fields that a program filled in. A short text would match their random characters by chance."""
_OWN_DATA = ("args", "input", "json")
_ENCODED = re.compile(r"data:[^,]*;base64,.*|[A-Za-z0-9+/=]{200,}", re.DOTALL)


def check_wanted(text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInputError(f"containing must be a text that is not blank, not {text!r:.80}.")
    return text


def containing(scan: Scan, text: str) -> Trail:
    """A trail that starts from each body that holds the text, in a node or not."""
    # A tool's result is often JSON, in which quotes and accents are escaped.
    forms = {text, *(json.dumps(text, ensure_ascii=escape)[1:-1] for escape in (True, False))}

    def is_in(parts: Iterator[str]) -> bool:
        return any(form in part for part in parts if part != ERASED for form in forms)

    trail = Trail()
    for digest, message in scan.read(scan.labels):
        if is_in(_said(message)):
            trail.whole.add(digest)
        for block in message.content if isinstance(message.content, list) else ():
            if (summary := summary_fingerprint(block)) and is_in(_texts(block)):
                trail.summaries.add(summary)
    return trail


def holds(tree: Tree, text: str) -> bool:
    return containing(Scan(tree), text) != Trail()


def _said(message: BaseMessage) -> Iterator[str]:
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


class Copies:
    """The bodies that no visible node holds: inputs, writes and subagents' messages."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._visible = {seq for seq, row in scan.rows.items() if not row.hidden}
        self._hidden = scan.bodies_of(scan.rows.keys() - self._visible)
        loose = scan.labels.keys() - scan.bodies_of(self._visible)
        self._loose = {digest: (m.id, said_by(m)) for digest, m in scan.read(loose)}

    def named(self, names: list[str]) -> set[str]:
        """The bodies that these ids of nodes and messages stand for."""
        tree, found = self._scan.tree, set()
        by_id: dict[str | None, set[str]] = {}
        for digest, (message_id, _) in self._loose.items():
            by_id.setdefault(message_id, set()).add(digest)
        for name in names:
            digests = self._scan.bodies_of(row.seq for row in tree.named(name))
            if not (digests := digests | by_id.get(name, set())):
                raise NotFoundError(f"Session {tree.session.id!r} has no message or node {name!r}.")
            found |= digests
        return found

    def of(self, erased: dict[str, BaseMessage]) -> Iterator[str]:
        scan, seqs = self._scan, self._scan.nodes_with(set(erased))
        forms = {(message.id, said_by(message)) for message in erased.values()}
        ids = {message_id for message_id, _ in forms} - {None}
        texts = {said for _, said in forms} - {None}
        # An edit shares its id with the message that it replaced, and either may stay.
        ids -= {scan.labels[scan.rows[seq].latest].message_id for seq in self._visible - seqs}
        for digest, (message_id, said) in self._loose.items():
            if message_id and (message_id in ids or (message_id, said) in forms):
                yield digest
            elif said in texts and digest not in erased:
                nameless = not message_id or message_id.startswith(DERIVED_ID)
                if digest in self._hidden or (nameless and not self._stays(digest, seqs)):
                    yield digest
        yield from scan.bodies_of(self._of_subagents(erased, seqs))

    def _stays(self, digest: str, seqs: set[int]) -> bool:
        """Whether an input or write with no id became only messages that are not erased."""
        scan, said = self._scan, self._loose[digest][1]
        added = {seq for step in scan.holders.get(digest, ()) for seq in step.added}
        equal = {d for d, message in scan.read(scan.bodies_of(added)) if said_by(message) == said}
        return bool(equal) and equal.isdisjoint(scan.bodies_of(seqs))

    def _of_subagents(self, erased: dict[str, BaseMessage], seqs: set[int]) -> set[int]:
        """The hidden nodes of subagents that the erased calls started, which no search finds."""
        scan = self._scan
        calling = scan.nodes_with({digest for digest, m in erased.items() if calls_of(m)})
        briefs = {brief for message in erased.values() for brief in _briefs(message)}
        found: set[int] = set()
        for seq, row in scan.rows.items():
            if not row.hidden:
                continue
            if row.parent in calling or row.parent in found:
                found.add(seq)
            elif row.body in self._loose and (said := self._loose[row.body][1]) in briefs:
                # A quick subagent can be recorded before its call, under an earlier node.
                above = scan.read(scan.bodies_of({row.parent} - seqs))
                if not any(said in _briefs(message) for _, message in above):
                    found.add(seq)
        return found


def said_by(message: BaseMessage) -> str | None:
    """A digest of what a message says, the same in all its forms. None if it says nothing."""
    text = content_text(message.content).strip() or message.content
    calls = [(call["name"], call["args"]) for call in calls_of(message)]
    return _digest(text, calls) if text != ERASED and (text or calls) else None


def _briefs(message: BaseMessage) -> set[str]:
    """What a subagent's first message says, if one of this message's calls started it."""
    arguments = (call["args"] for call in calls_of(message) if isinstance(call["args"], dict))
    values = (value for args in arguments for value in args.values())
    return {_digest(value.strip(), []) for value in values if isinstance(value, str)}


def _digest(*said: object) -> str:
    return digest_of(ascii(said).encode())


def made_from(scan: Scan, seqs: set[int], *, ours_too: bool) -> set[str]:
    """The bodies of the summaries that may repeat any of the nodes."""
    tree, below = scan.tree, scan.below(seqs)
    rows = tree.summaries.ending_between(0, tree.session.last_node)
    ours = {row.body for row in rows}

    def covers(after: int, last: int) -> bool:
        within = [seq for seq in seqs if after < seq <= last] if last in below else []
        return bool(within) and any(map(tree.path(last, min(within)).holds, within))

    shown = _shown(scan)
    ids = {digest: scan.labels[digest].message_id for digest in {*scan.of_kind(SUMMARY), *shown}}
    placed = {ids[digest] for digest in (*shown, *ours)} - {None}
    found: set[str] = set()
    ends: set[int] = set()
    for digest in ids.keys() - ours:
        if overlays := shown.get(digest):
            # A hand-written summariser marks nothing, but its message always replaces some nodes.
            is_summary = scan.labels[digest].kind == SUMMARY or all(o[0] < o[1] for o in overlays)
            lasts = [o.last for o in overlays if is_summary and covers(o.after, o.last)]
        elif ids[digest] not in placed:
            # No window shows a deep agent's summary. It is older than any step that holds it.
            first = min((step.leaf for step in scan.holders.get(digest, ())), default=None)
            lasts = [tree.session.last_node] if first is None or first in below else []
        else:
            continue
        ends.update(lasts)
        found.update([digest] if lasts else [])
    for row in rows if ours_too else ():
        # Our range starts at a node, and takes in another summariser's message right before it.
        after = scan.rows[row.first].parent
        if covers(0 if after <= max(ends, default=-1) else after, row.last):
            found.add(row.body)
    named = {ids[digest] for digest in found} - {None}
    return found | {digest for digest, message_id in ids.items() if message_id in named}


class ProviderSummaries:
    """The answers in which a model provider summarised all that came before them."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._held: dict[str, set[str]] = {}
        for digest, message in scan.read(scan.of_kind("ai")):
            blocks = message.content if isinstance(message.content, list) else ()
            if found := set(filter(None, map(summary_fingerprint, blocks))):
                self._held[digest] = found

    def after(self, seqs: set[int]) -> set[str]:
        """The fingerprints of those that may repeat the nodes. One with no node yet always may."""
        scan, held = self._scan, self._held
        later, placed = scan.bodies_of(scan.below(seqs)), scan.bodies_of(scan.rows)
        clean = {found for digest in held.keys() & placed - later for found in held[digest]}
        return set[str]().union(*held.values()) - clean

    def answers(self, fingerprints: set[str]) -> set[str]:
        return {digest for digest, held in self._held.items() if held & fingerprints}


def _shown(scan: Scan) -> dict[str, list[Overlay]]:
    """The overlays that show each message that is not a node."""
    tree, found = scan.tree, dict[str, list[Overlay]]()
    windows = (*tree.checkpoints.windows(), tree.head_window)
    for overlay in (o for data in {overlays for _, overlays in windows} for o in unpack(data)):
        for digest in overlay.shown:
            if isinstance(digest, str) and digest in scan.labels:
                found.setdefault(digest, []).append(overlay)
    return found
