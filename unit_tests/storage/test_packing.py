"""The compact forms of ids, writes and values."""

import hashlib
import random
import uuid
from importlib.resources import files

import zstandard

from langchain_session_memory.storage.codec import compress, decompress
from langchain_session_memory.storage.tables.checkpoints import (
    WriteRow,
    pack_id,
    pack_writes,
    unpack_id,
    unpack_writes,
)


def test_ids_of_any_form_read_back_and_sort_as_their_text():
    rng = random.Random(0)
    uuids = [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(20)]
    near = [form for u in uuids for form in (u[:9], u + "x", u.upper(), u.replace("-", ""))]
    ids = [*uuids, *near, "", "1", "10", "2", "~", "é", "checkpoint-1"]

    assert [unpack_id(key) for key in sorted(map(pack_id, ids))] == sorted(ids)
    assert {len(pack_id(name)) for name in uuids} == {16}


def write(idx, data):
    return WriteRow("path", "task", idx, "", "checkpoint", "channel", data)


def rows_of(*writes):
    return [tuple(row.values())[1:] for row in pack_writes(1, writes)]


def test_a_tasks_output_is_one_row_and_each_special_write_another():
    writes = [write(-4, b"resume"), write(-3, b"interrupt"), write(0, b"a"), write(1, b"b")]

    assert [row[3] for row in rows_of(*writes)] == [-4, -3, 1]
    assert unpack_writes(rows_of(*writes)) == writes


def test_output_that_is_sent_again_only_adds_to_what_was_saved():
    rows = rows_of(write(0, b"second"), write(1, b"more")) + rows_of(write(0, b"first"))

    assert unpack_writes(rows) == [write(0, b"first"), write(1, b"more")]


def test_data_reads_back_in_every_format_that_was_ever_written():
    data = b"additional_kwargs response_metadata " * 20
    dictionary = files("langchain_session_memory.storage").joinpath("dictionary.bin").read_bytes()

    for stored in (b"\x00" + data, b"\x01" + zstandard.compress(data), compress(data)):
        assert decompress(stored) == data
    assert hashlib.sha256(dictionary).hexdigest()[:16] == "e4435a5d0a532a5b"
