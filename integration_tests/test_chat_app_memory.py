"""The chat app's Memory panel loses nothing that was typed or saved, and erases for good."""

import pytest

from integration_tests.chat_app import (  # noqa: F401
    IDLE,
    NO_ANSWER,
    QUESTIONS,
    REPLIES,
    ada_fixture,
    app_fixture,
    chromium_fixture,
    open_tab_fixture,
)

ABOUT, NOTE = ".memory textarea", ".notes textarea"


def notes(app):
    return [entry.content for entry in app.user.entries("notes")]


@pytest.mark.parametrize(
    ("choice", "kept"),
    [
        (".both", "passport, visa\npassport, tickets"),
        (".mine", "passport, visa"),
        (".discard", "passport, tickets"),
    ],
)
def test_a_note_that_changed_under_an_edit_is_not_overwritten_unasked(app, ada, choice, kept):
    ada.say("Note trip: passport")
    ada.use("#open-memory")
    ada.fill(NOTE, "passport, visa")
    if ada.by_keyboard:
        ada.tab.press("Escape")
    ada.say("Note trip: passport, tickets")
    ada.use("#open-memory")
    ada.use(".notes .primary")
    ada.is_told("Not saved, because it changed meanwhile.", beside=".notes .primary")
    ada.shows(".conflict blockquote", ["passport, tickets"])
    ada.holds(NOTE, "passport, visa")
    assert notes(app) == ["passport, tickets"]

    ada.use(choice)
    ada.shows(".conflict, .problem", [])
    ada.holds(NOTE, kept)
    assert notes(app) == [kept]


def test_an_edit_of_a_note_that_is_erased_elsewhere_can_still_be_saved(app, ada):
    app.user.write_block("notes", "passport", key="my trip")
    ada.use("#open-memory")
    ada.fill(NOTE, "visa")
    app.user.erase_block("notes", "my trip")
    ada.shows(".conflict p", ["While you were typing, this was erased."])
    ada.use(".mine")
    ada.is_told("Saved.", beside=".notes .primary")
    assert notes(app) == ["visa"]


def test_the_answer_says_that_a_note_was_replaced(ada):
    ada.say("Note packing: passport and charger", "Note packing: socks")
    assert ["replaced" in reply for reply in ada.texts(REPLIES)] == [False, True]
    result = ada.texts(".step dd")[-1]
    assert result.startswith("Replaced") and "passport and charger" in result


def test_text_under_about_you_outlives_a_change_another_panel_and_a_reload(app, ada):
    ada.say("Hello")
    ada.use("#open-memory")
    ada.fill(ABOUT, "I sail")
    app.user.write_block("memory", "I like tea", action="append")
    ada.shows(".conflict blockquote", ["I like tea"])
    ada.tab.type(" a lot")
    ada.tab.press("Escape")
    ada.use(".saw")
    ada.shows(".sent")
    ada.tab.press("Escape")
    for leave in (ada.tab.reload, lambda: None):
        ada.use("#open-memory")
        ada.holds(ABOUT, "I sail a lot")
        leave()
    ada.use(".both")
    ada.is_told("Saved.", beside=".memory .primary")
    assert app.user.read_block("memory") == "I sail a lot\nI like tea"


@pytest.mark.parametrize(("label", "key"), [("memory", None), ("notes", "drinks")])
def test_erase_destroys_only_what_was_shown(app, ada, label, key):
    app.user.write_block(label, "tea", key=key)
    ada.use("#open-memory")
    ada.use(f".{label} .erase")
    ada.shows("#confirm[open] blockquote", ["tea"])
    app.user.write_block(label, "tea and coffee", key=key)
    ada.use("#confirm-yes")
    ada.is_told("Not erased, because it changed meanwhile.", beside=f".{label} .erase")
    ada.holds(f".{label} textarea", "tea and coffee")

    ada.use(f".{label} .erase")
    ada.shows("#confirm[open] blockquote", ["tea and coffee"])
    ada.use("#confirm-yes")
    ada.shows("#notice", ["Erased."])
    assert (app.user.read_block("memory"), notes(app)) == ("", [])


def test_what_is_remembered_twice_is_listed_once(app, ada):
    ada.say("Remember that I like tea", "Remember that I like tea")
    assert ada.texts(REPLIES)[1] == "I have that already, so nothing was added."
    ada.use("[title=Regenerate]")
    ada.shows(f"{IDLE} .arrows", ["2/2"])
    ada.use("#open-memory")
    ada.holds(ABOUT, "I like tea")


@pytest.mark.parametrize(
    ("label", "said"),
    [
        ("memory", "Remember that my locker code is 4711096385"),
        ("notes", "Note locker: code 4711096385"),
    ],
)
def test_what_was_erased_does_not_come_back_in_another_chat(app, ada, label, said):
    def recalled():
        ada.go_to("")
        ada.shows(QUESTIONS, [])
        ada.say("What did I say about my locker")
        chat = app.memory.session(app.memory.sessions()[0].id)
        return "".join([*ada.texts("#messages"), *(message.text for message in chat.view())])

    ada.say(said)
    assert "4711096385" in recalled()
    ada.use("#open-memory")
    ada.use(f".{label} .erase")
    ada.use("#confirm-yes")
    ada.shows("#notice", ["Erased."])
    assert "4711096385" not in recalled()


def test_a_save_that_fails_is_explained_beside_its_button_and_keeps_the_text(app, ada):
    def save(text, words):
        ada.fill(ABOUT, text)
        assert ada.texts(".done") == []
        ada.use(".memory .primary")
        ada.is_told(words, beside=".memory .primary")
        ada.holds(ABOUT, text)

    ada.use("#open-memory")
    save("I sail", "Saved.")
    save("word " * 1200, "That is too long: there is room for about 700 words.")
    save("I row", "Saved.")
    app.stop()
    save("I swim", NO_ANSWER)
    ada.sees("#offline:not(:empty)")
    app.start()
    ada.use(".memory .primary")
    ada.is_told("Saved.", beside=".memory .primary")
    assert app.user.read_block("memory") == "I swim"
