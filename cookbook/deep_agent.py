"""A deep agent that hands work to a subagent. Needs `deepagents`.

What only the subagent said stays out of the transcript.
"""

from deepagents import create_deep_agent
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
    "Go with PostgreSQL.",
)

memory = SessionMemory(":memory:", blocks=[Block("decisions", max_tokens=500)])
agent = create_deep_agent(
    model,
    subagents=[researcher],
    checkpointer=memory.checkpointer,
    middleware=[memory.middleware()],
)
result = agent.invoke({"messages": "Pick a database."}, {"configurable": {"thread_id": "design"}})

session = memory.session("design")
for message in session.transcript():
    print(f"{message.type}: {message.text or message.tool_calls[0]['name']}")
print("Files:", list(result["files"]))
print("Decisions:", session.read_block("decisions"))
