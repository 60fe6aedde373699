"""Pruning in the background. Most tests take a round by hand, so that they need not wait."""

import gc
import operator
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Annotated

import psycopg
import pytest
from deepagents import create_deep_agent
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from integration_tests.command import run, sql
from integration_tests.running import Gate, tool_that, until
from integration_tests.scripted import Scripted, agent_of, calling, thread
from langchain_session_memory import InvalidInputError, Retention, SessionMemory
from langchain_session_memory.checkpoints import prune
from langchain_session_memory.session import retention

INSTANT = timedelta(microseconds=1)


@pytest.fixture
def by_hand(monkeypatch):
    monkeypatch.setattr(retention, "_FIRST_SECONDS", 3600)
    monkeypatch.setattr(retention, "_ROUND_SECONDS", 3600)


@pytest.fixture
def pruning(open_memory, by_hand):
    """Opens a worker whose rounds never come by themselves, and gives a function that takes one."""

    def worker(**settings):
        pruner = open_memory(retention=Retention(**settings))._pruner
        return lambda: pruner._round(None, [None])

    return worker


def talk(agent, name="t", turns=4):
    for number in range(turns):
        agent.invoke({"messages": f"q{number}"}, thread(name))


def count(memory, name="t"):
    return len(list(memory.checkpointer.list(thread(name, checkpoint_ns=""))))


def test_it_prunes_by_itself_again_and_again(open_memory, monkeypatch):
    monkeypatch.setattr(retention, "_ROUND_SECONDS", 0.05)
    monkeypatch.setattr(retention, "_FIRST_SECONDS", 0.05)
    memory = open_memory(retention=Retention(keep_checkpoints=2))
    for turns in (4, 8):
        talk(agent_of(memory))
        until(lambda: count(memory) == 2)
        assert len(memory.session("t").transcript()) == 2 * turns


def test_a_lower_setting_reaches_sessions_that_were_pruned_before(memory, pruning):
    talk(agent_of(memory))
    before = memory.session("t").info()
    for keep in (5, 2):
        pruning(keep_checkpoints=keep)()
        assert count(memory) == keep
    assert memory.session("t").info() == before


def test_an_idle_session_goes_and_a_fresh_one_stays(memory, pruning, url):
    for name in ("old", "new"):
        talk(agent_of(memory), name, 1)
    sql(url, "UPDATE sm_sessions SET updated_at = 1 WHERE id = 'old'")

    pruning(idle_for=timedelta(days=30))()

    assert [info.id for info in memory.sessions()] == ["new"]
    assert count(memory, "new") == 3


@pytest.mark.parametrize("leased", [True, False], ids=["leased", "not leased"])
def test_nothing_is_pruned_under_a_run(memory, pruning, leased):
    gate, model, session = Gate(), Scripted(), memory.session("t")
    talk(agent := agent_of(memory, model, [tool_that(gate)]))
    model.replies = [calling("pay")]

    def turn():
        if not leased:
            return agent.invoke({"messages": "Pay"}, thread(), durability="sync")
        with session.run() as held:
            return agent.invoke({"messages": "Pay"}, held.config, durability="exit")

    with ThreadPoolExecutor() as pool:
        running = pool.submit(turn)
        gate.wait()
        before = count(memory)
        pruning(keep_checkpoints=1, idle_for=INSTANT)()
        during = count(memory)
        gate.opened.set()
        running.result()

    assert during == before > 1
    pruning(keep_checkpoints=1)()
    assert count(memory) == 1


def test_a_paused_subagent_still_resumes(memory, pruning):
    paid, model = [], Scripted()
    pay = tool_that(lambda: paid.append(interrupt("Sure?")))
    talk(agent := create_deep_agent(model, [pay], checkpointer=memory.checkpointer))
    task = calling("task", description="Pay.", subagent_type="general-purpose")
    model.replies = [task, calling("pay")]
    talk(agent, turns=1)

    pruning(keep_checkpoints=1, idle_for=INSTANT)()

    assert count(memory) == 1
    assert len(agent.invoke(Command(resume="yes"), thread())["messages"]) == 12
    assert paid == ["yes"]


def test_a_worker_that_dies_after_any_step_leaves_every_checkpoint_whole(
    memory, pruning, url, monkeypatch
):
    def write(request):
        path = f"/{len(request)}.txt"
        return (
            calling("write_file", file_path=path, content="x")
            if request[-1].type == "human"
            else "Ok."
        )

    def states():
        history = agent.get_state_history(thread())
        return {state.config["configurable"]["checkpoint_id"]: state.values for state in history}

    def die_in_the_second_step(tree, drops):
        carry_out(tree, drops)
        steps.append(len(drops))
        if len(steps) % 2 == 0:
            raise SystemExit

    talk(agent := create_deep_agent(Scripted(otherwise=write), checkpointer=memory.checkpointer))
    whole, carry_out, steps = states(), prune.carry_out, []
    monkeypatch.setattr(retention, "_STEP", 3)
    monkeypatch.setattr(prune, "carry_out", die_in_the_second_step)

    while len(left := states()) > 2:
        assert left.items() <= whole.items() and len(steps) < len(whole)
        with pytest.raises(SystemExit) if len(left) > 5 else suppress(SystemExit):
            pruning(keep_checkpoints=2)()

    assert list(left.items()) == list(whole.items())[:2] and max(steps) == 3
    assert run("check", "--db", url).status == 0


def test_one_worker_prunes_at_a_time_and_a_dead_ones_lock_expires(
    memory, pruning, url, monkeypatch
):
    def pause(*_):
        seen.append(count(memory, "a") + count(memory, "b"))
        if len(seen) == 1:
            second()
            seen.append(count(memory, "a") + count(memory, "b"))

    for name in "ab":
        talk(agent_of(memory), name)
    first, second, seen = pruning(keep_checkpoints=1), pruning(keep_checkpoints=1), []
    monkeypatch.setattr(retention, "finishes", pause)
    first()
    assert seen[:2] == [13, 13] and seen[-1] == 2

    talk(agent_of(memory), "a")
    for until_, left in ((2**62, 13), (1, 1)):
        sql(url, "UPDATE sm_blocks SET leased_until = :until", until=until_)
        second()
        assert count(memory, "a") == left


def test_a_damaged_session_is_reported_once_and_holds_up_no_other(memory, pruning, url, caplog):
    for name in "ab":
        talk(agent_of(memory), name)
    sql(url, "UPDATE sm_checkpoints SET data = :junk WHERE session = 1", junk=b"junk")

    take_round = pruning(keep_checkpoints=1)
    take_round()
    take_round()

    assert count(memory, "b") == 1
    assert caplog.text.count("Session 'a' is not pruned") == 1


def test_an_unused_memory_makes_no_database_and_can_be_freed(tmp_path):
    memory = SessionMemory(tmp_path / "memory.db", retention=Retention(1))
    memory._pruner._round(None, [None])
    pruner = weakref.ref(memory._pruner)
    del memory
    gc.collect()

    assert not list(tmp_path.iterdir()) and pruner() is None


@pytest.mark.parametrize(
    "settings",
    [
        {"keep_checkpoints": 0},
        {"keep_checkpoints": True},
        {"idle_for": 30},
        {"idle_for": timedelta(0)},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InvalidInputError, match=next(iter(settings))):
        Retention(**settings)
    with pytest.raises(InvalidInputError, match="retention"):
        SessionMemory(retention=settings)


@pytest.mark.parametrize("retry", [None, Command(resume="again")], ids=["none", "command"])
def test_a_retry_of_an_old_failure_is_not_deleted_under_its_tool(memory, pruning, url, retry):
    def pay():
        tries.append(take_round())
        if len(tries) == 1:
            raise OSError

    take_round, tries = pruning(idle_for=timedelta(days=1)), []
    agent = agent_of(memory, Scripted(replies=[calling("pay")]), [tool_that(pay)])
    with pytest.raises(OSError):
        talk(agent, turns=1)
    sql(url, "UPDATE sm_sessions SET updated_at = 1")

    assert len(agent.invoke(retry, thread())["messages"]) == 4 and len(tries) == 2


def test_a_locked_session_holds_up_no_other(by_hand, migrated_postgres_url):
    url = f"{migrated_postgres_url}?options=-c%20lock_timeout%3D50"
    with SessionMemory(url, retention=Retention(1)) as memory, psycopg.connect(url) as locker:
        for name in "ab":
            talk(agent_of(memory), name)
        locker.execute("SELECT 1 FROM sm_sessions WHERE id = 'a' FOR UPDATE")

        memory._pruner._round(None, [None])

        assert (count(memory, "a"), count(memory, "b")) == (12, 1)


def test_the_workers_lock_is_not_counted_as_a_block(memory, url, pruning):
    talk(agent_of(memory, Scripted()))
    pruning(keep_checkpoints=1)()
    assert count(memory) == 1 and run("stats", "--db", url, "--json").json["blocks"] == 0


@pytest.mark.parametrize("keep", [3, 4, 7, 20])
def test_a_subgraphs_own_memory_rewinds_as_far_as_the_checkpoints_that_stay(memory, pruning, keep):
    class Shop(MessagesState):
        cart: Annotated[list, operator.add]

    def add(state):
        return {"cart": [state["messages"][-1].text]}

    def tell(state):
        return {"messages": [AIMessage("".join(state["cart"]))]}

    steps = [("add", add), *((f"think {n}", lambda _: {}) for n in range(8)), ("tell", tell)]
    shop = StateGraph(Shop).add_sequence(steps).add_edge(START, "add").compile(checkpointer=True)
    builder = StateGraph(MessagesState).add_node("shop", shop).add_edge(START, "shop")
    graph, session = builder.compile(memory.checkpointer), memory.session("t")
    for item in (items := "ABCDEFGH"):
        graph.invoke({"messages": HumanMessage(item, id=item)}, thread())
    before = len(list(memory.checkpointer.list(thread(checkpoint_ns="shop"))))

    pruning(keep_checkpoints=keep)()

    assert len(list(memory.checkpointer.list(thread(checkpoint_ns="shop")))) < before
    oldest = len(items) - (keep + 1) // 3  # A turn has three, and an edit starts from the second.
    with session.run(at=items[oldest]) as leased:
        state = graph.invoke({"messages": HumanMessage("X", id=items[oldest])}, leased.config)
    assert state["messages"][-1].text == f"{items[:oldest]}X"


def approving(memory, effect):
    """A graph that is paused after two turns, and whose approved step adds no message."""

    def pay(state):
        if len(state["messages"]) > 1:
            interrupt("Sure?")
            effect()

    builder = StateGraph(MessagesState).add_node(pay).add_edge(START, "pay")
    talk(graph := builder.compile(memory.checkpointer), turns=2)
    return graph


def test_an_approval_that_comes_late_is_neither_pruned_under_nor_deleted_after(
    memory, pruning, url
):
    def effect():
        until(lambda: "__resume__" in str(memory.checkpointer.get_tuple(thread()).pending_writes))
        take_round()
        during.append(count(memory))

    take_round, during = pruning(keep_checkpoints=1, idle_for=timedelta(days=1)), []
    graph = approving(memory, effect)
    before = count(memory)
    sql(url, "UPDATE sm_sessions SET updated_at = 1")

    graph.invoke(Command(resume="yes"), thread())
    take_round()

    assert during == [before] and count(memory) == 1


def test_a_session_that_failed_after_its_approval_is_idle_like_any_other(memory, pruning, url):
    with pytest.raises(ZeroDivisionError):
        approving(memory, lambda: 1 / 0).invoke(Command(resume="yes"), thread())
    sql(url, "UPDATE sm_sessions SET updated_at = 1")
    pruning(idle_for=timedelta(days=1))()
    assert memory.sessions() == []
