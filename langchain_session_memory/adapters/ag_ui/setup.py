"""The entry point, which can be imported without the extra that the routes need."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...errors import MissingExtraError

if TYPE_CHECKING:
    from fastapi import APIRouter, FastAPI

    from ...memory import SessionMemory


def add_ag_ui_routes(
    app: "FastAPI | APIRouter",
    graph: Any,
    memory: "SessionMemory",
    *,
    user: Callable[..., Any],
    groups: Callable[..., Any] | None = None,
    path: str = "/agent",
) -> None:
    """Serve a graph over AG-UI, with its threads, their history and a stop.

    Args:
        app: A FastAPI app or router.
        graph: A graph or an agent that has the memory's checkpointer.
        memory: The memory that keeps the threads.
        user: A FastAPI dependency that gives the id of the user who is signed in.
        groups: One that gives their groups as a dict. A memory with groups needs it.
        path: Where runs are posted. The other routes are below it.
    """
    try:
        from .routes import add_routes
    except ModuleNotFoundError as error:
        raise MissingExtraError.of("add_ag_ui_routes", "ag-ui") from error
    add_routes(app, graph, memory, user, groups, path)
