"""The prompt and the compaction node, for hand-built graphs and chains."""

import logging
from asyncio import CancelledError
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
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

from ..calls.listening import Listener
from ..calls.pending import RunCalls
from ..concurrency import in_worker
from ..errors import InvalidInputError
from ..langgraph_compat import DEEP_SUMMARY, SEND, replacement, shares_its_step
from ..runs.context import RunContext, field_of
from ..session.parts import Parts
from ..tools.base import messages_in
from ..view.model_rules.models import is_overflow, target_of, unwrapped_model
from ..view.seals import correction, latest_count
from ..view.view import Measurer
from .request import Given, Options, Request, prepare

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Prompt(RunnableLambda[Any, list[BaseMessage]]):
    """From a state to a request. Piped into a chat model, it knows that model and its tools."""

    def __init__(
        self, parts: Parts, options: Options, model: Any = None, tools: Sequence[Any] = ()
    ) -> None:
        target = target_of(model)
        # Until the model is known, our tools are counted, as they are likely among its own.
        likely = parts.tools(parts.catalog.declared()) if model is None else []

        def build(state: Any, config: RunnableConfig) -> list[BaseMessage]:
            run, messages = RunContext.of(config, parts.trees), _messages(parts, state)
            # A chain has a run state only with our chat history, whose commit shows the answer.
            blind = not run.saves and (run.foreign or not run.caller.run_state)
            given = Given(run, messages, options, target, None, tools, likely, blind)
            request = prepare(parts, given)
            if model is not None:
                return _Prepared(request)
            request.awaited_call()
            if blind:
                request.calls.flush()
            return list(_Prepared(request))

        super().__init__(build, _twin(build), name="session_prompt")
        self._with = partial(Prompt, parts, options)

    def __or__(self, other: Any) -> RunnableSerializable[Any, Any]:
        return self.pipe(other)

    def pipe(self, *others: Any, name: str | None = None) -> RunnableSerializable[Any, Any]:
        model, tools = unwrapped_model(others[0] if others else None)
        is_model = isinstance(getattr(model, "runnable", model), BaseChatModel)
        sequence: RunnableSequence[Any, Any] = RunnableSequence(self, *others, name=name)
        if not is_model:
            return sequence
        _, step, *rest = sequence.steps
        return RunnableSequence(self._with(model, tools), _Asking(step), *rest, name=name)


class _Prepared(list[BaseMessage]):
    """A request's messages, on their way from the prompt to the model."""

    def __init__(self, request: Request) -> None:
        system, view = request.assembled()
        super().__init__([system, *view] if system else view)
        self.request = request

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # A tracer that copies the messages must not copy the request.


class _Attempt:
    """One call of the model that a prompt is piped into.

    Its answer is awaited although it is heard, since later steps may change it before it is saved.
    """

    def __init__(self, request: Request, model: Runnable[Any, Any]) -> None:
        self._request, self._heard, self._call = request, Listener(), request.awaited_call()
        self._call.is_open = True
        self.messages = list(_Prepared(request))
        self.model: Runnable[Any, Any] = RunnableBinding(
            bound=model, config={"callbacks": [self._heard]}
        )
        self.has_output = False

    def cancel(self) -> None:
        """Note that the call was cut short. A leased run later adds the text that it keeps."""
        self._note(None)
        self._call.is_open = bool(self._request.given.run.caller.lease)

    def _note(self, error: BaseException | None) -> None:
        """The awaited record is that of the last try. A model with retries may have made more."""
        *earlier, last = self._heard.ended(error)
        for heard in earlier:
            self._request.calls.pending.add(replace(self._call.made_as(heard), is_open=False))
        self._call.heard, self._call.asked = last, last.asked or self._call.asked

    def end(self, error: BaseException | None = None) -> Request | None:
        """Record the call. If the model refused it as too long, return a smaller request."""
        request, answer = self._request, next(reversed(self._heard.answers), None)
        refused = error is not None and not self.has_output and is_overflow(error)
        self._note(error)
        self._call.answer, self._call.is_open = answer and answer.model_copy(), False
        if answer:
            request.accepted(answer)
        elif refused:
            request.calls.pending.refused(self._call)
        if self._must_flush():
            request.calls.flush()
        return request.smaller() if refused else None

    async def aend(self, error: BaseException | None = None) -> Request | None:
        needs_io = error is not None or self._must_flush()
        return await in_worker(partial(self.end, error)) if needs_io else self.end()

    def _must_flush(self) -> bool:
        given = self._request.given
        # A chat history saves nothing after a call that failed.
        return given.blind or not (self._heard.answers or given.run.saves)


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
        request: Request | None = input.request
        while request:
            attempt = _Attempt(request, self._model)
            try:
                for output in ask(attempt):
                    attempt.has_output = True
                    yield output
            except BaseException as error:
                if not (request := attempt.end(error)):
                    raise
            else:
                request = attempt.end()

    async def _aoutputs(
        self, input: _Prepared, ask: Callable[[_Attempt], AsyncIterator[Any]]
    ) -> AsyncIterator[Any]:
        request: Request | None = input.request
        while request:
            attempt = _Attempt(request, self._model)
            try:
                async for output in ask(attempt):
                    attempt.has_output = True
                    yield output
            except (CancelledError, GeneratorExit):
                attempt.cancel()
                raise
            except Exception as error:
                if not (request := await attempt.aend(error)):
                    raise
            else:
                request = await attempt.aend()


def compaction_node(parts: Parts) -> Runnable[Any, None]:
    if not parts.compactor:
        raise InvalidInputError(
            "compaction_node() needs SessionMemory(compaction=Compaction(...))."
        )

    def node(state: Any, config: RunnableConfig) -> None:
        fold(parts, state, config, as_is=True)

    return RunnableLambda(node, _twin(node), name="compaction")


def fold(parts: Parts, state: Any, config: RunnableConfig, *, as_is: bool) -> None:
    """Compact if due, and put the summary into the graph's state.

    `as_is` says that the state may reach a model with no view. It then counts untruncated, and
    stale answers are unbound in it.
    """
    trees, run, messages = parts.trees, RunContext.of(config, parts.trees), _messages(parts, state)
    placed, calls = run.read(trees, messages), RunCalls(trees, run)
    calls.pending.find_answers(run.address.ns, placed.items)
    if as_is:
        view = Measurer(parts.tokens).measure(placed)
        extra = correction(view, calls.as_is(placed, placed.messages).reported)
    else:
        view = parts.measurer.measure(placed)
        # The model call measures again, so here a count that may be stale can only put it off.
        extra = min(correction(view, latest_count(placed.items)), 0)
    if parts.compactor:
        placed = parts.compactor.if_due(run, messages, view, extra) or placed
    # A subgraph hands its list back to its parent, which would take the summary for a new message.
    if run.address.ns:
        return
    if shares_its_step(config):  # A fold would drop the messages that the other nodes write.
        if placed.folds:
            logger.warning("The state is not folded. Give compaction_node() a step of its own.")
        return
    key, folded = trees.messages_key, list(placed.messages)
    if as_is:
        if not placed.folds and len(folded) != len(messages):
            held = partial(run.locate, messages=messages, summarised=False)
            placed = trees.read(run.session_id, held, run.caller)
        sealed = calls.as_is(placed, placed.messages)
        calls.expect(placed, sealed)
        folded = sealed.messages
    if not placed.folds and all(map(is_, folded, placed.messages)):
        return
    if run.foreign:
        run.record(trees, messages)
    writes = [(key, replacement(config, key, folded))]
    if placed.folds and field_of(state, DEEP_SUMMARY):
        writes.append((DEEP_SUMMARY, None))  # It counts positions in the list, which now shift.
    # LangGraph streams the messages that a node returns, so this writes to the channels itself.
    config["configurable"][SEND](writes)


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
