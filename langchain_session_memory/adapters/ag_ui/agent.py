"""One run as AG-UI's events. `ag-ui-langgraph` makes them, and we choose what goes in and out."""

import logging
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from inspect import get_annotations
from typing import Any

from ag_ui.core import (
    BaseEvent,
    EventType,
    Message,
    MessagesSnapshotEvent,
    RunAgentInput,
    RunErrorEvent,
    StateSnapshotEvent,
)
from ag_ui_langgraph import LangGraphAgent, make_json_safe
from ag_ui_langgraph.utils import camel_to_snake
from langchain_core.messages import AIMessageChunk
from langchain_core.runnables import RunnableConfig
from langgraph.channels import LastValue
from langgraph.constants import TAG_NOSTREAM
from langgraph.types import Command, StateSnapshot

from ...owners import USER, owner_of
from ...runs.run import Run
from ...session.session import Session
from .. import client_tools
from .messages import snapshot_of
from .turn import Turn

logger = logging.getLogger(__name__)

_TOOL_CHANNELS = ("tools", "ag-ui", "copilotkit")
"""A graph that has one of these channels offers the client's tools to its model by itself."""
_CLOSING = [
    {"event": "on_chat_model_stream", "data": {"chunk": AIMessageChunk(content="")}},
    {"event": "on_chat_model_end", "data": {}},
]
"""A client refuses a run that ends inside a message, a thought or a call, as a stopped one may."""


class Channels:
    """The part of a graph's state that a client may read and write."""

    def __init__(self, graph: Any, messages_key: str, groups: tuple[str, ...]) -> None:
        builder, self.messages_key = graph.builder, messages_key
        self.inputs, self._outputs = (
            {key for key in builder.schemas[schema] if not key.startswith("_")} - {messages_key}
            for schema in (builder.input_schema, builder.output_schema)
        )
        self.plain = {k for k, held in graph.channels.items() if isinstance(held, LastValue)}
        """The channels with no reducer. A client sends whole values, which a reducer would add."""
        self._writable = (self.inputs & self.plain) - {USER, *groups, *_TOOL_CHANNELS}
        classes = getattr(graph.context_schema, "__mro__", ())
        self.context = {name for each in classes for name in get_annotations(each)}
        """The fields of the graph's runtime context."""

    def shown(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: make_json_safe(values[key]) for key in values if key in self._outputs}

    def written(self, body: RunAgentInput, values: Mapping[str, Any]) -> dict[str, Any]:
        """What the client has changed. It sends the rest back too."""
        forwarded = {camel_to_snake(k): v for k, v in (body.forwarded_props or {}).items()}
        given, shown = {**forwarded, **(body.state or {})}, self.shown(values)
        return {k: v for k, v in given.items() if k in self._writable and v != shown.get(k)}


class TurnAgent(LangGraphAgent):  # type: ignore[misc]
    """Runs one `Turn`. Its snapshots are the session's transcript."""

    def __init__(
        self,
        graph: Any,
        channels: Channels,
        session: Session,
        body: RunAgentInput,
        state: StateSnapshot,
        turn: Turn,
    ) -> None:
        owner = owner_of(session.user_id, session.groups)
        super().__init__(
            name=graph.name,
            graph=graph,
            config={"configurable": dict(owner)},
            emit_interrupt_outcome=True,
            emit_raw_events=False,  # They hold prompts, summaries and private channels.
        )
        self._channels, self._session, self._owner = channels, session, owner
        self._body, self._state, self._turn = body, state, turn
        written = channels.written(body, state.values)
        self._written = {} if turn.is_behind else written  # Its state is as old as its messages.
        self._held, self._config = AsyncExitStack(), RunnableConfig()
        self._error: Exception | None = None
        self._has_ended = False

    async def events(self, run: Run | None) -> AsyncGenerator[BaseEvent, None]:
        """An error before the first event means that the run did not begin."""
        bare = RunAgentInput(thread_id=self._session.id, run_id=self._body.run_id, messages=[])
        shown = dict.fromkeys(message.id for message in self._body.messages)
        async with self._held, aclosing(self.run(bare)) as events:
            if run:
                self._config = (await self._held.enter_async_context(run)).config
            async for event in events:
                if event.type == EventType.TEXT_MESSAGE_START:
                    shown.setdefault(event.message_id)
                elif event.type == EventType.TOOL_CALL_START:
                    shown.setdefault(event.parent_message_id)
                elif event.type == EventType.MESSAGES_SNAPSHOT:
                    if (count := _in_order(shown, event.messages)) is not None:
                        yield MessagesSnapshotEvent(messages=event.messages[:count])
                elif event.type == EventType.RUN_ERROR or (
                    event.type == EventType.RUN_FINISHED and self._error
                ):
                    # A provider's error may quote keys, addresses or the prompt.
                    cause = f" with {type(self._error).__name__}" if self._error else ""
                    event = RunErrorEvent(message=f"The run failed{cause}. See the server's log.")
                yield event

    async def prepare_stream(self, config: RunnableConfig, **_: Any) -> dict[str, Any]:
        state = {**self._state.values, **self._written}
        return {"stream": self._graph_events(), "state": state, "config": config}

    async def _graph_events(self) -> AsyncGenerator[Any, None]:
        """The lease ends with these, so that the last snapshot has all that the run has saved."""
        tools = set[str]()
        try:
            async with self._held:
                if self._config:
                    stream = self.graph.astream_events(**self._arguments())
                    async for event in await self._held.enter_async_context(aclosing(stream)):
                        if event["event"] == "on_tool_start":
                            tools.add(event["run_id"])
                        # What runs inside a tool, such as a subagent, is not said to the user.
                        is_said = tools.isdisjoint(event["parent_ids"])
                        is_said &= TAG_NOSTREAM not in event.get("tags", ())
                        if is_said or event["event"] == "on_custom_event":
                            yield event
        except Exception as error:
            logger.exception("The run of session %r failed.", self._session.id)
            self._error = error
        self._has_ended = True
        for event in _CLOSING:
            yield event

    def _arguments(self) -> dict[str, Any]:
        turn, channels, configurable = self._turn, self._channels, self._config["configurable"]
        merged = self.langgraph_default_merge_state({}, [], self._body)
        given = {**merged, **self._written, **self._owner}
        given = {key: value for key, value in given.items() if key in channels.inputs}
        if channels.inputs.isdisjoint(_TOOL_CHANNELS):
            offered = {
                tool.name: {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters or {"type": "object", "properties": {}},
                }
                for tool in self._body.tools or ()
            }
            paused = map(client_tools.waiting_call, self._state.interrupts if turn.goes_on else ())
            waiting = {name: turn.results.get(name) for name in paused if name}
            configurable = {
                **configurable,
                client_tools.KEY: client_tools.ClientTools(offered, waiting),
            }
        start: Any = Command(resume=dict(turn.answers)) if turn.answers else None
        if turn.messages is not None:
            start = {**given, channels.messages_key: turn.messages}
        return {
            "input": start,
            "config": {**self._config, "configurable": configurable},
            "context": {k: v for k, v in self._owner.items() if k in channels.context} or None,
            "version": "v2",
        }

    def get_state_snapshot(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """While the graph runs, `state` has what nodes returned, which no reducer has seen."""
        current = {key: value for key, value in state.items() if key in self._channels.plain}
        return self._channels.shown({**self._state.values, **current})

    async def get_state_and_messages_snapshots(
        self, config: RunnableConfig
    ) -> AsyncGenerator[BaseEvent, None]:
        """None while the graph runs, since the transcript may lag behind what was streamed."""
        if self._has_ended:
            state = await self.graph.aget_state(config)
            yield StateSnapshotEvent(snapshot=self._channels.shown(state.values))
            held = state.values.get(self._channels.messages_key, ())
            yield MessagesSnapshotEvent(messages=await snapshot_of(self._session, held))

    @staticmethod
    def _collect_interrupts(tasks: Any) -> list[Any]:
        return client_tools.questions(pause for task in tasks for pause in task.interrupts)


def _in_order(held: Iterable[str], snapshot: Sequence[Message]) -> int | None:
    """How much of a snapshot to send ahead of it, or None if the client will get the order right.

    A client leaves the messages that it holds where they are, and adds the others at the end. Only
    results does it put behind their calls.
    """
    places = {m.id: n for n, m in enumerate(snapshot) if m.role not in ("tool", "reasoning")}
    kept = (name for name in held if name in places)
    return next((places[due] for name, due in zip(kept, places, strict=False) if name != due), None)
