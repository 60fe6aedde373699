"""`session-memory check`, on sound and on damaged databases."""

import pytest
from langchain_core.messages import AIMessage

from integration_tests.command import SETTINGS, run, sql, trip
from integration_tests.scripted import Scripted, agent_of, calling, thread
from langchain_session_memory.storage.tables.nodes import hash_of

BOAT = f"(SELECT body FROM sm_nodes WHERE id_hash = {hash_of('boat')})"
CONTENT = f"(SELECT content FROM sm_blobs WHERE digest = {BOAT})"
OTHER_CONTENT = (
    f"(SELECT data FROM sm_blobs WHERE kind = 'content' AND digest <> {CONTENT} LIMIT 1)"
)
DAMAGE = {
    "DELETE FROM sm_nodes WHERE seq = 4": "has the parent 4",
    "UPDATE sm_nodes SET parent = 5 WHERE seq = 5": "not an earlier node",
    "UPDATE sm_nodes SET depth = 1 WHERE seq = 13": "has the depth 1",
    "UPDATE sm_nodes SET run = 1 WHERE seq = 13": "not in the run",
    "DELETE FROM sm_revisions": "not among its revisions",
    f"DELETE FROM sm_blobs WHERE digest = {BOAT}": "which is missing",
    f"DELETE FROM sm_blobs WHERE digest = {CONTENT}": "The content of row",
    f"UPDATE sm_blobs SET data = {OTHER_CONTENT} WHERE digest = {CONTENT}": "have that digest",
    f"UPDATE sm_blobs SET data = :junk WHERE digest = {BOAT}": "Cannot decode row",
    "UPDATE sm_sessions SET last_node = 12": "beyond the session's last node",
    "UPDATE sm_sessions SET message_count = 3": "counts 3 messages",
    "UPDATE sm_sessions SET checkpoint = 'gone'": "not the window of its newest checkpoint",
    "UPDATE sm_sessions SET unindexed = true": "reindex",
    "DELETE FROM sm_sessions": "sm_nodes has 13 rows",
    "UPDATE sm_checkpoints SET leaf = 99 WHERE parent IS NULL": "99) of sm_nodes is missing",
    "UPDATE sm_checkpoints SET overlays = :junk WHERE parent IS NULL": "decode the overlays",
    "UPDATE sm_checkpoints SET data = :junk": "of sm_checkpoints",
    "UPDATE sm_summaries SET width = 2": "does not cover 2 messages",
    "UPDATE sm_entries SET data = :junk": "of sm_entries",
    "UPDATE sm_block_revisions SET data = :junk": "of sm_block_revisions",
    "DROP TABLE sm_entry_index": "reindex",
    "DROP TABLE sm_task_writes": "sm_task_writes",
}


@pytest.mark.parametrize("statement", DAMAGE, ids=range(len(DAMAGE)))
def test_damage_is_found_and_named(url, open_memory, statement):
    trip(open_memory(**SETTINGS))
    sql(url, statement, junk=b"junk")

    result = run("check", "--db", url)
    assert "Found" in result.error
    assert DAMAGE[statement] in result.out


def test_a_damaged_pending_write_is_found(url, memory):
    agent_of(memory).invoke({"messages": "hello"}, thread())
    sql(url, "UPDATE sm_task_writes SET data = :junk", junk=b"junk")

    result = run("check", "--db", url, "--json")
    assert result.status == 1
    assert "of sm_task_writes" in result.out


def test_erasing_forking_pruning_and_raw_input_are_not_damage(url, open_memory):
    memory = open_memory(**SETTINGS)
    session = trip(memory)
    session.fork("fork", at="boat")
    model = Scripted(replies=[calling("set_context", block="notes", content="x" * 400)])
    agent = agent_of(memory, model)
    for given in ("text", [{"role": "user", "content": "dict"}], [("user", "pair")]):
        agent.invoke({"messages": given}, thread(user_id="ann"))
    memory.session("t").append(AIMessage([{"type": "text", "text": "blocks"}]))
    memory.session("t").erase([message.id for message in memory.session("t").transcript()[:2]])
    session.erase("q2")

    assert run("check", "--db", url).ok == "No problem found.\n"
    memory.prune_checkpoints()
    session.clear()
    assert run("check", "--db", url, "--json").json == []
