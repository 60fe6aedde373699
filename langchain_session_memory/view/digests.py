"""Digests of what a model reads. They are numbers that fit a 64-bit column."""

import hashlib
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import calls_of, kind_of, to_json

_MODULUS = 2**61 - 1
_FACTOR = 0x1F3D_5B79_A1C3_E587
_NOT_READ = ("cache_control", "index")


def number_of(value: Any) -> int:
    data = to_json(value).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) % _MODULUS


def followed_by(digest: int, following: int) -> int:
    """The digest of a list with one more item. Arithmetic makes this quick for a long list."""
    return (digest * _FACTOR + following) % _MODULUS


def digest_of(message: BaseMessage) -> int:
    """A message's id, metadata and cache markers do not count, since a model does not read them."""
    content = message.content
    blocks = [
        {k: v for k, v in block.items() if k not in _NOT_READ}
        if isinstance(block, dict)
        else {"type": "text", "text": block}
        for block in ([content] if isinstance(content, str) else content)
    ]
    calls = [(call.get("id"), call.get("name"), call.get("args")) for call in calls_of(message)]
    result = [getattr(message, name, None) for name in ("tool_call_id", "status", "role")]
    return number_of([kind_of(message), message.name, blocks, calls, result])
