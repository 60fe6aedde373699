"""Telling the stream, the log and `on_error` about a compaction, and backing off after failures."""

import logging
from contextlib import suppress
from typing import Any

from cachetools import LRUCache
from langgraph.config import get_stream_writer

from langchain_session_memory.compaction.settings import Compaction
from langchain_session_memory.concurrency import new_lock, resolved

# The docs publish this name, so it does not follow the module's.
logger = logging.getLogger("langchain_session_memory.compaction.reporting")


def report(status: str, session_id: str, **facts: Any) -> None:
    level = logging.WARNING if status == "error" else logging.INFO
    logger.log(level, "Compaction %s in session %r: %s", status, session_id, facts)
    with suppress(RuntimeError, KeyError):  # Outside a graph there is no stream.
        event = {"type": "compaction", "status": status, "session_id": session_id, **facts}
        get_stream_writer()(event)


def report_failure(settings: Compaction, session_id: str, error: Exception, tokens: int) -> None:
    report("error", session_id, tokens_before=tokens, error=repr(error))
    if settings.on_error:
        try:
            resolved(settings.on_error(error))
        except Exception:
            logger.exception("on_error failed.")


class Backoff:
    """After a failure a session skips its next 2 compactions, then 4, and so on up to 32."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._sessions: LRUCache[str, tuple[int, int]] = LRUCache(4096)

    def skips(self, session_id: str) -> bool:
        with self._lock:
            pause, left = self._sessions.get(session_id, (0, 0))
            if left:
                self._sessions[session_id] = (pause, left - 1)
            return left > 0

    def failed(self, session_id: str) -> None:
        with self._lock:
            pause = min(2 * self._sessions.get(session_id, (1, 0))[0], 32)
            self._sessions[session_id] = (pause, pause)

    def succeeded(self, session_id: str) -> None:
        with self._lock:
            self._sessions.pop(session_id, None)
