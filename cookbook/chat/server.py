"""The HTTP API. Each route is a few calls to the library."""

from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Query
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.staticfiles import StaticFiles
from langchain_core.messages import HumanMessage
from langgraph.types import Command

import langchain_session_memory as lsm

from .answer import Answers
from .refusals import HANDLERS
from .search import find_messages, find_titles, page

POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
PAGE = 50
WAIT_SECONDS = 2
"""How long a page's request waits for a change. A shutdown waits for these, so it is short."""

Text = Annotated[str | None, Body(embed=True, pattern=r"\S", max_length=100_000)]
Line = Annotated[str | None, Body(embed=True, pattern=r"\S", max_length=200)]
Given = Annotated[str | None, Body(embed=True)]
Flag = Annotated[bool | None, Body(embed=True)]
Limit = Annotated[int, Body(embed=True, ge=1, le=100_000)]
Label = Literal["memory", "notes"]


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


async def info_of(chat):
    if info := await chat.ainfo():
        return info
    raise lsm.NotFoundError(chat.id)


async def saved_text(user, label, key):
    if label == "memory":
        return await user.aread_block(label)
    return next((entry.content for entry in await user.aentries(label) if entry.key == key), "")


def create_app(memory, agent):
    answers = Answers(agent)

    @asynccontextmanager
    async def lifespan(app):
        async with memory:
            yield
            await answers.cancel()

    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers=HANDLERS)
    # Another site could point its own name at 127.0.0.1, and so pass for this one.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.middleware("http")
    async def add_policy(request, call_next):
        response = await call_next(request)
        response.headers.update({"Content-Security-Policy": POLICY, "Cache-Control": "no-store"})
        return response

    async def open_user(user_id: Annotated[str, Depends(signed_in)]):
        return memory.user(user_id)

    async def open_chat(chat_id: str, user_id: Annotated[str, Depends(signed_in)]):
        return memory.session(chat_id, user_id)

    async def stored_chat(chat: Annotated[lsm.Session, Depends(open_chat)]):
        await info_of(chat)
        return chat

    User = Annotated[lsm.User, Depends(open_user)]
    Chat = Annotated[lsm.Session, Depends(stored_chat)]
    MaybeNewChat = Annotated[lsm.Session, Depends(open_chat)]

    def state_of(chat):
        return agent.aget_state({"configurable": {"thread_id": chat.id, "user_id": chat.user_id}})

    @app.get("/api/chats")
    async def list_chats(
        user: User, archived: bool, limit: Annotated[int, Query(ge=1, le=100_000)]
    ):
        wanted = {"archived": archived or None}
        return page(await user.asessions(metadata=wanted, limit=limit + 1), limit)

    @app.get("/api/chats/{chat_id}")
    async def read_chat(chat: MaybeNewChat, start: Annotated[int | None, Query(ge=0)] = None):
        """The messages from the position `start` on, and at least the newest page of them."""
        was_here, info = answers.draft(chat), await info_of(chat)
        wanted = 0 if start is None else info.message_count - start
        nodes = await chat.anodes(limit=max(wanted, PAGE))
        is_running = info.status == "running"
        state = None if is_running else await state_of(chat)
        return {
            "info": info,
            "start": max(info.message_count - len(nodes), 0),
            "nodes": [vars(node) | {"message": shown(node.message)} for node in nodes],
            "approval": next(iter(state.interrupts), None) if state else None,
            "unfinished": bool(state and state.next),
            # A crash or a failure can leave answers below the last message, off the branch.
            "below": [node.id for node in await chat.abranches(nodes[-1].id)] if nodes else [],
            "elsewhere": is_running and not (was_here or answers.draft(chat)),
        }

    @app.get("/api/chats/{chat_id}/changes")
    async def watch_chat(chat: MaybeNewChat, version: str | None = None, wait: bool = False):
        """The chat's version, and the draft if this process is answering. Then it never waits."""
        draft = answers.draft(chat)
        version = await chat.await_for_change(version, WAIT_SECONDS if wait and not draft else 0)
        return {"version": version, "draft": draft}

    @app.patch("/api/chats/{chat_id}")
    async def change_chat(chat: Chat, title: Line = None, archived: Flag = None):
        if title:
            await chat.arename(title)
        if archived is not None:
            await chat.aset_metadata({"archived": archived or None})

    @app.delete("/api/chats/{chat_id}")
    async def delete_chat(chat: Chat, message_count: int):
        if (await info_of(chat)).message_count != message_count:
            raise HTTPException(409, "This chat has just changed, so it was not deleted.")
        await chat.adelete()

    @app.post("/api/chats/{chat_id}/private")
    async def make_private(chat: MaybeNewChat):
        await chat.akeep_private()

    @app.post("/api/chats/{chat_id}/answer")
    async def start_answer(
        chat: MaybeNewChat,
        after: Given = None,
        text: Text = None,
        at: Line = None,
        approval: Line = None,
        approve: Flag = None,
    ):
        """Send `text`, edit the node `at` to `text`, regenerate from `at`, or decide an approval.

        With none of them, go on with a turn that is unfinished. `after` is the last node that the
        page shows, or "" for none.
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

        try:
            await answers.start(chat, read_input, at=at, after=after)
        except lsm.SessionBusyError:
            last = await chat.anodes(limit=1)
            if after in (None, last[0].id if last else ""):
                raise
            words = "This chat has moved on. Read what is new, and then try again."
            raise HTTPException(409, words) from None

    @app.post("/api/chats/{chat_id}/stop")
    async def stop_answer(chat: Chat):
        return await chat.astop()

    @app.post("/api/chats/{chat_id}/nodes/{node_id}/show")
    async def show_node(chat: Chat, node_id: str):
        """Switch to the node's branch, unless the chat is on it. Returns the node's position."""
        branch = [node.id for node in await chat.anodes()]
        if node_id in branch:
            return branch.index(node_id)
        await chat.aswitch(node_id)
        await chat.aset_metadata({"failed": None})
        # A branch that was left at an approval has to ask for it again.
        if any("HumanInTheLoop" in step for step in (await state_of(chat)).next):
            async with chat.arun() as run:
                await agent.ainvoke(None, run.config)
        return len(await chat.anodes(leaf=node_id)) - 1

    @app.patch("/api/chats/{chat_id}/nodes/{node_id}")
    async def like_answer(chat: Chat, node_id: str, liked: Flag = None):
        await chat.aset_metadata({"liked": liked or None}, at=node_id)

    @app.get("/api/chats/{chat_id}/view")
    async def read_view(chat: Chat, message_id: str):
        """What the model was sent when it wrote this message, and what that cost."""
        view = await chat.aview(message_id)
        call = next((call for call in await chat.acalls() if call.message_id == message_id), None)
        return {"messages": [*map(shown, view)], "call": call, "usage": await chat.ausage()}

    @app.post("/api/search")
    async def search(
        user: User,
        query: Annotated[str, Body(pattern=r"\S", max_length=1000)],
        titles: Limit = 5,
        messages: Limit = 20,
    ):
        return {
            "titles": await find_titles(user, query, titles),
            "messages": await find_messages(memory, user, query, messages),
        }

    @app.delete("/api/facts/{fact_id}")
    async def forget_fact(user: User, fact_id: str):
        await user.aforget(fact_id)

    @app.get("/api/memory")
    async def read_memory(user: User):
        return {
            "facts": await user.afacts(),
            "memory": await user.aread_block("memory"),
            "notes": await user.aentries("notes"),
        }

    @app.put("/api/memory/{label}")
    async def correct_memory(
        user: User, label: Label, text: Text, expected: Annotated[str, Body()], key: Given = None
    ):
        """`expected` is the text that the user began from."""
        try:
            await user.awrite_block(label, text, key=key, expected=expected)
        except lsm.RefusedError:
            if await saved_text(user, label, key) != expected:
                words = "Not saved, because it changed meanwhile. Choose what to keep."
                raise HTTPException(409, words) from None
            if label == "notes":
                raise
            words = (
                "That is too long: there is room for about 700 words. Shorten it, and save again."
            )
            raise HTTPException(422, words) from None

    @app.delete("/api/memory/{label}")
    async def erase_memory(
        user: User, label: Label, expected: Annotated[str, Body()], key: Given = None
    ):
        """`expected` is the text that the user agreed to erase."""
        if label == "notes" and not key:
            raise HTTPException(422, "Say which note to erase.")
        if await saved_text(user, label, key) != expected:
            words = "Not erased, because it changed meanwhile. Read it, and press Erase again."
            raise HTTPException(409, words)
        await user.aerase_block(label, key)

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app
