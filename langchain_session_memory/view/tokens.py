"""Token counts. Counting never raises or hangs, and each text is counted once."""

import functools
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import tiktoken
from langchain_core.messages import BaseMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from langchain_session_memory.concurrency import in_background, new_lock
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.messages import CALL_BLOCKS, attachment_kind, calls_of, to_json
from langchain_session_memory.tree.cache import Cache
from langchain_session_memory.view.digests import number_of
from langchain_session_memory.view.model_rules.media import MEDIA_TOKENS, media_tokens
from langchain_session_memory.view.model_rules.pairs import BLANK_IMAGE, is_screenshot

logger = logging.getLogger(__name__)

_MESSAGE_TOKENS = 4
_CALL_TOKENS = 8
_LOAD_SECONDS = 5
_SLICE_CHARS = 10_000
"""Text is counted in slices: tiktoken is quadratic on a long stretch of similar characters."""
_MAX_COUNTS = 50_000
_UNCOUNTED = re.compile(r"type|index|(.*_)?id|.*signature.*|cache_control|cachePoint|annotations")
"""The fields of a content block that a model does not read."""
_ENCODED = re.compile(r"encrypted_.*|redacted_.*")

_loading = new_lock()


def estimate(text: str) -> int:
    """A count without a tokenizer: a token is four ASCII characters, or about one of Chinese."""
    size = len(text.encode(errors="replace"))
    return -(-(size + (size - len(text)) // 2) // 4)


@functools.cache
def _load_default() -> Callable[[str], int]:
    try:
        encoding = in_background(lambda: tiktoken.get_encoding("o200k_base")).result(_LOAD_SECONDS)
    except Exception as error:
        logger.warning(
            "tiktoken could not load its vocabulary (%s), so token counts are estimates. "
            "Set TIKTOKEN_CACHE_DIR to a folder that has it, or pass token_counter.",
            type(error).__name__,
        )
        return estimate

    def count(text: str) -> int:
        starts = range(0, len(text), _SLICE_CHARS)
        return sum(len(encoding.encode_ordinary(text[i : i + _SLICE_CHARS])) for i in starts)

    return count


class Tokens:
    def __init__(self, counter: Callable[[str], int] | None) -> None:
        if not (counter is None or callable(counter)):
            raise InvalidInputError(f"token_counter must be a function of text, not {counter!r}.")
        self._counter = counter
        self._warned = False
        self._counts = Cache(_MAX_COUNTS)
        self._tools = Cache(1024)

    def text(self, text: str) -> int:
        # The key is a hash, so that the cache keeps no text.
        count: int | None = self._counts.get(hash(text)) if text else 0
        if count is None:
            self._counts.put(hash(text), count := self._count(text), 1)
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
            return self.content(text or source.get("content")) or media_tokens(media, content)
        if kind == "image_generation_call":
            return MEDIA_TOKENS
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
        if is_screenshot(message):
            return _MESSAGE_TOKENS + (0 if message.content == BLANK_IMAGE else MEDIA_TOKENS)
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
        if isinstance(tool, dict):
            return self.text(schema := to_json(tool)), number_of(schema)
        # A schema takes a millisecond to make. The cache holds the tool, so its id is not reused.
        if (known := self._tools.get(id(tool))) is None:
            schema = str(tool)
            with suppress(Exception):
                schema = to_json(convert_to_openai_tool(tool))
            self._tools.put(id(tool), known := (self.text(schema), number_of(schema), tool), 1)
        return known[0], known[1]

    def _count(self, text: str) -> int:
        if self._counter is None:
            with _loading:
                self._counter = _load_default()
        try:
            return int(self._counter(text))
        except Exception:
            if not self._warned:
                self._warned = True
                logger.warning("token_counter failed, so the count is an estimate.", exc_info=True)
            return estimate(text)
