"""The HTTP routes, and who may use a thread through them."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from ag_ui.core import BaseEvent, RunAgentInput
from ag_ui_langgraph.interrupts import lg_interrupts_to_agui
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query
from fastapi.responses import Response, StreamingResponse
from langgraph.types import StateSnapshot
from pydantic import BaseModel

from ...calls.usage import Meter
from ...concurrency import in_worker
from ...errors import (
    InvalidInputError,
    NotFoundError,
    OwnershipError,
    SessionBusyError,
    StorageError,
)
from ...owners import USER, check_owner
from ...runs.run import Run
from ...runs.state import Caller
from ...session.records import SessionInfo
from ...session.session import Session
from ...tree.unit_of_work import Trees
from ...validation import check_depth, check_user
from ..checkpointer import SessionCheckpointer
from ..client_tools import questions
from .agent import Channels, TurnAgent
from .messages import from_client, snapshot_of
from .turn import turn_of

if TYPE_CHECKING:
    from ...memory import SessionMemory

logger = logging.getLogger(__name__)

_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_running: set["asyncio.Task[None]"] = set()
"""An event loop keeps no task alive by itself."""


def add_routes(
    app: FastAPI | APIRouter,
    graph: Any,
    memory: "SessionMemory",
    user: Callable[..., Any],
    groups: Callable[..., Any] | None,
    path: str,
) -> None:
    trees, saver = memory._trees, getattr(graph, "checkpointer", None)
    if not isinstance(saver, SessionCheckpointer) or saver.trees.database is not trees.database:
        raise InvalidInputError("Compile the graph with checkpointer=memory.checkpointer.")
    if trees.messages_key not in graph.channels:
        raise InvalidInputError(f"The graph's state has no channel {trees.messages_key!r}.")
    if not callable(user) or not callable(groups or user):
        raise InvalidInputError("user and groups are FastAPI dependencies: pass the functions.")
    if trees.access.groups and not groups:
        raise InvalidInputError(f"This memory has the groups {trees.access.groups}. Pass groups=.")
    channels = Channels(graph, trees.messages_key, trees.access.groups)
    threads = f"{path.rstrip('/')}/threads"

    async def no_groups() -> None:
        return None

    async def signed_in(
        user_id: Annotated[Any, Depends(user)],
        named: Annotated[Mapping[str, Any] | None, Depends(groups or no_groups)],
    ) -> Caller:
        if user_id in (None, ""):  # To the memory, a call with no user is the program's own.
            raise HTTPException(401, "No user is signed in.")
        caller = Caller(check_user(user_id), check_owner(named, trees.access.groups))
        if trees.access.require_user and (lack := set(trees.access.groups) - caller.groups.keys()):
            raise HTTPException(403, f"The user has no {min(lack)}.")
        return caller

    async def opened(thread_id: str, caller: Caller, *, create: bool = False) -> Session:
        """Unlike the memory, this never hands out a conversation just because it has no owner."""
        session = memory.session(thread_id, caller.user_id, caller.groups)
        if info := await session.ainfo():
            is_own = (info.user_id, info.groups) == (caller.user_id, caller.groups)
            create = is_own or (trees.access.shared_sessions and bool(info.user_id))
        if not create:
            raise NotFoundError(thread_id)
        return session

    async def state_of(session: Session) -> StateSnapshot:
        named = {"thread_id": session.id, USER: session.user_id, **session.groups}
        state: StateSnapshot = await graph.aget_state({"configurable": named})
        return state

    @app.post(path)
    async def run_agent(
        body: RunAgentInput, caller: Annotated[Caller, Depends(signed_in)]
    ) -> Response:
        with _as_http():
            session = await opened(body.thread_id, caller, create=True)
            await in_worker(partial(_check_values, trees, body))
            sent = await in_worker(partial(from_client, body.messages))
            state = await state_of(session)
            turn = await in_worker(partial(session._read, partial(turn_of, body, sent, state)))
            run = None
            if turn.goes_on or turn.messages is not None:
                run = Run(
                    trees,
                    session._run,
                    "reject",
                    0,
                    Meter,
                    at=turn.at,
                    after=turn.after,
                    or_checkout=True,
                )
            agent = TurnAgent(graph, channels, session, body, state, turn)
            try:
                return await _EventStream.of(agent.events(run))
            except SessionBusyError as error:  # Its advice is for a program, not for a page.
                raise HTTPException(409, "The thread has another run under way.") from error

    @app.get(threads)
    async def list_threads(
        caller: Annotated[Caller, Depends(signed_in)],
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        before: str | None = None,
    ) -> Response:
        with _as_http():
            last = await (await opened(before, caller)).ainfo() if before else None
            own = {key: caller.groups.get(key) for key in trees.access.groups}
            found = await memory.asessions(
                user_id=caller.user_id, groups=own, limit=limit, before=last
            )
            return _json([*map(_listed, found)])

    @app.get(threads + "/{thread_id:path}")
    async def read_thread(
        thread_id: str, caller: Annotated[Caller, Depends(signed_in)]
    ) -> Response:
        with _as_http():
            session = await opened(thread_id, caller)
            state = await state_of(session)
            messages = await snapshot_of(session, state.values.get(trees.messages_key, ()))
        return _json(
            {
                "messages": messages,
                "state": channels.shown(state.values),
                "interrupts": lg_interrupts_to_agui(questions(state.interrupts)),
            }
        )

    @app.post(threads + "/{thread_id:path}/stop")
    async def stop_thread(
        thread_id: str, caller: Annotated[Caller, Depends(signed_in)]
    ) -> Response:
        with _as_http():
            return _json({"stopped": await (await opened(thread_id, caller)).astop()})


@contextmanager
def _as_http() -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise HTTPException(422, str(error)) from error
    except (NotFoundError, OwnershipError) as error:
        raise HTTPException(404, "There is no such thread.") from error
    except SessionBusyError as error:
        raise HTTPException(409, str(error)) from error
    except StorageError as error:
        logger.exception("A request failed.")
        raise HTTPException(503, "The database is not available.") from error


def _check_values(trees: Trees, body: RunAgentInput) -> None:
    """Refuse now the free-form parts of a body that a checkpoint or a model could not take."""
    for tool in body.tools or ():
        if not isinstance(tool.parameters, dict | None):
            raise InvalidInputError(f"The parameters of tool {tool.name!r:.80} must be an object.")
    parts = {"state": body.state, "forwardedProps": body.forwarded_props}
    for name, value in parts.items():
        if not isinstance(value, dict | None):
            raise InvalidInputError(f"{name} must be an object, not {value!r:.80}.")
    for name, value in (*parts.items(), *(("resume", e.payload) for e in body.resume or ())):
        check_depth(value, name)
        try:
            trees.codec.check_size(len(trees.codec.serialize(value)))
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"The {name} cannot be stored: {error}") from error


def _listed(info: SessionInfo) -> dict[str, Any]:
    updated = info.updated_at.isoformat()
    return {"id": info.id, "title": info.title, "updatedAt": updated, "status": info.status}


def _dumped(value: Any) -> str:
    """As ASCII, since a model's text may hold a lone surrogate, and with no NaN or infinity."""
    text = json.dumps(
        value, default=lambda v: v.model_dump(by_alias=True) if isinstance(v, BaseModel) else str(v)
    )
    if "NaN" in text or "Infinity" in text:  # A browser's parser refuses them.
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text


def _json(value: Any) -> Response:
    return Response(_dumped(value), media_type="application/json", headers=_HEADERS)


class _EventStream(StreamingResponse):
    """Sends what a task of its own produces, so a slow client cannot keep the session busy."""

    task: "asyncio.Task[None]"

    @classmethod
    async def of(cls, events: AsyncGenerator[BaseEvent, None]) -> "_EventStream":
        """Raises what the events raise before the first of them."""
        queue = asyncio.Queue[BaseEvent | None]()

        async def produce() -> None:
            async with aclosing(events):
                async for event in events:
                    queue.put_nowait(event)

        async def lines(event: BaseEvent | None) -> AsyncIterator[str]:
            while event:
                yield f"data: {_dumped(event)}\n\n"
                event = await queue.get()

        _running.add(task := asyncio.create_task(produce()))
        task.add_done_callback(_running.discard)
        task.add_done_callback(lambda _: queue.put_nowait(None))
        if not (first := await queue.get()):
            await task
        response = cls(lines(first), media_type="text/event-stream", headers=_HEADERS)
        response.task = task
        return response

    async def __call__(self, *arguments: Any) -> None:
        try:
            await super().__call__(*arguments)
        finally:
            self.task.cancel()  # The client has gone, unless the task has ended anyway.
