"""A searchable block over any LangChain vector store."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any, Self

from langchain_core.documents import Document
from langchain_core.vectorstores import VectorStore

from ...concurrency import sync_or_async
from ...errors import InvalidInputError, ProviderError, RefusedError
from ...messages import ERASED

MAX_RESULTS, MAX_RESULT_CHARS, MAX_KEY_CHARS = 5, 2000, 255

_KEY_NAMESPACE = uuid.UUID("6f0f4f0e-5b0c-4a55-9d0b-3f2a8c1e7b64")
_KEY, _SESSION = "context_key", "context_session"
_OWNERS = _USER, _GROUP = "context_user", "context_group"


def check_entry_key(key: str) -> None:
    if not key.strip() or not key.isprintable() or len(key) > MAX_KEY_CHARS:
        raise RefusedError(f"Give a key of 1 to {MAX_KEY_CHARS} characters, on one line.")


class VectorStoreSearch:
    """Searches a store's documents and adds to them.

    In a user's or a group's block, what is written is tagged, and hidden from everyone else.
    All users see the documents that have no tag.
    """

    def __init__(self, store: VectorStore) -> None:
        if not isinstance(store, VectorStore):
            raise InvalidInputError(
                f"VectorStoreSearch needs a LangChain VectorStore, not {type(store).__name__}."
            )
        self._store = store
        self._tag: dict[str, str] = {}
        """The metadata that makes a document its owner's. It is empty if there is none."""
        self._session: str | None = None

    def __repr__(self) -> str:
        return f"VectorStoreSearch({type(self._store).__name__})"

    def for_user(self, user_id: str) -> Self:
        """Return a provider over the same store that writes and searches as this user."""
        own = copy(self)
        own._tag = {_USER: user_id}
        return own

    def for_group(self, key: str, value: str) -> Self:
        """Return a provider over the same store that writes and searches as this group."""
        own = copy(self)
        own._tag = {_GROUP: f"{key}={value}"}
        return own

    def for_session(self, session_id: str) -> Self:
        """Return a provider whose documents everyone finds, and which go with this session."""
        own = copy(self)
        own._session = session_id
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
        check_entry_key(key)
        if not content.strip():
            raise RefusedError("The content is empty. Give the text to store.")
        document_id = self._id_of(key)
        metadata = dict(self._tag)
        # A document that other code added has its id as its key. It is everyone's, so no user's
        # write replaces it.
        added = [] if self._tag else self._with_id(key) or []
        if added and self._visible(added[0]):
            document_id = key
            metadata = {name: v for name, v in added[0].metadata.items() if name != _SESSION}
        if self._session is not None:
            metadata[_SESSION] = self._session
        try:
            self._put(document_id, content, metadata | {_KEY: key})
        except Exception as error:
            raise ProviderError(f"{self!r} cannot store '{key}': {error!r}") from error

    def remove(self, key: str, session_id: str | None = None) -> None:
        """Delete what `set` stored under a key; with `session_id`, only if that session wrote it.

        In a store that cannot delete, the text is overwritten. Raises `ProviderError`.
        """

        for name in self._ids_of(key):
            found = self._with_id(name)
            if not (name != key if found is None else self._written(found, key, session_id)):
                continue
            try:
                if not self._can_delete():
                    self._put(name, ERASED, {_USER: ""})  # No user has that id, so none finds it.
                elif sync_or_async(self._store, "delete", [name]) is False and found:
                    raise ProviderError("the store reports a failure")
            except Exception as error:
                # Some stores refuse to delete an id that they do not have.
                if found or not isinstance(error, ValueError | KeyError):
                    raise ProviderError(f"{self!r} cannot delete '{key}': {error!r}") from error

    def text_of(self, key: str, session_id: str | None = None) -> str | None:
        """Return the text that `remove` would delete. Raises `ProviderError` if it cannot tell."""
        by_id = [self._with_id(name) for name in self._ids_of(key)]
        found: list[Document] | None = [d for documents in by_id for d in documents or ()]
        if None in by_id:
            tags = {**self._tag, _KEY: key}
            found = self._filtered(key, 3, lambda d: tags.items() <= d.metadata.items(), tags)
        if found is None:
            raise ProviderError(f"{self!r} can neither look up an id nor search with a filter.")
        return next((d.page_content for d in self._written(found, key, session_id)), None)

    def some_keys(self) -> list[str]:
        """Return up to 100 keys that the owner wrote, if the store takes a filter."""
        found = self._filtered("entry", 100, lambda d: _tag_of(d) == self._tag, self._tag)
        return [d.metadata[_KEY] for d in found or () if _KEY in d.metadata]

    def _written(self, found: list[Document], key: str, session_id: str | None) -> list[Document]:
        """Those of the documents that `set` stored under the key, for this owner or session."""
        own = (d for d in found if (d.metadata.get(_KEY), _tag_of(d)) == (key, self._tag))
        return [d for d in own if session_id in (None, d.metadata.get(_SESSION))]

    def _ids_of(self, key: str) -> list[str]:
        """Every id that a document which was stored under the key may have."""
        own = self._id_of(key)
        return [own, _spare(own)] if self._tag else [own, _spare(own), key]

    def _id_of(self, key: str) -> str:
        # No key has a line break, so no two owners' names collide. Some stores take only UUIDs.
        space = uuid.uuid5(_KEY_NAMESPACE, _GROUP) if _GROUP in self._tag else _KEY_NAMESPACE
        return str(uuid.uuid5(space, "\n".join([*self._tag.values(), key])))

    def _can_delete(self) -> bool:
        kind = type(self._store)
        return (kind.delete, kind.adelete) != (VectorStore.delete, VectorStore.adelete)

    def _visible(self, document: Document) -> bool:
        return _tag_of(document) in ({}, self._tag)

    def _nearest(self, query: str) -> list[Document]:
        """Stores share no syntax for filters, so ask for more until enough of it is visible."""
        for k in (MAX_RESULTS, 100, 1000):
            found = sync_or_async(self._store, "similarity_search", query, k=k)
            visible = list(filter(self._visible, found))[:MAX_RESULTS]
            if len(found) < k or len(visible) == MAX_RESULTS:
                return visible
        # Other users' documents fill the nearest thousand, so only a filter can find more.
        more = self._filtered(query, MAX_RESULTS, self._visible, self._tag)
        if more is None and not visible:
            raise ProviderError(
                "The nearest 1,000 documents are other users', and the store takes no filter that "
                "is a dict or a function. Give each user a store of their own."
            )
        return [*visible, *(d for d in more or () if d not in visible)][:MAX_RESULTS]

    def _filtered(
        self, query: str, k: int, wanted: Callable[[Document], bool], tags: dict[str, str]
    ) -> list[Document] | None:
        """Search with a filter: a dict, or else a function. None if the store honours neither."""
        for form in (tags, wanted) if tags else (wanted,):
            with suppress(Exception):
                found = sync_or_async(self._store, "similarity_search", query, k=k, filter=form)
                if all(map(wanted, found)):
                    return list(found)
        return None

    def _with_id(self, document_id: str) -> list[Document] | None:
        """The documents with this id. None if the store cannot look it up, or is down."""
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

        old = self._with_id(document_id)
        if old == [] or not self._can_delete():
            return add(document_id)
        # FAISS, which has a docstore, damages its index when it refuses an id that it has.
        if old and not hasattr(self._store, "docstore"):
            with suppress(Exception):
                add(document_id)
                if len(self._with_id(document_id) or ()) == 1:
                    return None
        # The store cannot upsert. A spare copy goes in first, so that a failure loses no entry.
        spare = _spare(document_id)
        drop(spare)
        add(spare)
        drop(document_id)
        add(document_id)
        return drop(spare)


def _tag_of(document: Document) -> dict[str, str]:
    return {name: tag for name in _OWNERS if (tag := document.metadata.get(name)) is not None}


def _spare(document_id: str) -> str:
    return str(uuid.uuid5(_KEY_NAMESPACE, f"\n{document_id}"))


def _entry(document: Document) -> str:
    key = document.metadata.get(_KEY) or document.id or "no key"
    text = document.page_content
    if (excess := len(text) - MAX_RESULT_CHARS) > 0:
        text = f"{text[:-excess]}… ({excess} more characters)"
    return f"[{key!s:.{MAX_KEY_CHARS}}]\n{text}"
