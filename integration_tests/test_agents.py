"""Several agents in one session: each has its own blocks, frozen prompt and line of calls."""

import threading
import warnings
from itertools import pairwise

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command
from langgraph_supervisor import create_supervisor

from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from integration_tests.writing import one_database
from langchain_session_memory import Block, Compaction, InvalidInputError
from langchain_session_memory.runs.context import RunContext

pytestmark = one_database

BLOCKS = [
    Block("boss", provider="You lead."),
    Block("worker", provider="You work."),
    Block("notes"),
    Block("plan"),
]


@pytest.fixture
def memory(open_memory):
    return open_memory(blocks=BLOCKS)


def member(memory, name, blocks, model, tools=(), **options):
    middleware = [memory.middleware(blocks=blocks, **options)]
    return create_agent(model, list(tools), name=name, middleware=middleware)


def noting(then="Worked."):
    """A model that appends to the notes once in each of its turns."""

    def reply(request):
        if request[-1].name == "set_context":
            return then() if callable(then) else then
        content = f"Note {len(model.requests)}."
        return calling("set_context", block="notes", content=content, action="append")

    return (model := Scripted(otherwise=reply))


def talk(graph, turns=3):
    for number in range(turns):
        graph.invoke({"messages": [("user", f"q{number}")]}, thread())


def changes(memory, agent):
    calls = memory.session("t").calls()
    return [call.prefix_change for call in calls if call.agent == agent]


def assert_only_extends(memory, agent, model):
    assert len(model.requests) > 2
    for before, after in pairwise(map(texts, model.requests)):
        assert after[: len(before)] == before
    assert changes(memory, agent) == [None] * len(model.requests)


def supervised(memory, **options):
    def delegate(request):
        return calling("transfer_to_worker") if request[-1].type == "human" else "Done."

    boss, worker = Scripted(otherwise=delegate), noting()
    with warnings.catch_warnings(action="ignore"):
        graph = create_supervisor(
            [member(memory, "worker", ["worker", "notes"], worker)],
            model=boss,
            prompt=memory.prompt(blocks=["boss", "notes"]),
            **options,
        )
    return graph.compile(memory.checkpointer), boss, worker


def test_an_agent_sees_only_its_blocks_and_can_write_no_other(memory):
    model = Scripted(replies=[calling("set_context", block="plan", content="Mine.")])
    talk(agent_of(memory, model, middleware=[memory.middleware(blocks=["notes", "worker"])]), 1)

    prompt = model.requests[0][0].text
    assert prompt.index("WORKER") < prompt.index("NOTES")
    assert "BOSS" not in prompt and "PLAN" not in prompt
    (writing,) = (each for each in model.bound_tools if each.name == "set_context")
    assert "notes" in writing.description and "plan" not in writing.description
    assert model.requests[1][-1].status == "error"
    assert memory.session("t").read_block("plan") == ""


def test_an_agent_with_no_blocks_has_no_prompt_and_only_the_recall_tools(memory):
    model = Scripted()
    talk(agent_of(memory, model, middleware=[memory.middleware(blocks=[])]), 1)

    assert texts(model.requests[0]) == ["q0"]
    names = [each.name for each in memory.tools(blocks=[])]
    assert [each.name for each in model.bound_tools] == names == ["search_history", "read_message"]


@pytest.mark.parametrize("blocks", ["notes", ["note"], [BLOCKS[0]], 3])
def test_blocks_must_be_a_list_of_known_labels(memory, blocks):
    for make in (memory.middleware, memory.prompt, memory.tools):
        with pytest.raises(InvalidInputError, match="label"):
            make(blocks=blocks)


def test_a_supervisor_and_its_worker_each_extend_their_own_requests(memory):
    graph, boss, worker = supervised(memory, output_mode="full_history")
    talk(graph)

    assert_only_extends(memory, "supervisor", boss)
    assert_only_extends(memory, "worker", worker)
    assert "You lead." not in worker.requests[0][0].text


def test_dropping_a_workers_steps_is_an_edit_and_regenerating_is_a_branch(memory):
    graph, boss, _ = supervised(memory)
    talk(graph)

    assert_only_extends(memory, "supervisor", boss)
    assert "Note 5." in "".join(texts(boss.requests[-1])[1:])  # It is told in a note.
    assert changes(memory, "worker") == [None, None, "edit", None, "edit", None]

    session = memory.session("t")
    question = [message for message in session.transcript() if message.type == "human"][-1]
    graph.invoke(None, session.config_at(question.id))
    assert changes(memory, "supervisor")[6] == changes(memory, "worker")[6] == "branch"


def test_agents_that_hand_over_with_a_command_keep_their_prompts(memory):
    @tool
    def hand_over(runtime: ToolRuntime) -> Command:
        """Goes to the other agent."""
        result = ToolMessage("Over.", tool_call_id=runtime.tool_call_id)
        update = {"messages": [*runtime.state["messages"], result]}
        return Command(goto="second", update=update, graph=Command.PARENT)

    first, second = noting(lambda: calling("hand_over")), noting()
    builder = StateGraph(MessagesState)
    builder.add_node("first", member(memory, None, ["boss", "notes"], first, [hand_over]))
    builder.add_node("second", member(memory, None, ["worker", "notes"], second))
    talk(builder.add_edge(START, "first").compile(memory.checkpointer))

    assert_only_extends(memory, "first", first)
    assert_only_extends(memory, "second", second)


def test_parallel_agents_keep_their_prompts_and_are_told_of_a_change(memory):
    models, builder = {"left": Scripted(), "right": Scripted()}, StateGraph(MessagesState)
    for name, model in models.items():
        builder.add_node(name, member(memory, name, ["notes"], model)).add_edge(START, name)
    graph = builder.compile(memory.checkpointer)

    talk(graph, 1)
    memory.session("t").write_block("notes", "From outside.")
    talk(graph)

    for name, model in models.items():
        assert_only_extends(memory, name, model)
        assert "".join(texts(model.requests[-1])[1:]).count("From outside.") == 1


def test_a_subagents_refresh_leaves_the_deep_agents_prompt_alone(memory):
    def delegate(request):
        task = calling("task", description=request[-1].text, subagent_type="digger")
        return task if request[-1].type == "human" else "Done."

    boss, digger = Scripted(otherwise=delegate), noting()
    spec = {"name": "digger", "description": "Digs.", "system_prompt": "Dig.", "model": digger}
    talk(
        create_deep_agent(
            boss,
            name="lead",
            subagents=[spec | {"middleware": [memory.middleware(refresh="turn")]}],
            middleware=[memory.middleware()],
            checkpointer=memory.checkpointer,
        )
    )

    assert_only_extends(memory, "lead", boss)
    assert "Note 3." in digger.requests[-1][0].text
    assert changes(memory, "digger") == [None] * 6


def test_nodes_that_share_a_tool_node_are_refused_only_a_stale_write(memory):
    def overwrite(_):
        memory.session("t").write_block("notes", "From outside.")
        return calling("set_context", block="notes", content="Stale.")

    def node(model, *blocks):
        return memory.prompt(blocks=blocks) | model | (lambda answer: {"messages": [answer]})

    writer = Scripted(replies=[calling("set_context", block="notes", content="One."), "Ok."])
    builder = StateGraph(MessagesState).add_edge(START, "reader").add_edge("reader", "writer")
    builder.add_node("reader", node(Scripted(), "boss", "notes"))
    builder.add_node("writer", node(writer, "notes")).add_node(ToolNode(memory.tools()))
    builder.add_conditional_edges("writer", tools_condition).add_edge("tools", "writer")
    graph = builder.compile(memory.checkpointer)

    talk(graph, 1)
    assert memory.session("t").read_block("notes") == "One."
    writer.otherwise = lambda sent: "Ok." if sent[-1].type == "tool" else overwrite(sent)
    talk(graph, 1)
    assert memory.session("t").read_block("notes") == "From outside."


def test_two_memories_with_other_blocks_each_keep_a_prompt(open_memory):
    roles = {role: Scripted() for role in ("Boss", "Worker")}
    memories = [open_memory(blocks=[Block("role", provider=r), Block("notes")]) for r in roles]
    for number in range(3):
        for memory, model in zip(memories, roles.values(), strict=True):
            talk(agent_of(memory, model), 1)
        memory.session("t").write_block("notes", f"Note {number}.")

    assert [len({sent[0].text for sent in model.requests}) for model in roles.values()] == [1, 1]


def test_the_session_freezes_and_refreshes_the_prompts_of_named_agents(memory):
    session, whole, part = memory.session("t"), Scripted(), Scripted()
    agents = [
        agent_of(memory, whole, name="whole"),
        agent_of(memory, part, name="part", middleware=[memory.middleware(blocks=["notes"])]),
    ]
    for agent in agents:
        talk(agent, 1)
    session.write_block("notes", "New.")
    assert session.freeze_system_prompt() == whole.requests[0][0].text

    refreshed = session.refresh_system_prompt()
    for agent in agents:
        talk(agent, 1)

    assert whole.requests[1][0].text == refreshed and "New." in refreshed
    assert "New." in part.requests[1][0].text
    assert changes(memory, "whole") == changes(memory, "part") == [None, "prompt"]


def test_erasing_a_block_reaches_every_agents_prompt(memory):
    session, model = memory.session("t"), Scripted()
    session.write_block("notes", "The code is 4815162342.")
    chosen = (["notes"], ["notes", "plan"], None)
    agents = [agent_of(memory, model, middleware=[memory.middleware(blocks=b)]) for b in chosen]
    for agent in agents:
        talk(agent, 1)

    session.erase_block("notes")
    for agent in agents:
        talk(agent, 1)

    assert ["4815162342" in str(sent) for sent in model.requests] == [True] * 3 + [False] * 3
    assert "4815162342" not in str([session.view(call) for call in session.calls()])


def in_a_line(memory, **models):
    agents = [(name, member(memory, name, ["notes"], model)) for name, model in models.items()]
    builder = StateGraph(MessagesState).add_sequence(agents).add_edge(START, agents[0][0])
    return builder.compile(memory.checkpointer)


def test_an_agent_that_follows_anothers_answer_is_told_of_a_change(memory):
    graph = in_a_line(memory, first=Scripted(), second=(second := Scripted()))
    talk(graph, 1)
    memory.session("t").write_block("notes", "From outside.")
    talk(graph)

    assert "From outside." in second.requests[1][-1].text
    assert_only_extends(memory, "second", second)
    session = memory.session("t")
    assert session.view(session.calls()[-1]) == second.requests[-1]
    assert "From outside." not in str(session.transcript())


def test_agents_that_take_turns_on_one_question_are_told_at_their_next_call(memory):
    def write(_):
        memory.session("t").write_block("notes", "From outside.")
        return "Found."

    first, second = Scripted(replies=["Looking."], otherwise=write), Scripted()
    agents = {"first": first, "second": second}
    builder = StateGraph(MessagesState).add_edge(START, "first")
    builder.add_sequence([(name, member(memory, name, ["notes"], m)) for name, m in agents.items()])
    builder.add_conditional_edges("second", lambda _: "first" if len(second.requests) < 3 else END)
    talk(builder.compile(memory.checkpointer), 1)

    assert ["From outside." in str(sent) for sent in second.requests] == [False, True, True]
    for name, model in agents.items():
        assert_only_extends(memory, name, model)


@pytest.mark.parametrize("keeps", [True, False], ids=["own answer", "router"])
def test_a_note_does_not_change_what_a_node_has_already_sent(memory, keeps):
    def ask(state):
        answer = (memory.prompt() | model).invoke(state)
        memory.session("t").write_block("notes", f"Round {len(model.requests)}.")
        return {"messages": [answer if keeps else AIMessage("Worked.", name="worker")]}

    model, builder = Scripted(), StateGraph(MessagesState).add_node(ask).add_edge(START, "ask")
    builder.add_conditional_edges("ask", lambda _: "ask" if len(model.requests) < 3 else END)
    talk(builder.compile(memory.checkpointer), 1)

    assert_only_extends(memory, "ask", model)


def test_one_agents_append_does_not_let_another_replace_what_it_never_saw(memory):
    session, first, second = memory.session("t"), Scripted(), Scripted()
    talk(graph := in_a_line(memory, first=first, second=second), 1)
    session.write_block("notes", "Allergic to nuts.")
    first.replies = [calling("set_context", block="notes", content="Tea.", action="append")]
    second.replies = [calling("set_context", block="notes", content="Coffee.")]

    talk(graph, 1)

    assert session.read_block("notes") == "Allergic to nuts.\nTea."
    assert "Allergic to nuts." in str(second.requests[1])


def test_each_agent_gets_a_recall_note_within_its_own_budget(open_memory):
    memory, models = open_memory(recall="user", token_counter=len), (Scripted(), Scripted())
    memory.session("old", "ann").append([f"Ticket ZX-4471 had fault {n}." for n in range(8)])
    builder = StateGraph(MessagesState).add_edge(START, "wide").add_edge("wide", "narrow")
    for name, model, budget in zip(("wide", "narrow"), models, (2000, 400), strict=True):
        builder.add_node(name, member(memory, name, None, model, recall_tokens=budget))

    given = {"messages": [("user", "ZX-4471")]}
    builder.compile(memory.checkpointer).invoke(given, thread(user_id="ann"))

    wide, narrow = (model.requests[0][0].text for model in models)
    assert len(narrow) <= 410 < len(wide) and "had fault" in narrow


def test_a_save_that_lands_during_a_workers_read_does_not_hide_the_summary(
    open_memory, monkeypatch
):
    def put_late(config, *arguments):
        # The worker's first save waits until its model call has begun to read the session.
        is_late = config["configurable"]["checkpoint_ns"] and not saved.is_set()
        assert not is_late or reading.wait(30)
        result = put(config, *arguments)
        if is_late and "messages" in arguments[0]["channel_values"]:
            saved.set()
        return result

    def locate_late(*arguments, **options):
        reading.set()
        assert saved.wait(30)
        return locate(*arguments, **options)

    memory = open_memory(compaction=Compaction(lambda _: "In short.", tail_tokens=1))
    worker = member(memory, "worker", None, model := Scripted())
    builder = StateGraph(MessagesState).add_edge(START, "ask")
    builder.add_node("ask", lambda state: worker.invoke({"messages": [*state["messages"], "Go."]}))
    talk(graph := builder.compile(memory.checkpointer))
    assert memory.session("t").compact()

    reading, saved = threading.Event(), threading.Event()
    put, locate = memory.checkpointer.put, RunContext.locate
    monkeypatch.setattr(memory.checkpointer, "put", put_late)
    monkeypatch.setattr(RunContext, "locate", locate_late)
    talk(graph, 1)

    assert "In short." in "".join(texts(model.requests[-1]))
