"""A searchable block over any LangChain vector store."""

import uuid
from contextlib import suppress

from langchain_core.documents import Document
from langchain_core.vectorstores import VectorStore

from langchain_session_memory.blocks.providers import entry_limits as limits
from langchain_session_memory.errors import InvalidInputError, ProviderError, RefusedError

_KEY_NAMESPACE = uuid.UUID("6f0f4f0e-5b0c-4a55-9d0b-3f2a8c1e7b64")


class VectorStoreSearch:
    """Searches a store's documents and adds to them. All sessions and users share the store."""

    def __init__(self, store: VectorStore) -> None:
        if not isinstance(store, VectorStore):
            raise InvalidInputError(
                f"VectorStoreSearch needs a LangChain VectorStore, not {type(store).__name__}."
            )
        self._store = store

    def __repr__(self) -> str:
        return f"VectorStoreSearch({type(self._store).__name__})"

    def get(self) -> str:
        """Return a fixed summary: vector stores have no common way to count their documents."""
        return "Entries are found by meaning."

    def search(self, query: str) -> str | None:
        """Return the nearest entries, each under its key. Raises `ProviderError`."""
        if not query.strip():
            raise RefusedError("The query is empty. Say what to look for.")
        try:
            documents = self._store.similarity_search(query, k=limits.MAX_RESULTS)
        except Exception as error:
            raise ProviderError(f"{self!r} cannot search: {error!r}") from error
        return "\n\n".join(map(_entry, documents)) or None

    def set(self, key: str, content: str) -> None:
        """Add an entry, or replace the one with this key. Raises `ProviderError`."""
        limits.check_entry_key(key)
        if not content.strip():
            raise RefusedError("The content is empty. Give the text to store.")
        # Some stores take only UUIDs as ids.
        document_id, metadata = str(uuid.uuid5(_KEY_NAMESPACE, key)), {}
        # A document added by other code has its id as its key. Stores that cannot look up ids,
        # or this form of id, each raise their own error; an outage shows in the write below.
        with suppress(Exception):
            (existing,) = self._store.get_by_ids([key])
            document_id, metadata = key, existing.metadata
        document = Document(content, id=document_id, metadata=metadata | {"context_key": key})
        try:
            self._store.add_documents([document], ids=[document_id])
        except Exception as error:
            raise ProviderError(f"{self!r} cannot store '{key}': {error!r}") from error


def _entry(document: Document) -> str:
    key = document.metadata.get("context_key") or document.id or "no key"
    text = document.page_content
    if (excess := len(text) - limits.MAX_RESULT_CHARS) > 0:
        text = f"{text[:-excess]}… ({excess} more characters)"
    return f"[{key!s:.{limits.MAX_KEY_CHARS}}]\n{text}"
