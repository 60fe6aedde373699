"""Token counts. Counting never raises or hangs, and each text is counted once."""

import functools
import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import tiktoken
from langchain_core.messages import BaseMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from langchain_session_memory.concurrency import in_background
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.messages import CALL_BLOCKS, block_text, calls_of, to_json
from langchain_session_memory.tree.cache import Cache

logger = logging.getLogger(__name__)

MEDIA_TOKENS = 1500
_MESSAGE_TOKENS = 4
_CALL_TOKENS = 8
_LOAD_SECONDS = 5
_SLICE_CHARS = 10_000
"""Text is counted in slices: tiktoken is quadratic on a long stretch of similar characters."""
_MAX_COUNTS = 50_000
_MEDIA = ("image", "audio", "video", "file", "document", "media")

_loading = threading.Lock()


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
        self.costs = Cache(_MAX_COUNTS)
        """What each stored message costs, so that a view measures it only once."""

    def text(self, text: str) -> int:
        # The key is a hash, so that the cache keeps no text.
        count: int | None = self._counts.get(hash(text)) if text else 0
        if count is None:
            self._counts.put(hash(text), count := self._count(text), 1)
        return count

    def content(self, content: Any) -> int:
        if isinstance(content, list):
            return sum(map(self._block, content))
        return self.text(str(content))

    def message(self, message: BaseMessage) -> int:
        count = _MESSAGE_TOKENS + self.content(message.content)
        for call in calls_of(message):
            count += _CALL_TOKENS + self.text(f"{call.get('name')}{call.get('args')}")
        return count

    def tools(self, tools: Iterable[Any]) -> int:
        return sum(map(self._tool, tools))

    def _block(self, block: Any) -> int:
        if not isinstance(block, dict):
            return self.text(str(block))
        kind = str(block.get("type"))
        if kind in CALL_BLOCKS:
            return 0  # The same call is counted among the message's tool calls.
        source = block.get("source")
        if isinstance(source, dict) and source.get("type") == "text":
            return self.text(str(source.get("data")))
        media = kind.removeprefix("input_").removesuffix("_url") in _MEDIA or "base64" in block
        if media and "text" not in block:
            return MEDIA_TOKENS
        if isinstance(block.get("content"), list):
            return self.content(block["content"])
        thought = block.get("thinking") or block.get("reasoning") or block.get("summary")
        return self.text(block_text(block) or str(thought or block.get("input") or ""))

    def _tool(self, tool: Any) -> int:
        if isinstance(tool, dict):
            return self.text(to_json(tool))
        # A schema takes a millisecond to make. The cache holds the tool, so its id is not reused.
        if (known := self._tools.get(id(tool))) is None:
            schema = str(tool)
            with suppress(Exception):
                schema = to_json(convert_to_openai_tool(tool))
            self._tools.put(id(tool), known := (tool, self.text(schema)), 1)
        return int(known[1])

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
