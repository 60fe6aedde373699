"""A store's `query`: by words, by the memory's embeddings, and by an `index` of its own."""

import threading

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.store.base import PutOp, SearchOp

from integration_tests.command import sql
from integration_tests.lists import stored_bytes
from integration_tests.running import PATIENCE, until
from integration_tests.storing import NS, Meanings, keys
from integration_tests.writing import one_database

NOTES = {
    "car": {"text": "Sold the Volvo", "kind": "sale"},
    "cafe": {"text": "The café\nopens on Friday", "kind": "shop"},
    "health": {"allergy": "peanuts", "orders": [{"code": "ORD-48151"}]},
}


def filled(store):
    store.batch([PutOp(NS, key, value) for key, value in NOTES.items()])
    return store


def indexed(memory, model, **more):
    return memory.store([], index={"embed": model, "dims": 256, "fields": ["text"], **more})


def embedded(url):
    return sql(url, "SELECT count(*) FROM sm_items WHERE vectors IS NOT NULL")[0][0]


def test_with_no_embeddings_a_query_finds_words_in_keys_names_and_values(memory):
    store = filled(memory.store([]))
    store.put(NS, "table", {"content": "saab,2019\n" * 200, "image": "/saab+" * 200})
    store.put(NS, "image", {"content": "/saab+" * 200})
    store.put(NS, "hidden", {"text": "Volvo"}, index=False)
    store.put(NS, "titled", {"title": "Boats", "text": "Volvo"}, index=["title"])

    for query, expected in [
        ("volvos", ["car"]),
        ("when does the cafe open", ["cafe"]),
        ("any allergies?", ["health"]),
        ("ORD-48151", ["health"]),
        ("saab", ["table"]),
        ("boat", ["titled"]),
        ('"Volvo sold"', []),
        ("text", []),
        ("' OR 1=1 --", []),
    ]:
        assert keys(store.search(NS, query=query)) == expected, query
    assert len(store.search(NS, query=" ")) == 7


def test_a_query_is_filtered_and_paged_over_many_items(memory):
    store = memory.store([])
    store.batch(
        [PutOp(NS, f"k{n}", {"text": "tea " + "pot " * (n % 7), "n": n}) for n in range(400)]
    )

    wanted = {"query": "tea", "filter": {"n": {"$lt": 25}}}
    found = [item for n in (0, 10, 20) for item in store.search(NS, offset=n, **wanted)]
    assert sorted(item.value["n"] for item in found) == list(range(25))
    assert [item.score for item in found] == sorted((item.score for item in found), reverse=True)


def test_the_memorys_embeddings_add_meaning(open_memory):
    store = open_memory(embeddings=Meanings()).store([])
    store.batch([PutOp(NS, "a", NOTES["car"]), PutOp(NS, "b", NOTES["cafe"])])

    assert keys(store.search(NS, query="car"))[0] == "a"


def test_an_index_scores_by_the_cosine_of_the_closest_field(memory):
    store = indexed(memory, Meanings(), fields=["title", "parts[*]"])
    store.put(NS, "exact", {"title": "Boats", "parts": ["tea", "Volvo"]})
    store.put(NS, "half", {"title": "A red fast car"})
    store.put(NS, "own", {"title": "car", "other": "tea"}, index=["other"])
    store.put(NS, "left out", {"title": "car"}, index=False)
    store.put(NS, "no field", {"other": "car"})

    scores = {item.key: item.score for item in store.search(NS, query="car")}
    assert scores == pytest.approx({"exact": 1, "half": 0.5, "own": 0}, abs=0.01)
    assert keys(store.search(NS, query="car", offset=1, limit=1)) == ["half"]
    assert keys(store.search(NS, query="car", filter={"other": "tea"})) == ["own"]


@one_database
async def test_embed_may_be_a_function_of_either_kind(memory):
    async def later(texts):
        return Meanings().embed_documents(texts)

    for embed in (Meanings().embed_documents, later):
        store = filled(indexed(memory, embed))
        assert keys(store.search(NS, query="car")) == ["car", "cafe"]
        assert keys(await store.asearch(NS, query="car")) == ["car", "cafe"]


def test_items_are_embedded_by_themselves_and_only_once(open_memory, url):
    model = Meanings()
    store = filled(indexed(open_memory(), model))
    until(lambda: embedded(url) == 3)
    filled(store).search(NS, query="car")
    filled(store)
    assert keys(indexed(open_memory(), model).search(NS, query="car")) == ["car", "cafe"]
    assert sorted(model.seen) == ["Sold the Volvo", "The café\nopens on Friday"]

    store.put(NS, "car", {"text": "Bought a bike"})
    assert store.search(NS, query="bike")[0].key == "car"


@one_database
def test_another_model_or_other_fields_get_new_vectors(open_memory):
    filled(indexed(open_memory(), Meanings())).search(NS, query="car")

    assert indexed(open_memory(), Meanings(shift=7)).search(NS, query="car")[0].score > 0.5
    best = indexed(open_memory(), Meanings(shift=7), fields=["kind"]).search(NS, query="shop")[0]
    assert (best.key, round(best.score, 2)) == ("cafe", 1)


@one_database
def test_a_query_in_a_batch_finds_what_the_batch_put(memory):
    store = indexed(memory, Meanings())
    _, found = store.batch([PutOp(NS, "new", NOTES["car"]), SearchOp(NS, query="car")])

    assert [(item.key, item.score > 0.5) for item in found] == [("new", True)]


@one_database
def test_while_the_model_is_down_puts_are_kept_and_words_answer(memory, url, caplog):
    model = Meanings()
    model.failure = ConnectionError("down")
    store = filled(indexed(memory, model))

    assert keys(store.search(NS, query="volvo")) == ["car"]
    assert "by words alone" in caplog.text
    model.failure = None
    until(lambda: embedded(url) == 3)


@one_database
def test_a_text_that_the_model_refuses_comes_last_and_is_not_sent_again(memory):
    refused = []

    def embed(texts):
        if any("café" in text for text in texts):
            refused.append(texts)
            raise ValueError("Invalid input")
        return Meanings().embed_documents(texts)

    store = filled(indexed(memory, embed))
    found = store.search(NS, query="car")
    count = len(refused)

    assert [(item.key, item.score is None) for item in found] == [("car", False), ("cafe", True)]
    assert store.search(NS, query="car") == found and len(refused) == count


def test_an_item_that_is_replaced_while_the_model_has_it_gets_no_old_vector(open_memory, url):
    asked, answer = threading.Event(), threading.Event()

    def embed(texts):
        if "Sold the Volvo" in texts:
            asked.set()
            answer.wait(PATIENCE)
        return Meanings().embed_documents(texts)

    store = indexed(memory := open_memory(), embed)
    store.put(NS, "k", NOTES["car"])
    assert asked.wait(PATIENCE)
    open_memory().store([]).put(NS, "k", {"text": "Tea"})
    answer.set()
    memory.close()

    assert embedded(url) == 0


def test_under_encryption_all_searches_work_and_no_row_gives_a_value_away(open_memory, url):
    memory = open_memory(serde=EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16))
    store = filled(indexed(memory, Meanings()))

    assert store.search(NS, query="car")[0].key == "car"
    assert keys(memory.store([]).search(NS, query="volvo", filter={"kind": "sale"})) == ["car"]
    assert embedded(url) == 3
    assert b"Volvo" not in stored_bytes(url) and b"\x7f" + b"\x00" * 5 not in stored_bytes(url)
