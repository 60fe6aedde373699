"""The HTTP API. Each route is one or two calls to the library."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Query
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from langchain_core.messages import HumanMessage
from langgraph.types import Command

import langchain_session_memory as lsm

from .answer import Answer

POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
STATUS = {lsm.SessionBusyError: 409, lsm.NoCheckpointError: 410, ValueError: 422, object: 503}
Text = Annotated[str | None, Body(embed=True, min_length=1, max_length=100_000)]
Flag = Annotated[bool | None, Body(embed=True)]
Limit = Annotated[int, Query(ge=1, le=500)]


async def signed_in(x_user: Annotated[Literal["ada", "ben"], Header()]):
    """A placeholder for your sign-in, which believes what the page says.

    A browser lets no other site set a header here. If you move to cookies, guard against forgery.
    """
    return x_user


def shown(message):
    return {
        "id": message.id,
        "role": message.type,
        "name": message.name,
        "text": message.text,
        "calls": getattr(message, "tool_calls", []),
        "call_id": getattr(message, "tool_call_id", None),
        "stopped": message.response_metadata.get("stopped", False),
    }


def create_app(memory, agent):
    answers = {}  # By chat id, those that this process is writing.

    @asynccontextmanager
    async def lifespan(app):
        async with memory:
            yield
            # A cancelled run keeps its partial answer and gives up its lease.
            tasks = [answer.task for answer in answers.values() if answer.task.cancel()]
            await asyncio.gather(*tasks, return_exceptions=True)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    # Another site could point its own name at 127.0.0.1, and so pass for this one.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.middleware("http")
    async def add_policy(request, call_next):
        response = await call_next(request)
        response.headers.update({"Content-Security-Policy": POLICY, "Cache-Control": "no-store"})
        return response

    @app.exception_handler(lsm.SessionMemoryError)
    async def refuse(request, error):
        if type(error) in (lsm.NotFoundError, lsm.OwnershipError):
            return JSONResponse({"detail": "Not found."}, 404)
        status = next(code for kind, code in STATUS.items() if isinstance(error, kind))
        return JSONResponse({"detail": str(error)}, status)

    async def open_user(user_id: Annotated[str, Depends(signed_in)]):
        return memory.user(user_id)

    async def open_chat(chat_id: str, user_id: Annotated[str, Depends(signed_in)]):
        return memory.session(chat_id, user_id)

    async def stored_chat(chat: Annotated[lsm.Session, Depends(open_chat)]):
        if not await chat.ainfo():
            raise lsm.NotFoundError(chat.id)
        return chat

    User = Annotated[lsm.User, Depends(open_user)]
    Chat = Annotated[lsm.Session, Depends(stored_chat)]

    def state_of(chat):
        return agent.aget_state({"configurable": {"thread_id": chat.id, "user_id": chat.user_id}})

    @app.get("/api/chats")
    async def list_chats(user: User, archived: bool, limit: Limit, before: str | None = None):
        wanted = {"archived": archived or None}
        return await user.asessions(metadata=wanted, limit=limit, before=before)

    @app.get("/api/chats/{chat_id}")
    async def read_chat(chat: Chat, before: str | None = None, limit: Limit = 50):
        """The newest messages, or those that precede the node `before`."""
        info, nodes = await chat.ainfo(), await chat.anodes(limit=limit, before=before)
        state = None if before or info.status == "running" else await state_of(chat)
        return {
            "info": info,
            "nodes": [vars(node) | {"message": shown(node.message)} for node in nodes],
            "approval": next(iter(state.interrupts), None) if state else None,
            "unfinished": bool(state and state.next),
        }

    @app.patch("/api/chats/{chat_id}")
    async def change_chat(chat: Chat, title: Text = None, archived: Flag = None):
        if title:
            await chat.arename(title)
        if archived is not None:
            await chat.aset_metadata({"archived": archived or None})

    @app.delete("/api/chats/{chat_id}")
    async def delete_chat(chat: Chat):
        await chat.adelete()

    @app.post("/api/chats/{chat_id}/private")
    async def make_private(chat: Annotated[lsm.Session, Depends(open_chat)]):
        await chat.akeep_private()

    @app.post("/api/chats/{chat_id}/answer")
    async def start_answer(
        chat: Annotated[lsm.Session, Depends(open_chat)],
        text: Text = None,
        at: Text = None,
        approval: Text = None,
        approve: Flag = None,
    ):
        """Send `text`, edit the node `at` to `text`, regenerate from `at`, or decide an approval.

        With none of them, go on with a turn that is unfinished.
        """

        async def read_input(config):
            # The run has the lease by now, so the chat cannot change after this look at it.
            if text:
                edited = at and (await chat.anodes(leaf=at, limit=1))[0].message.id
                return {"messages": [HumanMessage(text, id=edited)]}
            if at:
                return {"messages": []}
            state = await agent.aget_state(config)
            if not state.next or approval not in (None, *(i.id for i in state.interrupts)):
                raise HTTPException(409, "That has been answered already.")
            if approval:
                decision = {"type": "approve" if approve else "reject"}
                actions = state.interrupts[0].value["action_requests"]
                return Command(resume={"decisions": [decision] * len(actions)})
            return None

        answer = Answer(agent, chat, at, read_input)
        await answer.started
        answers[chat.id] = answer
        answer.task.add_done_callback(
            lambda _: answers.get(chat.id) is answer and answers.pop(chat.id)
        )
        return StreamingResponse(answer.follow(), media_type="application/jsonl")

    @app.get("/api/chats/{chat_id}/answer")
    async def follow_answer(chat: Chat):
        """Empty if there is no answer under way, or if another process is writing it."""
        lines = answers[chat.id].follow() if chat.id in answers else []
        return StreamingResponse(lines, media_type="application/jsonl")

    @app.post("/api/chats/{chat_id}/stop")
    async def stop_answer(chat: Chat):
        return await chat.astop()

    @app.post("/api/chats/{chat_id}/nodes/{node_id}/switch")
    async def switch_branch(chat: Chat, node_id: str):
        await chat.aswitch(node_id)
        # A branch that was left at an approval has to ask for it again.
        if any("HumanInTheLoop" in step for step in (await state_of(chat)).next):
            async with chat.arun() as run:
                await agent.ainvoke(None, run.config)

    @app.patch("/api/chats/{chat_id}/nodes/{node_id}")
    async def like_answer(chat: Chat, node_id: str, liked: Flag = None):
        await chat.aset_metadata({"liked": liked or None}, at=node_id)

    @app.get("/api/chats/{chat_id}/view")
    async def read_view(chat: Chat, message_id: str):
        """What the model was sent when it wrote this message, and what that cost."""
        view = await chat.aview(message_id)
        call = next((call for call in await chat.acalls() if call.message_id == message_id), None)
        return {"messages": [*map(shown, view)], "call": call, "usage": await chat.ausage()}

    @app.get("/api/search")
    async def search(user: User, query: str):
        hits = await user.asearch(query, limit=20)
        return [vars(hit) | {"message": {"role": hit.message.type}} for hit in hits]

    @app.get("/api/facts")
    async def list_facts(user: User):
        return await user.afacts()

    @app.delete("/api/facts/{fact_id}")
    async def forget_fact(user: User, fact_id: str):
        await user.aforget(fact_id)

    @app.get("/api/memory")
    async def read_memory(user: User):
        return {"memory": await user.aread_block("memory"), "notes": await user.aentries("notes")}

    @app.put("/api/memory/{label}")
    async def correct_memory(
        user: User, label: str, text: Text, old: Text = None, key: Text = None
    ):
        # An edit keeps what a chat has added since the page read `old`; a replace would lose it.
        action = "replace" if key else "edit" if old else "append"
        await user.awrite_block(label, text, action, old=None if key else old, key=key)

    @app.delete("/api/memory/{label}")
    async def erase_memory(user: User, label: str, key: str | None = None):
        await user.aerase_block(label, key)

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app
