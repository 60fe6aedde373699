"""A fact lives no longer than its sources, and what is forgotten or private does not come back."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from integration_tests.command import run, sql
from integration_tests.learning import Extractor, about, ask, extracting_model, said, tell
from integration_tests.lists import stored_bytes
from integration_tests.running import Gate, until
from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.test_export_whole import every_byte
from integration_tests.writing import one_database
from langchain_session_memory import Block, DatabaseSearch, NotFoundError, SessionMemory

CODE = "x4711zz"
SAID, FACT = f"My locker code is {CODE}", f"The locker code is {CODE}."
ENDINGS = {
    "erase": lambda memory, node: memory.session("a").erase(node.id),
    "erase by text": lambda memory, _: memory.session("a").erase(containing=CODE),
    "clear": lambda memory, _: memory.session("a").clear(),
    "delete": lambda memory, _: memory.session("a").delete(),
    "delete_thread": lambda memory, _: memory.checkpointer.delete_thread("a"),
}
HIDINGS = {
    "forget": lambda memory, _: memory.user("ada").forget(locker(memory)),
    "erase_block": lambda memory, _: memory.user("ada").erase_block("about", locker(memory).id),
    "private turn": lambda memory, node: memory.session("a").keep_private(node.id),
    "private session": lambda memory, _: memory.session("a").keep_private(),
}


def locker(memory):
    return next(fact for fact in memory.user("ada").facts() if CODE in fact.text)


def look(node):
    """The calls by which a model could come upon the code."""
    return [
        calling("search_history", query="locker code"),
        calling("read_message", id=node.id),
        calling("search_context", block="about", query="locker"),
    ]


def everything(memory, name, node):
    """All that a model is sent in a turn in which it looks for the code."""
    return ask(memory, name, "What is my locker code?", *look(node), recall_tokens=500)[-1]


@pytest.fixture
def memory(open_memory):
    return open_memory(**about(extracting_model()))


@pytest.fixture
def node(memory):
    """A source in the chat "a", whose fact the chat "b" has seen in every way."""
    ask(memory, "b", "Hello")
    ask(memory, "a", SAID)
    node = memory.session("a").nodes()[0]
    memory.user("ada").learn()
    assert everything(memory, "b", node).count(CODE) >= 5
    ask(memory, "c", "I like tea")
    memory.learn()
    return node


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("by", ["the same memory", "one with no blocks"])
def test_no_trace_of_a_fact_outlives_its_source(open_memory, memory, url, node, ending, by):
    memory.session("b").fork("fork")
    ENDINGS[ending](memory if by == "the same memory" else open_memory(), node)

    assert CODE.encode() not in (every_byte if "erase" in ending else stored_bytes)(url)
    assert said(memory) == ["Likes tea."]
    assert [name for name in ("b", "fork", "new") if CODE in everything(memory, name, node)] == []
    assert run("check", "--db", url).ok


@pytest.mark.parametrize("hiding", HIDINGS)
def test_what_is_forgotten_or_private_comes_back_by_no_way(memory, url, node, hiding):
    HIDINGS[hiding](memory, node)
    memory.learn()

    assert said(memory) == ["Likes tea."] and FACT.encode() not in every_byte(url)
    assert [name for name in ("b", "c", "new") if CODE in everything(memory, name, node)] == []
    shown = [memory.session("b").view(call) for call in memory.session("b").calls()]
    assert CODE not in repr(shown)
    # The user still has their own chat. Its model's tools reach what is private, unless forgotten.
    assert [hit.node_id for hit in memory.user("ada").search(CODE)] == [node.id]
    assert everything(memory, "a", node).count(SAID) == (3 if "private" in hiding else 1)


def test_erasure_reaches_what_an_import_brought(open_memory, url, tmp_path):
    with SessionMemory(tmp_path / "old.db", **about(extracting_model())) as old:
        tell(old, "unrelated", "Hello", user="ben")
        node = tell(old, "a", SAID)
        old.learn()
        assert CODE in everything(old, "b", node)
        old.user("ada").export(path := tmp_path / "ada.jsonl")
    assert run("import", path, "--db", url).ok and FACT.encode() in stored_bytes(url)
    open_memory().session("a").erase(node.message.id)
    assert CODE.encode() not in every_byte(url)


def test_the_other_sources_of_a_destroyed_fact_are_read_again_by_themselves(memory):
    nodes = [tell(memory, name, "I like tea") for name in "ab"]
    memory.learn()
    memory.session("a").delete()
    (fact,) = until(memory.user("ada").facts)
    assert (fact.text, fact.sources) == ("Likes tea.", (("b", nodes[1].id),))


@one_database
def test_a_fact_that_took_words_from_an_erased_neighbour_goes_and_no_other(open_memory, url):
    def extract(messages, known):
        by_text = {message.text: message.id for message in messages}
        name = CODE if f"I have a sister, {CODE}" in by_text else "Someone"
        texts = {"She sails": f"{name} sails.", "I knit": "The user knits."}
        return [{"text": texts[t], "source": by_text[t], "quote": t} for t in texts if t in by_text]

    memory = open_memory(**about(extract))
    nodes = [
        tell(memory, "a", text) for text in (f"I have a sister, {CODE}", "She sails", "I knit")
    ]
    memory.learn()
    knits = memory.user("ada").facts()[1]
    memory.session("a").erase(nodes[0].id)

    assert CODE.encode() not in every_byte(url)
    memory.learn()
    assert said(memory) == ["Someone sails.", "The user knits."]
    assert memory.user("ada").facts()[1] == knits


@pytest.mark.parametrize("ending", [*ENDINGS, "private turn", "private session", "user", "reuse"])
def test_an_extraction_under_way_does_not_commit_after_it(open_memory, url, ending):
    memory, other = open_memory(**about(Extractor(gate := Gate()))), open_memory()
    node = tell(memory, "a", SAID)
    more = {
        "user": lambda *_: other.delete_user("ada"),
        "reuse": lambda *_: [other.session("a").delete(), tell(other, "a", "Hi", user="ben")],
    }
    with ThreadPoolExecutor() as pool:
        learning = pool.submit(memory.user("ada").learn)
        gate.wait()
        (ENDINGS | HIDINGS | more)[ending](other, node)
        gate.opened.set()
        assert learning.result() == 0
    assert (FACT if "private" in ending else CODE).encode() not in stored_bytes(url)
    assert ending != "user" or b"ada" not in stored_bytes(url).split(b"|")


def test_an_extraction_that_was_shown_a_fact_is_redone_if_that_is_forgotten(open_memory, url):
    model, gate = extracting_model(), Gate()
    memory, reply = open_memory(**about(model)), model.otherwise
    tell(memory, "a", SAID)
    memory.learn()
    model.otherwise = lambda messages: gate() or reply(messages)
    tell(memory, "b", "I like tea")
    with ThreadPoolExecutor() as pool:
        learning = pool.submit(memory.learn)
        gate.wait()
        memory.user("ada").forget(locker(memory))
        gate.opened.set()
        assert learning.result() == 1
    assert [FACT in request[0].text for request in model.requests] == [False, True, False]
    assert FACT.encode() not in stored_bytes(url)


def test_a_run_under_way_does_not_store_a_fact_that_is_forgotten_meanwhile(memory, url):
    tell(memory, "a", SAID)
    memory.learn()
    model = Scripted(replies=[calling("search_context", block="about", query="locker")])
    model.otherwise = lambda _: memory.user("ada").forget(locker(memory)) or "Fine."
    agent_of(memory, model).invoke(
        {"messages": "Hi"}, thread("b", user_id="ada"), durability="exit"
    )
    assert FACT in model.requests[1][-1].text and FACT.encode() not in stored_bytes(url)


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_the_model_forgets_and_the_request_to_forget_is_not_learned(memory, node, durability):
    delete = calling("set_context", block="about", action="delete", key=locker(memory).id)
    model = Scripted(replies=[delete, f"I have forgotten {CODE}."])
    given = {"messages": f"Forget that my locker code is {CODE}"}
    agent_of(memory, model).invoke(given, thread("d", user_id="ada"), durability=durability)

    assert FACT not in repr(model.requests[1]) and "Deleted" in model.requests[1][-1].text
    assert (memory.learn(), said(memory)) == (0, ["Likes tea."])
    assert CODE not in everything(memory, "new", node)


@one_database
def test_forgetting_reaches_forks_unread_repeats_and_answers_that_gave_it_away(memory, node):
    memory.session("a").fork("fork")
    tell(memory, "unread", f"As I said, my locker code is {CODE}")
    ask(memory, "answered", "How do I open it?", f"Type {CODE}.")
    kept = tell(memory, "answered", "The locker room is cold")
    memory.user("ada").forget([locker(memory).id])

    assert memory.learn() == 0
    seen = ask(memory, "new", "Hi", calling("search_history", query=f"locker type {CODE[::-1]}"))[
        -1
    ]
    assert CODE not in seen and kept.id in seen


@one_database
def test_forgetting_spares_the_other_facts_of_the_message_and_a_later_telling(memory):
    tell(memory, "a", f"I like tea. {SAID}")
    memory.learn()
    memory.user("ada").forget(locker(memory))
    assert said(memory) == ["Likes tea."]
    tell(memory, "b", SAID)
    assert (memory.learn(), said(memory)) == (1, ["Likes tea.", FACT])


@one_database
def test_only_ones_own_facts_can_be_forgotten_and_not_by_a_model_that_may_not(open_memory):
    settings = about()
    block = Block("about", scope="user", provider=settings["blocks"][0].provider, writable=False)
    memory = open_memory(blocks=[block, Block("other", provider=DatabaseSearch())])
    tell(memory, "a", SAID)
    memory.learn()
    fact = locker(memory)

    for user, ids in (("ben", fact), ("ada", [fact, "fact-000000000000"])):
        with pytest.raises(NotFoundError, match="has no fact"):
            memory.user(user).forget(ids)
    delete = calling("set_context", block="about", action="delete", key=fact.id)
    assert "read-only" in ask(memory, "b", "Hi", delete)[-1]
    assert said(memory) == [FACT]


def test_a_private_turn_covers_its_later_answers_and_its_edit_and_not_the_next_turn(memory):
    session = memory.session("a", "ada")
    question, answer = session.append([HumanMessage("Otters?", id="q"), AIMessage("Otters swim")])
    session.keep_private(answer.id)
    session.append([AIMessage("Otters dive"), AIMessage("Otters float")], parent=question.id)
    later = tell(memory, "a", "I like otters")
    search = calling("search_history", query="otters")
    found = ask(memory, "b", "Hi", search)[-1]
    assert later.id in found and "Otters" not in found

    session.checkout(None)
    session.append(HumanMessage("Otters! I like fish", id="q"))
    assert "Otters" not in ask(memory, "c", "Hi", search)[-1]
    assert memory.learn() == 0


@pytest.mark.parametrize("whole", [False, True])
def test_the_mark_goes_with_forks_copies_and_exports(open_memory, url, tmp_path, whole):
    with SessionMemory(tmp_path / "old.db") as old:
        if whole:
            old.session("a", "ada").keep_private()
        node = tell(old, "a", SAID)
        if not whole:
            old.session("a").keep_private([node.message.id])
        old.session("a").fork("fork")
        old.checkpointer.copy_thread("a", "copy")
        old.user("ada").export(path := tmp_path / "ada.jsonl")
    assert run("import", path, "--db", url).ok
    memory = open_memory(**about())

    assert [info.private for info in memory.sessions()] == [whole] * 3
    assert memory.learn() == 0
    assert CODE not in everything(memory, "new", memory.session("fork").nodes()[0])


@one_database
def test_keeping_an_unknown_message_private_is_an_error_and_none_is_none(memory):
    tell(memory, "a", "I like tea")
    for name in ("a", "missing"):
        with pytest.raises(NotFoundError, match="no message or node"):
            memory.session(name).keep_private(["nothing"])
        memory.session(name).keep_private([])
    assert (memory.learn(), len(memory.sessions())) == (1, 1)


@one_database
def test_pruning_idle_sessions_takes_their_facts(memory, url):
    tell(memory, "a", SAID)
    memory.learn()
    memory.prune_sessions(timedelta(0))
    assert CODE.encode() not in stored_bytes(url)


def test_facts_work_under_encryption_and_nothing_gives_them_away(open_memory, url):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)
    memory = open_memory(serde=serde, **about(extracting_model()))
    tell(memory, "a", SAID)
    memory.learn()
    seen = ask(memory, "b", "Hi", calling("search_context", block="about", query="locker"))[-1]
    assert seen.count(FACT) == 2 and b"locker" not in stored_bytes(url)
    memory.user("ada").forget(locker(memory))
    assert FACT not in ask(memory, "b", "Again")[0]


def home(memory, name="new", **named):
    """All that a model is sent when it is asked where the user lives, and looks for it."""
    search = calling("search_history", query="live home town flat")
    return ask(memory, name, "Which town do I live in?", search, recall_tokens=500, **named)[-1]


@one_database
@pytest.mark.parametrize("how", ["forget", "keep_private"])
def test_an_answer_that_gave_a_fact_away_in_other_words_goes_with_it(memory, how):
    tell(memory, "a", "I live in Oslo")
    memory.learn()
    ask(memory, "b", "Remind me of my town", "Your home town is Oslo.")
    kept = tell(memory, "b", "I would live in any town")
    assert "home town is Oslo" in home(memory, "c")
    if how == "forget":
        memory.user("ada").forget(memory.user("ada").facts())
    else:
        memory.session("a").keep_private()
    assert "Oslo" not in home(memory, "c") + home(memory) and kept.id in home(memory, "d")


def test_answers_after_a_forgetting_do_not_give_the_fact_away(open_memory, url, tmp_path):
    with SessionMemory(tmp_path / "old.db", **about()) as old:
        tell(old, "a", "I live in Oslo")
        tell(old, "unread", "My flat here in Oslo is cold")
        old.session("unread").checkout(None)
        old.learn()
    # Forgetting has the background read again at once, and the jam is to stay unread until later.
    with SessionMemory(tmp_path / "old.db", **about(lambda *_: 1 / 0)) as old:
        delete = calling(
            "set_context", block="about", action="delete", key=old.user("ada").facts()[0].id
        )
        ask(old, "b", "Forget my town. I like jam", delete, "I forgot that you live in Oslo.")
        old.session("unread").switch(old.session("unread").branches(None)[0].id)
        old.user("ada").export(path := tmp_path / "ada.jsonl")
    assert run("import", path, "--db", url).ok
    memory = open_memory(**about())
    memory.session("a").fork("fork")
    for name in ("a", "fork"):
        ask(memory, name, "Any tips?", "As you live in Oslo, take the tram.")
        ask(memory, name, "More?", "Any town has a museum.")

    seen = home(memory)
    assert "Oslo" not in seen and "Any town has a museum." in seen
    assert (memory.learn(), said(memory)) == (1, ["Likes jam."])
    ask(memory, "a", "I live in Oslo, you may know")
    assert memory.learn() == 1


@one_database
def test_erasing_a_forgotten_turn_takes_the_hashes_of_its_words(memory, url):
    ask(memory, "a", SAID, "Your locker is safe.")
    memory.learn()
    memory.user("ada").forget(locker(memory))
    assert sql(url, "SELECT count(cues) FROM sm_private") == [(2,)]
    memory.user("ada").erase(containing=CODE)
    assert sql(url, "SELECT count(cues) FROM sm_private") == [(0,)]


@one_database
def test_a_forgotten_fact_does_not_return_as_its_older_twin(memory):
    for number, town in enumerate(("Oslo", "Bergen", "Oslo")):
        tell(memory, f"chat {number}", f"I live in {town}")
    memory.learn()
    for left in (["Lives in Bergen."], []):
        memory.user("ada").forget(memory.user("ada").facts())
        assert said(memory) == left


@one_database
def test_forgetting_stays_within_the_facts_groups(open_memory):
    memory = open_memory(groups=["tenant_id"], **about())
    for tenant in ("acme", "bolt"):
        tell(memory, tenant, "I live in Oslo", groups={"tenant_id": tenant})
    memory.learn()
    memory.user("ada").forget(memory.user("ada").facts()[0])
    assert "human: I live in Oslo" in home(memory, tenant_id="bolt")


@one_database
def test_a_private_turn_covers_the_edits_that_it_has_already(memory):
    session = memory.session("a", "ada")
    (first,) = session.append(HumanMessage(SAID, id="q"))
    session.checkout(None)
    session.keep_private(session.append(HumanMessage(f"{SAID}!", id="q"))[0].id)
    session.switch(first.id)
    assert memory.learn() == 0


@pytest.mark.parametrize("erased_in", ["a", "fork"])
def test_an_erased_message_and_its_copy_in_a_fork_are_not_taken_for_one(memory, erased_in):
    node = tell(memory, "a", SAID)
    memory.session("a").fork("fork")
    memory.learn()
    memory.session(erased_in).erase(node.message.id)
    memory.learn()
    assert {name for name, _ in locker(memory).sources} == {"a", "fork"} - {erased_in}


@pytest.mark.parametrize("to", [("ben", None), (None, {"tenant_id": "bolt"})])
@pytest.mark.parametrize("groups", [{}, {"tenant_id": "acme"}])
def test_a_session_that_changes_hands_leaves_facts_and_quotes_behind(open_memory, to, groups):
    memory = open_memory(groups=["tenant_id"], **about(extracting_model()))
    tell(memory, "a", SAID, groups=groups)
    memory.learn()
    assert ask(memory, "b", "My locker code?", recall_tokens=500, **groups)[0].count(CODE) == 2
    memory.learn()
    session = memory.session("b")
    session.set_owner(*to)

    named = {"user": to[0] or "ada", **groups, **(to[1] or {})}
    assert CODE not in ask(memory, "b", "Hi", recall_tokens=500, **named)[0]
    assert CODE not in repr([session.view(call) for call in session.calls()])


def test_deleting_a_user_reaches_their_facts_in_a_session_that_they_gave_away(memory, url):
    tell(memory, "a", SAID)
    memory.learn()
    ask(memory, "b", "Hi", calling("search_context", block="about", query="locker"))
    memory.session("b").set_owner("ben")
    memory.delete_user("ada")
    assert CODE.encode() not in every_byte(url)
