"""A support agent with one knowledge base for everyone, and a memory for each customer."""

from langchain.agents import create_agent
from scripted_model import call, scripted

from langchain_session_memory import Block, DatabaseSearch, SessionMemory

ARTICLES = {
    "refunds": "Annual plans are refunded in full within 30 days.",
    "exports": "Export your data as CSV under Settings.",
}

memory = SessionMemory(
    ":memory:",
    blocks=[
        Block("soul", provider="You are a support agent. Look things up before you answer."),
        Block("customer", description="Facts about the customer", max_tokens=500, scope="user"),
        Block("articles", description="Help articles", provider=DatabaseSearch(), scope="global"),
    ],
    recall="user",  # search_history reaches the customer's other tickets too.
    require_user=True,
)
for key, text in ARTICLES.items():
    memory.session("setup").write_block("articles", text, key=key)

model = scripted(
    call("set_context", block="customer", content="Has an annual plan.", action="append"),
    call("search_context", block="articles", query="refund"),
    "Yes, in full, within 30 days.",
)
agent = create_agent(model, checkpointer=memory.checkpointer, middleware=[memory.middleware()])

result = agent.invoke(
    {"messages": "I am on the annual plan. Can I get a refund?"},
    {"configurable": {"thread_id": "ticket-1", "user_id": "customer-1"}},
)
for message in result["messages"]:
    print(f"{message.type}: {message.text or message.tool_calls[0]['name']}")

for ticket, user_id in [("ticket-2", "customer-1"), ("ticket-3", "customer-2")]:
    known = memory.session(ticket, user_id).read_block("customer")
    print(f"A new ticket from {user_id} starts with: {known!r}")
