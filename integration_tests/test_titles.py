"""The automatic title follows the first question of the current branch."""

from langchain_core.messages import AIMessage, HumanMessage

from integration_tests.scripted import agent_of, thread


def title(memory, name="t"):
    return {info.id: info.title for info in memory.sessions()}[name]


def test_the_title_follows_edits_and_changes_of_branch(memory):
    agent, session = agent_of(memory), memory.session("t")
    agent.invoke({"messages": HumanMessage("Rome?", id="q")}, thread())
    to_rome = session.transcript()[-1].id
    agent.invoke({"messages": HumanMessage("Oslo?", id="q")}, session.config_at("q"))
    agent.invoke({"messages": "And then?"}, thread())
    assert title(memory) == "Oslo?"

    session.fork("copy", at=to_rome)
    assert title(memory, "copy") == "Rome?"
    session.checkout(to_rome)
    assert title(memory) == "Rome?"
    session.update(HumanMessage("Paris?", id="q"))
    assert title(memory) == "Paris?"
    session.checkout(None)
    assert title(memory) is None
    session.append([AIMessage("Hello."), HumanMessage(" "), "Bern?", "Soon?"])
    assert title(memory) == "Bern?"


def test_a_title_that_was_set_stays(memory):
    session = memory.session("t")
    session.append(HumanMessage("Rome?", id="q"))
    session.rename("Trips")
    session.update(HumanMessage("Paris?", id="q"))
    session.checkout(None)
    session.append("Oslo?")

    assert title(memory) == "Trips"


def test_a_chat_that_starts_with_only_attachments_is_named_after_them(memory):
    file = {"type": "file", "base64": "aGk=", "mime_type": "text/plain", "filename": "lease.txt"}
    image = {"type": "image", "base64": "aGk=", "mime_type": "image/png"}
    memory.session("t").append(HumanMessage([file, image], id="q"))
    memory.session("u").append(HumanMessage([file, {"type": "text", "text": "Read it"}]))
    assert (title(memory), title(memory, "u")) == ("[file: lease.txt] [image]", "Read it")

    memory.session("t").erase("q")
    assert title(memory) is None
