"""The compact forms of LangGraph's ids and of a task's writes, as they are stored."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import ormsgpack

from langchain_session_memory.errors import StorageError
from langchain_session_memory.storage.codec import compress, decompress

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class WriteRow(NamedTuple):
    # The first three fields are the order in which LangGraph applies a step's writes.
    task_path: str
    task_id: str
    idx: int
    ns: str
    checkpoint: str
    channel: str
    data: bytes


def pack_id(text: str) -> bytes:
    """A UUID as its 16 bytes. Ids sort as their text does, whatever their form."""
    return bytes.fromhex(text.replace("-", "")) if _UUID.fullmatch(text) else _pack_other(text)


@lru_cache(maxsize=256)
def _pack_other(text: str) -> bytes:
    """The last UUID that sorts before the text, then a NUL and the text."""
    number = 0
    for bit in reversed(range(128)):
        if unpack_id((number | 1 << bit).to_bytes(16)) <= text:
            number |= 1 << bit
    return number.to_bytes(16) + b"\x00" + text.encode(errors="surrogatepass")


def unpack_id(data: bytes) -> str:
    if len(data) > 16:
        return data[17:].decode(errors="surrogatepass")
    digits = data.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def pack_writes(session: int, writes: Iterable[WriteRow]) -> Iterator[dict[str, Any]]:
    """The rows of sm_task_writes: one for a task's output, and one for each special write."""
    for (ns, checkpoint, task_id, _), group in groupby(
        writes, lambda write: (write.ns, write.checkpoint, write.task_id, min(write.idx, 0))
    ):
        own = list(group)
        parts = [own[0].task_path, *((write.idx, write.channel, write.data) for write in own)]
        yield {
            "session": session,
            "ns": ns,
            "checkpoint": pack_id(checkpoint),
            "task_id": pack_id(task_id),
            "idx": own[-1].idx,
            "data": compress(ormsgpack.packb(parts), least=0),
        }


def unpack_writes(rows: Iterable[Any]) -> list[WriteRow]:
    """The writes of these rows, in order. Of two with one index, the first saved counts."""
    found: dict[tuple[str, bytes, bytes, int], WriteRow] = {}
    for ns, checkpoint, task, _, data in sorted(map(tuple, rows)):
        checkpoint_id, task_id = unpack_id(checkpoint), unpack_id(task)
        try:
            path, *parts = ormsgpack.unpackb(decompress(data))
            for idx, channel, value in parts:
                write = WriteRow(path, task_id, idx, ns, checkpoint_id, channel, value)
                found.setdefault((ns, checkpoint, task, idx), write)
        except Exception as error:
            where = f"row ({ns!r}, {checkpoint_id!r}, {task_id!r}) of sm_task_writes"
            raise StorageError(f"Cannot decode {where}: {error!r}. It is damaged.") from error
    return sorted(found.values())
