"""A hand-built graph. The compaction node keeps its state small; the transcript keeps it all."""

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from scripted_model import scripted

from langchain_session_memory import Block, Compaction, SessionMemory, is_summary

model = scripted("Check the logs, change one thing, and measure again. " * 10)
summarizer = scripted("The user is debugging a slow service, one step at a time.")

memory = SessionMemory(
    ":memory:",
    blocks=[Block("soul", provider="You are a patient debugging partner.")],
    # Tiny limits, so that a short talk is compacted.
    compaction=Compaction(summarizer, after_tokens=1000, tail_tokens=200, protect_head=2),
)
respond = memory.prompt() | model.bind_tools(memory.tools())

builder = StateGraph(MessagesState)
builder.add_node("compact", memory.compaction_node())
builder.add_node("model", lambda state: {"messages": respond.invoke(state)})
builder.add_node("tools", ToolNode(memory.tools()))
builder.add_edge(START, "compact")
builder.add_edge("compact", "model")
builder.add_conditional_edges("model", tools_condition)
builder.add_edge("tools", "model")
graph = builder.compile(checkpointer=memory.checkpointer)

config = {"configurable": {"thread_id": "debugging"}}
for step in range(1, 13):
    state = graph.invoke({"messages": f"Step {step} did not help. What next?"}, config)

print("Messages in the graph's state:", len(state["messages"]))
print("Summaries among them:", sum(map(is_summary, state["messages"])))
print("Messages in the transcript:", len(memory.session("debugging").transcript()))
