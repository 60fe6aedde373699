"""The prompt and the compaction node, for hand-built graphs and chains."""

from collections.abc import Callable
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.types import Overwrite

from langchain_session_memory.blocks.frozen_prompt import Refresh
from langchain_session_memory.compaction.compactor import Compactor
from langchain_session_memory.concurrency import in_worker
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.identity import field_of
from langchain_session_memory.langgraph_compat import DEEP_SUMMARY, SEND, has_no_reducer
from langchain_session_memory.request import Request, check_refresh
from langchain_session_memory.run import RunContext
from langchain_session_memory.session.parts import Parts
from langchain_session_memory.tools.base import messages_in

T = TypeVar("T")


def prompt(parts: Parts, refresh: Refresh) -> Runnable[Any, list[BaseMessage]]:
    check_refresh(refresh)
    # The model's own tools are unknown here. Ours are counted, as they are likely among them.
    tools = parts.tools(parts.catalog.declared())

    def build(state: Any, config: RunnableConfig) -> list[BaseMessage]:
        run, messages = RunContext.of(config, parts.store), _messages(parts, state)
        system, view = Request(parts, run, messages, refresh, tools=tools).assembled()
        return [system, *view] if system else view

    return _runnable(build, "session_prompt")


def compaction_node(parts: Parts) -> Runnable[Any, dict[str, Any] | None]:
    if not (compactor := parts.state_compactor):
        raise InvalidInputError(
            "compaction_node() needs SessionMemory(compaction=Compaction(...))."
        )
    return _runnable(lambda state, config: fold(parts, compactor, state, config), "compaction")


def fold(
    parts: Parts, compactor: Compactor, state: Any, config: RunnableConfig
) -> dict[str, Any] | None:
    """Compact if due, and give the update that puts the summary into the graph's state."""
    store, run, messages = parts.store, RunContext.of(config, parts.store), _messages(parts, state)
    placed = run.read(store, messages)
    if compactor.if_due(run, messages, compactor.measured_view(placed)):
        placed = run.read(store, messages)
    # A subgraph hands its list back to its parent, which would take the summary for a new message.
    if not placed.folds or run.address.ns or field_of(state, DEEP_SUMMARY):
        return None
    if run.foreign:
        run.record(store, messages)
    key, folded = store.messages_key, list(placed.messages)
    if has_no_reducer(config, key):
        # A channel with no reducer would store the Overwrite object itself, and returning a plain
        # list would stream every message again. So write to the channel directly.
        config["configurable"][SEND]([(key, folded)])
        return None
    # An Overwrite is not streamed, and it suits any reducer.
    return {key: Overwrite(folded)}


def _messages(parts: Parts, state: Any) -> list[BaseMessage]:
    if isinstance(state, PromptValue):
        return state.to_messages()
    key = parts.store.messages_key
    messages = messages_in([state] if isinstance(state, str | BaseMessage) else state, key)
    if messages is None:
        raise InvalidInputError(
            f"Expected a list of messages, or a state with {key!r}, not {state!r:.80}. "
            "For another key, pass SessionMemory(messages_key=...)."
        )
    return messages


def _runnable(function: Callable[[Any, RunnableConfig], T], name: str) -> Runnable[Any, T]:
    async def twin(state: Any, config: RunnableConfig) -> T:
        return await in_worker(lambda: function(state, config))

    return RunnableLambda(function, twin, name=name)
