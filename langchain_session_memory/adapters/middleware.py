"""The `create_agent` middleware."""

from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.tools import BaseTool
from langgraph.config import get_config

from langchain_session_memory.adapters.runnables import fold
from langchain_session_memory.blocks.block import Can
from langchain_session_memory.blocks.frozen_prompt import Refresh
from langchain_session_memory.concurrency import in_worker
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.identity import field_of
from langchain_session_memory.request import Request, check_refresh
from langchain_session_memory.run import RunContext
from langchain_session_memory.session.parts import Parts
from langchain_session_memory.tools.base import is_ours, refuse_clashes
from langchain_session_memory.view.model_rules.overflow import is_overflow


class SessionMiddleware(AgentMiddleware[Any, Any]):
    """Gives the agent the memory's tools, and each model call the frozen prompt and the view."""

    def __init__(self, parts: Parts, refresh: Refresh) -> None:
        if parts.store.messages_key != "messages":
            raise InvalidInputError(
                "create_agent keeps its messages under messages_key='messages'."
            )
        self._parts = parts
        self._refresh = check_refresh(refresh)
        self._declared = parts.catalog.declared()
        self.tools = parts.tools(self._declared)
        self._tools_for = lru_cache(64)(self._narrowed)

    @property
    def name(self) -> str:
        return "SessionMemory"

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        ours, prepared = self._prepare(request)
        try:
            return handler(prepared)
        except Exception as error:
            if not (is_overflow(error) and ours.shrink()):
                raise
        return handler(self._applied(request, ours))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        ours, prepared = await in_worker(lambda: self._prepare(request))
        try:
            return await handler(prepared)
        except Exception as error:
            if not (is_overflow(error) and await in_worker(ours.shrink)):
                raise
        return await handler(self._applied(request, ours))

    def _prepare(self, request: ModelRequest[Any]) -> tuple[Request, ModelRequest[Any]]:
        refuse_clashes(request.tools, self.tools)
        run = RunContext.of(get_config(), self._parts.store)
        ours = Request(
            self._parts, run, request.messages, self._refresh, request.system_message, request.tools
        )
        return ours, self._applied(request, ours)

    def _applied(self, request: ModelRequest[Any], ours: Request) -> ModelRequest[Any]:
        system, view = ours.assembled()
        tools, cans = request.tools, ours.frozen.cans
        if cans != self._declared and cans.keys() == self._declared.keys():
            # A provider function may give this session less than the tools were declared for.
            needed = self._tools_for(tuple(cans.items()))
            offered = (needed.get(field_of(t, "name")) if is_ours(t) else t for t in tools)
            tools = [tool for tool in offered if tool is not None]
        messages: list[Any] = view
        return request.override(system_message=system, messages=messages, tools=tools)

    def _narrowed(self, cans: tuple[tuple[str, Can], ...]) -> dict[str, BaseTool]:
        return {tool.name: tool for tool in self._parts.tools(dict(cans))}


class CompactingMiddleware(SessionMiddleware):
    """Also folds state between turns. A hook costs a checkpoint, so only this class has one."""

    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        compactor = self._parts.compactor
        return fold(self._parts, compactor, state, get_config()) if compactor else None

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return await in_worker(lambda: self.before_agent(state, runtime))
