"""Without the key, nothing in an encrypted database confirms a guess at a text."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from sqlalchemy import inspect

from integration_tests.lists import connected, sql
from integration_tests.scripted import Scripted, agent_of, texts, thread
from langchain_session_memory import Block, SessionMemory, StorageError

USAGE = {"input_tokens": 9, "output_tokens": 1, "total_tokens": 10}
WITH_HASHES = {"sm_blobs", "sm_nodes", "sm_call_parts", "sm_seals", "sm_tags"}


def encrypting(key=b"k" * 32):
    return EncryptedSerializer.from_pycryptodome_aes(key=key)


def tell(memory, pin, session_id="t"):
    """The PIN gets into a message, a raw input, a prompt, a seal and metadata."""
    session = memory.session(session_id, "ann")
    session.write_block("notes", pin)
    session.set_metadata({"pin": pin})
    model = Scripted(replies=[AIMessage(pin, id="answer", usage_metadata=USAGE)])
    question = [HumanMessage(pin, id="question")]
    agent_of(memory, model).invoke({"messages": question}, thread(session_id, user_id="ann"))


def cells(url, where=""):
    """Each stored value with its table, but for the small numbers that count and refer."""
    with connected(url) as connection:
        tables = inspect(connection).get_table_names()
    return {
        (table, cell)
        for table in (WITH_HASHES if where else tables)
        for row in sql(url, f"SELECT * FROM {table} {where}")
        for cell in row
        if isinstance(cell, str | bytes) or (isinstance(cell, int) and cell > 2**32)
    }


@pytest.mark.parametrize("encrypted", [True, False])
def test_a_right_guess_in_another_database_matches_no_more_than_a_wrong_one(tmp_path, encrypted):
    def stored(name, pin):
        url, serde = f"sqlite:///{tmp_path / name}", encrypting() if encrypted else None
        with SessionMemory(url, serde=serde, blocks=[Block("notes")]) as memory:
            tell(memory, pin)
        return cells(url)

    telling = stored("victim", "4821") & stored("right", "4821") - stored("wrong", "4822")

    tables = {table for table, _ in telling}
    assert tables == set() if encrypted else tables >= WITH_HASHES


def test_a_user_of_the_same_database_cannot_check_a_guess(open_memory, url):
    memory = open_memory(serde=encrypting(), blocks=[Block("notes")])
    for session_id, pin in [("victim", "4821"), ("right", "4821"), ("wrong", "4822")]:
        tell(memory, pin, session_id)

    victim, right, wrong = (cells(url, f"WHERE session = {key}") for key in (1, 2, 3))

    assert {table for table, _ in victim} == WITH_HASHES
    assert victim & right - wrong == set()


def test_another_process_and_copies_find_what_is_stored_under_the_secret(open_memory, url):
    first, second = (open_memory(serde=encrypting(), blocks=[Block("notes")]) for _ in range(2))
    tell(first, "4821")
    second.session("t").fork("fork")
    second.checkpointer.copy_thread("t", "copy")
    bodies = sql(url, "SELECT count(*) FROM sm_blobs")

    assert second.session("t").view() == first.session("t").view()
    for name in ("t", "fork", "copy"):
        session = open_memory(serde=encrypting()).session(name)
        session.append(session.transcript())
        assert texts(session.transcript()) == ["4821", "4821"]
    assert sql(url, "SELECT count(*) FROM sm_blobs") == bodies


def test_the_wrong_key_adds_nothing_to_a_session(open_memory):
    open_memory(serde=encrypting()).session("t").append("4821")

    with pytest.raises(StorageError, match="another serde or key"):
        open_memory(serde=encrypting(b"x" * 32)).session("t").append("more")
    assert texts(open_memory(serde=encrypting()).session("t").transcript()) == ["4821"]


def test_a_filter_on_encrypted_metadata_pages_past_those_that_differ(open_memory, monkeypatch):
    monkeypatch.setattr("langchain_session_memory.session.records._PAGE", 2)
    memory = open_memory(serde=encrypting())
    for number in range(9):
        memory.session(number).set_metadata({"third": number % 3})

    page = memory.sessions(metadata={"third": 1.0}, limit=2)
    rest = memory.sessions(metadata={"third": 1}, before=page[-1])

    assert [[info.id for info in infos] for infos in (page, rest)] == [["7", "4"], ["1"]]
