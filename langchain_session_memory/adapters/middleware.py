"""The `create_agent` middleware."""

import logging
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from typing import Any

from langchain.agents.middleware import (
    AgentMiddleware,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp

from ..blocks.block import Can
from ..calls.listening import Listener, listening
from ..concurrency import in_worker
from ..errors import InvalidInputError
from ..runs.context import RunContext, field_of
from ..runs.model_call import HaltedError
from ..runs.progress import expect_answer
from ..session.parts import Parts
from ..tools.base import is_ours, refuse_clashes
from ..view.model_rules.models import is_overflow, target_of
from ..view.view import with_prompt
from .client_tools import offered_too, or_clients
from .request import Given, Options, Request, prepare
from .runnables import fold

logger = logging.getLogger(__name__)

Outcome = ModelResponse[Any] | Exception


class SessionMiddleware(AgentMiddleware[Any, Any]):
    """Gives the agent the memory's tools, and each model call the frozen prompt and the view."""

    def __init__(self, parts: Parts, options: Options) -> None:
        if parts.trees.messages_key != "messages":
            raise InvalidInputError(
                "create_agent keeps its messages under messages_key='messages'."
            )
        self._parts = parts
        self._options = options
        self._declared = parts.catalog.declared()
        self.tools = parts.tools(self._declared)
        self._warned: set[str] = set()
        self._tools_for = lru_cache(64)(self._narrowed)

    @property
    def name(self) -> str:
        return "SessionMemory"

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        ours = self._prepare(request := offered_too(request, get_config()))
        while True:
            with listening() as heard:
                try:
                    outcome: Outcome = handler(self._applied(request, ours))
                except Exception as error:
                    outcome = error
            rest = self._record(ours, outcome, heard)
            if rest is None or (smaller := rest()) is None:
                return _returned(outcome)
            ours = smaller

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        request = offered_too(request, get_config())
        ours = await in_worker(partial(self._prepare, request))
        while True:
            with listening() as heard:
                try:
                    outcome: Outcome = await handler(self._applied(request, ours))
                except CancelledError:
                    if heard.requests:
                        _record_stopped(ours, heard)
                    raise
                except Exception as error:
                    outcome = error
            rest = self._record(ours, outcome, heard)
            if rest is None or (smaller := await in_worker(rest)) is None:
                return _returned(outcome)
            ours = smaller

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return or_clients(request, handler(request))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return or_clients(request, await handler(request))

    def _prepare(self, request: ModelRequest[Any]) -> Request:
        refuse_clashes(request.tools, self.tools)
        run, target = RunContext.of(get_config(), self._parts.trees), target_of(request.model)
        # The schema of a structured response reaches the model as one more tool.
        schema = getattr(request.response_format, "schema", None)
        tools = [*request.tools, schema] if schema else request.tools
        given = Given(run, request.messages, self._options, target, request.system_message, tools)
        return prepare(self._parts, given)

    def _record(
        self, ours: Request, outcome: Outcome, heard: Listener
    ) -> Callable[[], Request | None] | None:
        """Note an attempt. Anything that needs I/O is left to the function that this returns."""
        saves = ours.given.run.saves
        if isinstance(outcome, GraphBubbleUp) and not heard.requests:
            return None  # The run was interrupted or stopped before the model was asked.
        if isinstance(outcome, HaltedError) and saves and not heard.answers:
            _record_stopped(ours, heard)
            return None
        result: list[BaseMessage] = []
        if isinstance(outcome, Exception):
            heard.ended(outcome)
            refused = is_overflow(outcome)
        else:
            # A later middleware may have caught the refusal, and put a text or a fallback there.
            result, refused = outcome.result, any(map(is_overflow, heard.errors))
        prompt = ours.added.frozen.text
        if result and heard.requests and not any(_shows(sent, prompt) for sent in heard.requests):
            self._warn(
                "A middleware that is listed after memory.middleware() made a model request "
                "without the blocks. List it first, or have it use request.override()."
            )
        fell_back = refused and bool(result and heard.answers)
        kept = [] if refused and not fell_back else result
        ours.calls.pending.heard(ours.call(), ours.added.preamble, kept, heard)
        if answer := next((message for message in kept if message.type == "ai"), None):
            ours.accepted(answer)
        return partial(self._follow_up, ours, refused, fell_back) if refused or not saves else None

    def _follow_up(self, ours: Request, refused: bool, fell_back: bool) -> Request | None:
        """Store the record if no commit will, and return a smaller request if one is needed."""
        if not ours.given.run.saves:
            ours.calls.flush()
        if fell_back and ours.summarised().whole.placed.summary == ours.whole.placed.summary:
            self._warn(
                "A request was too long for the model, so a fallback that is listed after "
                "memory.middleware() answered. List the fallback first to have the request cut."
            )
        return ours.smaller() if refused and not fell_back else None

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning(text)

    def _applied(self, request: ModelRequest[Any], ours: Request) -> ModelRequest[Any]:
        expect_answer(get_config())
        system, view = ours.assembled()
        tools, cans = request.tools, ours.added.frozen.cans
        if cans != self._declared and cans.keys() == self._declared.keys():
            # A provider function may give this session less than the tools were declared for.
            needed = self._tools_for(tuple(cans.items()))
            offered = (needed.get(field_of(t, "name")) if is_ours(t) else t for t in tools)
            tools = [tool for tool in offered if tool is not None]
        given = {field.name: getattr(request, field.name) for field in fields(ModelRequest)}
        given |= {"system_message": system, "messages": view, "tools": tools}
        return _PromptedRequest(prompt=ours.added.frozen.text, **given)

    def _narrowed(self, cans: tuple[tuple[str, Can], ...]) -> dict[str, BaseTool]:
        return {tool.name: tool for tool in self._parts.tools(dict(cans))}


class FoldingMiddleware(SessionMiddleware):
    """Also folds state between turns. A hook costs a checkpoint, so only this class has one."""

    def __init__(self, parts: Parts, options: Options, fold_after: int) -> None:
        super().__init__(parts, options)
        self._fold_after = fold_after

    def before_agent(self, state: Any, runtime: Any) -> None:
        if self._is_long(state):
            fold(self._parts, state, get_config(), as_is=False)

    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        if self._is_long(state):
            await in_worker(lambda: self.before_agent(state, runtime))

    def _is_long(self, state: Any) -> bool:
        return len(state["messages"]) > self._fold_after


@dataclass(init=False)
class _PromptedRequest(ModelRequest[Any]):
    """A request that keeps the frozen prompt when a later middleware replaces its system message.

    `override` builds a new request of the same class, so the constructor sees each replacement.
    """

    prompt: str = ""

    def __init__(self, *, prompt: str = "", **given: Any) -> None:
        system, messages = given.get("system_message"), given["messages"]
        if not _shows([system, *messages[:1]] if system else messages[:1], prompt):
            given["system_message"], given["messages"] = with_prompt(system, prompt, messages)
        super().__init__(**given)
        object.__setattr__(self, "prompt", prompt)  # The base class warns of any assignment.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "prompt" in vars(self):  # The constructor sets it last.
            vars(self).update(vars(replace(self)))


def _shows(messages: Sequence[BaseMessage], prompt: str) -> bool:
    """Whether a request has the prompt. Its first line is enough, as a guard may edit the rest."""
    first_line = prompt.partition("\n")[0]
    return not prompt or any(first_line in message.text for message in messages[:2])


def _record_stopped(ours: Request, heard: Listener) -> None:
    """Record a call that was cut short. A leased run later adds the text that it keeps."""
    run = ours.given.run
    call = replace(ours.call(), is_open=bool(run.caller.lease) and run.saves)
    ours.calls.pending.heard(call, ours.added.preamble, [], heard)


def _returned(outcome: Outcome) -> ModelResponse[Any]:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
