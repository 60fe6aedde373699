"""Each real client's structured output carries facts, and recall notes keep its thinking valid."""

import json

import pytest
from langchain_core.messages import HumanMessage

from integration_tests.learning import about, said
from integration_tests.scripted import agent_of, thread

FACTS = {"facts": [{"text": "Likes tea.", "source": "m", "quote": "I like tea"}, {"text": "Bad"}]}


@pytest.mark.parametrize("provider", ["claude", "bedrock", "chat", "responses", "gemini"])
def test_a_real_client_extracts(open_memory, models, stand_ins, provider):
    service = stand_ins[provider]

    def answer(body, number, _, usual=service.answer):
        """A call of the schema's tool if the client sent one, or else the JSON as text."""
        has_tool = bool(body.get("tools") or body.get("toolConfig"))
        text = json.dumps(usual(body, number, has_tool)).replace('"work"', '"UserFacts"')
        text = text.replace('"Done."', json.dumps(json.dumps(FACTS)))
        return json.loads(text.replace('{"number": 1}', json.dumps(FACTS)))

    service.answer = answer
    memory = open_memory(**about(models[provider]))
    memory.session("a", "ada").append(HumanMessage("I like tea", id="m"))

    assert (memory.learn(), said(memory)) == (1, ["Likes tea."])
    assert "copied exactly." in json.dumps(
        {**service.bodies[0], "messages": 0, "input": 0, "contents": 0}
    )
    assert memory.session("a").calls()[0].usage["output_tokens"] == 5


def test_claude_keeps_its_thinking_across_recall_notes(open_memory, models, stand_ins):
    memory = open_memory(recall="user")
    memory.session("old", "ada").append(["My dog is called Biscuit", "I live in Oslo"])
    agent = agent_of(memory, models["claude"], middleware=[memory.middleware(recall_tokens=500)])
    for text in ("What is my dog called?", "Where do I live?", "thanks"):
        agent.invoke({"messages": text}, thread("new", user_id="ada"))
    service = stand_ins["claude"]
    assert (service.read.count("<past_messages>"), len(service.thinking)) == (2, 2)
