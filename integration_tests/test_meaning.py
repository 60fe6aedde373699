"""Search with `embeddings=` and `reranker=`. A fake model serves all but the tests of quality."""

import json
import logging
import threading
import zlib
from statistics import fmean

import pytest
from langchain_core.documents import BaseDocumentCompressor
from langchain_core.embeddings import Embeddings
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from integration_tests.command import run
from integration_tests.lists import sql
from integration_tests.running import until
from integration_tests.scripted import texts
from integration_tests.writing import named, one_database
from langchain_session_memory import (
    Block,
    DatabaseSearch,
    DatabaseSkills,
    InvalidInputError,
    ProviderError,
    SessionMemory,
)
from langchain_session_memory.cli import maintenance
from langchain_session_memory.search import backlog, searcher
from langchain_session_memory.search.models import MAX_PIECES, PIECE_CHARS

SYNONYMS = {"volvo": "car", "beagle": "dog"}
CHAT = ["Tea or coffee", "Tea please", "Sold the Volvo", "Good", "Rain today", "Fed the beagle"]


class Topics(Embeddings):
    """A bag of hashed words, in which a few synonyms are one word. `fault` wraps each call."""

    def __init__(self, salt=""):
        self.salt, self.seen, self.fault = salt, [], lambda texts, vectors: vectors

    def vector(self, text):
        vector = [0.01] * 256
        for word in text.lower().split():
            vector[zlib.crc32(f"{SYNONYMS.get(word, word)}{self.salt}".encode()) % 256] += 1
        return vector

    def embed_documents(self, texts):
        self.seen += texts
        return self.fault(texts, list(map(self.vector, texts)))

    def embed_query(self, text):
        return self.fault([text], [self.vector(text)])[0]


def best(session, query, **options):
    return next(iter(texts(hit.message for hit in session.search(query, **options))), None)


def vectors(url, table="sm_message_vectors"):
    return sorted(item for (item,) in sql(url, f"SELECT item FROM {table}"))


def fail(*_):
    raise ConnectionError("the service is down")


@pytest.fixture(autouse=True)
def prompt_background(monkeypatch):
    monkeypatch.setattr(searcher, "_VECTORS_DELAY", 0.01)


@pytest.fixture
def no_background(monkeypatch):
    monkeypatch.setattr(searcher.Searcher, "written", lambda *_: None)


def test_messages_entries_and_skills_are_found_by_meaning(open_memory):
    blocks = [Block("kb", provider=DatabaseSearch()), Block("skills", provider=DatabaseSkills())]
    memory = open_memory(embeddings=Topics(), blocks=blocks, recall="user")
    session = memory.session("t", "ann")
    session.append(CHAT)
    memory.session("bobs", "bob").append("My car")
    for number, text in enumerate(CHAT):
        session.write_block("kb", text, key=f"k{number}")

    assert best(session, "car") == best(memory, "car", user_id="ann") == "Sold the Volvo"
    found = named(memory.session("new", "ann"))["search_history"].invoke("dog")
    assert found.split("\n")[1].endswith("Fed the beagle") and "My car" not in found
    found = named(session)["search_context"].invoke({"block": "kb", "query": "car"})
    assert found.startswith("[k2]\nSold the Volvo")


def test_each_text_is_embedded_once_in_the_background_and_its_vector_is_kept(open_memory, url):
    model, threads = Topics(), set()
    model.fault = lambda _, vectors: threads.add(threading.current_thread()) or vectors
    open_memory(embeddings=model).session("t").append(CHAT)
    until(lambda: len(vectors(url)) == len(CHAT))

    assert best(open_memory(embeddings=model).session("t"), "car") == "Sold the Volvo"
    assert [text for text in model.seen if text in CHAT] == CHAT
    assert threading.current_thread() not in threads


def test_reindex_embeds_old_data_and_says_if_the_model_is_down(open_memory, url):
    blocks, model = [Block("kb", provider=DatabaseSearch())], Topics()
    session = open_memory(blocks=blocks).session("t")
    session.append(CHAT)
    session.write_block("kb", "The Volvo", key="k")
    model.fault = fail
    with pytest.raises(ProviderError, match="service is down"):
        open_memory(embeddings=model).reindex()

    assert open_memory(embeddings=Topics()).reindex() == 1
    assert (len(vectors(url)), vectors(url, "sm_entry_vectors")) == (len(CHAT), [1])


@one_database
def test_the_command_embeds_with_a_named_model(open_memory, url, monkeypatch):
    open_memory().session("t").append(CHAT)
    assert "Cannot load" in run("reindex", "--db", url, "--embeddings", "nobody:none").error

    monkeypatch.setattr(maintenance, "init_embeddings", Topics)
    assert run("reindex", "--db", url, "--embeddings", "any:model").ok == "Indexed 1 session.\n"
    assert len(vectors(url)) == len(CHAT)


FAULTS = {
    "raises": fail,
    "too few": lambda _, vectors: vectors[:-1],
    "NaN": lambda _, vectors: [[float("nan")] * len(vector) for vector in vectors],
    "zeros": lambda _, vectors: [[0.0] * len(vector) for vector in vectors],
}


@one_database
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_model_leaves_search_by_words_and_is_tried_again(open_memory, url, caplog, fault):
    model = Topics()
    working, model.fault = model.fault, FAULTS[fault]
    session = open_memory(embeddings=model).session("t")
    with caplog.at_level(logging.WARNING):
        session.append(CHAT)
        until(lambda: "will be tried again" in caplog.text)
        assert (best(session, "volvo"), best(session, "car")) == ("Sold the Volvo", None)
    assert "words alone" in caplog.text and vectors(url) == []

    model.fault = working
    until(lambda: len(vectors(url)) == len(CHAT))
    assert best(session, "car") == "Sold the Volvo"


@one_database
def test_a_model_that_hangs_is_waited_for_once(open_memory, no_background):
    model, release = Topics(), threading.Event()
    model.fault = lambda _, vectors: release.wait(60) and vectors
    session = open_memory(embeddings=model, provider_timeout=0.2).session("t")
    session.append(CHAT)

    assert [best(session, "volvo") for _ in range(3)] == ["Sold the Volvo"] * 3
    assert len(until(lambda: model.seen)) == 1
    release.set()
    until(lambda: best(session, "car") == "Sold the Volvo")


@one_database
def test_a_model_that_answers_after_close_finds_nobody_to_store_for(open_memory, url, monkeypatch):
    monkeypatch.setattr(backlog, "_CLOSE_SECONDS", 0.05)
    model, asked, answer = Topics(), threading.Event(), threading.Event()

    def hold(texts, vectors):
        if "kettle" in texts:
            asked.set()
            answer.wait(60)
        return vectors

    model.fault, before = hold, set(threading.enumerate())
    memory = open_memory(embeddings=model)
    memory.session("t").append("kettle")
    assert asked.wait(60)
    started = [t for t in set(threading.enumerate()) - before if "timer" not in t.name]
    assert all(thread.daemon for thread in started)

    memory.close()
    answer.set()
    until(lambda: not any(thread.is_alive() for thread in started))
    assert vectors(url) == []


@one_database
async def test_a_model_with_only_async_methods_works(open_memory):
    class AsyncOnly(Topics):
        def embed_documents(self, _):
            raise NotImplementedError

        embed_query = embed_documents

        async def aembed_documents(self, texts):
            return list(map(self.vector, texts))

        async def aembed_query(self, text):
            return self.vector(text)

    session = open_memory(embeddings=AsyncOnly()).session("t")
    await session.aappend(CHAT)
    assert (await session.asearch("car"))[0].message.text == "Sold the Volvo"


@one_database
def test_a_text_that_the_model_refuses_holds_up_no_other(open_memory, url):
    model = Topics()
    model.fault = lambda texts, vectors: fail() if "Rain today" in texts else vectors
    session = open_memory(embeddings=model).session("t")
    session.append(CHAT)

    assert (best(session, "dog"), best(session, "rain")) == ("Fed the beagle", "Rain today")
    assert vectors(url) == [1, 2, 3, 4, 6]


@one_database
def test_a_long_text_is_embedded_in_pieces_up_to_a_cap(open_memory, no_background):
    model = Topics()
    long = "filler " * 1000 + "volvo " * 300 + "filler " * 150_000
    session = open_memory(embeddings=model).session("t")
    session.append([*CHAT[:2], ToolMessage(long, tool_call_id="c"), *CHAT[3:]])

    assert best(session, "car") == long
    assert len(model.seen) == 1 + 5 + MAX_PIECES and max(map(len, model.seen)) <= PIECE_CHARS


def test_another_model_of_the_same_size_is_noticed(open_memory, url):
    with open_memory(embeddings=Topics()) as memory:
        memory.session("t").append(CHAT)
        assert best(memory, "car") == "Sold the Volvo"
    other = Topics(salt="other")

    assert best(open_memory(embeddings=other), "car") == "Sold the Volvo"
    assert set(CHAT) <= set(other.seen)
    assert [tuple(row) for row in sql(url, "SELECT DISTINCT model FROM sm_message_vectors")] == [
        (2,)
    ]


def test_revision_erasure_and_deletion_reach_the_vectors(open_memory, url, no_background):
    blocks = [Block("kb", provider=DatabaseSearch(), scope="user")]
    memory = open_memory(embeddings=Topics(), blocks=blocks)
    session = memory.session("t", "ann")
    nodes = session.append(CHAT)
    session.write_block("kb", "The Volvo", key="k")
    memory.reindex()
    assert best(session, "car") == "Sold the Volvo"

    session.erase(nodes[2].id)
    session.update(HumanMessage("Washed the Volvo", id=nodes[5].message.id))
    assert vectors(url) == [1, 2, 4, 5]
    assert best(session, "car") == "Washed the Volvo" and vectors(url) == [1, 2, 4, 5, 6]
    memory.delete_user("ann")
    assert vectors(url) == vectors(url, "sm_entry_vectors") == []


def test_a_message_erased_while_the_model_has_it_gets_no_vector(open_memory, url, no_background):
    model, other = Topics(), open_memory().session("t")
    node = other.append(CHAT)[2]

    def erasing(texts, vectors):
        if "Sold the Volvo" in texts:
            other.erase(node.id)
        return vectors

    model.fault = erasing
    session = open_memory(embeddings=model).session("t")
    assert "Sold the Volvo" not in [best(session, "car"), best(session, "car")]
    assert vectors(url) == [1, 2, 4, 5, 6]


@one_database
def test_an_encrypting_serde_stores_no_vector(open_memory, url):
    model, serde = Topics(), EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)
    with open_memory(embeddings=model, serde=serde) as memory:
        memory.session("t").append(CHAT)
    assert model.seen == vectors(url) == []


@one_database
def test_time_limits_hold_for_hits_by_meaning(open_memory):
    session = open_memory(embeddings=Topics()).session("t")
    session.append("Sold the Volvo")
    (later,) = session.append("Rain today")
    assert [hit.node_id for hit in session.search("car", since=later.created_at)] == [later.id]


class Prefers(BaseDocumentCompressor):
    """Keeps only the documents with a word, and gives no scores, as `CrossEncoderReranker` does."""

    word: str

    def compress_documents(self, documents, query, callbacks=None):
        if self.word == "fail":
            fail()
        return [document for document in documents if self.word in document.page_content]


@one_database
@pytest.mark.parametrize("embeddings", [None, Topics()])
def test_a_reranker_reorders_the_hits_and_drops_none(open_memory, caplog, embeddings):
    open_memory().session("t").append([f"kettle number{n}" for n in range(8)])

    def order(reranker):
        hits = open_memory(embeddings=embeddings, reranker=reranker).search("kettle")
        assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
        return [hit.snippet for hit in hits]

    plain = order(None)
    reranked = order(Prefers(word=plain[-1]))
    assert reranked[0] == plain[-1] and sorted(reranked) == sorted(plain)
    assert order(Prefers(word="fail")) == plain and "not reranked" in caplog.text


@pytest.mark.parametrize("setting", ["embeddings", "reranker"])
def test_the_name_of_a_model_is_not_taken_for_one(setting):
    with pytest.raises(InvalidInputError, match=setting):
        SessionMemory(":memory:", **{setting: "all-MiniLM-L6-v2"})


@one_database
def test_a_real_model_finds_the_volvo_and_keeps_an_order_number_first(open_memory, minilm):
    session = open_memory(embeddings=minilm, provider_timeout=300).session("t")
    said = [
        ("My sister is getting married in June.", "Congratulations! Will you give a speech?"),
        ("The Volvo needs new brakes again.", "That is annoying. Shall I book a garage?"),
        ("I have started baking sourdough.", "Feed the starter every day, and be patient."),
        ("See A48151.", "Noted."),
        ("What happened with my order? The delivery is late.", "Your order is on its way to you."),
    ]
    session.append([m for human, ai in said for m in (HumanMessage(human), AIMessage(ai))])

    assert best(session, "What did I say about my car?") == said[1][0]
    assert best(session, "What happened with the delivery of my order A48151?") == said[3][0]


@one_database
def test_a_real_model_recalls_more_than_words_alone(open_memory, minilm, data_dir):
    with (data_dir / "recall.jsonl").open(encoding="utf-8") as lines:
        chat = json.loads(next(lines))
    open_memory().session("t").append(chat["messages"])

    def recall(memory):
        def share(case):
            found = {hit.message.id for hit in memory.search(case["question"])}
            return fmean(name in found for name in set(case["evidence"]))

        return fmean(map(share, chat["questions"]))

    assert (
        recall(open_memory(embeddings=minilm, provider_timeout=300)) > recall(open_memory()) + 0.02
    )
