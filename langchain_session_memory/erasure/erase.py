"""Destroying the text of messages, and every copy of it that can be traced.

A record names its messages by digest, so its view shows an erased message as erased by itself.

A body is overwritten under its own digest, so every window, input and write that holds it now
holds the stand-in, and a run that sends the old text again stores nothing.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_session_memory.calls.log import CallLog
from langchain_session_memory.erasure.finders import (
    Copies,
    ProviderSummaries,
    Trail,
    check_wanted,
    containing,
    holds,
    made_from,
    record,
    recorded,
)
from langchain_session_memory.erasure.quotes import (
    Quoted,
    quoting,
    read_old_sessions,
    record_quotes,
    unless_damaged,
)
from langchain_session_memory.erasure.scan import Scan
from langchain_session_memory.erasure.scrubber import Scrubber, marks_of, reads_any
from langchain_session_memory.errors import InvalidInputError, NotFoundError, StorageError
from langchain_session_memory.langgraph_compat import DEEP_READ
from langchain_session_memory.messages import ERASED
from langchain_session_memory.runs.state import OPERATOR, Caller
from langchain_session_memory.search.index import MESSAGES
from langchain_session_memory.search.terms import RECALL_TOOLS
from langchain_session_memory.storage import schema, strays
from langchain_session_memory.storage.tables import (
    quotes,
)
from langchain_session_memory.storage.tables.blobs import BlobRow
from langchain_session_memory.storage.tables.sessions import SessionRow
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.tree.tree import Tree, pages
from langchain_session_memory.tree.unit_of_work import Trees, Write
from langchain_session_memory.validation import check_id


def erase_summary_prompts(tree: Tree, bodies: Collection[str]) -> None:
    """Erase each prompt that a summariser got for any of these bodies."""
    log, erased = CallLog(tree), {}
    for call in log.newest_first():
        setup = log.setup(call)
        if setup.purpose == "summary" and any(body in bodies for body in log.sent(call).bodies):
            erased[setup.prompt] = tree.codec.dump(ERASED)
    if erased:
        tree.calls.put_parts(erased, tree.secret)
        strays.mark(tree.tx, schema.call_parts)


def erase_texts(tree: Tree, scrub: Callable[[str], str]) -> None:
    """Pass every stored prompt and note through `scrub`. The caller changes the session's epoch."""

    def scrubbed(value: Any) -> Any:
        if isinstance(value, BaseMessage):
            return value.model_copy(update={"content": scrubbed(value.content)})
        if isinstance(value, dict):
            return {k: scrubbed(v) if k == "text" else v for k, v in value.items()}
        if isinstance(value, list):
            return list(map(scrubbed, value))
        return scrub(value) if isinstance(value, str) else value

    log = CallLog(tree)
    setups = map(log.setup, log.newest_first())
    digests = {digest for setup in setups for digest in setup.texts()}
    changed = {d: new for d in digests if (new := scrubbed(log.part(d))) != log.part(d)}
    tree.calls.put_parts({d: tree.codec.dump(new) for d, new in changed.items()}, tree.secret)


def erase_messages(
    trees: Trees,
    session_id: str,
    ids: str | Iterable[str] | None,
    caller: Caller,
    text: str | None = None,
) -> None:
    """Erase the messages that have these ids, or those that hold the text."""
    if (ids is None) == (text is None):
        raise InvalidInputError("Pass either the ids of messages, or containing= with a text.")
    if ids is None:
        return erase_containing(trees, [session_id], text, caller)
    listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    if not (names := [check_id(name, "id") for name in listed]):
        return None
    failures = with_quotes(
        trees, session_id, lambda tree, quoted: erase(Scan(tree), Trail(), quoted, names), caller
    )
    if failures is None:
        raise NotFoundError(f"Session {session_id!r} has no message or node {names[0]!r:.80}.")
    return _finish(trees, failures)


def erase_containing(trees: Trees, session_ids: list[str], text: object, caller: Caller) -> None:
    """Each session has a transaction of its own. One that cannot be read spares no other."""
    wanted, failures = check_wanted(text), list[StorageError]()

    def work(tree: Tree, quoted: Quoted) -> None:
        erase(scan := Scan(tree), containing(scan, wanted), quoted)

    for name in session_ids:
        with unless_damaged(name, failures):
            if trees.read(name, partial(holds, text=wanted), caller):
                failures += with_quotes(trees, name, work, caller) or []
    _finish(trees, failures)


def _finish(trees: Trees, failures: list[StorageError]) -> None:
    trees.database.wipe(whole=False)
    if failures:
        raise failures[0]


def with_quotes(
    trees: Trees,
    session_id: str,
    work: Callable[[Tree, Quoted], None],
    caller: Caller = OPERATOR,
) -> list[StorageError] | None:
    """Destroy something in a session, and in the same transaction its quotes in the owner's others.

    `work` adds what it destroyed to its second argument. Returns an error for each session that
    could not be read, or None if this one is not stored.
    """
    if owner := trees.read(session_id, lambda tree: tree.session.user_id, caller):
        read_old_sessions(trees, owner)

    def run(tx: Transaction) -> list[StorageError] | None:
        if owner:
            quotes.lock(tx, owner)
        quoted = Quoted()

        def destroy(tree: Tree) -> SessionRow:
            work(tree, quoted)
            tree.quotes.remove(quoted.sources)
            return tree.session

        if not (row := trees.apply(Write(session_id, destroy, caller, create=False), tx)):
            return None
        return _erase_quotes(trees, tx, row.user_id, quoted) if row.user_id else []

    return trees.database.write(quotes.line(owner) if owner else session_id, run)


def _erase_quotes(trees: Trees, tx: Transaction, owner: str, quoted: Quoted) -> list[StorageError]:
    failures, skipped = list[StorageError](), set[str]()

    def work(tree: Tree) -> None:
        with unless_damaged(tree.session.id, failures):
            record_quotes(tree)
            erase(Scan(tree), Trail(), quoted)
            tree.quotes.remove(quoted.sources)
            skipped.remove(tree.session.id)

    # An erased result may itself be quoted, and a session may be forked while we wait for its lock.
    while quoted.sources and (
        names := {*dict(quoting(tx, owner, quoted.sources)), *quotes.unrecorded(tx, owner)}
        - skipped
    ):
        for name in sorted(names):
            skipped.add(name)
            trees.apply(Write(name, work, create=False), tx)
    return failures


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
    provided, count = ProviderSummaries(scan), -1
    while count < (count := len(trail.whole) + len(trail.summaries)):
        trail.whole |= scan.bodies_of(scan.nodes_with(trail.whole))
        messages.update(scan.read((trail.whole | provided.answers(trail.summaries)) - {*messages}))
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
            trail.summaries |= provided.after(trail.nodes)
    return messages


def _destroy(scan: Scan, trail: Trail, messages: dict[str, BaseMessage]) -> None:
    tree = scan.tree
    tx, key, session = tree.tx, tree.key, tree.session
    Scrubber(scan, trail, messages).run()
    erase_summary_prompts(tree, messages)
    for row in tree.summaries.ending_between(0, session.last_node):
        if row.body in trail.whole:
            tree.summaries.remove(row)
    for page in pages(messages):
        bodies = tree.bodies.load(page)
        tree.blobs.remove(page)
        for digest, kind, message_id, _ in map(scan.labels.__getitem__, page):
            data = tree.codec.dump(trail.replacement(digest, bodies[digest].value))
            tree.blobs.add([BlobRow(digest, kind, message_id, None, data)])
    shared = {label.content for digest, label in scan.labels.items() if digest not in messages}
    tree.blobs.remove(filter(None, {scan.labels[d].content for d in messages} - shared))
    if _may_have_been_the_title(scan, trail.nodes):
        strays.mark(tx, schema.sessions)
    if session.title_node in trail.nodes:
        session.title, session.title_node = None, 0
    tree.changed_nodes = [(s, body) for s, body in tree.changed_nodes if s not in trail.nodes]
    if described := tree.metadata.of_nodes(scan.nodes_with(trail.whole)):
        tree.metadata.remove(described)
        strays.mark(tx, schema.node_metadata)
    MESSAGES.erase(tx, key, trail.nodes)
    session.erased = True
    session.invalidate_caches()


def _may_have_been_the_title(scan: Scan, seqs: set[int]) -> bool:
    title = scan.tree.session.title_node
    later = scan.below([title]) - {title} if title else set()
    return any(scan.labels[scan.rows[seq].body].kind == "human" for seq in seqs - later)
