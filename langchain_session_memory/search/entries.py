"""Searching the entries of a block."""

from langchain_session_memory.index.backends import ENTRIES, damaged, require_index
from langchain_session_memory.search.query import Query
from langchain_session_memory.search.ranking import rank
from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.tables import blocks
from langchain_session_memory.storage.tables.blocks import BlockRow, EntryRow
from langchain_session_memory.storage.transaction import Transaction


def entry_content(codec: Codec, entry: EntryRow) -> str:
    return str(codec.load(entry.data, f"entry {entry.key!r} of sm_entries"))


def entry_text(codec: Codec, entry: EntryRow) -> str:
    return f"{entry.key}\n{entry_content(codec, entry)}"


def search_entries(
    tx: Transaction, codec: Codec, block: BlockRow | None, query: Query, limit: int
) -> list[EntryRow]:
    """Return the entries that match, best first."""
    require_index(codec)
    if block is None:
        return []
    if block.unindexed:
        raise damaged(f"it lacks entries of block {block.label!r}")
    candidates = ENTRIES.find(tx, query.terms, block.key)
    best = [r.item for r in rank(query, candidates, blocks.count_entries(tx, block.key))[:limit]]
    rows = blocks.numbered_entries(tx, block.key, best)
    return [rows[number] for number in best if number in rows]
