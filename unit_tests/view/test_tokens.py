"""Token counts."""

import os
import threading
import time
from types import SimpleNamespace

import pytest
import tiktoken
from langchain_core.messages import AIMessage, HumanMessage

from integration_tests.scripted import Scripted, thread
from langchain_session_memory import SessionMemory
from langchain_session_memory.view import tokens
from langchain_session_memory.view.model_rules.content import MEDIA_TOKENS
from unit_tests.view.counting import counting

DATA = "QUJD" * 100_000
CHINESE = "明天上午我们在会议室讨论部署方案。" * 100


@pytest.fixture
def vocabulary(monkeypatch):
    """Puts a function in the place of tiktoken's download."""
    tokens._load_default.cache_clear()
    yield lambda load: monkeypatch.setattr(tiktoken, "get_encoding", load)
    tokens._load_default.cache_clear()


def test_special_tokens_and_long_runs_are_ordinary_text(vocabulary):
    ranks = {bytes([byte]): byte for byte in range(256)}
    special = {"<|endoftext|>": 256}
    pattern = r"\s+(?!\S)|\s+|\S+"
    vocabulary(
        lambda name: tiktoken.Encoding(
            name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
        )
    )

    assert counting(None).text("<|endoftext|>") == 13
    assert counting(None).text(" " * 2**20 + "x") == 2**20 + 1


@pytest.mark.parametrize("failure", ["raises", "hangs"])
def test_without_a_vocabulary_there_is_one_warning_and_an_estimate(
    vocabulary, monkeypatch, caplog, failure
):
    released = threading.Event()
    monkeypatch.setattr(tokens, "_LOAD_SECONDS", 0.05)
    vocabulary(lambda name: released.wait() if failure == "hangs" else 1 / 0)

    counts = [counting(None).text(text) for text in ("word" * 100, CHINESE, "\ud800")]
    released.set()

    assert counts == [100, len(CHINESE), 1]
    assert len(caplog.records) == 1
    assert "TIKTOKEN_CACHE_DIR" in caplog.text


@pytest.mark.parametrize("failure", ["raises", "is slow"])
def test_a_late_vocabulary_replaces_every_estimate(vocabulary, monkeypatch, tmp_path, failure):
    released = threading.Event()
    monkeypatch.setattr(tokens, "_LOAD_SECONDS", 0.05)
    monkeypatch.setattr(tokens, "_RETRY_SECONDS", 0)

    def load(name):
        assert released.wait(0 if failure == "raises" else 60)
        return SimpleNamespace(encode_ordinary=list)

    def tool():
        """Does nothing."""

    def counts(memory):
        talk = memory.prompt() | Scripted().bind(tools=[tool])
        talk.invoke(memory.session("t").history(), thread())
        return memory.session("t").calls()[-1].tokens

    vocabulary(load)
    with SessionMemory(tmp_path / "memory.db") as early:
        early.session("t").append("word" * 100)
        estimated = counts(early)
        released.set()
        while not tokens._encoding():
            time.sleep(0.01)
        counted = counts(early)

    assert (estimated["messages"], counted["messages"]) == (104, 404)
    assert counted["tools"] > 3 * estimated["tools"] > 0


@pytest.mark.skipif("TIKTOKEN_CACHE_DIR" not in os.environ, reason="needs tiktoken's vocabulary")
def test_the_default_is_o200k():
    assert counting(None).text(CHINESE) == len(tiktoken.get_encoding("o200k_base").encode(CHINESE))


def test_a_failing_counter_gives_one_warning_and_an_estimate(caplog):
    counter = counting(lambda text: 1 / 0)

    assert [counter.text("word" * count) for count in (10, 20)] == [10, 20]
    assert len(caplog.records) == 1


def test_a_counter_that_failed_once_is_asked_again(monkeypatch):
    monkeypatch.setattr(tokens, "_RETRY_SECONDS", 0)
    counter = counting(lambda text, results=iter([None, 7]): next(results))  # noqa: B008
    before = counter.version()

    assert [counter.text("word") for _ in range(3)] == [1, 7, 7]
    assert counter.version() != before


def test_a_text_is_counted_once():
    seen = []
    counter = counting(lambda text: seen.append(text) or 1)
    for _ in range(3):
        counter.message(HumanMessage("hello"))

    assert seen == ["hello"]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "base64": DATA, "mime_type": "image/png"},
        {"type": "audio", "base64": DATA, "mime_type": "audio/wav"},
        {"type": "file", "file": {"file_data": DATA}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}},
        {"type": "input_audio", "input_audio": {"data": DATA}},
        {"type": "document", "source": {"type": "base64", "data": DATA}},
        {"type": "tool_result", "content": [{"type": "image", "source": {"data": DATA}}]},
    ],
    ids=lambda block: block["type"],
)
def test_media_costs_a_flat_amount(block):
    assert counting(len).content([block]) == MEDIA_TOKENS


@pytest.mark.parametrize(
    "message",
    [
        AIMessage("", tool_calls=[{"name": "write", "args": {"text": DATA}, "id": "1"}]),
        AIMessage([{"type": "thinking", "thinking": DATA}]),
        HumanMessage([{"type": "document", "source": {"type": "text", "data": DATA}}]),
        HumanMessage([{"type": "json", "json": {"text": DATA}}]),
    ],
    ids=["arguments", "thinking", "text document", "json"],
)
def test_text_counts_wherever_it_is(message):
    assert len(DATA) < counting(len).message(message) < len(DATA) + 100
