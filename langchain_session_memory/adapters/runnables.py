"""The prompt and the compaction node, for hand-built graphs and chains."""

import logging
from asyncio import CancelledError
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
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

from langchain_session_memory.adapters.request import Request, Surroundings, check_refresh
from langchain_session_memory.blocks.frozen_prompt import Refresh
from langchain_session_memory.calls.pending import Watcher, pending_of
from langchain_session_memory.compaction.compactor import Compactor
from langchain_session_memory.concurrency import in_worker
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.langgraph_compat import (
    DEEP_SUMMARY,
    SEND,
    has_no_reducer,
    shares_its_step,
)
from langchain_session_memory.runs.context import RunContext, field_of
from langchain_session_memory.session.parts import Parts
from langchain_session_memory.tools.base import messages_in
from langchain_session_memory.view.model_rules.models import is_overflow, target_of, unwrapped_model
from langchain_session_memory.view.seals import correction, latest_count

logger = logging.getLogger(__name__)

T = TypeVar("T")


class _Prepared(list[BaseMessage]):
    """A request's messages, on their way from the prompt to the model."""

    def __init__(self, request: Request) -> None:
        system, view = request.assembled()
        super().__init__([system, *view] if system else view)
        self.request = request

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # A tracer that copies the messages must not copy the request.


class Prompt(RunnableLambda[Any, list[BaseMessage]]):
    """From a state to a request. Piped into a chat model, it knows that model and its tools."""

    def __init__(
        self, parts: Parts, refresh: Refresh, around: Surroundings, piped: bool = False
    ) -> None:
        def build(state: Any, config: RunnableConfig) -> list[BaseMessage]:
            run = RunContext.of(config, parts.trees)
            # A chain has a stamp only with our chat history, whose commit shows the answer.
            blind = not run.saves and (run.foreign or not run.caller.run_state)
            request = Request(
                parts, run, _messages(parts, state), refresh, around._replace(blind=blind)
            )
            if piped:
                return _Prepared(request)
            request.hand_out()
            if blind:
                request.flush()
            return list(_Prepared(request))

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
        first = self._with(Surroundings(target_of(model), tools=tools), piped=True)
        return RunnableSequence(first, _Asking(step), *rest, name=name)


class _Attempt:
    """One call of the model that a prompt is piped into."""

    def __init__(self, request: Request, model: Runnable[Any, Any]) -> None:
        self._request, self._seen, self._call = request, Watcher(), request.hand_out()
        self._call.is_open = True
        self.messages = list(_Prepared(request))
        self.model: Runnable[Any, Any] = RunnableBinding(
            bound=model, config={"callbacks": [self._seen]}
        )
        self.has_output = False

    def cancel(self) -> None:
        """A leased run ends the call itself, with the text that it keeps."""
        self._call.is_open = bool(self._request.run.caller.lease)

    def end(self, error: BaseException | None = None) -> bool:
        """Record the call. True if the model refused it as too long, and a smaller one is ready."""
        refused = error is not None and not self.has_output and is_overflow(error)
        self._request.hand_in(self._call, next(reversed(self._seen.answers), None), refused)
        return refused and self._request.shrink()


class _Asking(Runnable[_Prepared, Any]):
    """Calls the model until it takes the request. It has no run of its own in a trace."""

    def __init__(self, model: Runnable[Any, Any]) -> None:
        self.name, self._model = model.get_name(), model

    @property
    def OutputType(self) -> Any:
        return self._model.OutputType

    def invoke(self, input: _Prepared, config: RunnableConfig | None = None, **_: Any) -> Any:
        (output,) = self._outputs(input, lambda a: [a.model.invoke(a.messages, config)])
        return output

    def stream(
        self, input: _Prepared, config: RunnableConfig | None = None, **_: Any
    ) -> Iterator[Any]:
        return self._outputs(input, lambda a: a.model.stream(a.messages, config))

    async def ainvoke(
        self, input: _Prepared, config: RunnableConfig | None = None, **_: Any
    ) -> Any:
        async def ask(attempt: _Attempt) -> AsyncIterator[Any]:
            yield await attempt.model.ainvoke(attempt.messages, config)

        (output,) = [output async for output in self._aoutputs(input, ask)]
        return output

    def astream(
        self, input: _Prepared, config: RunnableConfig | None = None, **_: Any
    ) -> AsyncIterator[Any]:
        return self._aoutputs(input, lambda a: a.model.astream(a.messages, config))

    def _outputs(self, input: _Prepared, ask: Callable[[_Attempt], Iterable[Any]]) -> Iterator[Any]:
        while True:
            attempt = _Attempt(input.request, self._model)
            try:
                for output in ask(attempt):
                    attempt.has_output = True
                    yield output
            except BaseException as error:
                if not attempt.end(error):
                    raise
            else:
                attempt.end()
                return

    async def _aoutputs(
        self, input: _Prepared, ask: Callable[[_Attempt], AsyncIterator[Any]]
    ) -> AsyncIterator[Any]:
        while True:
            attempt = _Attempt(input.request, self._model)
            try:
                async for output in ask(attempt):
                    attempt.has_output = True
                    yield output
            except (CancelledError, GeneratorExit):
                attempt.cancel()
                raise
            except Exception as error:
                if not await in_worker(partial(attempt.end, error)):
                    raise
            else:
                await in_worker(attempt.end)
                return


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
    trees, run, messages = parts.trees, RunContext.of(config, parts.trees), _messages(parts, state)
    placed, pending = run.read(trees, messages), pending_of(run.caller)
    pending.link(run.address.ns, placed.items)
    view = compactor.measured_view(placed)
    # The middleware measures again at the model call, so a count that may be stale can only defer.
    unchecked = min(correction(view, latest_count(placed.items)), 0)
    if compactor.if_due(
        run, messages, view, parts.seals.correction(run, view) if as_is else unchecked
    ):
        placed = run.read(trees, messages)
    # A subgraph hands its list back to its parent, which would take the summary for a new message.
    if run.address.ns or field_of(state, DEEP_SUMMARY):
        return None
    if shares_its_step(config):  # A fold would drop the messages that the other nodes write.
        if placed.folds:
            logger.warning("The state is not folded. Give compaction_node() a step of its own.")
        return None
    key, folded = trees.messages_key, list(placed.messages)
    if as_is:
        if not placed.folds and len(folded) != len(messages):
            held = partial(run.locate, messages=messages, summarised=False)
            placed = trees.read(run.session_id, held, run.caller)
        sealed = parts.seals.as_is(run, placed, placed.messages)
        pending.hand_out(parts.seals.handout(run, placed, sealed))
        folded = sealed.messages
    if not placed.folds and all(map(is_, folded, placed.messages)):
        return None
    if run.foreign:
        run.record(trees, messages)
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
    key = parts.trees.messages_key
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
