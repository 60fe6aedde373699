"""Destroying the text of messages, and every copy of it that can be traced.

A body is overwritten under its own digest, so every window, input and write that holds it now
holds the stand-in, and a run that sends the old text again stores nothing.
"""

from functools import partial

from langchain_core.messages import BaseMessage

from langchain_session_memory.calls.erase import erase_summary_prompts
from langchain_session_memory.errors import NotFoundError, StorageError, UnavailableError
from langchain_session_memory.index.tables import MESSAGES
from langchain_session_memory.index.text import RECALL_TOOLS
from langchain_session_memory.langgraph_compat import DEEP_READ
from langchain_session_memory.maintenance.copies import Copies
from langchain_session_memory.maintenance.deep_files import marks_of, reads_any
from langchain_session_memory.maintenance.quotes import Quoted, is_recalling
from langchain_session_memory.maintenance.scan import Scan
from langchain_session_memory.maintenance.scrubber import Scrubber
from langchain_session_memory.maintenance.summaries import made_from
from langchain_session_memory.maintenance.trail import Trail, record, recorded
from langchain_session_memory.storage import schema, strays
from langchain_session_memory.storage.caller import Caller
from langchain_session_memory.storage.tables import blobs, metadata, sessions, summaries
from langchain_session_memory.storage.tables.blobs import BlobRow
from langchain_session_memory.store import Store
from langchain_session_memory.tree.tree import Tree, pages


def erase_messages(store: Store, session_id: str, names: list[str], caller: Caller) -> None:
    quoted = Quoted()

    def work(tree: Tree) -> str:
        erase(Scan(tree), Trail(), quoted, names)
        return tree.session.user_id or ""

    if (owner := store.write_existing(session_id, work, caller)) is None:
        raise NotFoundError(f"Session {session_id!r} has no message or node {names[0]!r}.")
    failures = erase_quotes(store, owner, quoted, session_id) if owner else []
    store.database.wipe(whole=False)
    if failures:
        raise failures[0]


def erase_quotes(
    store: Store, owner: str, quoted: Quoted, done: str | None = None
) -> list[StorageError]:
    """Erase what the recall tools quoted in the owner's sessions, each in its own transaction.

    A session that cannot be read does not spare the others. Returns an error for each such one.
    """
    failures: dict[str, StorageError] = {}

    def is_reached(tree: Tree) -> bool:
        scan = Scan(tree)
        return any(quoted.quotes(scan, scan.results(RECALL_TOOLS))) or is_recalling(scan)

    # An erased result may itself be quoted, in a session that was already looked at.
    count = 0
    while count < (count := len(quoted.sources)):
        for name in store.database.read(partial(sessions.ids, owner=owner)):
            try:
                if name != done and store.read(name, is_reached):
                    store.write_existing(name, lambda tree: erase(Scan(tree), Trail(), quoted))
            except UnavailableError:
                raise
            except StorageError as error:
                failures[name] = StorageError(f"Session {name!r} may still quote the text. {error}")
        done = None
    return list(failures.values())


def erase(scan: Scan, trail: Trail, quoted: Quoted, names: list[str] | None = None) -> None:
    """Erase what is named, what `trail` starts from, and the quotes of `quoted`, which grows."""
    copies = Copies(scan)
    trail.whole |= copies.named(names or [])
    _destroy(scan, trail, messages := _traced(scan, trail, quoted, copies, again=False))
    record(
        scan.tree, trail.fingerprints(messages), trail, scan.nodes_with(trail.whole), quoted.sources
    )


def erase_again(tree: Tree, caller: Caller) -> None:
    """Runs after every write. A run that began before an erasure still holds the text."""
    if missed := caller.missed_erasures(tree.session):
        scan, (trail, seqs, sources) = Scan(tree), recorded(tree, missed)
        trail.whole |= scan.bodies_of(seqs)
        messages = _traced(scan, trail, Quoted(sources), Copies(scan), again=True)
        # The run hands its messages to its caller, who may send them back.
        new = trail.fingerprints(messages) - tree.bodies.erased()
        _destroy(scan, trail, messages)
        if new:
            record(tree, new, Trail(), set(), set())


def _traced(
    scan: Scan, trail: Trail, quoted: Quoted, copies: Copies, *, again: bool
) -> dict[str, BaseMessage]:
    """Extend the trail until it reaches nothing new. Returns each message on it, by digest."""
    trail.results.update(trail.blocks.results(scan))
    trail.whole |= trail.results
    messages = dict(scan.read(trail.blocks.calls(scan)))
    results = list(scan.results([*RECALL_TOOLS, DEEP_READ]))
    count = -1
    while count < (count := len(trail.whole)):
        trail.whole |= scan.bodies_of(scan.nodes_with(trail.whole))
        messages.update(scan.read(trail.whole - messages.keys()))
        trail.nodes = scan.nodes_with(set(messages))
        quoted.add(scan, trail.nodes)
        trail.whole |= {*copies.of({digest: messages[digest] for digest in trail.whole})}
        trail.results.update(quoted.quotes(scan, results))
        trail.whole |= trail.results
        for digest, message in messages.items():
            trail.marks.update(marks_of(message, whole=digest in trail.whole))
        trail.whole.update(read.digest for read in results if reads_any(read, trail.marks))
        if trail.nodes:
            # Our own summariser reads from the tree, so a summary made since is clean.
            trail.whole |= made_from(scan, trail.nodes, ours_too=not again)
    trail.waiting = scan.waiting(
        {d: message for d, message in messages.items() if d in trail.whole}
    )
    return messages


def _destroy(scan: Scan, trail: Trail, messages: dict[str, BaseMessage]) -> None:
    tree = scan.tree
    tx, key, session = tree.tx, tree.key, tree.session
    Scrubber(scan, trail, messages).run()
    erase_summary_prompts(tree, messages)
    for row in summaries.ending_between(tx, key, 0, session.last_node):
        if row.body in trail.whole:
            summaries.remove(tx, key, row)
    for page in pages(messages):
        bodies = tree.bodies.load(page)
        blobs.remove(tx, key, page)
        for digest, kind, message_id, _ in map(scan.labels.__getitem__, page):
            data = tree.codec.dump(trail.replacement(digest, bodies[digest].value))
            blobs.add(tx, key, [BlobRow(digest, kind, message_id, None, data)])
    shared = {label.content for digest, label in scan.labels.items() if digest not in messages}
    blobs.remove(tx, key, filter(None, {scan.labels[d].content for d in messages} - shared))
    if _may_have_been_the_title(scan, trail.nodes):
        strays.mark(tx, schema.sessions)
    if session.title_node in trail.nodes:
        session.title, session.title_node = None, 0
    tree.changed_nodes = [(s, body) for s, body in tree.changed_nodes if s not in trail.nodes]
    if described := metadata.of_nodes(tx, key, scan.nodes_with(trail.whole)):
        metadata.remove(tx, key, described)
        strays.mark(tx, schema.node_metadata)
    MESSAGES.erase(tx, key, trail.nodes)
    session.erased = True
    session.invalidate_caches()


def _may_have_been_the_title(scan: Scan, seqs: set[int]) -> bool:
    title = scan.tree.session.title_node
    later = scan.below([title]) - {title} if title else set()
    return any(scan.labels[scan.rows[seq].body].kind == "human" for seq in seqs - later)
