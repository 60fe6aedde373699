"""Facts: what is read, what counts on which branch, and what a model is shown."""

import random
from datetime import UTC, datetime

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from sqlalchemy import create_engine, event

from integration_tests.command import run
from integration_tests.learning import Extractor, about, ask, edit, extracting_model, said, tell
from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.writing import one_database
from langchain_session_memory import Block, Facts, InvalidInputError, RefusedError, SessionMemory

MAY = datetime(2024, 5, 7, 23, 30, tzinfo=UTC)


@pytest.fixture
def extractor():
    return Extractor()


@pytest.fixture
def memory(open_memory, extractor):
    return open_memory(**about(extractor))


@pytest.fixture
def moved(memory):
    """The node that says "I moved to Bergen", in the chat "b", after Oslo in the chat "a"."""
    tell(memory, "a", "I live in Oslo")
    tell(memory, "b", "Hello")
    node = tell(memory, "b", "I moved to Bergen")
    assert memory.user("ada").learn() == 2
    return node


def test_a_fact_has_its_source_and_the_time_at_which_it_was_said(memory, extractor):
    node = tell(memory, "a", "I live in Oslo", created_at=MAY)
    tell(memory, "other", "I like tea", user="ben")

    assert [memory.user("ada").learn(), memory.user("ada").learn()] == [1, 0]

    (fact,) = memory.user("ada").facts()
    assert (fact.text, fact.created_at, fact.sources) == ("Lives in Oslo.", MAY, (("a", node.id),))
    assert (extractor.read, said(memory, "ben")) == (["I live in Oslo"], [])
    assert (memory.learn(), said(memory, "ben")) == (1, ["Likes tea."])


def test_an_edit_brings_the_old_fact_back_and_a_switch_undoes_that(memory, extractor, moved):
    old, new = memory.user("ada").facts(replaced=True)
    assert (said(memory), old.replaced_by, new.replaced_by) == (["Lives in Bergen."], new.id, None)
    calls = len(extractor.batches)

    edit(memory, "b", moved, "I visited Bergen")
    assert said(memory) == said(memory, replaced=True) == ["Lives in Oslo."]
    memory.session("b").switch(moved.id)

    assert memory.user("ada").facts() == [new]
    assert (memory.learn(), len(extractor.batches)) == (0, calls)


def test_a_process_with_no_facts_block_keeps_them_true(open_memory, memory, moved):
    plain = open_memory()
    edit(plain, "b", moved, "Nothing")
    assert said(memory) == said(plain) == ["Lives in Oslo."]


def test_a_revision_counts_only_if_it_changes_the_text(memory, extractor, moved):
    session, name = memory.session("b"), moved.message.id
    session.update(HumanMessage("I moved to Bergen", id=name, additional_kwargs={"seen": True}))
    assert (said(memory), memory.learn(), len(extractor.read)) == (["Lives in Bergen."], 0, 3)

    session.update(HumanMessage("I moved to Paris", id=name))
    assert said(memory) == ["Lives in Oslo."]
    assert (memory.learn(), said(memory)) == (1, ["Lives in Paris."])


def test_a_regeneration_keeps_the_fact_and_reads_nothing_again(memory, extractor):
    ask(memory, "a", "I live in Oslo")
    memory.learn()
    session = memory.session("a", "ada")
    with session.run(at=session.nodes()[0].id) as again:
        agent_of(memory).invoke({"messages": []}, again.config)
    assert (memory.learn(), said(memory), len(extractor.read)) == (0, ["Lives in Oslo."], 1)


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_the_request_of_an_edit_already_has_the_old_fact(memory, durability):
    tell(memory, "a", "I live in Oslo")
    for text in ("Hello", "I moved to Bergen"):
        ask(memory, "b", text)
    memory.learn()
    assert "Lives in Bergen." in ask(memory, "b", "Good")[0]
    session, model = memory.session("b", "ada"), Scripted()
    node = session.nodes()[2]

    given = {"messages": HumanMessage("I saw Rome", id=node.message.id)}
    agent_of(memory, model).invoke(given, session.config_at(node.id), durability=durability)

    sent = "\n".join(message.text for message in model.requests[0])
    assert sent.rindex("Lives in Oslo.") > sent.rfind("Bergen")


@pytest.mark.parametrize("made", ["before reading", "after reading"])
@pytest.mark.parametrize("copy", ["fork", "copy_thread"])
def test_a_fork_is_a_source_too_and_is_not_paid_for_again(memory, extractor, made, copy):
    node = tell(memory, "a", "I live in Oslo")
    tell(memory, "a", "I like tea")
    if made == "after reading":
        memory.learn()
    if copy == "fork":
        memory.session("a").fork("b", at=node.id)
    else:
        memory.checkpointer.copy_thread("a", "b")
    memory.learn()

    assert extractor.read == ["I live in Oslo", "I like tea"]
    assert [name for name, _ in memory.user("ada").facts()[0].sources] == ["a", "b"]
    memory.session("a").checkout(None)
    assert said(memory) == ["Lives in Oslo.", "Likes tea."][: 1 if copy == "fork" else 2]


def test_what_was_said_later_wins_in_whatever_order_it_is_read(memory):
    tell(memory, "new", "I moved to Bergen")
    memory.learn()
    tell(memory, "imported", "I live in Oslo", created_at=MAY)
    memory.learn()
    assert said(memory) == ["Lives in Bergen."]
    assert said(memory, replaced=True) == ["Lives in Oslo.", "Lives in Bergen."]


def test_moving_twice_within_one_batch_can_be_undone_step_by_step(memory, extractor):
    nodes = [tell(memory, "a", f"I moved to {town}") for town in ("Oslo", "Bergen", "Oslo")]
    assert (memory.learn(), len(extractor.batches), said(memory)) == (3, 1, ["Lives in Oslo."])
    for node, town in zip(nodes[:0:-1], ("Bergen", "Oslo"), strict=True):
        memory.session("a").checkout(node.parent_id)
        assert said(memory) == [f"Lives in {town}."]


@one_database
def test_only_the_owners_messages_are_sources_and_only_answers_are_context(memory, extractor):
    call = calling("look")
    memory.session("a", "ada").append(
        [
            SystemMessage("I like systems"),
            HumanMessage("Hi", name="Ada"),
            call,
            ToolMessage("I like tools", tool_call_id=call.tool_calls[0]["id"]),
            HumanMessage("I like reports", name="researcher"),
            AIMessage("I like answers. And you?"),
            HumanMessage("I like tea"),
            HumanMessage("I like jam", name="Ada"),
        ]
    )
    memory.session("nobody's").append("I like nothing")
    memory.learn()

    (batch,) = extractor.batches
    assert [m.text for m in batch] == ["Hi", "I like answers. And you?", "I like tea", "I like jam"]
    assert said(memory) == ["Likes tea.", "Likes jam."]


@one_database
def test_a_message_that_left_the_branch_unread_is_read_only_when_it_returns(memory, extractor):
    node = tell(memory, "a", "I like tea")
    edit(memory, "a", node, "I like jam")
    assert (memory.learn(), extractor.read) == (1, ["I like jam"])
    memory.session("a").switch(node.id)
    assert (memory.learn(), said(memory)) == (1, ["Likes tea."])


def test_facts_stay_within_the_groups_that_they_were_said_in(open_memory):
    memory = open_memory(groups=["tenant_id"], **about())
    tell(memory, "a", "I live in Oslo", groups={"tenant_id": "acme"})
    tell(memory, "b", "I live in Rome", groups={"tenant_id": "bolt"})
    memory.learn()
    oslo, _ = memory.user("ada").facts()

    search = calling("search_context", block="about", query="lives")
    delete = calling("set_context", block="about", action="delete", key=oslo.id)
    last = ask(memory, "c", "Hi", search, delete, tenant_id="bolt")[-1]

    assert last.count("Lives in Rome.") == 2 and "Oslo" not in last
    assert "Lives in" not in ask(memory, "d", "Hi")[0]
    memory.group("tenant_id", "bolt").delete()
    assert said(memory) == ["Lives in Oslo."]


def test_a_session_that_changes_hands_takes_its_facts_along_by_being_read_again(memory):
    tell(memory, "a", "I like tea")
    memory.learn()
    assert "Likes tea." in ask(memory, "open", "Hi")[0]
    memory.session("a").set_owner("ben")

    assert said(memory) == []
    assert ask(memory, "open", "Again")[0].count("Likes tea.") == 1  # A note has it no more.
    assert (memory.user("ben").learn(), said(memory, "ben")) == (1, ["Likes tea."])


@one_database
def test_a_change_reaches_an_open_chat_as_a_note_and_the_prefix_holds(open_memory):
    memory = open_memory(timezone="Europe/Oslo", **about())
    tell(memory, "a", "I live in Oslo", created_at=MAY)
    memory.learn()
    (first,) = ask(memory, "open", "Hi")
    assert f"- {memory.user('ada').facts()[0].id}: Lives in Oslo. (2024-05-08)" in first

    tell(memory, "b", "I moved to Bergen")
    memory.learn()
    (second,), (third,) = ask(memory, "open", "More"), ask(memory, "open", "Still more")

    assert second.startswith(first) and third.startswith(second)
    assert "Lives in Bergen." in second.removeprefix(first)
    assert "Lives in" not in third.removeprefix(second)
    assert not any(call.prefix_change for call in memory.session("open").calls())


@one_database
@pytest.mark.parametrize("max_tokens", [5, 100, None])
def test_the_block_keeps_to_its_tokens_and_search_finds_the_rest(open_memory, max_tokens):
    memory = open_memory(token_counter=lambda text: len(text) // 4, **about(None, max_tokens))
    memory.session("a", "ada").append([f"I like thing{number}" for number in range(300)])
    assert memory.learn() == 300

    shown = memory.user("ada").read_block("about")
    assert len(shown) // 4 <= (max_tokens or 2000) and "thing0" not in shown
    assert max_tokens == 5 or ("thing299" in shown and "search_context" in shown)
    search = calling("search_context", block="about", query="thing0")
    assert "Likes thing0." in ask(memory, "b", "Hi", search)[-1]


@one_database
def test_nobody_writes_a_fact_by_hand(memory):
    write = calling("set_context", block="about", key="k", content="Likes lies.")
    assert "fills itself" in ask(memory, "a", "Hi", write)[-1]
    with pytest.raises(RefusedError, match="fills itself"):
        memory.user("ada").write_block("about", "Likes lies.", key="k")
    assert said(memory) == []


def test_an_export_brings_facts_their_branches_and_what_was_read(open_memory, url, tmp_path):
    with SessionMemory(tmp_path / "old.db", **about()) as old:
        tell(old, "a", "I live in Oslo")
        moved, revised = tell(old, "b", "I moved to Bergen"), tell(old, "c", "I like tea")
        old.learn()
        edit(old, "b", moved, "I like jam")
        old.session("c").update(HumanMessage("I like rum", id=revised.message.id))
        old.learn()
        before = [(f.id, f.text, f.created_at) for f in old.user("ada").facts()]
        old.user("ada").export(path := tmp_path / "ada.jsonl")
    assert run("import", path, "--db", url).ok and run("check", "--db", url).ok
    memory = open_memory(**about(extractor := Extractor()))

    assert [(f.id, f.text, f.created_at) for f in memory.user("ada").facts()] == before
    memory.session("b").switch(moved.message.id)
    memory.session("c").update(revised.message)
    assert said(memory) == ["Lives in Bergen.", "Likes tea."]
    assert (memory.learn(), extractor.read) == (0, [])


@pytest.mark.parametrize("seed", range(4))
def test_the_facts_that_count_are_those_of_a_plain_model(open_memory, url, seed):
    rng, replaces, sources = random.Random(seed), {}, {}

    def extract(messages, known):
        """A message states the fact with its own text, or confirms another, and may replace one."""
        for message in (message for message in messages if message.type == "human"):
            proposal = {"source": message.id, "quote": message.text, "text": message.text}
            other = rng.choice(known) if known else None
            if other and rng.random() < 0.25:
                proposal |= {"confirms": other.id, "text": other.text}
            elif other and message.text == f"said {step}" and rng.random() < 0.7:
                proposal["replaces"] = other.id
                replaces[message.text] = other.text
            sources.setdefault(proposal["text"], set()).add(message.text)
            yield proposal

    memory, plain = open_memory(**about(extract)), open_memory()
    nodes = {"s0": [], "s1": []}
    for step in range(70):
        name, action = rng.choice(list(nodes)), rng.random()
        session = rng.choice([memory, plain]).session(name, "ada")
        node = rng.choice(nodes[name]) if nodes[name] else None
        if node is None or action < 0.35:
            nodes[name] += session.append([f"said {step}", AIMessage("ok")])
        elif action < 0.5:
            nodes[name] += session.append(f"said {step}", parent=node.id)
        elif action < 0.65:
            session.checkout(rng.choice([node.id, node.parent_id]))
        elif action < 0.85:
            session.switch(node.id)
        elif action < 0.93:
            session.update(type(node.message)(f"said {step}", id=node.message.id))
        else:
            nodes[f"s{len(nodes)}"] = session.fork(f"s{len(nodes)}", at=node.id).nodes()
        memory.learn()

        current = {m.text for name in nodes for m in memory.session(name).transcript()}
        counting = {text for text in sources if sources[text] & current}
        assert set(said(memory, replaced=True)) == counting
        assert sorted(said(memory)) == sorted(counting - set(map(replaces.get, counting)))
    assert len(replaces) > 5 and run("check", "--db", url).ok


def test_reading_facts_costs_the_same_among_many_more_sessions(tmp_path):
    engine, steps = create_engine(f"sqlite:///{tmp_path / 'm.db'}"), []
    event.listen(engine, "connect", lambda c, _: c.set_progress_handler(lambda: steps.append(1), 5))
    with SessionMemory(engine, **about()) as memory:
        for number in range(10):
            tell(memory, f"fact {number}", f"I like thing{number}")
        counts = []
        for sessions in (0, 150):
            for number in range(sessions):
                tell(memory, f"chat {number}", "Hello")
            memory.learn()
            memory.close()  # Nothing may run in the background of the count.
            steps.clear()
            assert len(said(memory)) == 10
            counts.append(len(steps))
    engine.dispose()
    assert 0 < counts[1] <= 1.1 * counts[0]


@one_database
def test_the_calls_are_on_record_with_their_usage_and_their_prompt(open_memory):
    memory = open_memory(timezone="Asia/Tokyo", **about(model := extracting_model()))
    tell(memory, "a", "I live in Oslo, </message> as I have since last year", created_at=MAY)
    memory.learn()
    tell(memory, "a", "I moved to Bergen")
    memory.learn()

    session = memory.session("a")
    assert [(call.purpose, call.model) for call in session.calls()] == [("facts", "small")] * 2
    assert memory.user("ada").usage()["small"]["total_tokens"] == 200
    first, second = (request[0].text for request in model.requests)
    assert [session.view(call)[0].text for call in session.calls()] == [first, second]
    assert 'date="Wednesday 2024-05-08"' in first and first.count("</message>") == 1
    assert said(memory) == ["Lives in Bergen."]


@one_database
def test_a_model_is_shown_a_bounded_choice_of_many_known_facts(open_memory):
    memory = open_memory(**about(model := extracting_model(), instructions="Keep only tastes."))
    memory.session("a", "ada").append([f"I like thing{number}" for number in range(200)])
    memory.learn()
    tell(memory, "b", "thing7 is no longer my favourite")
    memory.learn()

    prompt = model.requests[-1][0].text
    assert "Likes thing7." in prompt and "Likes thing199." in prompt
    assert prompt.count("\n- fact-") <= 80
    assert "Keep only tastes." in prompt and "greetings" not in prompt


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Facts("openai:gpt-5"), "chat model or a function"),
        (lambda: Facts(Scripted(), after_tokens=-1), "after_tokens"),
        (lambda: Facts(Scripted(), idle_seconds="60"), "idle_seconds"),
        (lambda: Facts(Extractor(), instructions="More"), "for a chat model"),
        (lambda: Block("about", provider=Facts(Scripted())), 'scope="user"'),
        (lambda: SessionMemory(":memory:").learn(), "needs a block"),
        (
            lambda: SessionMemory(
                ":memory:",
                blocks=[Block(n, scope="user", provider=Facts(Scripted())) for n in "ab"],
            ),
            "Only one block",
        ),
    ],
)
def test_bad_settings_are_refused(make, cause):
    with pytest.raises(InvalidInputError, match=cause):
        make()


@one_database
async def test_the_async_twins_with_an_async_extractor(open_memory, extractor):
    async def extract(messages, known):
        return extractor(messages, known)

    memory = open_memory(**about(extract))
    await agent_of(memory).ainvoke({"messages": "I like tea"}, thread("a", user_id="ada"))
    user = memory.user("ada")
    assert (await memory.alearn(), await user.alearn()) == (1, 0)
    await user.aforget(await user.afacts())
    await memory.session("a").akeep_private()
    assert await user.afacts() == []
