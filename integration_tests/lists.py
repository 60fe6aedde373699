"""Putting message lists straight into a checkpointer, and looking into its database."""

from contextlib import contextmanager

from langgraph.checkpoint.base import empty_checkpoint
from sqlalchemy import create_engine, inspect, text
from zstandard import ZstdError

from langchain_session_memory.storage.codec import decompress
from langchain_session_memory.storage.locations import parse_url
from langchain_session_memory.storage.tables.checkpoints import unpack_writes


def put(saver, config, messages, **channels):
    """Saves a child of the config's checkpoint, and returns its config."""
    checkpoint = empty_checkpoint()
    checkpoint["channel_values"] = {"messages": messages, **channels}
    versions = checkpoint["channel_versions"] = dict.fromkeys(checkpoint["channel_values"], 1)
    config = {"configurable": {"checkpoint_ns": "", **config["configurable"]}}
    return saver.put(config, checkpoint, {"source": "loop", "step": 0}, versions)


def get(saver, config):
    return saver.get_tuple(config).checkpoint["channel_values"]["messages"]


def exact(value):
    """A form whose `==` tells apart classes, ids, and 1 from 1.0 and True."""
    if isinstance(value, list | tuple):
        return [type(value), *map(exact, value)]
    if isinstance(value, dict):
        return {key: exact(inner) for key, inner in value.items()}
    if hasattr(value, "model_dump"):
        return (type(value), exact(dict(value)))
    return (type(value), value)


@contextmanager
def connected(url):
    engine = create_engine(parse_url(url))
    try:
        with engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def sql(url, statement, **params):
    with connected(url) as connection:
        result = connection.execute(text(statement), params)
        return result.all() if result.returns_rows else None


def all_rows(url):
    """Each of our tables' rows, apart from the ledger and FTS5's own tables."""
    with connected(url) as connection:
        names = inspect(connection).get_table_names()
        return {
            name: connection.execute(text(f"SELECT * FROM {name}")).all()
            for name in names
            if name.startswith("sm_") and name != "sm_migrations" and "_index_" not in name
        }


def stored_bytes(url):
    """All that the tables hold, decompressed."""
    tables = all_rows(url)
    tables["sm_task_writes"] = unpack_writes(row[1:] for row in tables["sm_task_writes"])
    return b"|".join(_clear(cell) for rows in tables.values() for row in rows for cell in row)


def _clear(cell):
    try:
        return decompress(cell) if isinstance(cell, bytes) else str(cell).encode()
    except (ValueError, ZstdError):
        return cell  # An id, or a part of the search index.
