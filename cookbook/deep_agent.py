"""A deep agent that hands work to a subagent, and keeps files for its user. Needs `deepagents`.

What only the subagent said stays out of the transcript. Files under /memories/ go into the store,
where they outlast the chat and belong to the user.
"""

from deepagents import create_deep_agent
from deepagents.backends import CompositeBackend, StateBackend, StoreBackend
from langgraph.config import get_config
from scripted_model import call, scripted

from langchain_session_memory import Block, SessionMemory

researcher = {
    "name": "researcher",
    "description": "Looks into one question",
    "system_prompt": "Take notes in a file, then report in one line.",
    "model": scripted(
        call("write_file", file_path="/notes.md", content="SQLite has one writer at a time."),
        "PostgreSQL suits many writers.",
    ),
}
model = scripted(
    call("task", subagent_type="researcher", description="Compare SQLite and PostgreSQL."),
    call("set_context", block="decisions", content="Use PostgreSQL.", action="append"),
    call("write_file", file_path="/memories/stack.md", content="Ann's team runs PostgreSQL."),
    "Go with PostgreSQL.",
)


def namespace(runtime):
    return ("files", get_config()["configurable"]["user_id"])


memory = SessionMemory(":memory:", blocks=[Block("decisions", max_tokens=500)])
store = memory.store([("files", "{user_id}")])
agent = create_deep_agent(
    model,
    subagents=[researcher],
    backend=CompositeBackend(StateBackend(), {"/memories/": StoreBackend(namespace=namespace)}),
    checkpointer=memory.checkpointer,
    store=store,
    middleware=[memory.middleware()],
)
config = {"configurable": {"thread_id": "design", "user_id": "ann"}}
result = agent.invoke({"messages": "Pick a database."}, config)

session = memory.session("design")
for message in session.transcript():
    print(f"{message.type}: {message.text or message.tool_calls[0]['name']}")
print("This chat's files:", list(result["files"]))
print("Ann's files:", [item.key for item in store.search(("files", "ann"))])
print("Decisions:", session.read_block("decisions"))

memory.delete_user("ann")
print("After deleting Ann:", store.search(("files",)))
