"""The text of a block's entry."""

from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.tables.blocks import EntryRow


def entry_content(codec: Codec, entry: EntryRow) -> str:
    return str(codec.load(entry.data, f"entry {entry.key!r} of sm_entries"))


def entry_text(codec: Codec, entry: EntryRow) -> str:
    """Return what a search reads of an entry."""
    return f"{entry.key}\n{entry_content(codec, entry)}"
