"""Hearing what chat models are asked, what they answer or raise, and how long they take."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, UsageMetadata
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from ..langgraph_compat import agent_name, graph_ns, task_ns
from ..runs.model_call import LiveCall, is_failure
from ..times import now

_LAST_FEW = 8
"""A program may add so many messages to a request of ours, and the record is still that one."""
_listener: "ContextVar[Listener | None]" = ContextVar("session_memory_listener", default=None)
register_configure_hook(_listener, inheritable=False)


@dataclass(eq=False)
class Heard:
    """One call of a model. All who listen to it share this object, so it is counted once."""

    agent: str = ""
    task: str = ""
    """The namespace of the graph's task that made it."""
    asked: str | None = None
    created_at: int = field(default_factory=now)
    tag: int = field(default_factory=lambda: 1 + secrets.randbits(30))
    """Tells it from other calls of the same microsecond."""
    began: float = field(default_factory=time.monotonic)
    seconds: float | None = None
    answer: BaseMessage | None = None
    error: str | None = None
    """The class of the exception with which it failed. A stop is no failure."""
    ending: set[object] = field(default_factory=set)
    """The `mark` of each of the last messages of its request."""
    opening: object = None
    """The `mark` of its request's first message, which is usually the system's."""
    inner: list["Heard"] = field(default_factory=list)
    """The calls that began in its context before it had sent anything, so probably inside it."""
    live: LiveCall | None = None
    """In a leased run, what it has sent so far."""
    estimate: UsageMetadata | None = None
    """Our count of a stream that was cut short before its model provider had reported."""
    is_recorded: bool = False
    """Whether somebody has taken it on to make its record."""
    counted_in: set[str] = field(default_factory=set)
    """The sessions whose accounts have its tokens."""

    @property
    def ns(self) -> str:
        return graph_ns(self.task)

    @property
    def has_sent_nothing(self) -> bool:
        return self.seconds is None and not (self.live and (self.live.parts or self.live.received))

    @property
    def is_cut_before_its_report(self) -> bool:
        """Whether a stop or a cancel ended a stream that had sent something, but no usage."""
        is_cut = self.live and self.live.received and (self.live.halt or not self.answer)
        return bool(is_cut) and not (self.usage or self.error)

    @property
    def is_relay(self) -> bool:
        """Whether it passed on another model's answer, as a router does. That call has the cost."""
        return any(self.estimate or _total(inner) == _total(self) for inner in self.inner)

    @property
    def usage(self) -> Any:
        """What the model provider reported, also of a call that was stopped or has failed."""
        reported = getattr(self.answer, "usage_metadata", None) or (self.live and self.live.usage)
        return reported or self.estimate

    @property
    def model(self) -> str | None:
        named = self.answer.response_metadata.get("model_name") if self.answer else None
        return named or (self.live.model_name if self.live else None)

    def end(self, error: BaseException | None = None) -> None:
        if self.seconds is None:
            self.seconds = time.monotonic() - self.began
            self.error = type(error).__name__ if error and is_failure(error) else None


def _total(heard: Heard) -> object:
    return heard.usage and heard.usage.get("total_tokens")


def mark(message: BaseMessage) -> object:
    """What a message is known by. A chain's question has no id until it is stored."""
    return message.id or hash(message.text)


_by_run: WeakValueDictionary[UUID, Heard] = WeakValueDictionary()
_under_way: ContextVar[tuple[UUID, ...]] = ContextVar("session_memory_calls", default=())
"""The calls that have begun in this context, and may not have ended."""


def _begun(run_id: UUID, request: list[BaseMessage], given: dict[str, Any]) -> Heard:
    about = given.get("metadata") or {}
    heard = Heard(
        agent_name(about, var_child_runnable_config.get() or {}),
        task_ns(about),
        about.get("ls_model_name"),
        ending=set(map(mark, request[-_LAST_FEW:])),
        opening=mark(request[0]) if request else None,
    )
    begun = {name: _by_run.get(name) for name in _under_way.get()}
    around = {name: outer for name, outer in begun.items() if outer and outer.has_sent_nothing}
    for outer in around.values():
        outer.inner.append(heard)
    if given.get("batch_size", 1) == 1:  # The calls of a batch begin together, side by side.
        _under_way.set((*around, run_id))
    return heard


class Hearing(BaseCallbackHandler):
    run_inline = True
    ignore_chain = True

    def __init__(self) -> None:
        self.calls: dict[UUID, Heard] = {}

    def begin(self, run_id: UUID, request: list[BaseMessage], given: dict[str, Any]) -> Heard:
        heard = _by_run.get(run_id) or _by_run.setdefault(run_id, _begun(run_id, request, given))
        return self.calls.setdefault(run_id, heard)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if heard := self.calls.get(run_id):
            first = next((choices[0] for choices in response.generations if choices), None)
            if isinstance(first, ChatGeneration):
                heard.answer = first.message
            heard.end()

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if heard := self.calls.get(run_id):
            heard.end(error)


def is_followed(run_id: UUID) -> bool:
    """Whether a handler has already heard this call begin."""
    return run_id in _by_run


class Listener(Hearing):
    """Hears the calls that one request of ours leads to. Whoever listens records them."""

    def __init__(self) -> None:
        super().__init__()
        self.requests: list[list[BaseMessage]] = []
        self.errors: list[BaseException] = []
        self._whole = Heard(is_recorded=True)

    @property
    def answers(self) -> list[BaseMessage]:
        return [heard.answer for heard in list(self.calls.values()) if heard.answer]

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **given: Any
    ) -> None:
        self.requests += messages
        self.begin(run_id, messages[0], given).is_recorded = True

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        super().on_llm_error(error, run_id=run_id)
        self.errors.append(error)

    def ended(self, error: BaseException | None = None) -> list[Heard]:
        """The calls, once the request is over. If no chat model was heard, one for the whole."""
        calls = list(self.calls.values()) or [self._whole]
        for heard in calls:
            heard.end(error)
        return calls


@contextmanager
def listening() -> Iterator[Listener]:
    """Hear the models that are called inside, also by code that passes no config on."""
    token = _listener.set(listener := Listener())
    try:
        yield listener
    finally:
        _listener.reset(token)
