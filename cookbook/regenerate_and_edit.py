"""The three buttons of a chat window: regenerate, edit, and switch between versions."""

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from scripted_model import scripted

from langchain_session_memory import SessionMemory

memory = SessionMemory(":memory:")
agent = create_agent(scripted("Biscuit.", "Pixel.", "Rex."), checkpointer=memory.checkpointer)
session = memory.session("names")


def show(step):
    print(f"{step}: {' '.join(message.text for message in session.transcript())}")


agent.invoke({"messages": "Name my cat."}, {"configurable": {"thread_id": session.id}})
show("Asked")
question = session.transcript()[0]

agent.invoke(None, session.config_at(question.id))
show("Regenerated")
answers = session.branches(question.id)

edited = HumanMessage("Name my dog.", id=question.id)
agent.invoke({"messages": [edited]}, session.config_at(question.id))
show("Edited")

session.checkout(answers[0].id)
show("Switched back")

for node in session.branches(None):
    print(node.message.text, [child.message.text for child in session.branches(node.id)])
