"""The accounts of sessions, users and groups: what was counted stays, and goes with its owner."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from integration_tests.command import run, sql
from integration_tests.compacting import exchanges, on_demand
from integration_tests.learning import about
from integration_tests.running import invoke
from integration_tests.scripted import Scripted, agent_of, thread
from integration_tests.spending import billed, costing, inputs
from integration_tests.test_calls_usage import QUESTION
from integration_tests.writing import one_database
from langchain_session_memory import (
    InvalidInputError,
    OwnershipError,
    SessionMemory,
    SessionMemoryError,
)

TENANTS = {"groups": ["tenant_id"]}


def spend(memory, name, tokens, user="ann", **groups):
    agent_of(memory, costing(tokens)).invoke(QUESTION, thread(name, user_id=user, **groups))


def test_every_detail_of_a_report_adds_up_as_in_langchains_callback(memory):
    details = [
        {"input_token_details": {"cache_read": 4, "ephemeral_5m_input_tokens": 9}},
        {"input_token_details": {"cache_read": 0, "ephemeral_5m_input_tokens": 2, "audio": 1}},
        {"output_token_details": {}},
        {},
    ]
    agent = agent_of(memory, Scripted(replies=[billed(10, **each) for each in details]))
    counter = UsageMetadataCallbackHandler()
    for _ in details:
        agent.invoke(QUESTION, {**thread(), "callbacks": [counter]})
        assert memory.session("t").usage() == counter.usage_metadata


def test_usage_outlives_sessions_and_goes_with_its_owner(open_memory, url):
    memory = open_memory(**TENANTS)
    ann, acme = memory.user("ann"), memory.group("tenant_id", "acme")
    for name, tokens, user in (("a", 1, "ann"), ("b", 10, "ann"), ("c", 100, "bob")):
        spend(memory, name, tokens, user, tenant_id="acme")

    memory.session("a").clear()
    memory.session("b").delete()
    spend(memory, "b", 1000, "eve")
    assert [inputs(memory.session(name)) for name in "ab"] == [{"m": 1}, {"m": 1000}]
    assert (inputs(ann), inputs(acme)) == ({"m": 11}, {"m": 111})

    ann.delete()
    assert (inputs(ann), inputs(acme)) == ({}, {"m": 111})
    acme.delete()
    assert (inputs(acme), inputs(memory.user("bob"))) == ({}, {"m": 100})
    assert {row[0] for row in sql(url, "SELECT owner FROM sm_usage")} == {"b", "bob", "eve"}


@pytest.mark.parametrize("what", ["clear", "delete", "delete user"])
def test_destroying_a_chat_in_mid_answer_does_not_dodge_the_bill(memory, url, what):
    session, ann = memory.session("t", "ann"), memory.user("ann")
    destroy = {"clear": session.clear, "delete": session.delete, "delete user": ann.delete}[what]
    model = Scripted(otherwise=lambda _: destroy() or billed(50))
    with pytest.raises(SessionMemoryError):
        invoke(session, agent_of(memory, model), QUESTION, durability="exit")

    assert inputs(ann) == ({} if what == "delete user" else {"m": 50})
    assert bool(sql(url, "SELECT 1 FROM sm_usage")) == (what != "delete user")


def test_usage_goes_with_a_session_to_its_new_owner(open_memory):
    memory = open_memory(**TENANTS)
    spend(memory, "kept", 1, "guest")
    spend(memory, "t", 10, "guest")
    spend(memory, "nobody's", 100, None)

    memory.session("t").set_owner("ann", {"tenant_id": "acme"})
    spend(memory, "nobody's", 1000)

    assert inputs(memory.user("guest")) == {"m": 1}
    assert inputs(memory.user("ann")) == {"m": 1110}
    assert inputs(memory.group("tenant_id", "acme")) == {"m": 10}


def test_a_period_is_exact_and_bad_input_is_refused(memory):
    spend(memory, "t", 1)
    spend(memory, "t", 10)
    second = memory.session("t").calls()[1].created_at

    for holder in (memory.session("t"), memory.user("ann")):
        assert (inputs(holder, until=second), inputs(holder, since=second)) == ({"m": 1}, {"m": 10})
        assert holder.usage(datetime.now(UTC) + timedelta(days=1)) == {}
        with pytest.raises(InvalidInputError, match="'model' or 'agent'"):
            holder.usage(by="day")
    with pytest.raises(OwnershipError):
        memory.session("t", "bob").usage()


@pytest.mark.parametrize("chosen", [(), ("--user", "ann")], ids=["all", "user"])
def test_an_export_has_the_usage_and_importing_it_twice_counts_it_once(
    memory, url, tmp_path, chosen
):
    for name, tokens in (("kept", 1), ("cleared", 10), ("deleted", 100)):
        spend(memory, name, tokens)
    memory.session("cleared").clear()
    memory.session("deleted").delete()

    assert run("export", "--db", url, *chosen, "-o", tmp_path / "all.jsonl").status == 0
    for _ in range(2):
        assert run("import", tmp_path / "all.jsonl", "--db", tmp_path / "copy.db").status == 0

    with SessionMemory(tmp_path / "copy.db") as copy:
        assert (
            copy.user("ann").usage()
            == memory.user("ann").usage()
            == {"m": {"input_tokens": 111, "output_tokens": 3, "total_tokens": 114}}
        )
        assert inputs(copy.session("cleared")) == {"m": 10}


@one_database
@pytest.mark.parametrize("work", ["summary", "facts", "answer"])
def test_a_deletion_during_a_call_leaves_its_cost_with_all_the_stored_owners(open_memory, work):
    model = Scripted(otherwise=lambda _: session.delete() or billed(50, '{"facts": []}'))
    memory = open_memory(**TENANTS, **on_demand(model), blocks=about(model)["blocks"])
    spend(memory, "t", 1, tenant_id="acme")
    (session := memory.session("t")).append(exchanges(6))
    answer = partial(invoke, session, agent_of(memory, model), QUESTION)

    with suppress(SessionMemoryError):
        {"summary": session.compact, "facts": memory.learn, "answer": answer}[work]()

    assert inputs(memory.user("ann")) == inputs(memory.group("tenant_id", "acme")) == {"m": 51}


@one_database
def test_a_new_session_with_an_old_id_does_not_reuse_the_old_ones_ciphertext(open_memory, url):
    memory = open_memory(serde=EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16))
    for user in ("ann", "bob"):
        for _ in range(2):
            spend(memory, "t", 1, user)
        memory.session("t").delete()

    rows = sql(url, "SELECT DISTINCT owner, names FROM sm_usage")
    assert len(rows) == len({names for _, names in rows}) == 2


@one_database
def test_an_export_that_holds_nothing_but_usage_can_be_imported(memory, tmp_path):
    spend(memory, "t", 10)
    memory.session("t").delete()
    memory.user("ann").export(tmp_path / "ann.jsonl")

    assert run("import", tmp_path / "ann.jsonl", "--db", tmp_path / "copy.db").status == 0
    with SessionMemory(tmp_path / "copy.db") as copy:
        assert inputs(copy.user("ann")) == {"m": 10}
