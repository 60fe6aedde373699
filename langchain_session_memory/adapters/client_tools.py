"""Tools that run in the user's browser, for an agent with our middleware.

The model is offered them beside the agent's own. A call pauses the run, and is run again once the
client has sent its result. So the wait survives a restart, and other calls of the step run once.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from langchain.agents.middleware import ModelRequest, ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt, interrupt

from ..langgraph_compat import NS_SEP, lacks_tool
from ..runs.context import field_of

KEY = "__session_memory_client_tools"
"""The config key of a run's `ClientTools`, and the key of the call's id in a pause's value."""


class ClientTools(NamedTuple):
    offered: Mapping[str, dict[str, Any]]
    """Each tool's name, description and parameters, by name."""
    waiting: Mapping[str, ToolMessage | None]
    """The calls that have paused the run, by id, each with its result if that has come."""


def _of(config: RunnableConfig) -> ClientTools | None:
    """None in a subgraph, whose calls are not in the transcript while it waits."""
    configurable = config.get("configurable", {})
    return None if NS_SEP in configurable.get("checkpoint_ns", "") else configurable.get(KEY)


def offered_too(request: ModelRequest[Any], config: RunnableConfig) -> ModelRequest[Any]:
    """A client's tool never takes the place of one of the agent's."""
    if not (client := _of(config)):
        return request
    taken = {field_of(tool, "name") for tool in request.tools}
    more = (spec for name, spec in client.offered.items() if name not in taken)
    return request.override(
        tools=[*request.tools, *({"type": "function", "function": spec} for spec in more)]
    )


def or_clients(request: ToolCallRequest, outcome: Any) -> Any:
    """The outcome of a call. If the server has no such tool, this waits for the client's result."""
    call, client = request.tool_call, _of(request.runtime.config)
    if not client or request.tool or not lacks_tool(outcome, call["name"]):
        return outcome
    if call["id"] not in client.waiting and call["name"] not in client.offered:
        return outcome
    while not (result := client.waiting.get(str(call["id"]))):
        interrupt({KEY: call["id"]})
    return result.model_copy(update={"name": call["name"]})


def waiting_call(pause: Interrupt) -> str | None:
    """The id of the call for which the pause waits, if it is a client's tool that made it."""
    return pause.value.get(KEY) if isinstance(pause.value, dict) else None


def questions(pauses: Iterable[Interrupt]) -> list[Interrupt]:
    """The pauses that a person is to answer."""
    return [pause for pause in pauses if not waiting_call(pause)]
