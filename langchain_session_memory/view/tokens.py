"""Token counts and digests of what a model reads. Counting never raises or hangs."""

import functools
import hashlib
import logging
import re
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any

import tiktoken
from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from ..concurrency import in_background, new_lock
from ..errors import InvalidInputError
from ..messages import CALL_BLOCKS, attachment_kind, calls_of, kind_of, to_json
from ..tree.cache import Cache
from .model_rules import content as rules

logger = logging.getLogger(__name__)


_MODULUS = 2**61 - 1
_FACTOR = 0x1F3D_5B79_A1C3_E587
_NOT_READ = ("cache_control", "index")

_MESSAGE_TOKENS = 4
_CALL_TOKENS = 8
_LOAD_SECONDS = 5
_RETRY_SECONDS = 60
"""After so long, a tokenizer that failed is tried again."""
_SLICE_CHARS = 10_000
"""Text is counted in slices: tiktoken is quadratic on a long stretch of similar characters."""
_COUNT_BYTES, _TOOL_BYTES = 300, 600
_UNCOUNTED = re.compile(r"type|index|(.*_)?id|.*signature.*|cache_control|cachePoint|annotations")
"""The fields of a content block that a model does not read."""
_ENCODED = re.compile(r"encrypted_.*|redacted_.*")


_loading = new_lock()


def number_of(value: Any) -> int:
    """A digest of the value's JSON, as a number that a database's integer can hold."""
    data = to_json(value).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) % _MODULUS


def followed_by(digest: int, following: int) -> int:
    """The digest of a list with one more item. Arithmetic makes this quick for a long list."""
    return (digest * _FACTOR + following) % _MODULUS


def message_digest(message: BaseMessage) -> int:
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


def estimate(text: str) -> int:
    """A count without a tokenizer: a token is four ASCII characters, or about one of Chinese."""
    size = len(text.encode(errors="replace"))
    return -(-(size + (size - len(text)) // 2) // 4)


class _Vocabulary:
    """tiktoken's vocabulary, which it may have to download. Only the first count waits for it."""

    def __init__(self) -> None:
        self._start()
        try:
            self._load.result(_LOAD_SECONDS)
        except Exception as error:
            logger.warning(
                "tiktoken has not loaded its vocabulary (%s). Until it has, token counts are "
                "estimates. Set TIKTOKEN_CACHE_DIR to a folder that has it, or pass token_counter.",
                type(error).__name__,
            )

    def _start(self) -> None:
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        self._load = in_background(lambda: tiktoken.get_encoding("o200k_base"))

    def encoding(self) -> tiktoken.Encoding | None:
        if (load := self._load).done() and not load.exception():
            return load.result()
        if load.done() and time.monotonic() >= self._retry_at:
            self._start()
        return None


_load_default = functools.cache(_Vocabulary)


def _encoding() -> tiktoken.Encoding | None:
    with _loading:
        return _load_default().encoding()


class Tokens:
    """Counts with the user's function or with tiktoken, and estimates while that fails."""

    def __init__(self, counter: Callable[[str], int] | None, cache: Cache) -> None:
        if not (counter is None or callable(counter)):
            raise InvalidInputError(f"token_counter must be a function of text, not {counter!r}.")
        self._counter, self._cache = counter, cache
        self._warned = False
        self._version = 0
        self._estimated_at: float | None = None

    def version(self) -> int:
        """A number that changes when estimates can be replaced, so older counts are redone."""
        if (since := self._estimated_at) is not None and (
            time.monotonic() >= since + _RETRY_SECONDS if self._counter else _encoding()
        ):
            self._version, self._estimated_at = self._version + 1, None
        return self._version

    def text(self, text: str) -> int:
        # The key is a hash, so that the cache keeps no text.
        count: int | None = self._cache.get(hash(text)) if text else 0
        if count is None:
            if (count := self._count(text)) is None:
                self._estimated_at = self._estimated_at or time.monotonic()
                return estimate(text)
            self._cache.put(hash(text), count, _COUNT_BYTES)
        return count

    def content(self, content: Any) -> int:
        """A content block that we do not know counts by all the text that it holds."""
        if isinstance(content, list | tuple):
            return sum(map(self.content, content))
        if not isinstance(content, dict):
            return 0 if content is None else self.text(str(content))
        kind = content.get("type")
        if kind in CALL_BLOCKS:
            return 0  # The same call is counted among the message's tool calls.
        if media := attachment_kind(content):
            source = content["source"] if isinstance(content.get("source"), dict) else content
            text = source.get("data") if source.get("type") == "text" else source.get("text")
            return self.content(text or source.get("content")) or rules.media_tokens(media, content)
        if kind == "image_generation_call":
            return rules.MEDIA_TOKENS
        if kind is None or "json" in content:
            return self.text(to_json(content.get("json", content)))
        return sum(
            # A tokenizer would make several times too much of encrypted text.
            len(str(value)) // 5
            if _ENCODED.fullmatch(name) or (name == "data" and _ENCODED.fullmatch(str(kind)))
            else self.content(value)
            for name, value in zip(map(str, content), content.values(), strict=True)
            if not _UNCOUNTED.fullmatch(name)
        )

    def message(self, message: BaseMessage) -> int:
        if rules.is_screenshot(message):
            return _MESSAGE_TOKENS + (
                0 if message.content == rules.BLANK_IMAGE else rules.MEDIA_TOKENS
            )
        count = _MESSAGE_TOKENS + self.content(message.content)
        for call in calls_of(message):
            count += _CALL_TOKENS + self.text(f"{call.get('name')}{call.get('args')}")
        return count

    def tools(self, tools: Iterable[Any]) -> tuple[int, int]:
        """The tokens of the tools' schemas, and a digest of them, which is 0 for no tools."""
        measured = list(map(self._tool, tools))
        digests = [digest for _, digest in measured]
        return sum(count for count, _ in measured), number_of(digests) if digests else 0

    def _tool(self, tool: Any) -> tuple[int, int]:
        # A schema takes a millisecond to make, so what comes of it is cached.
        made_from = _made_from(tool)
        key = (self.version(), made_from)
        known: tuple[int, int] | None = self._cache.get(key) if made_from else None
        if known is None:
            schema = _schema_of(tool)
            known = 0 if rules.is_deferred(tool) else self.text(schema), number_of(schema)
            if made_from:
                self._cache.put(key, known, _TOOL_BYTES)
        return known

    def _count(self, text: str) -> int | None:
        if self._counter is None:
            if (encoding := _encoding()) is None:
                return None
            starts = range(0, len(text), _SLICE_CHARS)
            return sum(len(encoding.encode_ordinary(text[i : i + _SLICE_CHARS])) for i in starts)
        try:
            return int(self._counter(text))
        except Exception:
            if not self._warned:
                self._warned = True
                logger.warning("token_counter failed, so the count is an estimate.", exc_info=True)
            return None


def _made_from(tool: Any) -> Hashable:
    """What a tool's schema depends on, so that a change in place is noticed. None for a dict."""
    source, fields = tool, [tool.__doc__]
    if isinstance(tool, BaseTool):
        source = tool.args_schema if isinstance(tool.args_schema, type) else type(tool)
        fields = [tool.name, tool.description, tool.args_schema, tool.extras, tool.metadata]
    with suppress(TypeError):
        return hash(reference := weakref.ref(source)), reference, hash(to_json(fields))
    return None


def _schema_of(tool: Any) -> str:
    if isinstance(tool, dict):
        return to_json(tool)
    # The extras are fields that one model provider adds to the schema.
    extras = to_json(tool.extras) if isinstance(tool, BaseTool) and tool.extras else ""
    with suppress(Exception):
        return to_json(convert_to_openai_tool(tool)) + extras
    return str(tool)
