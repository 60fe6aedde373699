"""Hearing the answer of the model that a `prompt()` is piped into."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult

from langchain_session_memory.calls.watcher import answers_in
from langchain_session_memory.tree.cache import Cache

_MAX_WAITING = 2000


class Listener(BaseCallbackHandler):
    """The prompt and the model are steps of one sequence, whose run id pairs them."""

    def __init__(self) -> None:
        # A run that is cancelled may never report, so what waits is bounded.
        self._waiting = Cache(_MAX_WAITING)

    def expect(self, sequence: UUID | None, then: Callable[[BaseMessage | None], None]) -> None:
        """`then` gets the answer, or None if the call fails."""
        self._waiting.put(sequence, then, 1)

    def on_llm_end(
        self, response: LLMResult, *, parent_run_id: UUID | None = None, **_: Any
    ) -> None:
        if then := self._waiting.pop(parent_run_id):
            then(next(iter(answers_in(response)), None))

    def on_llm_error(
        self, error: BaseException, *, parent_run_id: UUID | None = None, **_: Any
    ) -> None:
        if then := self._waiting.pop(parent_run_id):
            then(None)
