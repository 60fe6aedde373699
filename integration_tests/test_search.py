"""Searching messages."""

import gc
import tracemalloc
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from sqlalchemy import make_url

from integration_tests.lists import sql
from integration_tests.scripted import texts
from integration_tests.writing import named, one_database
from langchain_session_memory import (
    Block,
    DatabaseSearch,
    InvalidInputError,
    SearchUnavailableError,
    SessionMemory,
    StorageError,
)


def found(session, query, **options):
    return texts(hit.message for hit in session.search(query, **options))


def test_stored_text_and_queries_are_analysed_alike(memory):
    cases = {"The café opens on Friday": "when does the cafe open", "明天部署redis集群": "部署"}
    session = memory.session("t")
    session.append(list(cases))

    for text, query in cases.items():
        assert found(session, query) == [text]


def test_query_syntax_is_plain_text(memory):
    session = memory.session("t")
    session.append("salt and pepper")

    for query in ['"', "AND", "*", "", "the of", "\x00", "\ud800", "' OR 1=1 --", "NEAR(", "!&|:*"]:
        assert found(session, query) == ["salt and pepper"] * (query == "AND")
        assert found(session, f"{query} pepper {query}") == ["salt and pepper"]


def test_stop_words_are_found_when_a_query_has_no_other_word(memory):
    session = memory.session("t")
    session.append(["Will is my brother and IT is my job", "Two cans", "To be or not to be", "Это"])

    for query in ("Will", "IT", "will it?"):
        assert found(session, query) == ["Will is my brother and IT is my job"]
    assert found(session, '"not to be"') == ["To be or not to be"]
    assert found(session, "это") == ["Это"]
    assert found(session, "can") == []
    assert found(session, "will be cans") == ["Two cans"]


def test_a_quoted_phrase_ranks_exact_matches_first(memory):
    session = memory.session("t")
    exact = "After much talk about many other matters we chose the state of the art design"
    session.append(["art state art state", "state art", exact])

    assert found(session, '"state of the art"')[0] == exact


@one_database
@pytest.mark.parametrize("embeddings", [None, DeterministicFakeEmbedding(size=16)])
def test_a_query_of_only_codes_or_phrases_finds_only_what_holds_them(open_memory, embeddings):
    said = ["Order ORD-48151 left", "ORD-77 at 48152", "A red kettle", "Kettle, red", "PIN 1984"]
    memory = open_memory(embeddings=embeddings, blocks=[Block("kb", provider=DatabaseSearch())])
    session = memory.session("t")
    session.append(said)
    for number, text in enumerate(said):
        session.write_block("kb", text, key="abcde"[number])
    holders = {
        "48151": [0],
        "what about ord-48151?": [0],
        '"red kettle"': [2],
        '48152, "Red Kettle"': [1, 2],
        "1984": [4],
        **{nowhere: [] for nowhere in ("4815", "ORD-48152", '"blue kettle"', "123", '"to be"')},
    }

    for query, numbers in holders.items():
        assert sorted(map(said.index, found(session, query))) == numbers
        entries = named(session)["search_context"].invoke({"block": "kb", "query": query})
        assert [number for number, text in enumerate(said) if text in entries] == numbers
    assert "A red kettle" in found(session, "kettle 99999")


def test_a_hit_has_a_snippet_around_the_match_and_knows_its_branch(memory):
    session = memory.session("t")
    question, old = session.append(["q", AIMessage("filler " * 500 + "needle" + " filler" * 500)])
    session.append(AIMessage("thread"), parent=question.id)

    (hit,) = session.search("needles")
    assert (hit.session_id, hit.node_id, hit.on_branch) == ("t", old.id, False)
    assert "needle" in hit.snippet and len(hit.snippet) < 300
    assert session.search("thread")[0].on_branch


def test_the_index_follows_revisions(memory):
    session = memory.session("t")
    session.append(HumanMessage("apples", id="m"))
    session.update(HumanMessage("pears", id="m"))

    assert (found(session, "apples"), found(session, "pears")) == ([], ["pears"])


def test_tool_calls_are_indexed_and_media_and_thinking_are_not(memory):
    content = [
        {"type": "thinking", "thinking": "pondering", "signature": "s"},
        {"type": "image", "base64": "pixels", "mime_type": "image/png"},
        {"type": "text", "text": "caption"},
    ]
    call = {"name": "get_weather", "args": {"city": "Lisbon"}, "id": "c"}
    session = memory.session("t")
    session.append([AIMessage(content, tool_calls=[call]), ToolMessage("sunny", tool_call_id="c")])

    for query in ("caption", "weather", "lisbon", "sunny"):
        assert len(session.search(query)) == 1
    assert session.search("pondering pixels png") == []


def test_a_text_with_200_000_distinct_words_is_saved_and_indexed_up_to_the_cap(memory):
    text = " ".join(f"w{n}x" for n in range(200_000))
    session = memory.session("t")
    session.append(text)

    assert found(session, "w49000x") == texts(session.transcript()) == [text]
    assert found(session, "w199000x") == []


def test_searching_many_sessions_is_scoped_by_owner(memory):
    for name, user in (("a", "ada"), ("b", "bob"), ("c", None), ("d", "ada")):
        memory.session(name, user).append("the launch code")

    def where(**options):
        return "".join(sorted(hit.session_id for hit in memory.search("launch", **options)))

    assert (where(), where(user_id="ada"), where(user_id=None)) == ("abcd", "ad", "c")
    assert where(user_id="eve") == "" and len(where(limit=1)) == 1


def test_since_and_until_bound_a_search_and_hits_have_their_time(memory):
    session = memory.session("t")
    first, second = (session.append(f"kettle {n}")[0].created_at for n in "12")

    assert found(session, "kettle", since=second) == ["kettle 2"]
    assert found(session, "kettle", since=first, until=second) == ["kettle 1"]
    assert [hit.created_at for hit in memory.search("kettle", until=second)] == [first]
    assert found(session, "kettle", since=second.astimezone().replace(tzinfo=None)) == ["kettle 2"]
    assert len(found(session, "kettle", since=datetime.min, until=datetime.max)) == 2
    for times in ({"since": "today"}, {"since": datetime.now(UTC) + timedelta(1), "until": first}):
        with pytest.raises(InvalidInputError, match="since"):
            session.search("kettle", **times)


def test_a_phrase_is_found_behind_hundreds_of_messages_with_its_words(memory):
    session = memory.session("t")
    session.append(["We saw a red kettle in the shop", *(f"kettle red {n}" for n in range(300))])

    assert found(session, '"red kettle"', limit=1) == ["We saw a red kettle in the shop"]


@one_database
def test_an_old_phrase_of_very_common_words_is_found(memory):
    session = memory.session("t")
    session.append(["A red kettle", *(f"kettle {n}" + " red" * (n % 4 == 0) for n in range(5100))])

    assert found(session, '"red kettle"') == ["A red kettle"]


def test_a_rare_word_is_found_among_thousands_of_common_ones(memory):
    session = memory.session("t")
    session.append(["common rarity", *(f"common {n}" for n in range(5100))])

    assert found(session, "common rarity", limit=1) == ["common rarity"]


@pytest.mark.parametrize("damage", ["dropped", "corrupted"])
def test_a_damaged_index_loses_no_message_and_says_to_reindex(memory, url, damage):
    session = memory.session("t")
    session.append("earlier")
    if damage == "dropped":
        sql(url, "DROP TABLE sm_message_index")
    else:
        sql(url, "ALTER TABLE sm_message_index DROP COLUMN terms")

    with pytest.raises(SearchUnavailableError, match="reindex"):
        session.search("earlier")
    session.append(HumanMessage("a draft", id="m"))
    session.update(HumanMessage("afterwards", id="m"))
    with pytest.raises(SearchUnavailableError, match="reindex"):
        memory.search("afterwards")

    assert memory.reindex() == 1
    assert found(session, "afterwards") == ["afterwards"]


def test_reindex_needs_no_right_to_run_ddl_and_takes_none_away(postgres_url):
    role, model = f"r{uuid.uuid4().hex}", DeterministicFakeEmbedding(size=16)
    limited = make_url(postgres_url).set(username=role)
    with (
        SessionMemory(postgres_url, schema="chat", embeddings=model) as admin,
        SessionMemory(limited, schema="chat", embeddings=model) as app,
    ):
        admin.session("t", "ann").append(HumanMessage("kettle", id="m"))
        for statement in (
            "CREATE ROLE {} LOGIN",
            "GRANT USAGE ON SCHEMA chat TO {}",
            "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA chat TO {}",
            "GRANT USAGE ON ALL SEQUENCES IN SCHEMA chat TO {}",
        ):
            sql(postgres_url, statement.format(role))

        assert admin.reindex() == app.reindex() == 1
        assert found(app, "kettle") == ["kettle"]
        app.session("t").erase("m")
        assert found(app, "kettle") == []


class Picky(JsonPlusSerializer):
    """Cannot read back a message that says "odd", as if its class were missing here."""

    def loads_typed(self, data):
        if "odd" in str(value := super().loads_typed(data)):
            raise ValueError("unknown class")
        return value


@pytest.mark.parametrize("embeddings", [None, DeterministicFakeEmbedding(size=16)])
def test_a_message_that_cannot_be_read_fails_no_search_of_others(open_memory, caplog, embeddings):
    open_memory().session("b", "bob").append("An odd ferry")
    memory = open_memory(serde=Picky(), embeddings=embeddings)
    with pytest.raises(StorageError, match="cannot read"):
        memory.reindex()
    with pytest.raises(StorageError, match="cannot read"):
        memory.search("ferry")

    open_memory().session("a", "ann").append("The ferry")
    assert found(memory, "ferry") == ["The ferry"] and "session 'b'" in caplog.text
    assert memory.reindex() == 2
    assert found(open_memory(), "odd") == ["An odd ferry"]


def test_what_searches_keep_stays_within_cache_bytes(tmp_path):
    model, size = DeterministicFakeEmbedding(size=1024), 2**19
    with SessionMemory(tmp_path / "m.db") as writer:
        for name in range(30):
            said = (" ".join(f"w{name}x{n}y{word}" for word in range(40)) for n in range(25))
            writer.session(f"s{name}").append(list(said))
    with SessionMemory(tmp_path / "m.db", embeddings=model, cache_bytes=size) as memory:
        assert memory.session("s0").search("kettle")
        tracemalloc.start()
        try:
            assert all(memory.session(f"s{name}").search("kettle") for name in range(30))
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    assert held < 2 * size


def test_a_short_statement_outranks_long_answers_that_echo_it(memory):
    session, filler = memory.session("t"), " ".join(f"word{number}" for number in range(150))
    session.append([HumanMessage("My marathon is in Berlin", id="stated"), AIMessage("Good.")])
    for number in range(12):
        session.append([HumanMessage("More"), AIMessage("Sure."), HumanMessage("Go on")])
        echo = f"For your marathon in Berlin: {filler}. Berlin has a flat marathon. " * 2
        session.append([AIMessage(echo, id=f"echo {number}"), HumanMessage("Berlin, right")])
    found = [hit.message.id for hit in session.search("Is my marathon in Berlin", limit=10)]
    assert "stated" in found[:2]
