"""After `erase_block`, recall does not bring the text back from the turns that held it."""

import pytest
from langchain_core.messages import AIMessage

from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.writing import named, noting, one_database, results, turn
from langchain_session_memory import Block, DatabaseSearch, Facts

SAID = "Remember that my locker code is 4711096385"


def extract(messages, known):
    return [{"text": m.text, "source": m.id, "quote": m.text} for m in messages if "my " in m.text]


@pytest.fixture
def memory(open_memory):
    blocks = [
        Block("notes", scope="user"),
        Block("cards", scope="user", provider=DatabaseSearch()),
        Block("about", scope="user", provider=Facts(extract)),
    ]
    return open_memory(blocks=blocks, recall="user")


def chat(name):
    return thread(name, user_id="ada")


def recalled(memory, name="new"):
    """All that a model gets from a note and from its tool, when it is asked about the locker."""
    model = Scripted(replies=[calling("search_history", query="locker code"), "done"])
    agent = agent_of(memory, model, middleware=[memory.middleware(recall_tokens=500)])
    agent.invoke({"messages": "What is the locker code?"}, chat(name))
    return str(model.requests[-1])


@pytest.mark.parametrize(
    ("write", "erased"),
    [
        (noting("my locker code is 4711096385"), ["notes"]),
        (
            calling("set_context", block="cards", key="locker", content="4711096385"),
            ["cards", "locker"],
        ),
        (calling("set_context", block="cards", key="locker", content="4711096385"), ["cards"]),
    ],
)
def test_neither_the_request_nor_an_answer_that_repeats_it_is_recalled(memory, write, erased):
    turn(memory, write, say=SAID, config=chat("first"))
    turn(memory, say="The locker room is upstairs, by my office", config=chat("first"))
    turn(
        memory, AIMessage("Your locker code is 4711096385."), say="Remind me", config=chat("second")
    )
    user = memory.user("ada")
    user.learn()
    assert "4711096385" in recalled(memory, "before")

    user.erase_block(*erased)
    for name in ("new", "before"):
        assert "4711096385" not in (shown := recalled(memory, name)) and "upstairs" in shown
    assert "4711096385" not in named(memory.session("first"))["search_history"].invoke("locker")
    assert [fact.text for fact in user.facts()] == ["The locker room is upstairs, by my office"]
    assert user.learn() == 0
    assert memory.session("first").transcript()[0].text == SAID


@one_database
def test_an_answer_that_repeats_what_the_program_wrote_is_not_recalled(memory):
    memory.user("ada").write_block("notes", "Locker code 4711096385\nTea")
    turn(memory, AIMessage("It is 4711096385, for the locker."), config=chat("first"))
    turn(memory, AIMessage("Tea is in the locker."), config=chat("first"))
    memory.user("ada").erase_block("notes")
    assert "4711096385" not in (shown := recalled(memory)) and "Tea is in" in shown


@one_database
def test_nor_is_an_earlier_turn_that_said_it(memory):
    turn(memory, say="So my locker code is 4711096385", config=chat("first"))
    turn(memory, noting("Locker code: 4711096385"), say="Remember that", config=chat("first"))
    assert memory.user("ada").learn() == 1
    memory.user("ada").erase_block("notes")
    assert "4711096385" not in recalled(memory)


@one_database
def test_the_turns_that_wrote_other_entries_or_only_searched_stay(memory):
    for key in ("gym", "work"):
        write = calling("set_context", block="cards", key=key, content=f"{key} secret")
        turn(memory, write, say=f"Save the {key} locker", config=chat(key))
    search = calling("search_context", block="cards", query="gym")
    turn(memory, search, say="Look up a locker", config=chat("other"))
    memory.user("ada").erase_block("cards", "gym")

    shown = recalled(memory)
    assert "Save the work" in shown and "Look up" in shown and "gym locker" not in shown


@one_database
def test_the_result_that_quotes_a_replaced_entry_goes_with_the_entry(memory):
    writes = [
        calling("set_context", block="cards", key="packing", content=content)
        for content in ("passport and charger", "socks", "socks")
    ]
    first, second, third = (r.text for r in results(turn(memory, *writes, config=chat("t"))))
    assert first == third == "Saved 'packing' in 'cards'."
    assert second.startswith("Replaced 'packing'") and second.endswith("\npassport and charger")

    memory.user("ada").erase_block("cards", "packing")
    assert "passport" not in str(memory.session("t").transcript())
