"""Building the search index anew from what is stored."""

from langchain_session_memory.index.backends import ENTRIES, MESSAGES, require_index
from langchain_session_memory.index.indexer import Indexer
from langchain_session_memory.search.entries import entry_text
from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.tables import blocks, nodes, sessions
from langchain_session_memory.storage.tables.blocks import BlockName, BlockRow
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.store import LockedTree, Progress, Store
from langchain_session_memory.tree.tree import pages


def index_session(tree: LockedTree) -> None:
    tree.session.unindexed = False
    for seqs in pages(range(1, tree.session.last_node + 1)):
        rows = nodes.between(tree.tx, tree.key, seqs[0], seqs[-1])
        visible = tree.with_bodies(row for row in rows if not row.hidden)
        tree.changed_nodes += [(row.seq, body) for row, body in visible]
        tree.finish()
    tree.finish()


def index_block(tx: Transaction, indexer: Indexer, codec: Codec, block: BlockRow) -> None:
    indexed = True
    for page in pages(blocks.all_entries(tx, block.key)):
        texts = [(entry.number, entry_text(codec, entry)) for entry in page]
        indexed = indexer.put(tx, ENTRIES, block.key, texts)
    blocks.save(tx, block._replace(unindexed=not indexed))


def reindex(store: Store, progress: Progress = iter) -> int:
    """Rebuild one session at a time, so that agents can go on. Return the number of sessions."""
    require_index(store.codec)

    def start(tx: Transaction) -> None:
        # The marks keep a search from taking a half-built index for a whole one.
        sessions.mark_unindexed(tx)
        blocks.mark_unindexed(tx)
        MESSAGES.recreate(tx)
        ENTRIES.recreate(tx)

    def rebuild(name: BlockName) -> None:
        def work(tx: Transaction, indexer: Indexer) -> None:
            if block := blocks.find(tx, name, lock=True):
                index_block(tx, indexer, store.codec, block)

        store.transaction(None, work)

    store.database.write(None, start)
    ids = store.database.read(sessions.ids)
    for session_id in progress(ids):
        store.write_existing(session_id, index_session)
    for block in store.database.read(blocks.every):
        rebuild(BlockName(block.scope, block.owner, block.label))
    return len(ids)
