"""The tables. docs/schema.md describes each column."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData()

# Ids compare by bytes, whatever the database's locale.
_Name = Text().with_variant(Text(collation="C"), "postgresql")
_Serial = BigInteger().with_variant(Integer, "sqlite")


def _key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _zero(name: str) -> Column[Any]:
    """A number that starts at 0, also in the rows that an older schema version wrote."""
    return Column(name, BigInteger, nullable=False, server_default=text("0"))


migrations = Table(
    "sm_migrations",
    metadata,
    _key("version", Integer),
    _required("name", Text),
)

UNRECORDED = text("NOT quotes_recorded")
"""The sessions that a release before schema version 3 created. `sm_quotes` lacks their rows."""

UNCOUNTED = text("NOT is_counted AND last_call > 0")
"""The sessions from before schema version 3 whose calls `sm_usage` still lacks."""
FAILED = text("failed")
UNPRUNED = 2**31 - 1
"""The `most_kept` of a session that has had a new checkpoint since it was pruned."""

sessions = Table(
    "sm_sessions",
    metadata,
    Column("key", _Serial, primary_key=True),
    Column("id", _Name, nullable=False, unique=True),
    Column("user_id", _Name),
    Column("title", LargeBinary),
    _required("title_node", Integer),
    _required("epoch", BigInteger),
    _required("last_node", Integer),
    Column("checkpoint", _Name),
    _required("leaf", Integer),
    _required("overlays", LargeBinary),
    _required("message_count", Integer),
    _required("erased", Boolean),
    _required("unindexed", Boolean),
    _required("created_at", BigInteger),
    _required("updated_at", BigInteger),
    _zero("clears"),
    _zero("lease"),
    _zero("lease_until"),
    _zero("stopping"),
    _zero("era"),
    Column("metadata", LargeBinary),
    _zero("version"),
    Column("erasures", Integer, nullable=False, server_default="0"),
    _zero("last_call"),
    Column("secret", LargeBinary),
    Column("quotes_recorded", Boolean, nullable=False, server_default=text("FALSE")),
    Column("group_values", _Name, nullable=False, server_default=""),
    _zero("privacy"),
    Column("is_read", Boolean, nullable=False, server_default=text("FALSE")),
    Column("is_counted", Boolean, nullable=False, server_default=text("FALSE")),
    Column("failed", Boolean, nullable=False, server_default=text("FALSE")),
    Column("most_kept", Integer, nullable=False, server_default=text(str(UNPRUNED))),
    Index("sm_sessions_uncounted", "user_id", sqlite_where=UNCOUNTED, postgresql_where=UNCOUNTED),
    Index("sm_sessions_failed", "updated_at", "key", sqlite_where=FAILED, postgresql_where=FAILED),
    Index("sm_sessions_kept", "most_kept"),
    Index("sm_sessions_recent", "updated_at", "key"),
    Index("sm_sessions_owned", "user_id", "updated_at", "key"),
    Index(
        "sm_sessions_unrecorded", "user_id", sqlite_where=UNRECORDED, postgresql_where=UNRECORDED
    ),
    sqlite_autoincrement=True,
)

# It repeats `group_values` and `updated_at`, so that an index lists a group's newest sessions.
groups = Table(
    "sm_groups",
    metadata,
    _key("session", BigInteger),
    _key("name", _Name),
    _required("value", _Name),
    _required("updated_at", BigInteger),
    Index("sm_groups_recent", "name", "value", "updated_at", "session"),
    sqlite_with_rowid=False,
)

# Not among SESSION_TABLES, because no copy takes it, and a clear sends no waiting run away.
waiters = Table(
    "sm_waiters",
    metadata,
    _key("session", BigInteger),
    _key("token", BigInteger),
    _required("arrived", BigInteger),
    _required("interrupts", Boolean),
    _required("until", BigInteger),
    sqlite_with_rowid=False,
)

blobs = Table(
    "sm_blobs",
    metadata,
    _key("session", BigInteger),
    _key("digest", _Name),
    _required("kind", _Name),
    Column("message_id", _Name),
    Column("content", _Name),
    _required("data", LargeBinary),
)

nodes = Table(
    "sm_nodes",
    metadata,
    _key("session", BigInteger),
    _key("seq", Integer),
    _required("parent", Integer),
    _required("run", Integer),
    _required("depth", Integer),
    _required("body", _Name),
    Column("latest", _Name),
    Column("id_hash", BigInteger),
    _required("hidden", Boolean),
    _required("created_at", BigInteger),
    # A child is the next node unless it starts a stretch, so only the starts need an index.
    Index(
        "sm_nodes_branch",
        "session",
        "parent",
        "run",
        sqlite_where=text("run = seq"),
        postgresql_where=text("run = seq"),
    ),
    # This index is partial so that no planner uses it to look a node up by its number.
    Index(
        "sm_nodes_message",
        "session",
        "id_hash",
        sqlite_where=text("id_hash IS NOT NULL"),
        postgresql_where=text("id_hash IS NOT NULL"),
    ),
    sqlite_with_rowid=False,
)

revisions = Table(
    "sm_revisions",
    metadata,
    _key("session", BigInteger),
    _key("seq", Integer),
    _key("number", Integer),
    _required("body", _Name),
    sqlite_with_rowid=False,
)

node_metadata = Table(
    "sm_node_metadata",
    metadata,
    _key("session", BigInteger),
    _key("seq", Integer),
    _required("data", LargeBinary),
    Column("tags", Text),
)

# Not among SESSION_TABLES, because a session keeps its metadata when it is cleared.
tags = Table(
    "sm_tags",
    metadata,
    _key("tag", BigInteger),
    _key("session", BigInteger),
    Index("sm_tags_session", "session"),
    sqlite_with_rowid=False,
)

checkpoints = Table(
    "sm_checkpoints",
    metadata,
    _key("session", BigInteger),
    _key("ns", _Name),
    _key("id", LargeBinary),
    Column("parent", LargeBinary),
    Column("source", _Name),
    Column("run_id", _Name),
    _required("leaf", Integer),
    _required("overlays", LargeBinary),
    _required("seeds", Text),
    _required("outside", Boolean),
    _required("pruned", Boolean),
    _required("data", LargeBinary),
    _zero("era"),
    Index(
        "sm_checkpoints_era",
        "session",
        "ns",
        "era",
        "id",
        sqlite_where=text("era > 0"),
        postgresql_where=text("era > 0"),
    ),
    Index(
        "sm_checkpoints_run",
        "run_id",
        sqlite_where=text("run_id IS NOT NULL"),
        postgresql_where=text("run_id IS NOT NULL"),
    ),
    sqlite_with_rowid=False,
)

writes = Table(
    "sm_task_writes",
    metadata,
    _key("session", BigInteger),
    _key("ns", _Name),
    _key("checkpoint", LargeBinary),
    _key("task_id", LargeBinary),
    _key("idx", Integer),
    _required("data", LargeBinary),
    sqlite_with_rowid=False,
)

summaries = Table(
    "sm_summaries",
    metadata,
    _key("session", BigInteger),
    _key("last", Integer),
    _key("first", Integer),
    _required("width", Integer),
    _required("body", _Name),
    _required("created_at", BigInteger),
    sqlite_with_rowid=False,
)

prompts = Table(
    "sm_prompts",
    metadata,
    _key("session", BigInteger),
    _required("data", LargeBinary),
)

erasures = Table(
    "sm_erasures",
    metadata,
    _key("session", BigInteger),
    _key("number", Integer),
    _required("data", LargeBinary),
)

quotes = Table(
    "sm_quotes",
    metadata,
    _key("session", BigInteger),
    _key("source", _Name),
    Index("sm_quotes_source", "source"),
    sqlite_with_rowid=False,
)

calls = Table(
    "sm_calls",
    metadata,
    _key("session", BigInteger),
    _key("number", Integer),
    _required("created_at", BigInteger),
    _required("data", LargeBinary),
    sqlite_with_rowid=False,
)

call_parts = Table(
    "sm_call_parts",
    metadata,
    _key("session", BigInteger),
    _key("digest", BigInteger),
    _required("data", LargeBinary),
)

usage = Table(
    "sm_usage",
    metadata,
    _key("scope", _Name),
    _key("owner", _Name),
    _key("created_at", BigInteger),
    _key("call", Integer),
    _required("names", LargeBinary),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("total_tokens", BigInteger),
    Column("cache_read", BigInteger),
    Column("cache_creation", BigInteger),
    Column("input_audio", BigInteger),
    Column("output_audio", BigInteger),
    Column("reasoning", BigInteger),
    Column("other", Text),
    sqlite_with_rowid=False,
)

seals = Table(
    "sm_seals",
    metadata,
    _key("session", BigInteger),
    _key("answer", BigInteger),
    _required("digest", BigInteger),
    sqlite_with_rowid=False,
)

blocks = Table(
    "sm_blocks",
    metadata,
    Column("key", _Serial, primary_key=True),
    _required("scope", _Name),
    _required("owner", _Name),
    _required("label", _Name),
    _required("leased_until", BigInteger),
    # Schema version 1 calls it `unindexed`, so a worker of that release fails on every block.
    _required("index_failed", Boolean),
    Column("erasures", Integer, nullable=False, server_default="0"),
    Index("sm_blocks_name", "scope", "owner", "label", unique=True),
    sqlite_autoincrement=True,
)

block_revisions = Table(
    "sm_block_revisions",
    metadata,
    _key("block", BigInteger),
    _key("number", Integer),
    _required("call", _Name),
    Column("message_id", _Name),
    Column("anchor", Integer),
    _required("data", LargeBinary),
    _required("created_at", BigInteger),
    Index("sm_block_revisions_call", "block", "call", unique=True),
)

entries = Table(
    "sm_entries",
    metadata,
    _key("block", BigInteger),
    _key("number", Integer),
    _required("key", _Name),
    _required("description", LargeBinary),
    _required("data", LargeBinary),
    Index("sm_entries_key", "block", "key", unique=True),
)

items = Table(
    "sm_items",
    metadata,
    Column("id", _Serial, primary_key=True),
    _required("namespace", _Name),
    _required("key", _Name),
    _required("user_id", _Name),
    _required("group_values", _Name),
    _required("version", BigInteger),
    _required("created_at", BigInteger),
    _required("updated_at", BigInteger),
    Column("ttl", BigInteger),
    Column("expires_at", BigInteger),
    # The large columns come last, since SQLite reads a row from its start.
    Column("vectors", LargeBinary),
    _required("data", LargeBinary),
    Index("sm_items_key", "namespace", "key", unique=True),
    Index("sm_items_owned", "user_id", "group_values", "namespace"),
    Index(
        "sm_items_expiring",
        "expires_at",
        sqlite_where=text("expires_at IS NOT NULL"),
        postgresql_where=text("expires_at IS NOT NULL"),
    ),
)

facts = Table(
    "sm_facts",
    metadata,
    _key("id", _Name),
    _required("user_id", _Name),
    _required("group_values", _Name),
    _required("replaces", Text),
    _required("data", LargeBinary),
    Index("sm_facts_owned", "user_id"),
)

fact_sources = Table(
    "sm_fact_sources",
    metadata,
    _key("session", BigInteger),
    _key("seq", Integer),
    _key("body", _Name),
    _key("fact", _Name),
    _required("live", Boolean),
    _required("first", Integer),
    _required("last", Integer),
    _required("created_at", BigInteger),
    Index("sm_fact_sources_fact", "fact"),
    sqlite_with_rowid=False,
)

readings = Table(
    "sm_readings",
    metadata,
    _key("session", BigInteger),
    _key("seq", Integer),
    _key("body", _Name),
    sqlite_with_rowid=False,
)

unread = Table(
    "sm_unread",
    metadata,
    _key("session", BigInteger),
    _required("user_id", _Name),
    _required("after", Integer),
    _required("written_at", BigInteger),
    _required("failures", Integer),
    _required("failed", Integer),
    _required("rest_until", BigInteger),
    Index("sm_unread_owned", "user_id"),
    sqlite_with_rowid=False,
)

learners = Table(
    "sm_learners",
    metadata,
    _key("user_id", _Name),
    _required("erasures", BigInteger),
    _required("version", BigInteger),
    _required("lease", BigInteger),
    _required("lease_until", BigInteger),
    sqlite_with_rowid=False,
)

private = Table(
    "sm_private",
    metadata,
    _key("session", BigInteger),
    _key("seq", Integer),
    _required("forgotten", Boolean),
    Column("cues", LargeBinary),
    sqlite_with_rowid=False,
)

notes = Table(
    "sm_notes",
    metadata,
    _key("session", BigInteger),
    _key("name", BigInteger),
    _required("data", LargeBinary),
)


def _segments(name: str) -> Table:
    return Table(
        name,
        metadata,
        _key("shelf", BigInteger),
        _key("first", Integer),
        _required("last", Integer),
        _required("stamp", BigInteger),
        _required("items", LargeBinary),
        _required("terms", LargeBinary),
    )


def _vectors(name: str) -> Table:
    return Table(
        name,
        metadata,
        _key("shelf", BigInteger),
        _key("item", Integer),
        _required("model", Integer),
        _required("data", LargeBinary),
    )


def _claims(name: str) -> Table:
    return Table(
        name,
        metadata,
        _key("shelf", BigInteger),
        _key("item", Integer),
        _required("model", Integer),
        _required("failures", Integer),
        _required("until", BigInteger),
        sqlite_with_rowid=False,
    )


message_index, message_vectors = _segments("sm_message_index"), _vectors("sm_message_vectors")
entry_index, entry_vectors = _segments("sm_entry_index"), _vectors("sm_entry_vectors")
message_claims, entry_claims = _claims("sm_message_claims"), _claims("sm_entry_claims")

embedding_models = Table(
    "sm_embedding_models",
    metadata,
    _key("key", Integer),
    _required("name", Text),
    _required("probe", LargeBinary),
)

# Only on SQLite, so it is not in `metadata`.
strays = Table("sm_strays", MetaData(), _key("name", Text))

MARK_TABLES = (fact_sources, readings, unread, private, notes)
"""The tables of a session that go with a fork as they are, but for the nodes that it lacks."""

SESSION_TABLES = (
    *MARK_TABLES,
    blobs,
    nodes,
    node_metadata,
    revisions,
    checkpoints,
    writes,
    summaries,
    prompts,
    erasures,
    quotes,
    calls,
    call_parts,
    seals,
)
