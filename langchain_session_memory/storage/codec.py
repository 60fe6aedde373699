"""Turning values into stored bytes and back, through the checkpointer's serializer."""

import base64
import dataclasses
import hashlib
import math
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from functools import lru_cache
from importlib.resources import files
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send
from pydantic import BaseModel
from zstandard import ZstdCompressionDict, ZstdCompressor, ZstdDecompressor

from ..errors import InvalidInputError, StorageError, UnavailableError
from ..validation import check_depth

_HALF = 31
_MASK = (1 << _HALF) - 1
_ROUNDS = range(8)

_PLAIN, _ZSTD, _WITH_DICTIONARY = b"\x00", b"\x01", b"\x02"
_MAGIC = b"\x28\xb5\x2f\xfd"
"""The bytes that start every zstd frame, and that are therefore not stored."""
# It was trained on the field names of messages and checkpoints, and on nobody's text. Stored data
# cannot be read without it, so it never changes.
_DICTIONARY = ZstdCompressionDict(files(__package__).joinpath("dictionary.bin").read_bytes())
_PROBE = "Is this text stored in the clear?"

VERBATIM = b"="
"""Goes before a serialized message that LangGraph's own serde read back with no field changed."""


@dataclass(frozen=True)
class Secret:
    """The key of a session's digests. An empty one gives plain hashes, and hides no number."""

    key: bytes = field(default=b"", repr=False)

    def digest(self, data: bytes) -> str:
        """A hash of 120 bits, as 20 characters."""
        hashed = hashlib.blake2b(data, digest_size=15, key=self.key)
        return base64.urlsafe_b64encode(hashed.digest()).decode()

    def derived(self, name: str) -> "Secret":
        return Secret(hashlib.blake2b(name.encode(), digest_size=32, key=self.key).digest())

    def hide(self, number: int) -> int:
        """The stored form of a 62-bit hash that was made without the key, as a view's are."""
        return self._permuted(number, _ROUNDS)

    def reveal(self, number: int) -> int:
        return self._permuted(number, _ROUNDS[::-1])

    def _permuted(self, number: int, rounds: range) -> int:
        """A Feistel network: a keyed shuffle of all numbers, which the rounds in reverse undo."""
        if not self.key:
            return number
        left, right = number >> _HALF & _MASK, number & _MASK
        for step in rounds:
            hashed = hashlib.blake2b(b"%d %d" % (step, right), digest_size=4, key=self.key)
            left, right = right, left ^ int.from_bytes(hashed.digest()) & _MASK
        return right << _HALF | left


NO_SECRET = Secret()


# A zstd context is costly to make and serves one call at a time. LangGraph saves each run from new
# threads, so idle contexts are pooled and not kept by thread.
_idle: "SimpleQueue[tuple[ZstdCompressor, ZstdDecompressor]]" = SimpleQueue()


def _zstd(data: bytes, *, undo: bool) -> bytes:
    try:
        contexts = _idle.get_nowait()
    except Empty:
        contexts = (
            ZstdCompressor(level=5, dict_data=_DICTIONARY, write_dict_id=False),
            ZstdDecompressor(dict_data=_DICTIONARY),
        )
    result = contexts[1].decompress(data) if undo else contexts[0].compress(data)
    _idle.put(contexts)
    return result


def compress(data: bytes, least: int = 200) -> bytes:
    """Data of under `least` bytes stays as it is: only our own boilerplate would shrink."""
    if len(data) >= least:
        smaller = _zstd(data, undo=False)[len(_MAGIC) :]
        if len(smaller) < len(data):
            return _WITH_DICTIONARY + smaller
    return _PLAIN + data


def decompress(data: bytes) -> bytes:
    if data[:1] == _WITH_DICTIONARY:
        return _zstd(_MAGIC + data[1:], undo=True)
    if data[:1] == _ZSTD:
        return _zstd(data[1:], undo=True)
    if data[:1] != _PLAIN:
        raise ValueError(f"unknown format {data[:1]!r}")
    return data[1:]


def digest_of(data: bytes) -> str:
    """A hash with no key: of ids, or of a text if the hash is only stored through the serde."""
    return NO_SECRET.digest(data)


def salted_digest(salt: str, clear: bytes, secret: Secret = NO_SECRET) -> str:
    return secret.digest(b"%b\x00%b" % (salt.encode(), clear))


def _dumps(serde: SerializerProtocol, value: Any) -> tuple[str, bytes]:
    try:
        return serde.dumps_typed(value)
    except (TypeError, RecursionError):
        check_depth(value, "value")
        # LangGraph's serde writes "?" for half an emoji in a value, but fails on one in a key.
        return serde.dumps_typed(_with_whole_keys(value))


def _with_whole_keys(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_copy(update=_with_whole_keys(dict(iter(value))))
    if type(value) in (list, tuple):
        return type(value)(map(_with_whole_keys, value))
    if type(value) is not dict:
        return value
    return {
        key.encode(errors="replace").decode() if type(key) is str else key: _with_whole_keys(inner)
        for key, inner in value.items()
    }


class Codec:
    def __init__(self, serde: SerializerProtocol, max_bytes: int) -> None:
        self.serde = serde
        self.max_bytes = max_bytes
        self.seed = Secret(secrets.token_bytes(32))
        """What the secrets of new sessions are derived from. It is never stored."""
        probe = serde.dumps_typed(_PROBE)
        self.opaque = _PROBE.encode() not in probe[1]
        """Whether the serializer hides text, as an encrypting one does."""
        self.is_stock = type(serde) is JsonPlusSerializer and isinstance(
            serde.loads_typed(serde.dumps_typed(HumanMessage(""))), HumanMessage
        )
        """Whether it is LangGraph's own serializer, and gives messages back as messages."""
        # Encryption gives new bytes each time, so digests are taken of the clear form.
        self._clear: SerializerProtocol | None = None
        if isinstance(serde, EncryptedSerializer):
            self._clear = serde.serde
        elif serde.dumps_typed(_PROBE) != probe:
            self._clear = JsonPlusSerializer(pickle_fallback=True)

        self.dump_alike = lru_cache(1024)(lambda _whose, value: self.dump(list(value)))
        """`dump`, for a tuple. It repeats its bytes for one owner, whose key a serde may go by."""

    def serialize(self, value: Any) -> bytes:
        kind, data = _dumps(self.serde, value)
        return b"%b\x00%b" % (kind.encode(), data)

    def digested(self, value: Any, salt: str, secret: Secret) -> tuple[str, bytes]:
        """The value's digest and its serialized form."""
        data = self.serialize(value)
        return self.digest(value, data, salt, secret), data

    def digest(self, value: Any, serialized: bytes, salt: str, secret: Secret) -> str:
        """The digest of the value's clear form. A value that is too large is refused."""
        self.check_size(len(serialized))
        clear = _dumps(self._clear, value)[1] if self._clear else serialized
        return salted_digest(salt, clear, secret)

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise InvalidInputError(
                f"A message or value of {size:,} bytes is above the limit of {self.max_bytes:,}. "
                "Store it elsewhere and pass a reference, or raise max_message_bytes."
            )

    def deserialize(self, data: bytes) -> Any:
        kind, _, payload = data.removeprefix(VERBATIM).partition(b"\x00")
        return self.serde.loads_typed((kind.decode(), payload))

    def dump(self, value: Any) -> bytes:
        return compress(self.serialize(value))

    def load(
        self,
        data: bytes,
        row: str,
        read: Callable[[bytes], Any] | None = None,
        *,
        compressed: bool = True,
    ) -> Any:
        """Decode stored bytes, with `read` if it is given. `row` names them in the error."""
        try:
            return (read or self.deserialize)(decompress(data) if compressed else data)
        except Exception as error:
            raise StorageError(
                f"Cannot decode {row}: {error!r}. The row is damaged, or was written with "
                "another serde or key."
            ) from error


def as_json(value: Any, above: tuple[int, ...] = ()) -> Any:
    """Any value that a serde takes, as dicts, lists and scalars. It is for reading, not for use."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if id(value) in above:  # A pickled object may hold itself.
        return None
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [as_json(inner, (*above, id(value))) for inner in value]
    if (fields := _fields_of(value)) is not None:
        return {str(name): as_json(inner, (*above, id(value))) for name, inner in fields}
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, np.ndarray):
        return as_json(value.tolist())
    return value.isoformat() if isinstance(value, date) else str(value)


def _fields_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, BaseModel):
        return BaseModel.__iter__(value)
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    if isinstance(value, Send):
        return ("node", value.node), ("arg", value.arg)
    # A class with a `__str__` of its own, such as an enum or a path, reads better as that.
    has_str = any("__str__" in vars(cls) for cls in type(value).__mro__[:-1])
    return vars(value).items() if hasattr(value, "__dict__") and not has_str else None


@contextmanager
def on_damage(report: Callable[[StorageError], None]) -> Iterator[None]:
    """Report a row that cannot be decoded, and go on. A database that is down still raises."""
    try:
        yield
    except UnavailableError:
        raise
    except StorageError as error:
        report(error)
