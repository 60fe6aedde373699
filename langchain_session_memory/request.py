"""One model request: the frozen prompt and the view, after a compaction if one is due."""

from collections.abc import Sequence
from typing import Any, get_args

from langchain_core.messages import BaseMessage, SystemMessage

from langchain_session_memory.blocks.frozen_prompt import Refresh
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.run import RunContext
from langchain_session_memory.session.parts import Parts
from langchain_session_memory.view.system import extended
from langchain_session_memory.view.view import finished


def check_refresh(refresh: Refresh) -> Refresh:
    if refresh not in get_args(Refresh):
        raise InvalidInputError(f"refresh is 'compaction', 'turn' or 'manual', not {refresh!r}.")
    return refresh


class Request:
    def __init__(
        self,
        parts: Parts,
        run: RunContext,
        messages: Sequence[BaseMessage],
        refresh: Refresh,
        system: SystemMessage | None = None,
        tools: Sequence[Any] = (),
    ) -> None:
        self._parts, self._run, self._messages = parts, run, messages
        self._refresh, self._system, self._tools = refresh, system, tools
        self._build()
        if parts.compactor and parts.compactor.if_due(run, messages, self._view, self._overhead()):
            self._build()

    def shrink(self) -> bool:
        """Compact after the model refused the request as too long. False if nothing changed."""
        compactor, before = self._parts.compactor, self._view.placed.summary
        if compactor:
            compactor.after_overflow(self._run, self._messages, self._view, self._overhead())
            self._build()
        return self._view.placed.summary != before

    def assembled(self) -> tuple[SystemMessage | None, list[BaseMessage]]:
        """The system message, and the messages that follow it."""
        system, view = self._system, finished(self._view, self.frozen.position)
        if self.frozen.text:
            if system is None and view and isinstance(view[0], SystemMessage):
                system, view = view[0], view[1:]
            system = extended(system, self.frozen.text)
        return system, view

    def _build(self) -> None:
        placed = self._run.read(self._parts.store, self._messages)
        self.frozen = self._parts.prompts.current(self._run, placed, self._refresh)
        self._view = self._parts.measured_view(placed)

    def _overhead(self) -> int:
        tokens = self._parts.tokens
        own = tokens.message(self._system) if self._system else 0
        return own + tokens.text(self.frozen.text) + tokens.tools(self._tools)
