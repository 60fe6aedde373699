"""An async chat service on PostgreSQL. Needs the `postgres` extra, `fastapi` and `httpx`.

Set SESSION_MEMORY_DB to a postgresql:// URL, then:

python cookbook/chat_service.py                 # talks to itself, with no port
uvicorn --app-dir cookbook chat_service:app     # serves
"""

import os
import sys
import uuid
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, Query
from fastapi.responses import JSONResponse
from langchain.agents import create_agent
from scripted_model import scripted

from langchain_session_memory import NotFoundError, OwnershipError, Session, SessionMemory

memory = SessionMemory(os.environ.get("SESSION_MEMORY_DB") or sys.exit("Set SESSION_MEMORY_DB."))
agent = create_agent(
    scripted("Noted."), checkpointer=memory.checkpointer, middleware=[memory.middleware()]
)


@asynccontextmanager
async def lifespan(app):
    async with memory:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(NotFoundError)
@app.exception_handler(OwnershipError)
async def not_found(request, error):
    return JSONResponse({"detail": "Not found"}, status_code=404)


async def open_chat(chat_id: str, x_user: Annotated[str, Header(min_length=1)]):
    # The header stands in for your authentication.
    session = memory.session(chat_id, x_user)
    # The checkpointer records anyone's input, so turn strangers away before the run.
    await session.atranscript(limit=0)
    return session


Chat = Annotated[Session, Depends(open_chat)]


@app.post("/chats/{chat_id}/messages")
async def send(chat: Chat, text: Annotated[str, Body(embed=True)]):
    config = {"configurable": {"thread_id": chat.id, "user_id": chat.user_id}}
    state = await agent.ainvoke({"messages": text}, config)
    return {"text": state["messages"][-1].text}


@app.get("/chats/{chat_id}/messages")
async def page(
    chat: Chat, before: str | None = None, limit: Annotated[int, Query(ge=1, le=200)] = 50
):
    """The newest messages. Pass `older` back as `before` for the page that precedes them."""
    messages = await chat.atranscript(limit=limit, before=before)
    return {
        "messages": [{"id": m.id, "role": m.type, "text": m.text} for m in messages],
        "older": messages[0].id if len(messages) == limit else None,
    }


if __name__ == "__main__":
    from fastapi.testclient import TestClient

    path = f"/chats/{uuid.uuid4()}/messages"
    with TestClient(app, headers={"X-User": "user-1"}) as client:
        for text in ["One.", "Two.", "Three."]:
            client.post(path, json={"text": text}).raise_for_status()
        refused = client.post(path, json={"text": "Let me in."}, headers={"X-User": "user-2"})
        print("Another user gets:", refused.status_code)

        query = {"limit": 4}
        while query:
            found = client.get(path, params=query).json()
            print("Page:", *(message["text"] for message in found["messages"]))
            query = found["older"] and {"limit": 4, "before": found["older"]}
