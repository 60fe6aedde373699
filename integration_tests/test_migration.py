"""Bringing an older database up to date, whatever goes wrong meanwhile."""

import os
import signal
import uuid
from contextlib import closing
from itertools import count

import psycopg
import pytest
from sqlalchemy import inspect, make_url
from sqlalchemy.exc import DBAPIError

from integration_tests.lists import connected, sql
from integration_tests.released.v1 import application as app
from integration_tests.released.v2 import application as v2
from integration_tests.test_processes import processes
from integration_tests.test_released_data import Copy, assert_reads_as_recorded, assert_sound
from langchain_session_memory import SessionMemory, StorageError
from langchain_session_memory.storage import migrations, schema
from langchain_session_memory.storage.locations import open_database
from langchain_session_memory.storage.sql import Transaction

pytestmark = pytest.mark.unmigrated


def stored_by(release, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app.write_files()
    if url.startswith("sqlite"):
        (tmp_path / "memory.db").write_bytes(release.fixture("plain.sqlite"))
        return Copy(url, release.recorded("plain"))
    with psycopg.connect(url) as connection:
        connection.execute(release.fixture("postgres.sql"))
    return Copy(url, release.recorded("postgres"))


@pytest.fixture
def old(url, tmp_path, monkeypatch):
    """What release 0.1.0 stored, in each kind of database."""
    return stored_by(app, url, tmp_path, monkeypatch)


def old_tables(url):
    with connected(url) as connection:
        return [name for name in inspect(connection).get_table_names() if "v1" in name]


def migrate(url, barrier=None, pages=None):
    """In small pages, which cut through sessions and tasks. It dies within page `pages`."""
    migrations.PAGE, move, done = 37, migrations.OldTable.move_page, count(1)

    def move_page(*arguments):
        last = move(*arguments)
        if next(done) == pages:
            os.kill(os.getpid(), signal.SIGKILL)
        return last

    migrations.OldTable.move_page = move_page
    if barrier:
        barrier.wait()
    with closing(open_database(url)) as database:
        database.migrate()


def exit_codes(*arguments):
    children = [processes.Process(target=migrate, args=own) for own in arguments]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def test_a_migration_that_is_killed_again_and_again_loses_nothing(old):
    lives = 0
    while exit_codes((old.database, None, 4)) == [-signal.SIGKILL]:
        lives += 1

    assert lives > 2
    assert old_tables(old.database) == []
    assert_reads_as_recorded(old)


def die_after(url, statements):
    script, done = Transaction.script, count(1)

    def counted(tx, statement):
        script(tx, statement)
        if next(done) == statements:
            os.kill(os.getpid(), signal.SIGKILL)

    Transaction.script = counted
    migrate(url)


def test_a_migration_from_version_2_that_is_killed_loses_nothing(url, tmp_path, monkeypatch):
    copy = stored_by(v2, url, tmp_path, monkeypatch)
    for statements in (1, 20, 35):
        (child := processes.Process(target=die_after, args=(url, statements))).start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert sql(url, "SELECT max(version) FROM sm_migrations") == [(2,)]

    assert_reads_as_recorded(copy)


def test_several_processes_migrate_at_once(old):
    assert exit_codes(*[(old.database, processes.Barrier(4))] * 4) == [0] * 4

    assert old_tables(old.database) == []
    assert_reads_as_recorded(old)


def test_the_first_use_says_that_it_migrates_and_no_later_one_does(old, caplog, tmp_path):
    for database in (old.database, old.database, tmp_path / "new.db"):
        with SessionMemory(database) as memory:
            memory.sessions()

    assert caplog.messages == [
        "Migrating the database from schema version 1 to 3. Calls wait until that is done."
    ]


def test_a_damaged_checkpoint_does_not_stop_the_migration(old):
    of_paused = "session = (SELECT key FROM sm_sessions WHERE id = 'paused')"
    sql(old.database, f"UPDATE sm_checkpoints SET data = :junk WHERE {of_paused}", junk=b"\x01junk")

    with old.open() as memory:
        assert memory.checkpointer.get_tuple({"configurable": {"thread_id": "deep"}})
        with pytest.raises(StorageError, match="sm_checkpoints"):
            memory.checkpointer.get_tuple({"configurable": {"thread_id": "paused"}})


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    "damage",
    [
        "DROP TABLE sm_message_index",
        "DROP TABLE sm_message_index_config",
        "DELETE FROM sm_message_index_data",
        "DELETE FROM sm_entry_index_config",
    ],
)
def test_a_damaged_search_index_does_not_stop_the_migration(old, damage):
    sql(old.database, damage)

    assert_reads_as_recorded(old)
    assert_sound(old)
    assert sql(old.database, "SELECT name FROM sqlite_master WHERE name GLOB 'sm_*_index_*'") == []


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_table_that_a_users_view_reads_is_left_empty(old):
    sql(old.database, "CREATE VIEW report AS SELECT session FROM sm_nodes")

    assert_reads_as_recorded(old)
    assert old_tables(old.database) == ["sm_v1_nodes"]
    assert "DROP TABLE sm_v1_nodes" in old.command("migrate", "--sql").ok


def test_what_a_process_of_version_1_reads_first_is_gone(old):
    """Each of its transactions that reads or writes a conversation or a block has one of these."""
    statements = [
        "SELECT channels FROM sm_checkpoints",
        "SELECT message_id FROM sm_nodes",
        "SELECT session FROM sm_writes",
        "SELECT unindexed FROM sm_blocks",
    ]
    for statement in statements:
        sql(old.database, statement)
    assert exit_codes((old.database, None, 1)) == [-signal.SIGKILL]

    for statement in statements:
        with pytest.raises(DBAPIError):
            sql(old.database, statement)


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_role_that_cannot_create_tables_converts_the_rows_once_the_sql_is_applied(old):
    role, url = f"r{uuid.uuid4().hex}", old.database
    grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    sql(url, f"CREATE ROLE {role} LOGIN")
    sql(url, grant)
    limited = old._replace(database=str(make_url(url).set(username=role)))

    def apply_printed_sql():
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(limited.command("migrate", "--sql").ok)
            connection.execute(grant)

    assert "migrate --sql" in limited.command("migrate").error
    apply_printed_sql()
    assert_reads_as_recorded(limited)
    assert_sound(limited)
    apply_printed_sql()
    assert old_tables(url) == []


def described(url):
    with connected(url) as connection:
        found = inspect(connection)
        return {
            name: (
                [
                    (c["name"], repr(c["type"]), c["nullable"], c["default"])
                    for c in found.get_columns(name)
                ],
                found.get_pk_constraint(name),
                {
                    index["name"]: (
                        index["column_names"],
                        index["unique"],
                        *map(str, index.get("dialect_options", {}).values()),
                    )
                    for index in found.get_indexes(name)
                },
            )
            for name in found.get_table_names()
        }


def test_a_migrated_database_and_a_new_one_have_the_declared_tables(old, postgres, tmp_path):
    is_sqlite = old.database.startswith("sqlite")
    new, declared = (
        f"sqlite:///{tmp_path / name}" if is_sqlite else postgres.create_database() for name in "ab"
    )
    with connected(declared) as connection:
        schema.metadata.create_all(connection)
        if is_sqlite:
            schema.strays.create(connection)
    for url in (old.database, new):
        with SessionMemory(url) as memory:
            memory.sessions()

    assert described(old.database) == described(new) == described(declared)
