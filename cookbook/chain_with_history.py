"""A chain with no graph. An agent then continues the same conversation."""

from langchain.agents import create_agent
from langchain_core.runnables.history import RunnableWithMessageHistory
from scripted_model import scripted

from langchain_session_memory import Block, SessionMemory

model = scripted("Try Lisbon.", "Go in May.", "Four days will do.")
memory = SessionMemory(":memory:", blocks=[Block("soul", provider="You plan short trips.")])

chain = RunnableWithMessageHistory(memory.prompt() | model, memory.chat_history)
for question in ["Where should I go?", "When?"]:
    chain.invoke(question, {"configurable": {"session_id": "trip"}})

agent = create_agent(model, checkpointer=memory.checkpointer, middleware=[memory.middleware()])
agent.invoke({"messages": "For how long?"}, {"configurable": {"thread_id": "trip"}})

for message in memory.chat_history("trip").messages:
    print(f"{message.type}: {message.text}")
