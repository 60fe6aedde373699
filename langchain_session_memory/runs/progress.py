"""The callback handler that follows a leased run, and halts it.

After a stop the graph goes on only to let its guards see an answer. No tool or other answer starts.
Refusing a run's saves is not enough: LangGraph saves in the background, and would start the next
tool meanwhile.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.callbacks import GraphCallbackHandler
from langgraph.constants import TAG_HIDDEN, TAG_NOSTREAM
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command, Overwrite

from ..langgraph_compat import (
    AFTER_MODEL,
    AGENT_NAME,
    AGENT_NODE,
    HOOKS,
    GraphRun,
    is_graph_run,
    is_node_run,
    is_unwinding,
    starting_graph,
    step_of_state,
    stream_frame,
)
from ..messages import as_message, id_of, with_id
from .context import field_of
from .model_call import GUARD_SECONDS, CallFollower, HaltedError, LiveCall, is_failure, is_halt
from .unfinished import Unfinished

_BEFORE_AN_ANSWER = ("session_prompt", "RunnableWithMessageHistory")
"""The names of the runnables that give a model the conversation."""
_LAST_FEW = 8
"""How many messages at the end of a request are searched."""
_QUOTE_LENGTH = 30


@dataclass(eq=False)
class _Task:
    """One run of a node, or of the root graph."""

    parent: "_Task | None" = None
    name: str = ""
    state: Sequence[Any] = ()
    """The messages that it was given."""
    said: list[BaseMessage] | None = None
    """What the task's own graph added to the conversation. None if it has other messages."""
    results: list[BaseMessage] | None = None
    """What its tools returned. None for an agent's task of one call, whose guards come after."""
    tools: set[UUID] = field(default_factory=set)
    """The tools that are running. What runs inside one is not said to the user."""
    call: LiveCall | None = None
    """Its latest model call that may be an answer."""
    calls: list[LiveCall] = field(default_factory=list)
    """Its calls that may be an answer or a guard's, with those of the nodes that it ran."""
    expects_answer: bool = False
    """Whether our middleware or prompt has just made a request."""

    @property
    def in_tool(self) -> bool:
        return bool(self.tools or (self.parent and self.parent.in_tool))

    @property
    def in_hook(self) -> bool:
        """Whether it is, or runs inside, the node of an agent's middleware."""
        return self.name.endswith(HOOKS) or bool(self.parent and self.parent.in_hook)


class _Unchecked(NamedTuple):
    """The latest answer, while nodes that guard it may be still to come."""

    message: AIMessage
    task: _Task
    is_shown: bool
    """Whether its tokens were streamed to the caller."""


class RunProgress(GraphCallbackHandler, CallFollower):
    raise_error = True
    run_inline = True
    ignore_chat_model = True
    """`LeaseCheck` reports a call's start, as LangChain calls two handlers in any order."""

    def __init__(
        self, messages_key: str, check: Callable[[float], None], save: Callable[[], None]
    ) -> None:
        """`check` raises `HaltedError` once the run must end. `save` stores `unfinished()`."""
        self._key, self._check_run, self._save = messages_key, check, save
        self.halt: BaseException | None = None
        """The error with which a halt last left the graph."""
        self.idle = threading.Event()
        """Set while no graph is running with this handler."""
        self.idle.set()
        self.has_paused = False
        self.has_failed: bool | None = None
        """Whether the last graph or chain raised. None until one has run."""
        self._calls: dict[UUID, LiveCall] = {}
        self._reset()

    def _reset(self) -> None:
        self._root = _Task(said=[])
        self._within: dict[UUID | None, _Task] = {}
        """The task that each open chain and tool belongs to."""
        self._tasks: dict[UUID, _Task] = {}
        self._outermost: UUID | None = None
        self._stream: FrameType | None = None
        self._unchecked: _Unchecked | None = None
        self._broken: list[AIMessage] = []
        """The answers whose provider failed after the caller had been streamed some text."""
        self._step = 0
        self._state: list[Any] | None = None
        self._graph = GraphRun()
        self._is_graph = self._started = self._ended = False

    def check(self, patience: float = 0) -> None:
        self._check_run(patience)
        # A `break` out of a sync stream cannot reach the end of the block until the nodes end.
        if (stream := self._stream) and is_unwinding(stream):
            raise HaltedError("The graph's stream was closed.")

    def _note_idle(self) -> None:
        self._stream = None
        self.idle.set()

    def unfinished(self) -> Unfinished | None:
        """What the graph left unsaved. None if it never began, or ended or paused by itself."""
        is_open = self._is_graph and not self.idle.is_set()
        if self._ended or not (self._started or is_open):
            return None
        tasks = [self._root, *self._tasks.values()]
        withheld = self._withheld()
        said = [message for task in tasks for message in task.said or ()]
        while said and isinstance(said[-1], AIMessage) and withheld(said[-1].id):
            said.pop()
        results = [message for task in tasks for message in task.results or ()]
        drafts = [call.so_far() for call in self._last_calls() if _is_kept(call)]
        return Unfinished(
            self._step, self._state, said + results, drafts, withheld, self._graph.reducers
        )

    def unfinished_calls(self) -> list[AIMessage]:
        """What the model calls of the unfinished nodes gave. One that is not kept has no id."""
        return [
            call.so_far() if _is_kept(call) else call.so_far().model_copy(update={"id": None})
            for call in self._last_calls()
        ]

    def take_broken_answers(self) -> list[AIMessage]:
        broken, self._broken = self._broken, []
        return broken

    def _last_calls(self) -> list[LiveCall]:
        return [task.call for task in list(self._tasks.values()) if task.call]

    def _withheld(self) -> Callable[[str | None], bool]:
        """A test, by id, for an answer that neither all of its guards nor the caller has seen."""
        if not (answer := self._unchecked) or not answer.message.text:
            return lambda _: False
        is_update = self._graph.streams_updates and answer.task.parent is self._root
        is_shown = answer.is_shown or is_update
        earlier = set(map(id_of, answer.task.state))
        return lambda message_id: not is_shown and message_id not in earlier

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
            self._graph = starting_graph()
            self.idle.clear()
        task = self._within[run_id] = self._within.get(parent_run_id, self._root)
        # Only a node's start is a step. Raising in its edges would discard what it has done.
        is_node = is_node_run(tags := given.get("tags") or ())
        self._started |= is_node
        task.expects_answer |= given.get("name") in _BEFORE_AN_ANSWER
        if is_node and TAG_HIDDEN not in tags:
            state, step = field_of(inputs, self._key), step_of_state(given["metadata"])
            node = _Task(task, given["metadata"]["langgraph_node"], self._state or ())
            node.results = None if step is None else []
            self._within[run_id] = self._tasks[run_id] = node
            if isinstance(state, list):
                node.state = tuple(state)
                if step is not None and not task.in_tool:
                    self._note_state(task, step, state)
            self._admit(node)

    def _admit(self, node: _Task) -> None:
        """After a stop, a node may start only if it could be a guard of an answer's text."""
        answer = self._unchecked.message if self._unchecked else AIMessage("")
        may_run_calls = answer.tool_calls and not node.name.endswith(AFTER_MODEL)
        self.check(GUARD_SECONDS if answer.text and not may_run_calls else 0)
        if may_run_calls:
            self._unchecked = None  # The message stays, as the record of calls that may have run.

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
        if task := self._tasks.get(run_id):
            self._end_node(run_id, task, outputs)
        if run_id == self._outermost:
            self.has_failed = False
            self._ended, self._broken = True, []  # A node that failed was tried again.
            self._note_idle()

    def _end_node(self, run_id: UUID, task: _Task, outputs: Any) -> None:
        graph, given = task.parent or self._root, list(_messages_in(outputs, self._key))
        earlier = set(map(id_of, task.state if task.calls else ())) - {None}
        new = [m for m in given if isinstance(m, AIMessage) and m.id not in earlier]
        for call in task.calls:
            if call.halt and not any(_comes_of(message, call) for message in new):
                # The call was no answer. Half a summary or a verdict must not reach the state.
                del self._tasks[run_id]
                raise call.halt
        if new and (answers := [call for call in task.calls if call.may_answer]):
            self._unchecked = _Unchecked(new[-1], task, answers[-1].is_shown)
        if graph is not self._root:
            graph.calls += task.calls
        if graph.said is not None:
            graph.said += [message for message in given if message.id]
        self._tasks.pop(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        task = self._within.pop(run_id, self._root)
        if isinstance(error, ParentCommand) and run_id in self._tasks:
            self._end_node(run_id, task, error.args[0])
        if task.call and task.call.halt and is_failure(error):
            # The node could not parse the text that a stop had cut, or its guard refused that.
            self.halt, task.call.is_answer = error, False
        if is_halt(error) or error is self.halt:
            self.halt = error
            self._ended &= run_id != self._outermost
        elif isinstance(error, Exception):
            # A failure leaves the graph as it would with no lease, so that it can be resumed.
            call = task.call if self._tasks.pop(run_id, None) else None
            if call and call.has_failed and _is_kept(call):
                self._broken.append(call.so_far())
            self._ended |= run_id == self._outermost or isinstance(error, GraphInterrupt)
        if run_id == self._outermost:
            if self._started or not self._is_graph:  # Else the graph has refused its input.
                self.has_failed = is_failure(error) and error is not self.halt
            # A graph streams its input before any node starts, and may be closed right then.
            self._started |= self._is_graph and isinstance(error, GeneratorExit)
            self._note_idle()

    def on_interrupt(self, event: Any) -> None:
        self._ended = self.has_paused = True

    def on_tool_start(
        self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **__: Any
    ) -> None:
        self.check()
        task = self._within[run_id] = self._within.get(parent_run_id, self._root)
        task.tools.add(run_id)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        task = self._within.pop(run_id, self._root)
        task.tools.discard(run_id)
        if task.results is not None and task.parent and not task.parent.in_tool:
            given = _messages_in(output, self._key)
            task.results += [with_id(m) for m in given if m.id or m.type == "tool"]

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._within.pop(run_id, self._root).tools.discard(run_id)

    def call(self, run_id: UUID) -> LiveCall:
        return self._calls.get(run_id) or self._calls.setdefault(run_id, LiveCall(self.check))

    def expect_answer(self, run_id: UUID | None) -> None:
        self._within.get(run_id, self._root).expects_answer = True

    def start_call(
        self, run_id: UUID, parent: UUID | None, request: list[BaseMessage], given: dict[str, Any]
    ) -> None:
        task, call = self._within.get(parent, self._root), self.call(run_id)
        if not task.in_tool:
            call.name = (given.get("metadata") or {}).get(AGENT_NAME)
            self._classify(call, task, request, given)
        call.check()

    def _classify(
        self, call: LiveCall, task: _Task, request: list[BaseMessage], given: dict[str, Any]
    ) -> None:
        """Tell an answer from a guard's call, and from others, by what the model is given."""
        is_structured = "ls_structured_output_format" in (given.get("options") or ())
        is_aside = is_structured or task.in_hook
        replies = not is_aside and _replies(task, request)
        if replies and (task.expects_answer or task.name == AGENT_NODE):
            task.call, task.expects_answer = call, False
            call.check()  # If this answer never begins, the one before it stays unchecked.
            self._unchecked = None
        elif TAG_NOSTREAM in (given.get("tags") or ()):
            # A node may hide its answer, to redact it first. A hidden call after one is a judge's.
            is_aside = is_aside or not replies or bool(self._unchecked)
            replies = not is_aside
        if (before := task.call) and before.text:
            follows_answer = before.is_answer or _quotes(request, before.text)
        else:
            follows_answer = bool(self._unchecked) and (
                is_aside or _quotes(request, _last_text(task.state))
            )
        # A chain over the conversation hands its model's text to its caller.
        call.is_shown = task is self._root and task.expects_answer
        call.is_guard = follows_answer and not replies
        call.may_answer = not (call.is_guard or is_aside)
        # In a node that follows an answer, a judge of the conversation looks like a reply too.
        call.is_answer = replies and not self._unchecked
        if call.may_answer:
            task.call = call
        if call.may_answer or call.is_guard:
            task.calls.append(call)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> None:
        message = getattr(chunk, "message", None)
        self.call(run_id).hear_chunk(
            message if isinstance(message, AIMessage) else AIMessage(token)
        )

    def on_stream_event(self, event: Any, *, run_id: UUID, **_: Any) -> None:
        self.call(run_id).hear_event(event)

    def on_llm_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        if not self.call(run_id).halt:
            del self._calls[run_id]

    def on_llm_error(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self.call(run_id).has_failed = True
        self.on_llm_end(run_id=run_id)


def expect_answer(config: RunnableConfig) -> None:
    """Tell a leased run that this node's next call with the conversation is the answer."""
    callbacks: Any = config.get("callbacks")
    for handler in getattr(callbacks, "handlers", ()):
        if isinstance(handler, RunProgress):
            handler.expect_answer(callbacks.parent_run_id)


def _replies(task: _Task, request: list[BaseMessage]) -> bool:
    """Whether the request ends with a message of the conversation, or is ours and holds one."""
    if task.parent is None or task.parent.said is None:
        return False
    spoken = [message for message in request if message.type != "system"]
    return any(
        id_of(held) == message.id if message.id else held == message
        for message in reversed(spoken[-_LAST_FEW if task.expects_answer else -1 :])
        for held in reversed(task.state)
    )


def _quotes(request: list[BaseMessage], text: str) -> bool:
    """Whether the request holds the start of the text. A prompt may escape or cut the rest."""
    start = text.strip().partition("\n")[0][:_QUOTE_LENGTH]
    return bool(start) and any(start in message.text for message in request[-_LAST_FEW:])


def _last_text(state: Sequence[Any]) -> str:
    return last.text if state and (last := as_message(state[-1])) else ""


def _comes_of(message: AIMessage, call: LiveCall) -> bool:
    """Whether a node's message is that call's answer. A guard may have rewritten a known one."""
    is_same = message.id == call.id or message.text.strip() == call.text.strip()
    return call.may_answer and (call.is_answer or is_same)


def _is_kept(call: LiveCall) -> bool:
    """Whether the text is kept though no guard will see it, because the caller already has."""
    return call.is_answer and call.is_shown and bool(call.text)


class LeaseCheck(BaseCallbackHandler):
    """Asks the database before a tool or a model call starts, since a poll may come too late.

    It is apart from `RunProgress` so that LangChain runs it off the event loop.
    """

    raise_error = True
    ignore_chain = True

    def __init__(self, refresh: Callable[[], None], progress: RunProgress) -> None:
        self._refresh, self._progress, self._first = refresh, progress, True

    def on_tool_start(self, *_: Any, **__: Any) -> None:
        self._first = False
        self._refresh()
        self._progress.check()

    on_llm_start = on_tool_start

    def on_chat_model_start(
        self,
        serialized: Any,
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        **given: Any,
    ) -> None:
        # Taking the lease has just asked, so a turn with one model call pays no round trip.
        first, self._first = self._first, False
        if not first:
            self._refresh()
        self._progress.start_call(run_id, parent_run_id, messages[0], given)


def _messages_in(update: Any, key: str, *, is_value: bool = False) -> Iterator[BaseMessage]:
    """The whole messages in what a node or a tool returned. `is_value` is for what `key` holds."""
    if isinstance(update, Command):
        yield from _messages_in(update.update, key)
    elif isinstance(update, Overwrite):
        yield from _messages_in(update.value, key, is_value=True)
    elif isinstance(update, list):
        for item in update:
            yield from _messages_in(item, key, is_value=is_value)
    elif is_value or isinstance(update, BaseMessage):
        if (message := as_message(update)) and not isinstance(message, RemoveMessage):
            yield message
    elif (value := field_of(update, key)) is not None:
        yield from _messages_in(value, key, is_value=True)
