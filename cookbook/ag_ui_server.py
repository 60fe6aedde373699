"""An agent behind AG-UI, for CopilotKit or any other client of that protocol.

It needs the extra `ag-ui`. Serve it with: uvicorn --app-dir cookbook ag_ui_server:app
Run as a script, it plays a page that asks, approves a refund, and loads the thread again.
"""

import json
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException
from fastapi.testclient import TestClient
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from scripted_model import call, scripted

from langchain_session_memory import SessionMemory, add_ag_ui_routes

USERS = {"Bearer adas-token": "ada"}


def signed_in(authorization: Annotated[str, Header()] = ""):
    """A placeholder for your sign-in."""
    if authorization not in USERS:
        raise HTTPException(401, "Sign in first.")
    return USERS[authorization]


def refund(order: str):
    """Refund an order."""
    return f"Refunded {order}."


memory = SessionMemory(":memory:", require_user=True)
agent = create_agent(
    scripted(call("refund", order="A-17"), "The money is on its way."),
    [refund],
    checkpointer=memory.checkpointer,
    middleware=[HumanInTheLoopMiddleware({"refund": True}), memory.middleware()],
)
app = FastAPI()
add_ag_ui_routes(app, agent, memory, user=signed_in)

if __name__ == "__main__":
    page = TestClient(app, headers={"Authorization": "Bearer adas-token"})

    def run(**body):
        """The last event of a run."""
        answer = page.post("/agent", json={"threadId": "t1", "runId": "r", "messages": [], **body})
        return json.loads(answer.text.rpartition("data: ")[2])

    paused = run(messages=[{"id": "q1", "role": "user", "content": "Refund A-17, please."}])
    (thread,) = page.get("/agent/threads").json()
    print(f"{thread['title']!r} is {thread['status']}.")

    (asked,) = paused["outcome"]["interrupts"]
    approval = {"decisions": [{"type": "approve"}]}
    run(resume=[{"interruptId": asked["id"], "status": "resolved", "payload": approval}])
    for message in page.get("/agent/threads/t1").json()["messages"]:
        print(f"{message['role']}: {message['content'] or 'calls a tool'}")
