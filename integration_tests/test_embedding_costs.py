"""What is sent to an embedding service: each text once, in sizes it takes, and not in a storm."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from integration_tests.running import Gate, until
from integration_tests.test_meaning import CHAT, Topics, best, vectors
from integration_tests.writing import named, one_database
from langchain_session_memory import Block, DatabaseSearch, ProviderError, SessionMemory, backoff
from langchain_session_memory.search import searcher


class HttpError(Exception):
    def __init__(self, status_code, text="No."):
        super().__init__(text)
        self.status_code = status_code


class Service(Topics):
    """`admit` sees each request's texts first, and may raise or wait."""

    def __init__(self, admit=lambda texts: None):
        super().__init__()
        self.admit, self.requests, self.paid = admit, [], []
        self.fault = self.answer

    def answer(self, texts, found):
        self.requests.append(texts)
        self.admit(texts)
        self.paid += texts
        return found

    def sent(self, text):
        return [request for request in self.requests if text in request]


def refusing(word, error):
    def admit(texts):
        if any(word in text for text in texts):
            raise error

    return admit


def notes(count):
    return [f"note {number}" for number in range(count)]


@pytest.fixture(autouse=True)
def no_background(monkeypatch):
    monkeypatch.setattr(searcher, "_VECTORS_DELAY", 3600)


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(backoff, "_STEP_SECONDS", 0.01)


@pytest.fixture
def long_pauses(monkeypatch):
    monkeypatch.setattr(backoff, "_STEP_SECONDS", 3600)


@one_database
@pytest.mark.parametrize("status", [429, 503])
def test_a_throttled_or_unserved_request_is_not_split(open_memory, long_pauses, status):
    open_memory().session("t").append(notes(40))
    model = Service(refusing("note 1", HttpError(status)))

    assert best(open_memory(embeddings=model).session("t"), "note 7") == "note 7"
    assert model.sent("note 1") == [notes(10)]


@one_database
def test_the_wait_that_a_service_names_holds_for_every_session(open_memory):
    model = Service(refusing("", HttpError(429, "Please try again in 200s.")))
    memory = open_memory(embeddings=model)
    for number in range(50):
        memory.session(f"s{number}").append("kettle")
        assert best(memory.session(f"s{number}"), "kettle") == "kettle"

    assert len(model.requests) == 1


@one_database
def test_an_outage_is_tried_ever_more_seldom_by_all_sessions_together(open_memory, long_pauses):
    model = Service(refusing("", ConnectionError("refused")))
    memory = open_memory(embeddings=model)
    for number in range(34):
        memory.session(f"s{number}").append("kettle")
        assert best(memory.session(f"s{number}"), "kettle") == "kettle"

    assert len(model.requests) == 4  # With 2, 4, 8 and 16 searches left out after them.


@pytest.mark.parametrize("error", [HttpError(400), HttpError(403), ValueError("odd")], ids=repr)
def test_a_refused_text_is_not_sent_again_by_any_process(open_memory, url, error):
    model = Service(refusing("Rain", error))
    open_memory().session("t").append(CHAT)
    assert best(open_memory(embeddings=model).session("t"), "car") == "Sold the Volvo"
    sent = model.sent("Rain today")

    for _ in range(3):
        assert best(open_memory(embeddings=model).session("t"), "rain") == "Rain today"
    assert model.sent("Rain today") == sent and vectors(url) == [1, 2, 3, 4, 6]


@one_database
@pytest.mark.parametrize("error", [HttpError(400), HttpError(500), ValueError("odd")], ids=repr)
def test_one_users_refused_query_leaves_the_model_to_the_others(open_memory, long_pauses, error):
    memory = open_memory(embeddings=Service(refusing("odd", error)))
    memory.session("a", "ann").append(CHAT)
    memory.session("b", "bob").append("kettle")

    assert best(memory, "odd kettle", user_id="bob") == "kettle"
    assert best(memory, "car", user_id="ann") == "Sold the Volvo"


@one_database
@pytest.mark.parametrize(
    "dense", ["今天天气很好，", "погода ", "😀", "4 8 1 5 ", "\ud800 x"], ids=ascii
)
def test_pieces_fit_512_tokens_and_ten_go_at_a_time(open_memory, url, dense):
    model = Service()
    memory = open_memory(embeddings=model)
    memory.session("t").append([dense * 2000, *notes(25)])
    memory.reindex()

    def tokens(text):
        return sum(0.25 if char.isascii() and not char.isdigit() else 1 for char in text)

    assert max(map(tokens, model.paid)) <= 510 and max(map(len, model.requests)) == 10
    assert len(vectors(url)) == 26


@one_database
def test_a_model_with_lower_limits_gets_smaller_pieces_and_batches(open_memory, url):
    def admit(texts):
        if len(texts) > 3 or not all(map(str.strip, texts)):
            raise HttpError(400)
        if max(map(len, texts)) > 300:
            raise HttpError(400, "The input is too long.")

    memory = open_memory(embeddings=Service(admit))
    memory.session("t").append([" \n", "filler " * 130 + "volvo " * 40, *notes(8)])

    assert memory.reindex() == 1 and len(vectors(url)) == 10
    assert best(memory, "car").startswith("filler")


def test_reindex_waits_out_a_throttle_and_pays_for_each_text_once(open_memory, url, short_pauses):
    def admit(_):
        if len(model.requests) in (3, 4, 5, 8):
            raise HttpError(429)

    open_memory().session("t").append(notes(60))
    model = Service(admit)

    assert open_memory(embeddings=model, cache_bytes=0).reindex() == 1
    assert model.paid[1:] == notes(60) and len(vectors(url)) == 60


@one_database
def test_reindex_raises_if_a_throttle_lasts_and_later_goes_on_from_there(
    open_memory, short_pauses, monkeypatch
):
    monkeypatch.setattr("langchain_session_memory.search.vectors._MIDWAY_SECONDS", 0)
    open_memory().session("t").append(notes(30))
    model = Service(refusing("note 25", HttpError(429, "Slow down.")))
    with pytest.raises(ProviderError, match="Slow down"):
        open_memory(embeddings=model).reindex()

    model = Service()
    assert open_memory(embeddings=model).reindex() == 1
    assert model.paid[1:] == notes(30)[20:]


@one_database
def test_reindex_counts_refused_texts_after_the_rest_and_asks_about_them_anew(open_memory, url):
    for name in "ab":
        open_memory().session(name).append(CHAT)
    with pytest.raises(ProviderError, match="refused 2 of the texts"):
        open_memory(embeddings=Service(refusing("Rain", HttpError(400)))).reindex()
    assert len(vectors(url)) == 10

    assert open_memory(embeddings=Service()).reindex() == 2 and len(vectors(url)) == 12


def test_a_vector_that_arrives_after_its_search_gave_up_is_kept(open_memory, url):
    gate = Gate()
    model = Service(lambda texts: "Good" in texts and gate())
    open_memory().session("t").append(CHAT)
    hasty = open_memory(embeddings=model, provider_timeout=0.3, cache_bytes=0)
    until(lambda: best(hasty, "volvo") == "Sold the Volvo" and gate.reached.is_set())
    gate.opened.set()
    until(lambda: len(vectors(url)) == len(CHAT))

    assert best(open_memory(embeddings=model), "car") == "Sold the Volvo"
    assert model.sent("Good") == [CHAT]


def test_a_second_worker_waits_for_the_texts_that_the_first_has_sent(open_memory):
    gate = Gate()
    model = Service(lambda texts: "Good" in texts and gate())
    open_memory().session("t").append(CHAT)
    first, second = (open_memory(embeddings=model, provider_timeout=60) for _ in range(2))
    with ThreadPoolExecutor(2) as pool:
        found = [pool.submit(best, first, "car")]
        gate.wait()
        found.append(pool.submit(best, second, "dog"))
        until(lambda: "dog" in model.paid)
        time.sleep(0.3)
        gate.opened.set()

    assert [search.result() for search in found] == ["Sold the Volvo", "Fed the beagle"]
    assert model.sent("Good") == [CHAT]


@one_database
def test_the_claim_of_a_worker_that_never_answers_runs_out(open_memory, monkeypatch):
    monkeypatch.setattr("langchain_session_memory.search.vectors._CLAIM_SECONDS", 1)
    gate = Gate()
    open_memory().session("t").append(CHAT)
    stuck = open_memory(embeddings=Service(lambda texts: "Good" in texts and gate()))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(best, stuck, "car")
        gate.wait()
        assert best(open_memory(embeddings=Service()), "car") == "Sold the Volvo"
        gate.opened.set()


@pytest.mark.parametrize("how", ["fork", "copy_thread"])
def test_a_copy_takes_the_vectors_and_the_refusals_along(open_memory, url, how):
    blocks = [Block("kb", provider=DatabaseSearch(), scope="session")]
    memory = open_memory(embeddings=Service(refusing("coffee", HttpError(400))), blocks=blocks)
    session = memory.session("t")
    nodes = session.append(CHAT)
    session.write_block("kb", "The beagle", key="k")
    with pytest.raises(ProviderError):
        memory.reindex()
    if how == "fork":
        session.fork("copy", at=nodes[3].id)
    else:
        memory.checkpointer.copy_thread("t", "copy")

    copy = open_memory(embeddings=(model := Service()), blocks=blocks).session("copy")
    assert best(copy, "car") == "Sold the Volvo"
    assert "beagle" in named(copy)["search_context"].invoke({"block": "kb", "query": "dog"})
    assert model.paid[1:] == ["car", "dog"]
    assert len(vectors(url)) == 5 + (3 if how == "fork" else 5)


def test_the_threads_of_a_dropped_memory_end_while_its_model_is_down(tmp_path, monkeypatch):
    monkeypatch.setattr(searcher, "_VECTORS_DELAY", 0)
    gate, before = Gate(), set(threading.enumerate())
    memory = SessionMemory(tmp_path / "m.db", embeddings=Service(lambda _: gate()))
    memory.session("t").append("kettle")
    gate.wait()
    (worker,) = [t for t in set(threading.enumerate()) - before if "backlog" in t.name]

    del memory
    gc.collect()
    until(lambda: not worker.is_alive())
    gate.opened.set()
