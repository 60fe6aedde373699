import uuid

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
from langchain_core.vectorstores import InMemoryVectorStore

from langchain_session_memory import Block, SessionMemory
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


class NoUpsert(Store):
    def add_documents(self, documents, ids):
        if set(ids) & set(self.store):
            raise ValueError("The id exists.")
        return super().add_documents(documents, ids=ids)


class WithDocstore(NoUpsert):
    """Like FAISS, it cannot be searched once it has refused an id."""

    docstore = None

    def add_documents(self, documents, ids):
        if set(ids) & set(self.store):
            self.similarity_search = None
        return super().add_documents(documents, ids)


class KeepsDuplicates(Store):
    """Like Milvus, it takes an id twice and cannot look one up."""

    def add_documents(self, documents, ids):
        return super().add_documents(documents, ids=[f"{ids[0]} {uuid.uuid4()}"])

    def get_by_ids(self, ids):
        raise NotImplementedError

    def delete(self, ids):
        super().delete([name for name in self.store if name.startswith(ids[0])])


class AsyncOnly(Store):
    def add_documents(self, *_, **__):
        raise NotImplementedError

    similarity_search = get_by_ids = add_documents

    async def asimilarity_search(self, query, k):
        return Store.similarity_search(self, query, k)

    async def aget_by_ids(self, ids):
        return Store.get_by_ids(self, ids)


@pytest.mark.parametrize("store_class", [NoUpsert, WithDocstore, KeepsDuplicates, AsyncOnly])
def test_an_entry_is_replaced_whatever_the_store_can_do(store_class):
    search = VectorStoreSearch(store_class())
    for hour in (8, 9, 10):
        search.set("hours", f"Opens at {hour}")
    assert search.search("Opens") == "[hours]\nOpens at 10"


def test_a_replacement_that_cannot_be_embedded_keeps_the_old_entry():
    search = VectorStoreSearch(store := NoUpsert())
    search.set("hours", "Opens at 8")
    store.embedding = None
    with pytest.raises(ProviderError):
        search.set("hours", "Opens at 9")
    assert search.search("Opens") == "[hours]\nOpens at 8"


def test_a_user_scoped_block_shows_a_user_their_own_documents_and_the_untagged():
    store = Store()
    store.add_documents([Document("Code of the lobby", id="door")])
    block = Block("notes", provider=VectorStoreSearch(store), scope="user")
    with SessionMemory(":memory:", blocks=[block]) as memory:
        for user in ("ann", "bob"):
            memory.session(user, user).write_block("notes", f"Code of {user}", key="door")
        tools = {tool.name: tool for tool in memory.session("new", "ann").tools()}
        found = tools["search_context"].invoke({"block": "notes", "query": "Code"})

    assert found == "[door]\nCode of the lobby\n\n[door]\nCode of ann"
    assert block.provider.search("Code") == "[door]\nCode of the lobby"


@pytest.mark.parametrize("others", [20, 1001])
def test_other_users_documents_do_not_crowd_out_a_users_own(others):
    store = InMemoryVectorStore(DeterministicFakeEmbedding(size=4))
    store.add_documents([Document("door", metadata={"context_user": "bob"})] * others)
    search = VectorStoreSearch(store).for_user("ann")
    search.set("k", "Code 1")
    assert search.search("door") == "[k]\nCode 1"


def test_a_retriever_is_not_taken_for_a_store():
    with pytest.raises(InvalidInputError, match="not VectorStoreRetriever"):
        VectorStoreSearch(Store().as_retriever())


def test_the_repr_names_only_the_kind_of_store():
    assert repr(VectorStoreSearch(Store())) == "VectorStoreSearch(Store)"
