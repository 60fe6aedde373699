"""The prompt and the compaction node, for hand-built graphs and chains."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from operator import is_
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import (
    Runnable,
    RunnableBinding,
    RunnableConfig,
    RunnableLambda,
    RunnableSequence,
    RunnableSerializable,
)
from langgraph.types import Overwrite

from langchain_session_memory.blocks.frozen_prompt import Refresh
from langchain_session_memory.calls.listener import Listener
from langchain_session_memory.calls.pending import pending_of
from langchain_session_memory.compaction.compactor import Compactor
from langchain_session_memory.concurrency import in_worker
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.identity import field_of
from langchain_session_memory.langgraph_compat import DEEP_SUMMARY, SEND, has_no_reducer
from langchain_session_memory.request import Request, Surroundings, check_refresh
from langchain_session_memory.run import RunContext
from langchain_session_memory.session.parts import Parts
from langchain_session_memory.tools.base import messages_in
from langchain_session_memory.view.model_rules.target import target_of, unwrapped_model
from langchain_session_memory.view.seals import correction, latest_count

T = TypeVar("T")


class Prompt(RunnableLambda[Any, list[BaseMessage]]):
    """From a state to a request. Piped into a chat model, it knows that model and its tools."""

    def __init__(
        self, parts: Parts, refresh: Refresh, around: Surroundings, listener: Listener | None = None
    ) -> None:
        def build(state: Any, run_manager: Any, config: RunnableConfig) -> list[BaseMessage]:
            run = RunContext.of(config, parts.store)
            # A chain has a stamp only with our chat history, whose commit shows the answer.
            blind = not run.saves and (run.foreign or not run.caller.stamp)
            request = Request(
                parts, run, _messages(parts, state), refresh, around._replace(blind=blind)
            )
            call = request.hand_out()

            def end(answer: BaseMessage | None) -> None:
                call.answer, call.is_open = answer and answer.model_copy(), False
                # A chat history saves nothing after a call that failed.
                if blind or (listener and answer is None and not run.saves):
                    request.flush()

            if listener:
                call.is_open = True
                listener.expect(run_manager.parent_run_id, end)
            else:
                end(None)
            system, view = request.assembled()
            return [system, *view] if system else view

        super().__init__(build, _twin(build), name="session_prompt")
        self._with = partial(Prompt, parts, refresh)

    def __or__(self, other: Any) -> RunnableSerializable[Any, Any]:
        return self.pipe(other)

    def pipe(self, *others: Any, name: str | None = None) -> RunnableSerializable[Any, Any]:
        model, tools = unwrapped_model(others[0] if others else None)
        is_model = isinstance(getattr(model, "runnable", model), BaseChatModel)
        sequence: RunnableSequence[Any, Any] = RunnableSequence(self, *others, name=name)
        if not is_model:
            return sequence
        _, step, *rest = sequence.steps
        # Under retries or fallbacks the model's run is not a child of the sequence's.
        bare = step.bound if isinstance(step, RunnableBinding) else step
        if listener := Listener() if isinstance(bare, BaseChatModel) else None:
            step = RunnableBinding(bound=step, config={"callbacks": [listener]})
        first = self._with(Surroundings(target_of(model), tools=tools), listener)
        return RunnableSequence(first, step, *rest, name=name)


def prompt(parts: Parts, refresh: Refresh) -> Runnable[Any, list[BaseMessage]]:
    # Until the model is known, our tools are counted, as they are likely among its own.
    around = Surroundings(target_of(None), likely_tools=parts.tools(parts.catalog.declared()))
    return Prompt(parts, check_refresh(refresh), around)


def compaction_node(parts: Parts) -> Runnable[Any, dict[str, Any] | None]:
    if not (compactor := parts.state_compactor):
        raise InvalidInputError(
            "compaction_node() needs SessionMemory(compaction=Compaction(...))."
        )

    def node(state: Any, config: RunnableConfig) -> dict[str, Any] | None:
        return fold(parts, compactor, state, config, as_is=True)

    return RunnableLambda(node, _twin(node), name="compaction")


def fold(
    parts: Parts, compactor: Compactor, state: Any, config: RunnableConfig, *, as_is: bool = False
) -> dict[str, Any] | None:
    """Compact if due, and give the update that puts the summary into the graph's state.

    `as_is` says that the state may reach a model with no view, so stale answers are unbound in it.
    """
    store, run, messages = parts.store, RunContext.of(config, parts.store), _messages(parts, state)
    placed, pending = run.read(store, messages), pending_of(run.caller)
    pending.link(run.address.ns, placed.items)
    view = compactor.measured_view(placed)
    # The middleware measures again at the model call, so a count that may be stale can only defer.
    unchecked = min(correction(view, latest_count(placed.items)), 0)
    if compactor.if_due(
        run, messages, view, parts.seals.correction(run, view) if as_is else unchecked
    ):
        placed = run.read(store, messages)
    # A subgraph hands its list back to its parent, which would take the summary for a new message.
    if run.address.ns or field_of(state, DEEP_SUMMARY):
        return None
    key, folded = store.messages_key, list(placed.messages)
    if as_is:
        if not placed.folds and len(folded) != len(messages):
            held = partial(run.locate, messages=messages, summarised=False)
            placed = store.read(run.session_id, held, run.caller)
        sealed = parts.seals.as_is(run, placed, placed.messages)
        pending.hand_out(parts.seals.handout(run, placed, sealed))
        folded = sealed.messages
    if not placed.folds and all(map(is_, folded, placed.messages)):
        return None
    if run.foreign:
        run.record(store, messages)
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


def _twin(function: Callable[..., T]) -> Callable[..., Awaitable[T]]:
    @wraps(function)  # LangChain reads from the signature which arguments to pass.
    async def twin(state: Any, **given: Any) -> T:
        return await in_worker(lambda: function(state, **given))

    return twin
