"""The callback handler that follows a leased run, and halts it.

Refusing a run's saves is not enough: LangGraph saves in the background, and would start the next
tool meanwhile.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from uuid import UUID, uuid4

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage
from langgraph.callbacks import GraphCallbackHandler
from langgraph.constants import TAG_HIDDEN, TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Command

from langchain_session_memory.checkpoints.unfinished import Unfinished
from langchain_session_memory.errors import SessionBusyError
from langchain_session_memory.identity import field_of
from langchain_session_memory.langgraph_compat import (
    is_graph_run,
    is_node_run,
    is_unwinding,
    step_of_state,
    stream_frame,
)
from langchain_session_memory.messages import id_of


class HaltedError(GraphBubbleUp, SessionBusyError):
    """Ends a leased run. Retry and fallback middleware let a `GraphBubbleUp` through."""


def _is_halt(error: BaseException | None) -> bool:
    """Whether the error is a halt, or one that a node raised after catching a halt."""
    return isinstance(error, HaltedError) or (
        isinstance(error, Exception) and _is_halt(error.__context__)
    )


@dataclass(eq=False)
class _Task:
    """One run of a node, or of the root graph."""

    parent: "_Task | None" = None
    said: list[BaseMessage] | None = None
    """What the task's own graph added to the conversation. None if it has other messages."""
    results: list[BaseMessage] = field(default_factory=list)
    tools: set[UUID] = field(default_factory=set)
    """The tools that are running. What runs inside one is not said to the user."""
    call: UUID | None = None
    """The model call whose tokens are `text`."""
    message_id: str | None = None
    text: list[str] = field(default_factory=list)

    @property
    def in_tool(self) -> bool:
        return bool(self.tools or (self.parent and self.parent.in_tool))


class RunProgress(GraphCallbackHandler):
    raise_error = True
    run_inline = True

    def __init__(
        self, messages_key: str, check: Callable[[], None], save: Callable[[], None]
    ) -> None:
        """`check` raises `HaltedError` if the run must not go on. `save` stores `unfinished()`."""
        self._key, self._check_run, self._save = messages_key, check, save
        self.halt: BaseException | None = None
        """The error with which a halt last left the graph."""
        self.idle = threading.Event()
        """Set while no graph is running with this handler."""
        self.idle.set()
        self._reset()

    def _reset(self) -> None:
        self._root = _Task(said=[])
        self._within: dict[UUID | None, _Task] = {}
        """The task that each open chain, tool and model call belongs to."""
        self._tasks: dict[UUID, _Task] = {}
        self._outermost: UUID | None = None
        self._stream: FrameType | None = None
        self._step = 0
        self._state: list[Any] | None = None
        self._is_graph = self._started = self._ended = False

    def _check(self) -> None:
        self._check_run()
        # A `break` out of a sync stream cannot reach the end of the block until the nodes end.
        if (stream := self._stream) and is_unwinding(stream):
            raise HaltedError("The graph's stream was closed.")

    def _note_idle(self) -> None:
        self._stream = None
        self.idle.set()

    def unfinished(self) -> Unfinished | None:
        """None if the graph never started, or ended, failed or paused by itself."""
        is_open = self._is_graph and not self.idle.is_set()
        if self._ended or not (self._started or is_open):
            return None
        tasks = [self._root, *self._tasks.values()]
        said = [message for task in tasks for message in task.said or ()]
        results = [message for task in tasks for message in task.results]
        drafts = [
            AIMessage(text, id=task.message_id or str(uuid4()), response_metadata={"stopped": True})
            for task in tasks
            if (text := "".join(task.text)).strip()
        ]
        return Unfinished(self._step, self._state, said + results, drafts)

    def on_chain_start(
        self,
        serialized: Any,
        inputs: Any,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        **given: Any,
    ) -> None:
        if self.idle.is_set():
            self._save()  # The block may start a graph again after it has left one.
            self._reset()
            self._outermost, self._stream = run_id, stream_frame()
            self._is_graph = is_graph_run(given.get("metadata") or {})
            self.idle.clear()
        task = self._within[run_id] = self._within.get(parent_run_id, self._root)
        # Only a node's start is a step. Raising in its edges would discard what it has done.
        is_node = is_node_run(tags := given.get("tags") or ())
        self._started |= is_node
        if is_node and TAG_HIDDEN not in tags:
            self._within[run_id] = self._tasks[run_id] = _Task(task)
            state, step = field_of(inputs, self._key), step_of_state(given["metadata"])
            if step is not None and isinstance(state, list) and not task.in_tool:
                self._note_state(task, step, state)
            self._check()

    def _note_state(self, graph: _Task, step: int, state: list[Any]) -> None:
        if graph is self._root:
            if step != self._step or self._state is None:
                self._step, self._state, graph.said = step, list(state), []
        elif self._state and (last := id_of(self._state[-1])) in (ids := list(map(id_of, state))):
            # A subgraph's human and system messages may be its own instructions.
            graph.said = [
                m for m in state[ids.index(last) + 1 :] if isinstance(m, AIMessage | ToolMessage)
            ]

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        self._within.pop(run_id, None)
        task = self._tasks.get(run_id)
        if task and task.parent and task.parent.said is not None:
            task.parent.said += _messages_in(outputs, self._key)
        self._tasks.pop(run_id, None)
        if run_id == self._outermost:
            self._ended = True
            self._note_idle()

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._within.pop(run_id, None)
        if _is_halt(error):
            self.halt = error
            self._ended &= run_id != self._outermost
        elif isinstance(error, Exception):
            # A failure leaves the graph as it would with no lease, so that it can be resumed.
            self._tasks.pop(run_id, None)
            self._ended |= run_id == self._outermost or isinstance(error, GraphInterrupt)
        if run_id == self._outermost:
            # A graph streams its input before any node starts, and may be closed right then.
            self._started |= self._is_graph and isinstance(error, GeneratorExit)
            self._note_idle()

    def on_interrupt(self, event: Any) -> None:
        self._ended = True

    def on_tool_start(
        self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **__: Any
    ) -> None:
        self._check()
        task = self._within[run_id] = self._within.get(parent_run_id, self._root)
        task.tools.add(run_id)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        task = self._within.pop(run_id, self._root)
        task.tools.discard(run_id)
        if task.parent and not task.parent.in_tool:
            task.results += _messages_in(output, self._key)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._within.pop(run_id, self._root).tools.discard(run_id)

    def on_chat_model_start(
        self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **given: Any
    ) -> None:
        self._check()
        task = self._within.get(parent_run_id, self._root)
        if not task.in_tool and TAG_NOSTREAM not in (given.get("tags") or ()):
            self._within[run_id] = task
            task.call, task.message_id, task.text = run_id, None, []

    on_llm_start = on_chat_model_start

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> None:
        message = getattr(chunk, "message", None)
        self._note_token(run_id, id_of(message), message.text if message else token)

    def on_stream_event(self, event: Any, *, run_id: UUID, **_: Any) -> None:
        delta = event.get("delta") or {}
        text = delta["text"] if delta.get("type") == "text-delta" else ""
        self._note_token(run_id, event.get("id"), text)

    def _note_token(self, run_id: UUID, message_id: str | None, text: Any) -> None:
        # Only text is kept. Half a tool call parses as another call, and thinking has no signature.
        self._check()
        if (task := self._within.get(run_id)) and task.call == run_id and isinstance(text, str):
            task.message_id = task.message_id or message_id
            task.text.append(text)


class LeaseCheck(BaseCallbackHandler):
    """Asks the database before a tool or a model call starts, since a poll may come too late.

    It is apart from `RunProgress` so that LangChain runs it off the event loop.
    """

    raise_error = True
    ignore_chain = True

    def __init__(self, refresh: Callable[[], None], check: Callable[[], None]) -> None:
        self._refresh, self._check, self._first = refresh, check, True

    def on_tool_start(self, *_: Any, **__: Any) -> None:
        self._first = False
        self._refresh()
        self._check()

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        # Taking the lease has just asked, so a turn with one model call pays no round trip.
        first, self._first = self._first, False
        if not first:
            self.on_tool_start()

    on_llm_start = on_chat_model_start


def _messages_in(update: Any, key: str) -> Iterator[BaseMessage]:
    """The whole messages in what a node or a tool returned."""
    if isinstance(update, Command):
        yield from _messages_in(update.update, key)
    elif isinstance(update, Mapping):
        yield from _messages_in(update.get(key), key)
    elif isinstance(update, list):
        for item in update:
            yield from _messages_in(item, key)
    elif isinstance(update, BaseMessage) and update.id and not isinstance(update, RemoveMessage):
        yield update


_HANDLERS = [(RunProgress.__name__,), (LeaseCheck.__name__,)]
# LangChain logs a warning for every error that a handler raises, and a stop is not a fault.
logging.getLogger("langchain_core.callbacks.manager").addFilter(
    lambda record: not (isinstance(record.args, tuple) and record.args[:1] in _HANDLERS)
)
