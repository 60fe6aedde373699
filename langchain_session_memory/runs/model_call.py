"""A model call in a leased run, and how a stop makes it end early.

A stopped call returns its text so far, so that the graph's guards see that as they see any answer.
A callback cannot do this: it can only raise, and it hears nothing from a provider that is silent.
Nor can a middleware, which a hand-built graph lacks and an inner guard comes after. So the first
leased run wraps four methods of `BaseChatModel`, which do nothing new outside such a run.
"""

import asyncio
import functools
import logging
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar
from uuid import UUID, uuid4

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.errors import GraphBubbleUp

from ..concurrency import in_background, new_lock
from ..errors import SessionBusyError
from ..langgraph_compat import AGENERATE, GENERATE, streams_to_caller

T = TypeVar("T")

GUARD_SECONDS = 10.0
"""How long after a stop the graph's guards may work on the answer."""
_SILENT_SECONDS = 0.5
"""How long after a stop a provider may take to send its next token, or its whole answer."""
_POLL_SECONDS = 0.1

_installing = new_lock()


class HaltedError(GraphBubbleUp, SessionBusyError):
    """Ends a leased run. Retry and fallback middleware let a `GraphBubbleUp` through."""


class StoppedError(HaltedError):
    """The halt that `Session.stop` asks for. The run still has its lease."""


def is_halt(error: BaseException | None) -> bool:
    """Whether the error is a halt, or one that a node raised after catching a halt."""
    return isinstance(error, HaltedError) or (
        isinstance(error, Exception) and is_halt(error.__context__)
    )


def is_failure(error: BaseException) -> bool:
    return isinstance(error, Exception) and not (isinstance(error, GraphBubbleUp) or is_halt(error))


@dataclass(eq=False)
class LiveCall:
    check_run: Callable[[float], None]
    """Raises `HaltedError` if the run was halted, or was stopped at least so many seconds ago."""
    is_answer: bool = False
    """Whether the call is known to answer the conversation."""
    may_answer: bool = False
    """Whether it might. What its node does with the text then tells."""
    is_guard: bool = False
    """Whether it checks an answer. A stop lets it finish."""
    is_shown: bool = False
    """Whether its text is streamed to the graph's caller."""
    halt: HaltedError | None = None
    """The error that cut it short."""
    has_failed: bool = False
    id: str | None = None
    name: str | None = None
    model_name: str | None = None
    usage: UsageMetadata | None = None
    parts: list[str] = field(default_factory=list)
    received: int = 0
    """How many bytes of text, thinking and arguments it has sent."""
    is_plain: bool = True
    """Whether it has sent nothing but text."""
    sends_events: bool = False

    @property
    def text(self) -> str:
        text = "".join(self.parts)
        return text if text.strip() else ""

    def check(self, patience: float = 0) -> None:
        """Raise if the run was halted, and from then on always: the call may still be running."""
        if self.halt:
            raise self.halt
        try:
            self.check_run(GUARD_SECONDS if self.is_guard else patience)
        except HaltedError as halt:
            self.halt = halt
            raise

    def hear_chunk(self, chunk: AIMessage) -> None:
        if chunk.usage_metadata:
            self.usage = add_usage(self.usage, chunk.usage_metadata)
        self.model_name = chunk.response_metadata.get("model_name") or self.model_name
        self.check()
        if not self.sends_events:  # Some models send both chunks and events.
            self.id = self.id or chunk.id
            self.parts.append(chunk.text)
            for block in chunk.content_blocks:
                self.is_plain &= block["type"] == "text"
                self.received += _size(block)

    def hear_event(self, event: Mapping[str, Any]) -> None:
        if event["event"] == "message-start":
            self.id, self.parts, self.received, self.sends_events = event.get("id"), [], 0, True
        if event["event"] != "message-finish":
            self.check()
        if (delta := event.get("delta") or {}).get("type") == "text-delta":
            self.parts.append(delta["text"])
        self.received += _size(delta)

    def hear_whole(self, result: ChatResult) -> ChatResult:
        if result.generations and isinstance(whole := result.generations[0].message, AIMessage):
            self.id, self.parts, self.usage = whole.id, [whole.text], whole.usage_metadata
            self.model_name = whole.response_metadata.get("model_name")
            # After a stop, tool calls would end the run before its guards had seen the text.
            if whole.tool_calls and self.text:
                self.check()
        return result

    def so_far(self) -> AIMessage:
        """The answer's text so far. Half a tool call or unsigned thinking would do harm."""
        self.id = self.id or str(uuid4())
        about = {"stopped": True} | ({"model_name": self.model_name} if self.model_name else {})
        return AIMessage(
            self.text,
            id=self.id,
            name=self.name,
            usage_metadata=self.usage,
            response_metadata=about,
        )

    def ended_early(self, error: Exception) -> ChatResult:
        """The result of a call that raised, if a stop made it do so. Else this raises too."""
        # Code that asked for something else, such as a query to run, must not get half of it.
        is_for_the_caller = self.may_answer and (self.is_answer or self.is_shown)
        if not (isinstance(self.halt, StoppedError) and is_for_the_caller and self.text):
            raise self.halt or error
        return ChatResult(generations=[ChatGeneration(message=self.so_far())])

    def last_chunk(self, error: Exception) -> AIMessageChunk:
        """The same for a stream, whose reader already has the text, and perhaps half a call."""
        self.may_answer &= self.is_plain
        self.ended_early(error)
        about = {"stopped": True}
        return AIMessageChunk(
            content="", id=self.id, response_metadata=about, chunk_position="last"
        )

    def wait_for(self, future: "Future[T]") -> T:
        """Wait for a call on another thread, which a stop can leave behind even in mid-read."""
        while not wait([future], _POLL_SECONDS).done:
            self.check(_SILENT_SECONDS)
        return future.result()

    @asynccontextmanager
    async def until_halted(self) -> AsyncIterator[None]:
        """A halt cancels what the block awaits, which then raises `TimeoutError`."""

        async def watch() -> None:
            try:
                while True:
                    await asyncio.sleep(_POLL_SECONDS)
                    self.check(_SILENT_SECONDS)
            except HaltedError:
                timeout.reschedule(0)

        async with asyncio.timeout(None) as timeout:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()


def _size(block: Mapping[str, Any]) -> int:
    texts = (str(block.get(name) or "") for name in ("text", "reasoning", "args"))
    return sum(len(text.encode(errors="replace")) for text in texts)


class CallFollower(BaseCallbackHandler):
    """The handler by which a model call knows that it is in a leased run."""

    def call(self, run_id: UUID) -> LiveCall:
        raise NotImplementedError


def _call_among(handlers: list[Any], run_id: UUID) -> LiveCall | None:
    # A tool may start a run of another session, whose handler then comes last.
    return next((h.call(run_id) for h in reversed(handlers) if isinstance(h, CallFollower)), None)


def _generating(run_manager: Any) -> LiveCall | None:
    call = _call_among(run_manager.handlers, run_manager.run_id) if run_manager else None
    if call:
        call.is_shown |= streams_to_caller(run_manager.handlers, run_manager.run_id)
    return call


def _generate(
    original: Any, messages: Any, stop: Any = None, run_manager: Any = None, **more: Any
) -> Any:
    work = functools.partial(original, messages, stop=stop, run_manager=run_manager, **more)
    if not (call := _generating(run_manager)):
        return work()
    try:
        return call.hear_whole(call.wait_for(in_background(work)))
    except Exception as error:
        result = call.ended_early(error)
    if call.sends_events:
        run_manager.on_stream_event({"event": "message-finish"})
    return result


async def _agenerate(
    original: Any, messages: Any, stop: Any = None, run_manager: Any = None, **more: Any
) -> Any:
    work = functools.partial(original, messages, stop=stop, run_manager=run_manager, **more)
    if not (call := _generating(run_manager)):
        return await work()
    try:
        async with call.until_halted():
            return call.hear_whole(await work())
    except Exception as error:
        result = call.ended_early(error)
    if call.sends_events:
        await run_manager.on_stream_event({"event": "message-finish"})
    return result


def _stream(
    follow: Any, original: Any, input: Any, config: RunnableConfig | None = None, **more: Any
) -> Any:
    whole = ensure_config(config)
    handlers: Any = getattr(callbacks := whole.get("callbacks"), "handlers", callbacks) or []
    run_id = whole["run_id"] = whole.get("run_id") or uuid4()
    if not (call := _call_among(handlers, run_id)):
        return original(input, config, **more)
    return follow(call, original(input, whole, **more), lambda: streams_to_caller(handlers, run_id))


def _follow(
    call: LiveCall, chunks: Generator[AIMessageChunk, None, None], is_shown: Callable[[], bool]
) -> Iterator[AIMessageChunk]:
    wanted: SimpleQueue[Future[AIMessageChunk | None] | None] = SimpleQueue()

    def read() -> None:
        with closing(chunks):
            while future := wanted.get():
                try:
                    future.set_result(next(chunks, None))
                except BaseException as error:
                    future.set_exception(error)

    def next_chunk() -> AIMessageChunk | None:
        wanted.put(future := Future[AIMessageChunk | None]())
        return call.wait_for(future)

    in_background(read)
    try:
        while (chunk := next_chunk()) is not None:
            call.is_shown = call.is_shown or is_shown()
            yield chunk
    except Exception as error:
        yield call.last_chunk(error)
    finally:
        wanted.put(None)


async def _afollow(
    call: LiveCall, chunks: AsyncGenerator[AIMessageChunk, None], is_shown: Callable[[], bool]
) -> AsyncIterator[AIMessageChunk]:
    async def next_chunk() -> AIMessageChunk | None:
        async with call.until_halted():
            return await anext(chunks, None)

    async with aclosing(chunks):
        try:
            while (chunk := await next_chunk()) is not None:
                call.is_shown = call.is_shown or is_shown()
                yield chunk
        except Exception as error:
            yield call.last_chunk(error)


def _wrap(name: str, around: Callable[..., Any]) -> None:
    original = getattr(BaseChatModel, name)

    @functools.wraps(original)
    def method(model: BaseChatModel, /, *args: Any, **kwargs: Any) -> Any:
        return around(original.__get__(model), *args, **kwargs)

    setattr(BaseChatModel, name, method)


def _is_no_halt(record: logging.LogRecord) -> bool:
    return not isinstance(sys.exception(), HaltedError)


def install() -> None:
    with _installing:
        _install_once()


@functools.cache
def _install_once() -> None:
    _wrap(GENERATE, _generate)
    _wrap(AGENERATE, _agenerate)
    _wrap("stream", functools.partial(_stream, _follow))
    _wrap("astream", functools.partial(_stream, _afollow))
    # LangChain logs a warning for every error that a handler raises, and a halt is not a fault.
    logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_no_halt)
