"""An agent for LangGraph's server. Run `langgraph dev` in this folder."""

from langchain.agents import create_agent
from scripted_model import call, scripted

from langchain_session_memory import Block, SessionMemory

memory = SessionMemory(
    "server.db",
    blocks=[Block("facts", description="Facts about the user", scope="user")],
    require_user=True,
)
checkpointer = memory.checkpointer  # The server hands it to every graph; langgraph.json names it.

model = scripted(call("set_context", block="facts", content="Likes tea."), "Noted.")
agent = create_agent(model, middleware=[memory.middleware()])
