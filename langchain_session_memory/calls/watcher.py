"""Seeing the model calls that other code makes, such as a summariser or a later middleware."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.tracers.context import register_configure_hook


def answers_in(response: LLMResult) -> list[BaseMessage]:
    firsts = (choices[0] for choices in response.generations if choices)
    return [first.message for first in firsts if isinstance(first, ChatGeneration)]


class Watcher(BaseCallbackHandler):
    run_inline = True

    def __init__(self) -> None:
        self.requests: list[list[BaseMessage]] = []
        self.answers: list[BaseMessage] = []
        self.errors: list[BaseException] = []

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], **_: Any
    ) -> None:
        self.requests += messages

    def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        self.answers += answers_in(response)

    def on_llm_error(self, error: BaseException, **_: Any) -> None:
        self.errors.append(error)


_current: ContextVar[Watcher | None] = ContextVar("session_memory_watcher", default=None)
register_configure_hook(_current, inheritable=False)


@contextmanager
def watching() -> Iterator[Watcher]:
    token = _current.set(watcher := Watcher())
    try:
        yield watcher
    finally:
        _current.reset(token)
