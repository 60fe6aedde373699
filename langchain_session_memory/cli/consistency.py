"""Checking that the trees, the windows, the digests and the blocks are consistent."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from ..calls.log import CallLog
from ..checkpoints.values import channel_values, data_of, packed_write, unpack
from ..errors import StorageError
from ..messages import ERASED
from ..search.index import ENTRIES, MESSAGES, damaged
from ..session.metadata import tags_of
from ..session.records import info_of
from ..storage import inventory
from ..storage.codec import VERBATIM, Codec, decompress, salted_digest
from ..storage.sql import Transaction
from ..storage.tables import blocks, facts, items, sessions
from ..storage.tables.blobs import CONTENT, VALUE, BlobRow
from ..storage.tables.blocks import BlockRow
from ..storage.tables.checkpoints import Link
from ..storage.tables.nodes import ROOT
from ..store.rows import content_of
from ..tree import notes
from ..tree.bodies import DERIVED_ID
from ..tree.tree import Tree, pages
from ..tree.unit_of_work import Progress, Trees
from ..tree.window import Window


def check(trees: Trees, progress: Progress = iter) -> Iterator[str]:
    """A sentence for each problem. Nothing is written, and agents can go on."""
    database = trees.database

    def run(name: str, work: Callable[[Transaction], Iterable[str]]) -> Iterator[str]:
        found = _failures(lambda: database.read(lambda tx: list(work(tx)), snapshot=True))
        return (f"{name}: {problem}" for problem in found)

    yield from run("File", inventory.damaged_pages)
    yield from run("Tables", _orphans)
    yield from run("Index", partial(_index, trees.codec))
    for session_id in progress(database.read(sessions.ids)):
        yield from run(f"Session {session_id!r}", partial(_session, trees, session_id))
    for row in database.read(blocks.every):
        yield from run(f"Block {row.label!r} of {row.owner!r}", partial(_block, trees.codec, row))
    for page in pages(database.read(items.ids)):
        yield from run("Store", partial(_items, trees.codec, page))


def _failures(work: Callable[[], Iterable[str]]) -> Iterator[str]:
    """What the work finds, and what stops it."""
    try:
        yield from work()
    except StorageError as error:
        yield str(error)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        yield f"A row decodes to something unexpected: {error!r}."


def _orphans(tx: Transaction) -> Iterator[str]:
    for table, count in inventory.orphans(tx).items():
        yield f"{table} has {count} rows of a session or a block that does not exist."


def _index(codec: Codec, tx: Transaction) -> Iterator[str]:
    if not codec.opaque:
        for index in (MESSAGES, ENTRIES):
            _, unindexed = index.due(tx, sessions.EVERYONE)
            if unindexed:
                yield str(damaged("a change could not be written to it"))


def _block(codec: Codec, row: BlockRow, tx: Transaction) -> Iterable[str]:
    for revision in blocks.revisions(tx, row.key):
        codec.load(revision.data, f"row ({row.key}, {revision.number}) of sm_block_revisions")
    for entry in blocks.all_entries(tx, row.key):
        for data in (entry.description, entry.data):
            codec.load(data, f"entry {entry.key!r} of sm_entries")
    return ()


def _items(codec: Codec, ids: list[int], tx: Transaction) -> Iterator[str]:
    for row in items.by_ids(tx, ids).values():
        try:
            content_of(codec, row)
        except StorageError as error:
            yield str(error)


def _session(trees: Trees, session_id: str, tx: Transaction) -> Iterator[str]:
    if (row := sessions.find(tx, session_id)) is None:
        return
    tree = trees.tree(tx, row)
    digests = {label.digest for label in tree.blobs.labels()}
    digests.update(*(tree.blobs.of_kind(kind) for kind in (CONTENT, VALUE)))
    problems = list(_nodes(tree, digests))
    for page in pages(sorted(digests)):
        for blob in tree.blobs.get(page).values():
            problems += _failures(partial(_blob, tree, blob, digests))
    yield from problems
    # Windows are read by walking the tree, which need not end if the tree is damaged.
    if not problems:
        yield from _failures(partial(_head, tree))
        yield from _failures(partial(_summaries, tree, digests))
        yield from _failures(partial(_calls, tree, digests))
        yield from _failures(partial(_learned, tree))
        for link in tree.checkpoints.links():
            found = _failures(partial(_checkpoint, tree, link))
            yield from (f"Checkpoint {link.id}: {problem}" for problem in found)


def _nodes(tree: Tree, digests: set[str]) -> Iterator[str]:
    rows = {row.seq: row for row in tree.nodes.between(1, 2**31 - 1)}
    held = {seq: {row.body} for seq, row in rows.items()}
    for seq, _, digest in tree.nodes.revisions_of(rows):
        held[seq].add(digest)
    for seq, row in rows.items():
        name = f"Node {tree.node_id(seq)}"
        parent = rows.get(row.parent) if row.parent else ROOT
        if parent is None or row.parent >= seq:
            yield f"{name} has the parent {row.parent}, which is not an earlier node."
        elif row.depth != parent.depth + 1:
            yield f"{name} has the depth {row.depth}, and its parent {parent.depth}."
        elif row.run != seq and (row.parent, row.run) != (seq - 1, parent.run):
            yield f"{name} is not in the run that starts at node {row.run}."
        if seq > tree.session.last_node:
            yield f"{name} is beyond the session's last node, {tree.session.last_node}."
        if row.latest not in held[seq]:
            yield f"{name} has a latest revision that is not among its revisions."
        for digest in held[seq] - digests:
            yield f"{name} has the body {digest!r}, which is missing."


def _blob(tree: Tree, row: BlobRow, digests: set[str]) -> Iterator[str]:
    name = f"row {row.digest!r} of sm_blobs"
    value = tree.codec.load(row.data, name)
    if row.content and row.content not in digests:
        yield f"The content of {name} is missing."
    # A raw form's digest is salted with its place, which is not stored.
    if (row.message_id or "").startswith(DERIVED_ID):
        return
    # An erased body is overwritten under its old digest.
    if tree.session.erased and not row.content and ERASED in str(value):
        return
    data = decompress(row.data).removeprefix(VERBATIM)
    kind, _, payload = data.partition(b"\x00")
    if isinstance(tree.codec.serde, EncryptedSerializer) and b"+" in kind:
        data = tree.codec.serde.cipher.decrypt(kind.decode().partition("+")[2], payload)
    salt = row.kind if row.kind in (CONTENT, VALUE) else f"{row.content} "
    if salted_digest(salt, data, tree.secret) != row.digest:
        yield f"The data in {name} does not have that digest."


def _head(tree: Tree) -> Iterator[str]:
    session = tree.session
    wanted = tags_of(info_of(tree).metadata, tree.codec.opaque)
    stored = tree.metadata.tags_of()
    # Schema version 2 gave an encrypted session tags for its values too.
    if not (wanted <= stored if tree.codec.opaque else wanted == stored):
        yield "Its rows of sm_tags differ from its metadata. Call set_metadata({}) on it."
    for data in tree.metadata.of_nodes().values():
        tree.codec.load(data, "a row of sm_node_metadata")
    if prompt := tree.prompt.get():
        tree.codec.load(prompt, "its row of sm_prompts")
    if (depth := tree.head().leaf.depth) != session.message_count:
        yield f"It counts {session.message_count} messages, and its current branch has {depth}."
    newest = tree.checkpoints.get("", None)
    if (newest and newest.id) != session.checkpoint or (
        newest and Window(newest.leaf, newest.overlays) != tree.head_window
    ):
        yield "Its head is not the window of its newest checkpoint."


def _calls(tree: Tree, digests: set[str]) -> Iterator[str]:
    log = CallLog(tree)
    for call in log.newest_first():
        for digest in log.setup(call).texts():
            log.part(digest)
        if not digests.issuperset(item for item in call.data.bodies if isinstance(item, str)):
            yield f"Row {call.number} of sm_calls names a message that is missing."


def _learned(tree: Tree) -> Iterator[str]:
    notes.load(tree)
    sources, path = tree.marks.sources(), tree.path(tree.session.leaf)
    texts = {
        row.id: row.text(tree.codec) for row in facts.by_ids(tree.tx, (s.fact for s in sources))
    }
    for source in sources:
        name = f"Node {tree.node_id(source.seq)} is a source of {source.fact}"
        if source.fact not in texts:
            yield f"{name}, which is missing."
        if source.live != (path.holds(source.seq) and tree.node(source.seq).latest == source.body):
            yield f"{name}, and its `live` in sm_fact_sources is wrong."


def _summaries(tree: Tree, digests: set[str]) -> Iterator[str]:
    for row in tree.summaries.ending_between(0, 2**31 - 1):
        name = f"The summary of nodes {row.first} to {row.last}"
        width = tree.width(row.first, row.last)
        if row.width != width or not tree.path(row.last, row.first).holds(row.first):
            yield f"{name} does not cover {row.width} messages of one branch."
        if row.body not in digests:
            yield f"{name} has the body {row.body!r}, which is missing."


def _checkpoint(tree: Tree, link: Link) -> Iterable[str]:
    if row := tree.checkpoints.get(link.ns, link.id):
        tree.open(Window(row.leaf, row.overlays), row.ns, remember=True)
        channel_values(tree, row, data_of(tree, row).values, remember=False)
        writes = tree.checkpoints.writes_at(row.ns, [row.id])
        unpack(tree, row.ns, [packed_write(tree, write) for write in writes])
    return ()
