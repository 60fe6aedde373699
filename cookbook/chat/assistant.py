"""The agent behind the app, and its memory."""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool

from langchain_session_memory import Block, Compaction, DatabaseSearch, Facts, SessionMemory

ROLE = "You are a concise personal assistant. Write plain text. Save what you are asked to."


@tool
def send_email(to: str, subject: str, body: str) -> str:
    """Send an email. The user is asked to approve it first."""
    return f"Approved for {to}. This demo has no mail server, so nothing left the machine."


def build(database, model):
    memory = SessionMemory(
        database,
        require_user=True,
        recall="user",
        blocks=[
            Block("role", provider=ROLE),
            # The wait is short, so that there is soon something to see. The default is a minute.
            Block("facts", provider=Facts(model, idle_seconds=3), scope="user"),
            Block("memory", description="Saved on request", max_tokens=1000, scope="user"),
            Block("notes", description="Longer notes", provider=DatabaseSearch(), scope="user"),
        ],
        compaction=Compaction(model),
    )
    approvals = HumanInTheLoopMiddleware({"send_email": True})
    agent = create_agent(
        model,
        [send_email],
        checkpointer=memory.checkpointer,
        middleware=[approvals, memory.middleware(recall_tokens=1000)],
    )
    return memory, agent
