"""A searchable block over any LangChain vector store."""

import uuid
from contextlib import suppress
from copy import copy
from typing import Any, Self

from langchain_core.documents import Document
from langchain_core.vectorstores import VectorStore

from langchain_session_memory.blocks.providers import entry_limits as limits
from langchain_session_memory.errors import InvalidInputError, ProviderError, RefusedError
from langchain_session_memory.search.model_calls import sync_or_async

_KEY_NAMESPACE = uuid.UUID("6f0f4f0e-5b0c-4a55-9d0b-3f2a8c1e7b64")
_KEY, _USER = "context_key", "context_user"


class VectorStoreSearch:
    """Searches a store's documents and adds to them.

    In a block with `scope="user"`, what a user writes is tagged, and hidden from everyone else.
    All users see the documents that have no tag.
    """

    def __init__(self, store: VectorStore) -> None:
        if not isinstance(store, VectorStore):
            raise InvalidInputError(
                f"VectorStoreSearch needs a LangChain VectorStore, not {type(store).__name__}."
            )
        self._store = store
        self._user: str | None = None

    def __repr__(self) -> str:
        return f"VectorStoreSearch({type(self._store).__name__})"

    def for_user(self, user_id: str) -> Self:
        """Return a provider over the same store that writes and searches as this user."""
        own = copy(self)
        own._user = user_id
        return own

    def get(self) -> str:
        """Return a fixed summary: vector stores have no common way to count their documents."""
        return "Entries are found by meaning."

    def search(self, query: str) -> str | None:
        """Return the nearest entries, each under its key. Raises `ProviderError`."""
        if not query.strip():
            raise RefusedError("The query is empty. Say what to look for.")
        try:
            documents = self._nearest(query)
        except Exception as error:
            raise ProviderError(f"{self!r} cannot search: {error!r}") from error
        return "\n\n".join(map(_entry, documents)) or None

    def set(self, key: str, content: str) -> None:
        """Add an entry, or replace the one with this key. Raises `ProviderError`."""
        limits.check_entry_key(key)
        if not content.strip():
            raise RefusedError("The content is empty. Give the text to store.")
        name = key if self._user is None else f"{self._user}\n{key}"  # A key has no line break.
        document_id = str(uuid.uuid5(_KEY_NAMESPACE, name))  # Some stores take only UUIDs as ids.
        metadata = {} if self._user is None else {_USER: self._user}
        # A document that other code added has its id as its key. It is everyone's, so no user's
        # write replaces it.
        added = [] if self._user else self._with_id(key) or []
        if added and self._visible(added[0]):
            document_id, metadata = key, added[0].metadata
        try:
            self._put(document_id, content, metadata | {_KEY: key})
        except Exception as error:
            raise ProviderError(f"{self!r} cannot store '{key}': {error!r}") from error

    def _visible(self, document: Document) -> bool:
        return document.metadata.get(_USER) in (None, self._user)

    def _nearest(self, query: str) -> list[Document]:
        """Stores share no syntax for filters, so ask for more until enough of it is visible."""

        def ask(k: int, **options: Any) -> tuple[list[Document], bool]:
            found = sync_or_async(self._store, "similarity_search", query, k=k, **options)
            visible = list(filter(self._visible, found))[: limits.MAX_RESULTS]
            return visible, len(found) < k or len(visible) == limits.MAX_RESULTS

        for k in (limits.MAX_RESULTS, 100, 1000):
            visible, enough = ask(k)
            if enough:
                return visible
        # Other users' documents crowd these out. Most stores take the first of these two forms.
        own = {_USER: self._user}
        for form in (own, self._visible) if self._user else (self._visible,):
            with suppress(Exception):
                visible += [d for d in ask(limits.MAX_RESULTS, filter=form)[0] if d not in visible]
                break
        return visible[: limits.MAX_RESULTS]

    def _with_id(self, document_id: str) -> list[Document] | None:
        """None if the store cannot look up ids, or this form of id. An outage shows in a write."""
        try:
            return list(sync_or_async(self._store, "get_by_ids", [document_id]))
        except Exception:
            return None

    def _put(self, document_id: str, content: str, metadata: dict[str, Any]) -> None:
        def add(name: str) -> None:
            document = Document(content, id=name, metadata=metadata)
            sync_or_async(self._store, "add_documents", [document], ids=[name])

        def drop(name: str) -> None:
            with suppress(Exception):  # Some stores refuse to delete an id that they do not have.
                sync_or_async(self._store, "delete", [name])

        old, kind = self._with_id(document_id), type(self._store)
        if old == [] or (kind.delete, kind.adelete) == (VectorStore.delete, VectorStore.adelete):
            return add(document_id)
        # FAISS, which has a docstore, damages its index when it refuses an id that it has.
        if old and not hasattr(self._store, "docstore"):
            with suppress(Exception):
                add(document_id)
                if len(self._with_id(document_id) or ()) == 1:
                    return None
        # The store cannot upsert. A spare copy goes in first, so that a failure loses no entry.
        spare = str(uuid.uuid5(_KEY_NAMESPACE, f"\n{document_id}"))
        drop(spare)
        add(spare)
        drop(document_id)
        add(document_id)
        return drop(spare)


def _entry(document: Document) -> str:
    key = document.metadata.get(_KEY) or document.id or "no key"
    text = document.page_content
    if (excess := len(text) - limits.MAX_RESULT_CHARS) > 0:
        text = f"{text[:-excess]}… ({excess} more characters)"
    return f"[{key!s:.{limits.MAX_KEY_CHARS}}]\n{text}"
