import uuid

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import InMemoryVectorStore

from langchain_session_memory.blocks.providers.vector_store import VectorStoreSearch
from langchain_session_memory.errors import InvalidInputError, ProviderError, RefusedError


class NoEmbeddings(Embeddings):
    def embed_documents(self, texts):
        return [[0.0] for _ in texts]

    def embed_query(self, text):
        return [0.0]


class Store(InMemoryVectorStore):
    """Matches by substring, because the stock search needs NumPy."""

    def __init__(self):
        super().__init__(NoEmbeddings())

    def similarity_search(self, query, k=4):
        documents = InMemoryVectorStore.get_by_ids(self, list(self.store))
        return [document for document in documents if query in document.page_content][:k]


class UuidOnlyStore(Store):
    def get_by_ids(self, ids):
        return super().get_by_ids([str(uuid.UUID(id)) for id in ids])

    def add_documents(self, documents, ids):
        return super().add_documents(documents, ids=[str(uuid.UUID(id)) for id in ids])


class OfflineStore(Store):
    def similarity_search(self, *args, **kwargs):
        raise ConnectionError("store is down")

    add_documents = get_by_ids = similarity_search


@pytest.mark.parametrize("store_class", [Store, UuidOnlyStore])
def test_the_same_key_replaces_an_entry(store_class):
    store = store_class()
    VectorStoreSearch(store).set("hours", "Opens at 8")
    search = VectorStoreSearch(store)
    search.set("sunday", "Opens at 11")
    search.set("hours", "Opens at 9")
    assert search.search("Opens") == "[hours]\nOpens at 9\n\n[sunday]\nOpens at 11"


def test_a_document_from_other_code_is_found_and_replaced_by_its_id():
    store = Store()
    store.add_documents([Document("Opens at 8", id="faq-1", metadata={"source": "faq"})])
    search = VectorStoreSearch(store)
    assert search.search("Opens") == "[faq-1]\nOpens at 8"
    search.set("faq-1", "Opens at 9")
    assert search.search("Opens") == "[faq-1]\nOpens at 9"
    assert store.get_by_ids(["faq-1"])[0].metadata["source"] == "faq"


def test_results_are_bounded_in_number_and_length():
    search = VectorStoreSearch(Store())
    for number in range(9):
        search.set(str(number), "x" * 2500)
    expected = [f"[{number}]\n{'x' * 2000}… (500 more characters)" for number in range(5)]
    assert search.search("x").split("\n\n") == expected


def test_no_match_gives_none():
    assert VectorStoreSearch(Store()).search("anything") is None


@pytest.mark.parametrize(
    ("key", "content"), [("", "x"), ("a\nb", "x"), ("k" * 256, "x"), ("k", "")]
)
def test_a_bad_key_or_no_content_is_refused(key, content):
    with pytest.raises(RefusedError, match="Give"):
        VectorStoreSearch(Store()).set(key, content)


def test_an_empty_query_is_refused():
    with pytest.raises(RefusedError, match="empty"):
        VectorStoreSearch(Store()).search(" ")


def test_an_outage_names_its_cause_and_does_not_break_the_prompt():
    search = VectorStoreSearch(OfflineStore())
    with pytest.raises(ProviderError, match="store is down"):
        search.search("x")
    with pytest.raises(ProviderError, match="store is down"):
        search.set("k", "x")
    assert search.get() == "Entries are found by meaning."


def test_a_retriever_is_not_taken_for_a_store():
    with pytest.raises(InvalidInputError, match="not VectorStoreRetriever"):
        VectorStoreSearch(Store().as_retriever())


def test_the_repr_names_only_the_kind_of_store():
    assert repr(VectorStoreSearch(Store())) == "VectorStoreSearch(Store)"
