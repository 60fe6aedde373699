"""A personal assistant that recalls what its user said in other chats, by meaning and by date.

The embedding model is real. See `minilm.py` for what it needs.
"""

from datetime import UTC, datetime, timedelta

from langchain.agents import create_agent
from minilm import MiniLM
from scripted_model import call, scripted

from langchain_session_memory import Block, SessionMemory

EARLIER = {
    40: ["The Volvo needs new brakes, so it is at the workshop.", "I hope that it is quick."],
    12: ["My sister is getting married in June.", "Congratulations! Will you give a speech?"],
    3: ["I have started baking sourdough.", "Feed the starter every day, and be patient."],
}

with SessionMemory(
    ":memory:",
    blocks=[Block("soul", provider="You are a personal assistant. Look up what you were told.")],
    embeddings=MiniLM(),
    recall="user",
    require_user=True,
) as memory:
    for days, (question, answer) in EARLIER.items():
        chat, then = memory.session(f"{days} days ago", "ann"), datetime.now(UTC) - timedelta(days)
        chat.append([("human", question), ("ai", answer)], created_at=then)
    memory.session("bob's chat", "bob").append("My car is a Fiat.")

    model = scripted(call("search_history", query="my car"), "Your Volvo needed new brakes.")
    agent = create_agent(model, checkpointer=memory.checkpointer, middleware=[memory.middleware()])
    result = agent.invoke(
        {"messages": "What did I say about my car?"},
        {"configurable": {"thread_id": "today", "user_id": "ann"}},
    )
    for message in result["messages"]:
        print(f"{message.type}: {message.text or message.tool_calls[0]['name']}")
