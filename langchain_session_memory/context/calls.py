"""What all our tools share: how one is made, and how it finds its session."""

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from langchain.tools import ToolRuntime
from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from pydantic import create_model

from langchain_session_memory.checkpoints.run import Run, field_of
from langchain_session_memory.checkpoints.store import Store
from langchain_session_memory.errors import (
    InvalidInputError,
    NotFoundError,
    ProviderError,
    RefusedError,
    SearchUnavailableError,
)
from langchain_session_memory.threads import in_worker

logger = logging.getLogger(__name__)

_MARK = "session_memory_tool"


class Call(NamedTuple):
    run: Run
    messages: list[BaseMessage] | None
    """The graph's messages. None outside a graph."""
    id: str | None


def messages_in(state: Any, messages_key: str) -> list[BaseMessage] | None:
    items = state if isinstance(state, list | tuple) else field_of(state, messages_key)
    if items is None:
        return None
    return convert_to_messages(items if isinstance(items, list | tuple) else [items])


def make_tool(
    handler: Callable[..., str],
    description: str,
    fields: dict[str, Any],
    store: Store,
    bound: Run | None,
) -> StructuredTool:
    """`handler` takes a `Call` and the fields. With `bound`, the run's config is not needed."""

    def call_of(config: RunnableConfig, runtime: Any) -> Call:
        configurable = config.get("configurable") or {}
        if bound and str(configurable.get("thread_id")) != bound.session_id:
            return Call(bound, None, None)
        run = Run.of(config, store)
        if bound and run.user_id is None:
            run = replace(run, user_id=bound.user_id)
        if runtime is None:
            return Call(run, None, None)
        return Call(run, messages_in(runtime.state, store.messages_key), runtime.tool_call_id)

    # LangChain injects `runtime` only under exactly this annotation.
    def run(config: RunnableConfig, runtime: ToolRuntime[Any, Any] = None, **given: Any) -> str:  # type: ignore[assignment]
        try:
            return handler(call_of(config, runtime), **given)
        except (RefusedError, NotFoundError) as error:
            raise ToolException(str(error)) from error
        except (ProviderError, SearchUnavailableError) as error:
            logger.warning("%s failed: %s", handler.__name__, error)
            raise ToolException(str(error)) from error

    @functools.wraps(run)
    async def arun(*args: Any, **kwargs: Any) -> str:
        return await in_worker(lambda: run(*args, **kwargs))

    return StructuredTool(
        name=handler.__name__,
        description=description,
        args_schema=create_model(handler.__name__, **fields),
        func=run,
        coroutine=arun,
        handle_tool_error=True,
        handle_validation_error=_explained,
        metadata={_MARK: True},
    )


def _explained(error: Any) -> str:
    problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    return f"Nothing was done. Correct the arguments and call again. {'; '.join(problems)}."


def is_ours(tool: object) -> bool:
    return isinstance(tool, BaseTool) and _MARK in (tool.metadata or {})


def refuse_clashes(tools: Iterable[object], ours: Iterable[BaseTool]) -> None:
    taken = {field_of(tool, "name") for tool in tools if not is_ours(tool)}
    if clashes := [tool.name for tool in ours if tool.name in taken]:
        raise InvalidInputError(
            f"The tool {clashes[0]!r} has the name of one of the memory's tools. Rename it."
        )
