"""The `create_agent` middleware."""

import logging
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp

from langchain_session_memory.adapters.request import Request, Surroundings, check_refresh
from langchain_session_memory.adapters.runnables import fold
from langchain_session_memory.blocks.block import Can
from langchain_session_memory.blocks.frozen_prompt import Refresh
from langchain_session_memory.calls.pending import Watcher, watching
from langchain_session_memory.concurrency import in_worker
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.runs.context import RunContext, field_of
from langchain_session_memory.runs.model_call import HaltedError
from langchain_session_memory.runs.progress import expect_answer
from langchain_session_memory.session.parts import Parts
from langchain_session_memory.tools.base import is_ours, refuse_clashes
from langchain_session_memory.view.model_rules.models import is_overflow, target_of
from langchain_session_memory.view.view import with_prompt

logger = logging.getLogger(__name__)

Outcome = ModelResponse[Any] | Exception


def _returned(outcome: Outcome) -> ModelResponse[Any]:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _shows(messages: Sequence[BaseMessage], prompt: str) -> bool:
    """Only the prompt's first line is looked for, so that a guard's edits of the rest stand."""
    first_line = prompt.partition("\n")[0]
    return not prompt or any(first_line in message.text for message in messages[:2])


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
        vars(self).update(vars(replace(self)))


class SessionMiddleware(AgentMiddleware[Any, Any]):
    """Gives the agent the memory's tools, and each model call the frozen prompt and the view."""

    def __init__(self, parts: Parts, refresh: Refresh) -> None:
        if parts.trees.messages_key != "messages":
            raise InvalidInputError(
                "create_agent keeps its messages under messages_key='messages'."
            )
        self._parts = parts
        self._refresh = check_refresh(refresh)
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
        ours = self._request(request)
        while True:
            with watching() as seen:
                try:
                    outcome: Outcome = handler(self._applied(request, ours))
                except Exception as error:
                    outcome = error
            if not self._tries_again(ours, outcome, seen):
                return _returned(outcome)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        ours = await in_worker(partial(self._request, request))
        while True:
            with watching() as seen:
                try:
                    outcome: Outcome = await handler(self._applied(request, ours))
                except CancelledError:
                    if seen.requests:
                        ours.record_stopped()
                    raise
                except Exception as error:
                    outcome = error
            if not await in_worker(partial(self._tries_again, ours, outcome, seen)):
                return _returned(outcome)

    def _request(self, request: ModelRequest[Any]) -> Request:
        refuse_clashes(request.tools, self.tools)
        run = RunContext.of(get_config(), self._parts.trees)
        # The schema of a structured response reaches the model as one more tool.
        schema = getattr(request.response_format, "schema", None)
        tools = [*request.tools, schema] if schema else request.tools
        around = Surroundings(target_of(request.model), request.system_message, tools)
        return Request(self._parts, run, request.messages, self._refresh, around)

    def _tries_again(self, ours: Request, outcome: Outcome, seen: Watcher) -> bool:
        """Record an attempt. If the model refused it as too long, prepare a smaller one."""
        if isinstance(outcome, GraphBubbleUp) and not seen.requests:
            return False  # The run was interrupted or stopped before the model was asked.
        if isinstance(outcome, HaltedError) and ours.run.saves and not seen.answers:
            ours.record_stopped()
            return False
        result: list[BaseMessage] = []
        if isinstance(outcome, Exception):
            refused = is_overflow(outcome)
        else:
            # A later middleware may have caught the refusal, and put a text or a fallback there.
            result, refused = outcome.result, any(map(is_overflow, seen.errors))
        fell_back = refused and bool(result and seen.answers)
        ours.record_attempt([] if refused and not fell_back else result, seen)
        if not ours.run.saves:
            ours.flush()
        if result and seen.requests and not any(_shows(m, ours.frozen.text) for m in seen.requests):
            self._warn(
                "A middleware that is listed after memory.middleware() made a model request "
                "without the blocks. List it first, or have it use request.override()."
            )
        if fell_back and not ours.summarise():
            self._warn(
                "A request was too long for the model, so a fallback that is listed after "
                "memory.middleware() answered. List the fallback first to have the request cut."
            )
        return refused and not fell_back and ours.shrink()

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning(text)

    def _applied(self, request: ModelRequest[Any], ours: Request) -> ModelRequest[Any]:
        expect_answer(get_config())
        system, view = ours.assembled()
        tools, cans = request.tools, ours.frozen.cans
        if cans != self._declared and cans.keys() == self._declared.keys():
            # A provider function may give this session less than the tools were declared for.
            needed = self._tools_for(tuple(cans.items()))
            offered = (needed.get(field_of(t, "name")) if is_ours(t) else t for t in tools)
            tools = [tool for tool in offered if tool is not None]
        given = {field.name: getattr(request, field.name) for field in fields(ModelRequest)}
        given |= {"system_message": system, "messages": view, "tools": tools}
        return _PromptedRequest(prompt=ours.frozen.text, **given)

    def _narrowed(self, cans: tuple[tuple[str, Can], ...]) -> dict[str, BaseTool]:
        return {tool.name: tool for tool in self._parts.tools(dict(cans))}


class CompactingMiddleware(SessionMiddleware):
    """Also folds state between turns. A hook costs a checkpoint, so only this class has one."""

    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        compactor = self._parts.compactor
        return fold(self._parts, compactor, state, get_config()) if compactor else None

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return await in_worker(lambda: self.before_agent(state, runtime))
