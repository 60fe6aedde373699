"""An erasure reaches every copy that can be traced to the message, and no equal text."""

import base64
from contextlib import suppress
from datetime import timedelta

import pytest
from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.middleware.summarization import SummarizationMiddleware as DeepSummarization
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send, interrupt

from integration_tests.lists import sql, stored_bytes
from integration_tests.scripted import (
    Scripted,
    agent_of,
    calling,
    texts,
    thread,
)
from integration_tests.writing import one_database
from langchain_session_memory import Compaction, StorageError

SECRET = "hunter2xyzzy"
QUIET = {"otherwise": lambda _: "fine"}
ANN = {"user_id": "ann"}


def same_id(name, **args):
    """A call from a model that gives every call the same id."""
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": "call_0"}])


def erase_hits(session):
    session.erase([hit.node_id for hit in session.search(SECRET)])


def assert_gone(url):
    assert SECRET.encode() not in stored_bytes(url)


def gist(prompt):
    return f"knows {SECRET}" if SECRET in str(prompt) else "knows nothing"


@wrap_tool_call
def unrecorded(request, handler):
    """Leaves results as the first release and hand-written tool nodes do."""
    return handler(request).model_copy(update={"artifact": None, "name": None})


@pytest.fixture(params=["recorded", "unrecorded"])
def recalling(request, open_memory):
    memory = open_memory(recall="user")
    extra = [unrecorded] if request.param == "unrecorded" else []

    def recall(session_id, *calls):
        model = Scripted(replies=list(calls), **QUIET)
        agent = agent_of(memory, model, middleware=[memory.middleware(), *extra])
        agent.invoke({"messages": "look it up"}, thread(session_id, **ANN))
        return [m for m in memory.session(session_id).transcript() if m.type == "tool"]

    said = [HumanMessage(f"door {SECRET}", id="door"), AIMessage("window open", id="window")]
    return memory, memory.session("t", "ann").append(said), recall


@pytest.mark.parametrize("asking", ["t", "other"])
def test_recall_results_go_with_the_message_that_they_quote(recalling, url, asking):
    memory, (door, window), recall = recalling
    before = recall(
        asking,
        calling("search_history", query="door"),
        calling("read_message", id=door.id),
        calling("search_history", query="window"),
        calling("read_message", id=window.id),
    )
    assert [SECRET in result.text for result in before] == [True, True, False, False]

    erase_hits(memory.session("t"))

    assert_gone(url)
    after = [m for m in memory.session(asking).transcript() if m.type == "tool"]
    assert texts(after[:2]) == ["[erased]"] * 2 and after[2:] == before[2:]


@pytest.mark.parametrize("how", ["clear", "delete", "delete_thread", "prune_sessions"])
def test_recall_results_go_with_the_session_that_they_quote(recalling, url, how):
    memory, (door, _), recall = recalling
    memory.session("kept", "ann").append("gate shut")
    reads = calling("search_history", query="door"), calling("read_message", id=door.id)
    before = recall("other", *reads, calling("search_history", query="gate"))
    assert [SECRET in result.text for result in before] == [True, True, False]

    if how == "prune_sessions":
        sql(url, "UPDATE sm_sessions SET updated_at = 0 WHERE id = 't'")
        assert memory.prune_sessions(timedelta(days=1)) == ["t"]
    elif how == "delete_thread":
        memory.checkpointer.delete_thread("t")
    else:
        getattr(memory.session("t"), how)()

    assert_gone(url)
    after = [m for m in memory.session("other").transcript() if m.type == "tool"]
    assert texts(after) == ["[erased]", "[erased]", before[2].text]


@one_database
@pytest.mark.parametrize("first, last", [("t", "fork"), ("fork", "t")])
def test_a_quote_stays_while_a_fork_holds_the_message(open_memory, url, first, last):
    memory = open_memory(recall="user")
    (door,) = memory.session("t", "ann").append(f"door {SECRET}")
    memory.session("t").fork("fork")
    model = Scripted(replies=[calling("read_message", id=door.id)], **QUIET)
    agent = agent_of(memory, model, middleware=[memory.middleware()])
    agent.invoke({"messages": "look it up"}, thread("other", **ANN))

    memory.session(first).delete()
    assert SECRET in repr(memory.session("other").transcript())
    memory.session(last).delete()
    assert_gone(url)


@one_database
def test_a_damaged_session_stops_neither_an_erasure_nor_a_deletion(recalling, open_memory, url):
    _, (door, _), recall = recalling
    recall("damaged", calling("search_history", query="window"))
    recall("other", calling("read_message", id=door.id))
    key = "SELECT key FROM sm_sessions WHERE id = 'damaged'"
    sql(url, f"UPDATE sm_blobs SET data = :data WHERE session = ({key})", data=b"?")
    session = open_memory().session("t")

    with pytest.raises(StorageError, match="'damaged' may still quote"):
        session.erase(door.id)

    assert_gone(url)
    session.delete()
    assert session.info() is None


@one_database
def test_a_quote_of_a_quote_goes_too(recalling, url):
    memory, (door, _), recall = recalling
    recall("b", calling("read_message", id=door.id))
    quote = memory.session("b").branches(memory.session("b").transcript()[1].id)[0]
    assert SECRET in recall("a", calling("read_message", id=quote.id))[0].text

    memory.session("t").erase("door")

    assert_gone(url)


@one_database
def test_a_fork_finds_its_quotes_though_its_node_ids_are_new(recalling):
    memory, (door, _), recall = recalling
    recall("t", calling("search_history", query="door"), calling("read_message", id=door.id))
    fork = memory.session("t").fork("fork")

    fork.erase("door")

    assert SECRET not in repr(fork.transcript())
    assert SECRET in memory.session("t").transcript()[0].text


@one_database
def test_a_quote_is_found_after_its_call_was_erased(recalling, url):
    memory, _, recall = recalling
    recall("t", calling("read_message", id="door"))
    session = memory.session("t")
    session.erase(session.transcript()[3].id)

    session.erase("door")

    assert_gone(url)


@one_database
def test_a_quote_of_an_equal_message_stays(recalling):
    memory, _, recall = recalling
    (twin,) = memory.session("twin", "ann").append(f"door {SECRET}")
    before = recall("twin", calling("read_message", id=twin.id))

    memory.session("t").erase("door")

    assert [m for m in memory.session("twin").transcript() if m.type == "tool"] == before


def test_a_summary_of_another_summarisers_summary_goes(open_memory, url):
    memory = open_memory(compaction=Compaction(gist, protect_head=0, tail_tokens=1))
    limits = {"trigger": ("messages", 5), "keep": ("messages", 2)}
    theirs = SummarizationMiddleware(Scripted(otherwise=gist), **limits)
    agent, session = agent_of(memory, Scripted(**QUIET), middleware=[theirs]), memory.session("t")
    for text in (SECRET, "a", "b"):
        agent.invoke({"messages": text}, thread())
    session.append([("user", "c"), ("ai", "d"), ("user", "e"), ("ai", "f")])
    assert SECRET in session.compact().text

    session.erase(session.transcript()[-1].id)
    assert len(session.summaries()) == 1
    erase_hits(session)

    assert_gone(url)
    assert session.summaries() == []


@one_database
def test_a_hand_written_summary_goes_and_the_system_prompt_stays(memory, url):
    def summarise(state):
        system, *old, last = state["messages"]
        new = [system, SystemMessage(gist(old)), last]
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *new]}

    graph = StateGraph(MessagesState).add_node(summarise).add_edge(START, "summarise")
    graph = graph.compile(checkpointer=memory.checkpointer)
    said = [("system", "Be brief."), ("user", SECRET), ("ai", "a"), ("user", "b"), ("ai", "c")]
    graph.invoke({"messages": [*said, ("user", "d")]}, thread())
    session = memory.session("t")

    session.erase(session.transcript()[1].id)

    assert_gone(url)
    assert texts(graph.get_state(thread()).values["messages"]) == ["Be brief.", "[erased]", "d"]


@tool
def dump(word: str) -> str:
    """Print many records."""
    return "a record\n" * 6000 + f"{word[::-1]}\n" + "a record\n" * 6000


def file_texts(agent):
    return [file["content"] for file in agent.get_state(thread()).values["files"].values()]


@pytest.mark.parametrize("call", [calling, same_id])
def test_a_result_that_moved_to_a_file_goes_and_the_next_one_stays(memory, url, call):
    replies = [call("dump", word=SECRET[::-1]), "done", call("dump", word="tpek"), "done"]
    agent = create_deep_agent(Scripted(replies=replies), [dump], checkpointer=memory.checkpointer)
    assert SECRET in repr(agent.invoke({"messages": "go"}, thread())["files"])
    agent.invoke({"messages": "again"}, thread())
    session = memory.session("t")

    session.erase(session.transcript()[2].id)

    assert_gone(url)
    assert "kept" in file_texts(agent)[-1]


@one_database
def test_what_was_read_back_from_such_a_file_goes_too(memory, url):
    read = calling("read_file", file_path="/large_tool_results/call_0", offset=5990, limit=20)
    model = Scripted(replies=[same_id("dump", word=SECRET[::-1]), read, "done"])
    agent = create_deep_agent(model, [dump], checkpointer=memory.checkpointer)
    messages = agent.invoke({"messages": "go"}, thread())["messages"]
    assert SECRET in messages[4].text

    memory.session("t").erase(messages[2].id)

    assert_gone(url)


@one_database
def test_a_large_question_that_moved_to_a_file_goes(memory, url):
    agent = create_deep_agent(Scripted(**QUIET), checkpointer=memory.checkpointer)
    agent.invoke({"messages": HumanMessage(f"{SECRET}\n" * 20_000, id="m")}, thread())
    assert SECRET in file_texts(agent)[0]

    memory.session("t").erase("m")

    assert_gone(url)


def summarising_deep_agent(memory, model):
    limits = {"trigger": ("messages", 6), "keep": ("messages", 2)}
    theirs = DeepSummarization(Scripted(otherwise=gist), backend=StateBackend(), **limits)
    return create_deep_agent(model, checkpointer=memory.checkpointer, middleware=[theirs])


def test_a_deep_agents_history_file_loses_the_message_and_its_image(memory, url):
    image = base64.b64encode(b"a private picture").decode()
    content = [
        {"type": "text", "text": f"<{SECRET}> & more"},
        {"type": "image", "base64": image, "mime_type": "image/png"},
    ]
    model = Scripted(**QUIET)
    agent = summarising_deep_agent(memory, model)
    for message in (HumanMessage(content, id="m"), "stays", "b", "c", HumanMessage("d", id="d")):
        agent.invoke({"messages": message}, thread())
    assert SECRET in repr(file_texts(agent))

    memory.session("t").erase("m")

    assert_gone(url)
    assert not {image.encode(), b"a private picture"} & {*stored_bytes(url).split(b"|")}
    assert image not in repr(file_texts(agent)) and "private" not in repr(file_texts(agent))
    assert ">stays<" in repr(file_texts(agent))
    agent.invoke({"messages": "e"}, thread())
    assert SECRET not in repr(model.requests[-1])


@one_database
def test_a_deep_agents_summary_stays_when_a_later_message_is_erased(memory):
    agent = summarising_deep_agent(memory, Scripted(**QUIET))
    for text in (SECRET, "a", "b", "c"):
        agent.invoke({"messages": text}, thread())
    (later,) = memory.session("t").append("later")

    memory.session("t").erase(later.id)

    assert f"knows {SECRET}" in repr(agent.get_state(thread()).values)


@tool
def unlock(code: str) -> str:
    """Open the door."""
    raise RuntimeError(f"The lock refused {code[:9]}.")


def test_the_error_of_an_erased_call_goes_and_that_of_another_stays(memory, url):
    model = Scripted(replies=[same_id("unlock", code=SECRET), same_id("unlock", code="1234")])
    agent = agent_of(memory, model, [unlock])
    for _ in range(2):
        with suppress(RuntimeError):
            agent.invoke({"messages": "open it"}, thread())

    erase_hits(memory.session("t"))

    assert SECRET[:9].encode() not in stored_bytes(url)
    errors = [t.error for s in agent.get_state_history(thread()) for t in s.tasks if t.error]
    assert errors == ["RuntimeError('The lock refused 1234.')", "RuntimeError('[erased]')"]


@pytest.mark.parametrize("pause", ["before", "batched", "per_call"])
def test_an_equal_call_that_waits_keeps_its_arguments(memory, pause):
    ran = []

    @tool
    def clean(path: str = "/") -> str:
        """Empty a folder."""
        ran.append(path)
        return "done"

    options, resume = {"interrupt_before": ["tools"]}, None
    if pause != "before":
        options = {"middleware": [HumanInTheLoopMiddleware({"clean": True}, interrupt_mode=pause)]}
        approve = {"type": "approve"}
        resume = Command(resume=approve if pause == "per_call" else {"decisions": [approve]})
    model = Scripted(replies=[same_id("clean", path="/cache"), "ok"] * 2)
    agent, session = agent_of(memory, model, [clean], **options), memory.session("t")
    for given in ({"messages": "clean"}, resume, {"messages": "again"}):
        agent.invoke(given, thread())
    waiting = agent.get_state(thread())

    session.erase(session.transcript()[1].id)

    assert agent.get_state(thread()).interrupts == waiting.interrupts
    earlier = list(memory.checkpointer.list(thread()))
    assert "/cache" not in repr([c for c in earlier if "again" not in repr(c)])
    agent.invoke(resume, thread())
    assert ran == ["/cache", "/cache"]


@pytest.mark.parametrize("pause", ["before", "batched", "per_call", "edited", "tool_node", "again"])
def test_an_erased_call_that_waits_does_not_run(memory, url, pause):
    ran = []

    @tool
    def clean(path: str = "/") -> str:
        """Empty a folder."""
        ran.append(path)
        return "done"

    model = Scripted(
        replies=[same_id("clean", path="/tmp"), same_id("clean", path=SECRET)], **QUIET
    )
    approve = {"type": "approve"}
    go_on = {"batched": {"decisions": [approve]}, "per_call": approve}.get(pause)
    go_on = go_on and Command(resume=go_on)
    options = {"interrupt_before": ["tools"]} if not go_on else {}
    if pause in ("batched", "per_call", "edited"):
        mode = "batched" if pause == "edited" else pause
        options["middleware"] = [HumanInTheLoopMiddleware({"clean": True}, interrupt_mode=mode)]
    agent, session = agent_of(memory, model, [clean], **options), memory.session("t")
    if pause in ("tool_node", "again"):
        graph = StateGraph(MessagesState).add_node("tools", ToolNode([clean]))
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_edge(START, "model").add_edge("tools", "model")
        graph.add_conditional_edges("model", tools_condition)
        agent = graph.compile(memory.checkpointer, **options)
    inputs = [{"messages": "clean"}, go_on]
    if pause == "edited":
        action = {"name": "clean", "args": {"path": SECRET}}
        edit = Command(resume={"decisions": [{"type": "edit", "edited_action": action}]})
        inputs[1:] = [Command(resume={"decisions": [approve]}), None, edit]
    for given in inputs:
        agent.invoke(given, thread())
    asking = session.transcript()[3]
    if pause == "again":
        paused = agent.get_state(thread()).config
        agent.invoke(None, thread())
        agent.update_state(paused, None, as_node="model")
    ran.clear()

    session.erase(asking.id)

    assert_gone(url)
    assert agent.invoke(go_on, thread())["messages"][-1].text == "fine"
    assert ran == []
    *_, call, result = model.requests[-1]
    assert (result.status, result.tool_call_id) == ("error", call.tool_calls[0]["id"])


@tool
def note(text: str = "") -> str:
    """Take a note."""
    return "done"


@one_database
def test_a_subagents_request_for_approval_goes_with_the_call_that_started_it(memory, url):
    task = calling("task", description="take a note", subagent_type="general-purpose")
    model = Scripted(replies=[task, calling("note", text=SECRET)], **QUIET)
    agent = create_deep_agent(
        model, tools=[note], interrupt_on={"note": True}, checkpointer=memory.checkpointer
    )
    assert SECRET in repr(agent.invoke({"messages": "go"}, thread())["__interrupt__"])

    memory.session("t").erase(memory.session("t").transcript()[1].id)

    assert_gone(url)
    done = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread())
    assert done["messages"][-2].status == "error"


@one_database
def test_a_reviewers_edit_leaves_the_later_checkpoints_too(memory, url):
    model = Scripted(replies=[calling("note", text="a")], **QUIET)
    agent = agent_of(memory, model, [note], middleware=[HumanInTheLoopMiddleware({"note": True})])
    edit = {"type": "edit", "edited_action": {"name": "note", "args": {"text": SECRET}}}
    for given in ({"messages": "go"}, Command(resume={"decisions": [edit]}), {"messages": "bye"}):
        agent.invoke(given, thread())

    memory.session("t").erase([message.id for message in memory.session("t").transcript()[1:3]])

    assert_gone(url)


@one_database
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_structured_response_goes_with_its_answer_and_the_next_one_stays(memory, url, durability):
    schema = {"title": "Out", "type": "object", "properties": {"text": {"type": "string"}}}
    model = Scripted(replies=[calling("Out", text=SECRET), calling("Out", text="kept")])
    agent = agent_of(memory, model, response_format=ToolStrategy(schema))
    for text in ("one", "two"):
        agent.invoke({"messages": text}, thread(), durability=durability)

    memory.session("t").erase([message.id for message in memory.session("t").transcript()[1:3]])

    assert_gone(url)
    assert agent.get_state(thread()).values["structured_response"] == {"text": "kept"}


@one_database
def test_a_question_that_a_tool_asks_and_a_reviewers_edit_lose_the_arguments(memory, url):
    @tool
    def pay(account: str) -> str:
        """Send money."""
        return interrupt(f"Really pay {SECRET}?")

    model = Scripted(replies=[calling("pay", account=SECRET)])
    agent = agent_of(memory, model, [pay], middleware=[HumanInTheLoopMiddleware({"pay": True})])
    agent.invoke({"messages": "go"}, thread())
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"account": f"{SECRET}0"}}}
    agent.invoke(Command(resume={"decisions": [edit]}), thread())

    erase_hits(memory.session("t"))

    assert_gone(url)
    assert agent.get_state(thread()).interrupts[0].value == "Really pay [erased]?"


@one_database
def test_a_send_loses_the_text_that_it_copied(memory, url):
    def fan_out(state):
        return [Send("work", {"topic": f"About {state['messages'][-1].text}", "style": "brief"})]

    graph = StateGraph(MessagesState).add_node("work", lambda _: None)
    graph = graph.add_conditional_edges(START, fan_out)
    graph.compile(memory.checkpointer, interrupt_before=["work"]).invoke(
        {"messages": SECRET}, thread()
    )

    erase_hits(memory.session("t"))

    assert_gone(url)
    assert "'style': 'brief'" in repr(memory.checkpointer.get_tuple(thread()))


@pytest.mark.parametrize("form", [str, lambda text: [{"role": "user", "content": text}]])
def test_an_equal_input_and_resume_value_of_another_turn_stay(memory, form):
    def ask(state):
        return {"messages": AIMessage(f"got {interrupt('sure?')[::-1]}")}

    graph = StateGraph(MessagesState).add_node(ask).add_edge(START, "ask")
    graph = graph.compile(checkpointer=memory.checkpointer)
    for _ in range(2):
        graph.invoke({"messages": form("yes please")}, thread())
        graph.invoke(Command(resume="yes please"), thread())
    first, *rest = memory.session("t").transcript()
    second_turn = list(memory.checkpointer.list(thread(), limit=3))

    memory.session("t").erase(first.id)

    for before, after in zip(second_turn, memory.checkpointer.list(thread()), strict=False):
        assert after.pending_writes == before.pending_writes
    assert memory.session("t").transcript()[1:] == rest
    assert "yes please" not in repr(list(memory.checkpointer.list(thread()))[-1])


def test_a_title_that_was_set_stays_and_an_automatic_one_goes(memory):
    session = memory.session("t")
    first, _ = session.append([SECRET, "ok"])
    session.fork("named").rename("ok, booking")

    session.erase(first.id)
    memory.session("named").erase([m.id for m in session.transcript()])

    assert {info.id: info.title for info in memory.sessions()}["named"] == "ok, booking"
    assert SECRET not in repr(memory.sessions())
