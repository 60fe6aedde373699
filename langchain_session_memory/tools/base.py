"""What all our tools share: how one is made, and how it finds its session."""

import functools
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from langchain.tools import ToolRuntime
from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from pydantic import create_model

from ..blocks.revisions import Branch, Locate, RefusedWithTextError, head
from ..concurrency import in_worker, polling
from ..errors import (
    InvalidInputError,
    NotFoundError,
    ProviderError,
    RefusedError,
    SearchUnavailableError,
)
from ..langgraph_compat import CHECKPOINT_MAP, CHECKPOINTER, DURABILITY, READ
from ..runs.context import RunContext, caller_of, field_of
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees

_SAVE_SECONDS = 2

logger = logging.getLogger(__name__)


class ToolContext(NamedTuple):
    run: RunContext
    id: str | None
    messages: list[BaseMessage] | None = None
    """The graph's messages. None outside a graph."""
    saved_elsewhere: bool = False
    """Whether another checkpointer than ours keeps the graph's messages."""
    root_checkpoint: str | None = None
    """In a subgraph, the root's checkpoint, if our checkpointer has it or is about to."""


class _Tool(StructuredTool):
    def _parse_input(self, tool_input: str | dict[str, Any], tool_call_id: str | None) -> Any:
        fields = self.get_input_schema().model_fields  # type: ignore[union-attr]
        given = {next(iter(fields)): tool_input} if isinstance(tool_input, str) else tool_input
        if given.get("action") == "delete":  # Deleting is the one write that needs no content.
            given = {**given, "content": ""}
        # Many models fill in every argument, with null or "" for those that they do not mean.
        unset = [n for n, f in fields.items() if not f.is_required() and given.get(n) in (None, "")]
        parsed: Any = super()._parse_input({n: given[n] for n in given if n not in unset}, None)
        parsed = {name: parsed[name] for name in parsed if name not in unset}
        # The id is passed by hand, as InjectedToolCallId would refuse a call that has none.
        return {**parsed, "call_id": tool_call_id}


def messages_in(state: Any, messages_key: str) -> list[BaseMessage] | None:
    items = state if isinstance(state, list | tuple) else field_of(state, messages_key)
    if items is None:
        return None
    return convert_to_messages(items if isinstance(items, list | tuple) else [items])


def make_tool(
    handler: Callable[..., Any],
    description: str,
    fields: dict[str, Any],
    trees: Trees,
    bound: RunContext | None,
    **options: Any,
) -> StructuredTool:
    """A tool named after `handler`. With `bound`, it serves that session and needs no config."""

    # LangChain injects `runtime` only under exactly this annotation.
    def run(config: RunnableConfig, runtime: ToolRuntime[Any, Any] = None, **given: Any) -> Any:  # type: ignore[assignment]
        context = _context(trees, bound, ensure_config(config), runtime, given.pop("call_id", None))
        try:
            return handler(context, **given)
        except RefusedWithTextError as error:
            raise ToolException(error.whole) from error
        except (RefusedError, NotFoundError) as error:
            raise ToolException(str(error)) from error
        except (ProviderError, SearchUnavailableError) as error:
            logger.warning("%s failed: %s", handler.__name__, error)
            raise ToolException(str(error)) from error

    @functools.wraps(run)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        return await in_worker(lambda: run(*args, **kwargs))

    return _Tool(
        name=handler.__name__,
        description=description,
        args_schema=create_model(handler.__name__, **fields),
        func=run,
        coroutine=arun,
        handle_tool_error=True,
        handle_validation_error=_explained,
        **options,
    )


def _context(
    trees: Trees,
    bound: RunContext | None,
    config: RunnableConfig,
    runtime: Any,
    call_id: str | None,
) -> ToolContext:
    configurable, key = config["configurable"], trees.messages_key
    session_id = configurable.get("thread_id", configurable.get("session_id"))
    if bound and str(session_id) != bound.session_id:
        caller = caller_of(config, trees, bound.session_id, bound.caller.owner)
        return ToolContext(RunContext(bound.session_id, caller), call_id)
    run = RunContext.of(config, trees, bound.caller.owner if bound else None)
    messages = messages_in(runtime and runtime.state, key)
    if messages is None:
        # A node that invokes a tool itself, without a ToolNode, hands it no state.
        with suppress(KeyError):
            messages = messages_in(configurable[READ]([key]), key)
    saving = run.address.ns and not run.foreign and configurable.get(DURABILITY) != "exit"
    root = (configurable.get(CHECKPOINT_MAP) or {}).get("") if saving else None
    elsewhere = run.foreign and bool(configurable.get(CHECKPOINTER))
    return ToolContext(run, call_id, messages, elsewhere, root)


def branch_of(trees: Trees, context: ToolContext) -> Locate:
    if context.messages is None:
        return head
    run, root = context.run, _root_leaf(trees, context)

    def locate(tree: Tree) -> Branch:
        ids = {message.id for message in context.messages or ()}
        if root is not None:
            return Branch(root, ids)
        return Branch(run.locate(tree, context.messages).leaf, ids, is_guess=bool(run.address.ns))

    return locate


def _root_leaf(trees: Trees, context: ToolContext) -> int | None:
    """The leaf of the root's checkpoint. It is waited for, as LangGraph saves in the background."""
    if root := context.root_checkpoint:
        for _ in polling(0.01, _SAVE_SECONDS):
            if row := trees.read(context.run.session_id, lambda t: t.checkpoints.get("", root)):
                return row.leaf
    return None


def _explained(error: Any) -> str:
    problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    return f"Nothing was done. Correct the arguments and call again. {'; '.join(problems)}."


def is_ours(tool: object) -> bool:
    return isinstance(tool, _Tool)


def refuse_clashes(tools: Iterable[object], ours: Iterable[BaseTool]) -> None:
    theirs = (field_of(tool, "function") or tool for tool in tools if not is_ours(tool))
    taken = {field_of(tool, "name") for tool in theirs}
    if clashes := [tool.name for tool in ours if tool.name in taken]:
        raise InvalidInputError(
            f"The tool {clashes[0]!r} has the name of one of the memory's tools. Rename it."
        )
