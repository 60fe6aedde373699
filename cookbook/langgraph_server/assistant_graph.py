"""An agent for LangGraph's server. Run `langgraph dev` in this folder."""

from langchain.agents import create_agent
from scripted_model import call, scripted

from langchain_session_memory import Block, SessionMemory

memory = SessionMemory(
    "server.db",
    blocks=[Block("facts", description="Facts about the user", scope="user")],
    groups=["tenant_id"],
    require_user=True,
)
# langgraph.json names these two, and the server hands them to every graph.
checkpointer = memory.checkpointer
store = memory.store([("memories", "{user_id}"), ("files", "{tenant_id}")])

model = scripted(call("set_context", block="facts", content="Likes tea."), "Noted.")
agent = create_agent(model, middleware=[memory.middleware()])
