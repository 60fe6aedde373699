"""What a model provider does itself: deferred and hosted tools, summaries and paused turns."""

import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ProviderToolSearchMiddleware
from langchain_anthropic import middleware as anthropic
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver

from integration_tests.compacting import exchanges, talk, work
from integration_tests.scripted import Scripted, agent_of, thread
from langchain_session_memory import Compaction

SUMMARIES = {
    "claude": {"type": "compaction", "content": "Their summary."},
    "openai": {"type": "compaction", "id": "cmp_1", "encrypted_content": "Their summary."},
    "wrapped": {
        "type": "non_standard",
        "value": {"type": "compaction", "content": "Their summary."},
    },
}


def summarising(block):
    return AIMessage([block, {"type": "text", "text": "Done."}])


def long_chat(turns):
    return [kind(f"{n} {'the ' * 200}") for n in range(turns) for kind in (HumanMessage, AIMessage)]


@pytest.mark.parametrize("provider", ["claude", "responses"])
@pytest.mark.parametrize("piped", [False, True])
def test_deferred_tools_take_no_room(memory, models, stand_ins, provider, piped):
    extras = {"description": "the " * 2000, "extras": {"defer_loading": True}}
    tools = [StructuredTool.from_function(lambda: "", name=f"t{n}", **extras) for n in range(3)]

    if piped:
        (memory.prompt() | models[provider].bind_tools(tools)).invoke("Hello", thread())
    else:
        middleware = [ProviderToolSearchMiddleware(), memory.middleware()]
        talk(agent_of(memory, models[provider], tools, middleware=middleware), [0])

    assert memory.session("t").calls()[-1].tokens["tools"] < 1000


@pytest.mark.parametrize(
    ("trace", "summaries"),
    [
        ({"content": "Found."}, 1),
        ({"content": [{"type": "web_search_call", "id": "ws_1"}]}, 0),
        ({"content": [{"type": "mcp_call", "id": "mcp_1"}]}, 0),
        ({"content": [{"type": "server_tool_use", "id": "s", "name": "web_search"}]}, 0),
        ({"content": "Found.", "response_metadata": {"grounding_metadata": {"q": 1}}}, 0),
    ],
)
def test_pages_that_a_hosted_tool_read_are_not_conversation(open_memory, trace, summaries):
    usage = {"input_tokens": 20_000, "output_tokens": 1, "total_tokens": 20_001}
    settings = Compaction(lambda _: "Ours.", after_tokens=9000, tail_tokens=100)
    memory = open_memory(compaction=settings)
    memory.session("t").append(long_chat(15))

    talk(agent_of(memory, Scripted(replies=[AIMessage(**trace, usage_metadata=usage)])), [0, 1])

    assert len(memory.session("t").summaries()) == summaries


@pytest.mark.parametrize("block", SUMMARIES.values(), ids=SUMMARIES)
@pytest.mark.parametrize(("turns_after", "is_cut"), [(2, False), (20, True)])
def test_a_providers_summary_stays_and_what_it_covers_is_free(memory, block, turns_after, is_cut):
    model = Scripted(profile={"max_input_tokens": 4000})
    messages = [*long_chat(20), HumanMessage("More."), summarising(block), *long_chat(turns_after)]

    agent_of(memory, model).invoke({"messages": [*messages, "Go on."]}, thread())

    assert any(
        block in message.content for message in model.requests[-1] if message.text == "Done."
    )
    assert (len(model.requests[-1]) <= len(messages)) == is_cut
    assert memory.session("t").view() == model.requests[-1]


@pytest.mark.parametrize("content", [None, "the " * 9000], ids=["failed", "too large"])
def test_a_providers_summary_that_is_of_no_use_gives_way(memory, content):
    model = Scripted(profile={"max_input_tokens": 4000})
    useless = summarising({"type": "compaction", "content": content})

    agent_of(memory, model).invoke({"messages": [*long_chat(20), "So?", useless, "On."]}, thread())

    assert sum(len(str(message.content).split()) for message in model.requests[-1]) < 4000


def test_each_answer_of_a_paused_turn_keeps_its_thinking_and_its_record(memory, models, stand_ins):
    service, reasons = stand_ins["claude"], ["pause_turn", "pause_turn", "end_turn", "end_turn"]
    answer = service.answer
    service.answer = lambda *given: answer(*given) | {"stop_reason": reasons.pop(0)}
    if not hasattr(anthropic, "AnthropicPauseTurnMiddleware"):
        pytest.skip("This langchain-anthropic cannot continue a paused turn.")
    middleware = [memory.middleware(), anthropic.AnthropicPauseTurnMiddleware()]

    talk(agent_of(memory, models["claude"], middleware=middleware), [0, 1])

    session = memory.session("t")
    calls, answers = session.calls(), [m for m in session.transcript() if m.type == "ai"]
    assert len(service.thinking) == 3
    assert [call.message_id for call in calls] == [message.id for message in answers]
    assert [len(session.view(call)) for call in calls] == [1, 2, 3, 5]
    assert [call.prefix_change for call in calls] == [None] * 4


@pytest.mark.parametrize("version", ["v0", "v1", "responses/v1"])
@pytest.mark.parametrize("provider", ["responses", "chained", "gemini"])
def test_reasoning_from_before_an_erasure_is_not_sent(memory, models, stand_ins, provider, version):
    def reasoning():
        return service.read.count('"rs_') + service.read.count("Gemini thinks")

    service, session = stand_ins[provider], memory.session("t")
    agent = agent_of(
        memory, models[provider].model_copy(update={"output_version": version}), [work]
    )
    talk(agent, [0])
    service.steps = 1
    secret = agent.invoke({"messages": "The PIN is 4711096385."}, thread())["messages"][2]

    session.erase(secret.id)
    talk(agent, [1])
    assert "4711096385" not in service.read
    assert reasoning() == 1  # The first answer is older than what was erased.
    assert service.read.count("Z2VtaW5p") == (provider == "gemini")  # Its signature.
    assert "rs_" not in str([message.content for message in session.view()[2:]])

    # What is newer than the erasure stays, also in a request that has changed.
    talk(agent_of(memory, models[provider], system_prompt="Changed."), [2])
    assert reasoning() == 1


def test_an_opaque_summary_that_another_checkpointer_holds_is_not_sent_after_an_erasure(memory):
    model = Scripted(replies=[summarising(SUMMARIES["openai"])])
    agent = create_agent(model, checkpointer=InMemorySaver(), middleware=[memory.middleware()])
    messages = [
        HumanMessage("The PIN is 4711096385.", id="pin"),
        *long_chat(20)[1:],
        HumanMessage("So?"),
    ]
    memory.session("t").append(messages)
    agent.invoke({"messages": memory.session("t").history()}, thread())

    memory.session("t").erase("pin")
    model.profile = {"max_input_tokens": 4000}
    talk(agent, [0])

    assert "Their summary." not in str(model.requests[-1])
    assert sum(len(message.text.split()) for message in model.requests[-1]) < 4000


def test_an_erased_call_and_its_result_have_one_name_for_gemini(memory, models, stand_ins):
    service, agent = stand_ins["gemini"], agent_of(memory, models["gemini"], [work])
    service.steps = 1
    memory.session("t").append(exchanges(1))
    memory.session("t").erase(talk(agent, [1])["messages"][-3].id)

    talk(agent, [2])

    parts = [part for _, parts in json.loads(service.read)[1] for part in parts]
    names = [
        p[key]["name"] for p in parts for key in ("functionCall", "functionResponse") if key in p
    ]
    assert len(names) == 2
    assert names[0] == names[1]
