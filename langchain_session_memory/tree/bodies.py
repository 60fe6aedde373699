"""Bodies: the items of a message list as they are stored, and saving and loading them.

A message's content is a blob of its own. So the raw form that a run was given, such as a string,
and the message that it became share their text.
"""

from collections.abc import Hashable, Iterable
from functools import cached_property, partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from ormsgpack import unpackb

from ..errors import StorageError
from ..messages import OTHER, SUMMARY, as_message, calls_of, id_of, role_of, with_content
from ..storage.codec import NO_SECRET, VERBATIM, Codec, Secret, compress
from ..storage.sql import Transaction
from ..storage.tables.blobs import CONTENT, VALUE, BlobRow, Blobs
from ..storage.tables.erasures import Erasures, Quotes
from ..storage.tables.sessions import SessionRow
from ..validation import check_depth, storable
from .cache import ENTRY_BYTES, Caches, Streak, bytes_in
from .citations import cited_by
from .private_copy import PrivateCopy, is_plain, matches, packed, pattern_of, unvalidated
from .stand_ins import without_erased

DERIVED_ID = "raw-"
"""The prefix of the id that we give to a raw form, such as a string, that has none."""

_OBJECT_BYTES = 1500
"""What a body takes in memory besides its value, with its place in a window and its `memo`."""

_ASK_FIRST_FROM = 8192
"""For a blob of this size, asking whether it is stored costs less than sending it again."""
_FEW = 16
_INLINE_BYTES = 300

_STOCK = {
    (kind.__module__, kind.__name__): (kind, list(kind.model_fields), set(kind.model_fields))
    for kind in (HumanMessage, AIMessage, ToolMessage, SystemMessage)
}


class Body(PrivateCopy):
    __slots__ = ("content", "digest", "id", "memo", "role", "size")

    def __init__(self, row: BlobRow, value: Any, content: Any, size: int) -> None:
        """`size` is that of the serialized value, which shows buffers that `weigh` cannot see."""
        if row.content and isinstance(value, BaseMessage):
            vars(value)["content"] = content
        elif row.content:
            value = with_content(value, content)
        super().__init__(value)
        self.digest = row.digest
        self.role = row.kind
        self.content = row.content
        self.id = _known_id(value, row.digest)
        self.size = _OBJECT_BYTES + max(size, self.weigh())
        """Roughly the bytes of memory that the body takes."""
        self.memo: dict[Hashable, Any] = {}
        """What the view has worked out about the body, such as its tokens, to do that once."""

    @property
    def can_be_node(self) -> bool:
        return self.role not in (SUMMARY, OTHER)

    @property
    def is_message(self) -> bool:
        return self.role != OTHER

    @property
    def has_own_id(self) -> bool:
        return self.id is not None and not self.id.startswith(DERIVED_ID)

    def message(self) -> BaseMessage:
        """A copy, as a message whatever its form."""
        item = self.copy()
        message = as_message(item)
        if message is None:
            raise StorageError(f"The row of sm_blobs with digest {self.digest!r} is not a message.")
        if message is not item:
            message.id = self.id
        return message


def _known_id(item: Any, digest: str) -> str | None:
    return id_of(item) or (None if isinstance(item, BaseMessage) else DERIVED_ID + digest)


def _content_of(item: Any) -> Any:
    if isinstance(item, BaseMessage):
        # A subclass's validators may depend on the content, so it is stored whole.
        stock = type(item).__module__.startswith("langchain_core.messages.")
        content = item.content if stock else None
    elif type(item) is dict:
        content = item.get("content")
    else:
        content = item[1] if type(item) in (list, tuple) and len(item) == 2 else item
    if type(content) is list and all(type(b) in (str, dict) and is_plain(b) for b in content):
        return content
    return content if type(content) is str else None


def encode(
    codec: Codec, item: Any, salt: str = "", secret: Secret = NO_SECRET
) -> tuple[Body, list[BlobRow]]:
    """The item as it will read back, and its rows, not yet compressed.

    `salt` keeps apart raw forms that are equal and have no id.
    """
    check_depth(item, "message")
    role = role_of(as_message(item))
    content = _content_of(item) if role != OTHER else None
    rows, content_digest = [], None
    if content:
        if isinstance(content, str):
            codec.check_size(len(content))
        content_digest, data = codec.digested(content, CONTENT, secret)
        rows.append(BlobRow(content_digest, CONTENT, None, None, data))
        item, content = with_content(item, ""), codec.deserialize(data)
    if isinstance(item, BaseMessage) or id_of(item):
        salt = ""
    digest, data = codec.digested(item, f"{content_digest} {salt}", secret)
    codec.check_size(len(data) + sum(len(row.data) for row in rows))
    value, known_id = codec.deserialize(data), _known_id(item, digest)
    unparsed = codec.is_stock and isinstance(value, BaseMessage) and _unparsed(data)
    if unparsed and PrivateCopy(unparsed).matches(value):
        data = VERBATIM + data
    rows.append(BlobRow(digest, role, known_id and storable(known_id), content_digest, data))
    return Body(rows[-1], value, content, len(data)), rows


def decode(codec: Codec, row: BlobRow, content_data: bytes | None) -> Body:
    def read(data: bytes) -> Body:
        unparsed = codec.is_stock and data.startswith(VERBATIM) and _unparsed(data)
        return Body(row, unparsed or codec.deserialize(data), content, len(data))

    where = f"row {row.content!r} of sm_blobs (message {row.message_id!r})"
    content = codec.load(content_data, where) if content_data else None
    body: Body = codec.load(row.data, f"row {row.digest!r} of sm_blobs", read)
    return body


def _unparsed(data: bytes) -> BaseMessage | None:
    """The message that LangGraph's serde wrote, without the validation that makes reading slow.

    None for anything but one of LangChain's own messages, with the fields that its class has now.
    """
    try:
        module, name, fields, _ = unpackb(data.partition(b"\x00")[2], ext_hook=_extension)
        kind, names, given = _STOCK[module, name]
        return unvalidated(kind, fields, given) if list(fields) == names else None
    except (ValueError, TypeError, KeyError):
        return None


def _extension(_code: int, data: bytes) -> Any:
    return unpackb(data)


def has_large_args(call: dict[str, Any]) -> bool:
    args = call.get("args")
    return type(args) is dict and not 0 < len(packed(args) or b"") <= _INLINE_BYTES


class Bodies:
    def __init__(
        self,
        tx: Transaction,
        session: SessionRow,
        codec: Codec,
        caches: Caches,
        streak: Streak,
        *,
        locked: bool,
    ) -> None:
        self._locked, self._may_be_new = locked, not session.last_node
        self._tx = tx
        self._session = session
        self._blobs = Blobs(tx, session.key)
        self._codec = codec
        self._recent, self._values = caches.recent, caches.windows
        self._streak = streak
        self._encoded: dict[str, list[BlobRow]] = {}
        self._kept: dict[str, BlobRow] = {}
        self._callers: dict[str, Body] = {}
        self._erased: dict[Hashable, set[str]] = {}
        self.changed = False
        """Whether a blob was stored or removed."""

    @cached_property
    def secret(self) -> Secret:
        """The key of the session's digests. Only a session that began encrypted has one."""
        session, codec = self._session, self._codec
        if session.secret:
            stored = codec.load(session.secret, f"the secret of session {session.id!r}")
            return Secret(bytes.fromhex(stored))
        if not (codec.opaque and self._may_be_new) or self._blobs.has_any():
            return NO_SECRET
        # A model call may read before the run's first write, and must get the same digests.
        new = codec.seed.derived(session.id)
        if self._locked:
            session.secret = codec.dump(new.key.hex())
        return new

    def _key(self, name: Hashable) -> Hashable:
        return (self._streak, self._session.epoch, self._codec, name)

    def encode(self, item: Any, salt: str = "") -> Body:
        """The item's body. It is stored only if it is then passed to `keep`."""
        # A turn saves each message several times: in the input or a write, and then in the list.
        recent: Body | None = self._recent.get(self._key(id_of(item)))
        if recent and recent.matches(item):
            return recent
        body, rows = encode(self._codec, item, salt, self.secret)
        # A run that began before an erasure, or a client, still holds the text.
        if self._session.erased:
            if self._blobs.present([body.digest]):
                return self.load([body.digest])[body.digest]
            if (clean := without_erased(item, self.erased())) is not item:
                body, rows = encode(self._codec, clean, salt, self.secret)
        self._encoded[body.digest] = rows
        return body

    def erased(self) -> set[str]:
        """The fingerprints that the session's erasures have stored."""
        key = self._key(("erased", self._session.erasures))
        found: set[str] | None = self._erased.get(key, self._values.get(key))
        if found is None:
            rows = Erasures(self._tx, self._session.key).since(0)
            found = {f for data in rows for f in self._codec.load(data, "a row of sm_erasures")[0]}
            self._erased[key] = found
            size = ENTRY_BYTES + bytes_in(found)
            self._tx.on_success.append(partial(self._values.put, key, found, size))
        return found

    def keep(self, body: Body) -> Body:
        if rows := self._encoded.pop(body.digest, None):
            self._kept.update((row.digest, row) for row in rows)
            message = as_message(body.value) if body.role in ("ai", "tool") else None
            if message and (cited := cited_by(message)):
                Quotes(self._tx, self._session.key).add(cited)
            calls = calls_of(message) if message else ()
            large = [f"call {call['id']}" for call in calls if has_large_args(call)]
            self._callers.update(dict.fromkeys(large, body))
            # The cache keys are made now, because later work in this commit may change the epoch.
            for key in map(self._key, (body.id, (body.digest,), *zip(large))):
                self._tx.on_success.append(partial(self._recent.put, key, body, body.size))
        return body

    def caller_of(self, call_id: str) -> Body | None:
        """The message that made a tool call with large arguments, if it was just saved."""
        name = f"call {call_id}"
        return self._callers.get(name) or self._recent.get(self._key((name,)))

    def keep_value(self, value: Any, channel: str | None = None) -> bytes | str:
        """The serialized value if it is small. Otherwise the digest under which it is stored.

        A value that is the last large one of its `channel` again is not serialized.
        """
        key = self._key(("value", channel))
        last = self._values.get(key)
        if last and last[1] and matches(last[0], value):
            return str(last[1])
        # The graph may edit the value meanwhile, so the pattern is made before and checked after.
        pattern = pattern_of(value) if last else None
        data = self._codec.serialize(value)
        if len(data) <= _INLINE_BYTES:
            return data
        digest = self._codec.digest(value, data, VALUE, self.secret)
        self._kept[digest] = BlobRow(digest, VALUE, None, None, data)
        if channel is not None and len(data) >= _ASK_FIRST_FROM:
            known = (pattern, digest if last and matches(pattern, value) else None)
            size = ENTRY_BYTES + bytes_in(known)
            self._tx.on_success.append(partial(self._values.put, key, known, size))
        return digest

    def flush(self) -> None:
        if not self._kept:
            return
        rows, self._kept, self.changed = self._kept, {}, True
        large = [digest for digest, row in rows.items() if len(row.data) >= _ASK_FIRST_FROM]
        stored = self._blobs.present(large) if large else ()
        new = (
            BlobRow(*row[:4], compress(row.data) if row.kind == CONTENT else compress(row.data, 0))
            for row in rows.values()
            if row[0] not in stored
        )
        self._blobs.add(new)

    def remove_values(self, digests: Iterable[str]) -> None:
        self._blobs.remove(digests)
        self.changed = self._streak.ended = True

    def load(self, digests: Iterable[str], known: Iterable[Body] = ()) -> dict[str, Body]:
        """The bodies by digest. Those among `known` are not read again."""
        missing, found = set(digests), {}
        if len(missing) <= _FEW:
            recent = (self._recent.get(self._key((digest,))) for digest in missing)
            found = {body.digest: body for body in recent if body}
        if len(found) < len(missing):
            found.update((body.digest, body) for body in known if body.digest in missing)
        if missing := missing.difference(found):
            self.flush()
            for row, content in self._blobs.with_content(list(missing)):
                found[row.digest] = decode(self._codec, row, content)
        return found

    def load_value(self, digest: str) -> Any:
        row = self._blobs.get([digest])[digest]
        return self._codec.load(row.data, f"row {digest!r} of sm_blobs")
