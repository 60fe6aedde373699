"""Messages that are sent again, or taken back, through graphs and from outside them."""

from typing import Annotated, TypedDict

import pytest
from deepagents._messages_reducer import _messages_delta_reducer as deep_reducer
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, MessagesState, StateGraph, add_messages

from integration_tests.scripted import Scripted, agent_of, texts, thread
from integration_tests.test_graphs import DURABILITY, deep, state_of
from integration_tests.test_recording import children, talk
from langchain_session_memory import Compaction, InvalidInputError, is_summary

USAGE = {"input_tokens": 9, "output_tokens": 2, "total_tokens": 11}


def as_json(messages):
    return [{"id": m.id, "role": m.type, "content": m.content} for m in messages]


def echo(state):
    return {"messages": AIMessage(f"re: {state['messages'][-1].text}")}


def with_subgraph(memory, seen=None, private=False):
    """A subgraph with its own memory. A private one shares no message with its parent."""

    def answer(state):
        ([] if seen is None else seen).append(texts(state["messages"]))
        return echo(state)

    inner = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile(True)

    def ask(state):
        reply = inner.invoke({"messages": str(state["messages"][-1].text)})["messages"][-1]
        return {"messages": AIMessage(reply.content)}

    outer = StateGraph(MessagesState).add_node("guide", ask if private else inner)
    return outer.add_edge(START, "guide").compile(memory.checkpointer)


@DURABILITY
@pytest.mark.parametrize("form", [str, lambda text: [("user", text)]], ids=["text", "pair"])
def test_a_deep_agents_raw_input_has_the_transcripts_id_for_good(memory, form, durability):
    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(deep_reducer, snapshot_frequency=3)]

    graph = StateGraph(State).add_node(echo).add_edge(START, "echo").compile(memory.checkpointer)
    for _ in range(4):
        graph.invoke({"messages": form("yes")}, thread(), durability=durability)
        ids = [message.id for message in memory.session("t").transcript()]
        assert [message.id for message in graph.get_state(thread()).values["messages"]] == ids
    assert len(set(ids) - {None}) == 8


def test_a_deep_agents_raw_input_can_be_edited(memory):
    agent, session = deep(memory), memory.session("t")
    for text in ("q1", "q2"):
        agent.invoke({"messages": text}, thread())
    edited = HumanMessage("edited", id=session.transcript()[2].id)

    agent.invoke({"messages": [edited]}, session.config_at(edited.id))

    assert (
        texts(session.transcript()) == state_of(agent) == ["q1", "re: q1", "edited", "re: edited"]
    )


@pytest.mark.parametrize("build", [agent_of, deep])
def test_json_sent_to_a_graph_reads_back_as_sent_and_wipes_no_usage(memory, build):
    graph, session = build(memory), memory.session("t")
    session.append(["q1", AIMessage("a1", id="a1", usage_metadata=USAGE, name="bot")])
    for more in ({}, {"name": "bot"}):
        question, answer, *rest = as_json(session.history())
        graph.invoke({"messages": [question, answer | more, *rest, "again"]}, thread())
        assert graph.get_state(thread()).values["messages"][1].usage_metadata is None
        assert session.transcript()[1].usage_metadata == USAGE

    session.update(AIMessage("a1", id="a1"))
    assert session.transcript()[1].usage_metadata is None
    assert len(session.transcript()) == 6


@pytest.mark.parametrize("through", ["graph", "append"])
@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.usefixtures("either_state")
def test_a_summary_that_comes_back_as_json_is_still_the_summary(open_memory, through, folded):
    compaction = Compaction(lambda _: "gist", tail_tokens=1)
    memory, model = open_memory(compaction=compaction, token_counter=len), Scripted()
    session, agent = memory.session("t"), agent_of(memory, model)
    session.append([(role, f"{n} " * 200) for n in range(5) for role in ("user", "ai")])
    session.compact()
    if folded:
        agent.invoke({"messages": "fold"}, thread())
    before, history = session.transcript(), session.history()

    if through == "append":
        session.append(as_json(history))
    agent.invoke({"messages": [*as_json(history * (through == "graph")), "more"]}, thread())

    assert texts(session.transcript()) == [*texts(before), "more", "re: more"]
    sent = [text for text in texts(model.requests[-1]) if text != "Understood."]
    assert sent == [*texts(history), "more"]
    assert [m for m in session.history() if is_summary(m)] == [session.summaries()[0].message]


def test_langchains_summary_that_comes_back_as_json_is_no_message(memory):
    theirs = SummarizationMiddleware(Scripted(), trigger=("messages", 5), keep=("messages", 2))
    agent, session = agent_of(memory, middleware=[theirs]), memory.session("t")
    for text in ("q1", "q2", "q3"):
        agent.invoke({"messages": text}, thread())

    assert len(session.append(as_json(session.history()))) == len(session.history()) - 1
    assert len(session.transcript()) == 6


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        pytest.param(["q1 a1", "q2 a1"], "q1 a1 q2 a1", id="cached reply"),
        pytest.param(["q1 a1", "q2", "a1"], "q1 a1 q2 a1", id="cached reply on its own"),
        pytest.param(["q1 a1 q2 a1"], "q1 a1 q2 a1", id="cached reply in one call"),
        pytest.param(["q1 a1 a2", "q2 a1 a2"], "q1 a1 a2 q2 a1 a2", id="cached steps"),
        pytest.param(["q1 a1 q2", "q1 a1 q2 a1"], "q1 a1 q2 a1", id="history, then cached reply"),
        pytest.param(["q1 a1", "q2 a1", "q2 a1"], "q1 a1 q2 a1", id="cached reply sent twice"),
        pytest.param(["a0 q1 a1 q2", "a0 q1 a1"], "a0 q1 a1 q2", id="stale history"),
        pytest.param(["q1 a1 q2 a1"] * 2, "q1 a1 q2 a1", id="history with a cached reply"),
        pytest.param(["q1 q1 a1 a1"], "q1 a1", id="doubled in one call"),
    ],
)
def test_a_known_answer_is_new_only_after_an_open_question(memory, calls, expected):
    for names in calls:
        memory.chat_history("t").add_messages(talk(*names.split()))

    assert texts(memory.session("t").transcript()) == expected.split()


def test_the_history_behind_a_new_system_message_adds_only_that(memory):
    session = memory.session("t")
    session.append(talk("a0", "q1", "a1"))
    session.append([SystemMessage("rules"), *session.history()])

    assert texts(session.transcript()) == ["a0", "q1", "a1", "rules"]


def test_a_question_sent_again_after_a_checkout_gets_a_second_answer(memory):
    session = memory.session("t")
    session.append([*talk("q1", "a1"), HumanMessage("q2", id="q2", name="ann"), *talk("a2")])
    session.checkout("a1")
    session.append(as_json(talk("q2", "again")))

    assert texts(session.transcript()) == ["q1", "a1", "q2", "again"]
    assert children(session, "q2") == ["a2", "again"]


def test_ids_that_differ_only_at_their_end_are_two_messages(memory):
    session, ids = memory.session("t"), ["m" * 256 + end for end in ("", "a", "b")]
    for name in ids:
        session.append(HumanMessage(f"text {name[256:]}", id=name))
    session.update(HumanMessage("revised", id=ids[1]))

    assert [session.transcript(name)[-1].text for name in ids] == ["text ", "revised", "text b"]


@pytest.mark.parametrize("through", ["input", "update_state"])
def test_a_caller_who_removes_several_turns_rewinds(memory, through):
    agent, session = agent_of(memory), memory.session("t")
    session.append(talk("q1", "a1", "q2", "a2", "q3", "a3"))
    change = {"messages": [*map(RemoveMessage, ("q2", "a2", "q3", "a3")), *talk("q4")]}

    agent.invoke(change, thread()) if through == "input" else agent.update_state(thread(), change)

    assert texts(session.transcript())[:3] == ["q1", "a1", "q4"]


def test_taking_back_a_question_keeps_what_was_trimmed_before_it(memory):
    agent, session = agent_of(memory), memory.session("t")
    session.append(talk("q1", "a1", "q2", "a2", "q3"))
    for removed in (["a1", "q2", "a2"], ["q3"]):
        agent.update_state(thread(), {"messages": [*map(RemoveMessage, removed)]}, "model")

    assert texts(session.transcript()) == ["q1", "a1", "q2", "a2"]


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("pruned", [False, True])
def test_a_checkout_rewinds_a_subgraph_with_its_own_memory(memory, private, pruned):
    seen = []
    graph, session = with_subgraph(memory, seen, private), memory.session("t")
    for text in ("q1", "q2"):
        graph.invoke({"messages": text}, thread())
    _, first, _, second = session.transcript()
    if pruned:
        memory.prune_checkpoints()

    session.checkout(first.id)
    graph.invoke({"messages": "q3"}, thread())
    assert seen[-1] == ["q1", "re: q1", "q3"]

    if not (private and pruned):
        session.checkout(second.id)
        graph.invoke({"messages": "q4"}, thread())
        assert (
            seen[-1] == texts(session.transcript())[:-1] == ["q1", "re: q1", "q2", "re: q2", "q4"]
        )


def test_an_append_under_another_messages_key_is_refused_until_the_graph_has_run(open_memory):
    class State(TypedDict):
        chat: Annotated[list, add_messages]

    builder = StateGraph(State).add_node("idle", lambda _: None).add_edge(START, "idle")
    builder.compile(open_memory().checkpointer).invoke({"chat": "q1"}, thread())
    memory = open_memory(messages_key="chat")

    with pytest.raises(InvalidInputError, match="messages_key"):
        memory.session("t").append("lost")
    builder.compile(memory.checkpointer).invoke({"chat": "q2"}, thread())
    memory.session("t").append("q3")
    assert texts(memory.session("t").transcript()) == ["q1", "q2", "q3"]


@DURABILITY
@pytest.mark.parametrize("question", [str, HumanMessage])
def test_a_delta_channel_that_becomes_the_messages_key_brings_its_messages(
    open_memory, question, durability
):
    class State(TypedDict):
        chat: Annotated[list, DeltaChannel(deep_reducer)]

    builder = StateGraph(State).add_node("say", lambda _: {"chat": [AIMessage("a")]})
    builder.add_edge(START, "say")
    old, memory = open_memory(), open_memory(messages_key="chat")
    builder.compile(old.checkpointer).invoke({"chat": [question("q1")]}, thread())
    graph, session = builder.compile(memory.checkpointer), memory.session("t")

    with pytest.raises(InvalidInputError, match="messages_key"):
        session.append("lost")
    graph.invoke({"chat": [question("q2")]}, thread(), durability=durability)
    session.append("q3")
    assert texts(session.transcript()) == ["q1", "a", "q2", "a", "q3"]
    assert texts(graph.get_state(thread()).values["chat"]) == texts(session.transcript())


def test_the_messages_of_the_earlier_key_never_overwrite_a_delta_channel(open_memory):
    class State(MessagesState):
        chat: Annotated[list, DeltaChannel(deep_reducer)]

    builder = StateGraph(State).add_node("idle", lambda _: None).add_edge(START, "idle")
    given = {"messages": "note", "chat": [HumanMessage("q1")]}
    builder.compile(open_memory().checkpointer).invoke(given, thread())
    memory = open_memory(messages_key="chat")
    builder.compile(memory.checkpointer).invoke({"chat": [HumanMessage("q2")]}, thread())

    with pytest.raises(InvalidInputError, match="messages_key"):
        memory.session("t").append("lost")


def test_a_dict_that_a_node_wrote_to_a_delta_channel_stays_a_dict(memory):
    def extended(held, writes):
        return [*held, *(item for write in writes for item in write)]

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(extended)]

    event = {"type": "user", "content": "clicked"}
    builder = StateGraph(State).add_node("log", lambda _: {"messages": [dict(event)]})
    graph = builder.add_edge(START, "log").compile(checkpointer=memory.checkpointer)
    graph.invoke({"messages": []}, thread())

    assert graph.get_state(thread()).values["messages"] == [event]
