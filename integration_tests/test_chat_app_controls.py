"""Each control of the chat app acts once, stays in place, and keeps what was typed."""

import pytest
from langchain_core.messages import AIMessage

from cookbook.chat.scripted_model import ANSWERS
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

EDITOR, TITLE = ".question textarea", ".chat input"


def turns(count, name="q"):
    return [message for n in range(count) for message in (f"{name}{n}", AIMessage(ANSWERS[0]))]


def posts(person):
    requests = [event["request"] for event in person.tab.seen("Network.requestWillBeSent")]
    return [request for request in requests if request["method"] != "GET"]


@pytest.mark.parametrize("width", [1280, 390])
def test_the_second_half_of_a_double_click_does_nothing_wherever_it_lands(app, open_tab, width):
    ada = open_tab()
    ada.tab.resize(width, 720)
    ada.fill("#text", "Hello")
    for number, button in enumerate(("#send", "[title=Regenerate]"), 1):
        app.pace.hold_after(1)
        point = ada.tab.click(button)
        ada.sees("#stop")
        stop = ada.ask("#stop", "(b => ({x: b.x + 9, y: b.y + 9}))(e.getBoundingClientRect())")
        for landing in (point, stop):
            ada.tab.click_at(landing, count=2)
        app.pace.release()
        assert ada.shows(f"{IDLE} {REPLIES}")[0] in ANSWERS
        assert (len(posts(ada)), ada.texts(".problem")) == (number, [])

    point = ada.tab.click("[title='Good answer']")
    ada.shows("[title='Good answer'][aria-pressed=true]")
    ada.tab.click_at(point, count=2)
    ada.tab.settle()
    assert len(posts(ada)) == 3


def test_a_button_that_is_pressed_again_while_it_works_acts_once(app, ada):
    def press_twice(button):
        ada.shows(button)
        ada.ask(button, "[e.click(), e.click()]")
        ada.tab.settle()

    ada.fill("#text", "Email a@b.c that it works")
    for button in ("#send", "[name=approve]", f"{IDLE} [title=Regenerate]", "[name=reject]"):
        press_twice(button)
    ada.shows(f"{IDLE} .arrows", ["2/2"])
    ada.use("#open-memory")
    ada.fill(".memory textarea", "I like tea")
    press_twice(".memory .primary")
    ada.is_told("Saved.", beside=".memory .primary")
    assert (len(posts(ada)), app.user.read_block("memory")) == (5, "I like tea")


@pytest.mark.parametrize("count", [8, 40])
def test_an_arrow_stays_where_it_was(app, ada, count):
    chat = app.memory.session("c", "ada")
    nodes = chat.append(turns(count))
    chat.append(turns(1, "edited"), parent=nodes[3].id)
    ada.go_to("c")
    ada.shows(QUESTIONS, ["q0", "q1", "edited0"])
    for title, last in [("Previous", f"q{count - 1}"), ("Next", "edited0")] * 2:
        arrow = f"[title='{title} version']"
        # The arrow starts near the top, where the short branch alone could not hold it.
        ada.ask(arrow, "scroller.scrollTop += e.getBoundingClientRect().top - 150")
        if ada.by_keyboard:
            ada.reach(arrow)
        top = ada.top_of(arrow)
        ada.use(arrow)
        ada.until(lambda: ada.texts(QUESTIONS)[-1], last)
        ada.sees(f"{arrow}:focus")
        assert ada.top_of(arrow) == pytest.approx(top, abs=1)


def test_the_end_of_the_chat_stays_in_sight_and_an_edit_has_its_arrows_there(app, ada):
    ada.say(*"12345678")
    ada.sees(".saw")
    ada.use(".question:nth-child(5) [title=Edit]")
    ada.enter(EDITOR, "three")
    ada.shows(f"{IDLE} {QUESTIONS}", ["1", "2", "three"])
    ada.sees(".saw")
    ada.sees("[title='Previous version']")


def test_a_paste_that_is_too_long_is_refused_and_kept(app, ada):
    text = "otter " * 20_000
    ada.enter("#text", text)
    ada.is_told("it has 120,000 characters, and the limit is 100,000", beside="#composer")
    ada.tab.reload()
    ada.holds("#text", text)
    assert app.memory.sessions() == []


def test_each_chat_and_each_user_has_a_draft_that_outlives_a_reload(app, ada):
    drafts = {"": "for a new chat", "a": "for a", "b": "for b"}
    for name, text in drafts.items():
        if name:
            app.memory.session(name, "ada").append(name)
        ada.go_to(name)
        ada.holds("#text", "")
        ada.fill("#text", text)
    ada.tab.reload()
    for name, text in drafts.items():
        ada.go_to(name)
        ada.holds("#text", text)
    ada.shows(QUESTIONS, ["b"])
    ada.use("#send")
    ada.shows(QUESTIONS, ["b", "for b"])
    ada.holds("#text", "")
    ada.tab.reload()
    ada.holds("#text", "")

    for user, text in [("ben", ""), ("ada", "for a new chat")]:
        ada.tab.leave_by(f"user.value = '{user}'; user.dispatchEvent(new Event('change'))")
        ada.holds("#text", text)
    ada.use("#private")
    ada.use("#confirm-yes")
    ada.shows("#private", ["Private"])
    ada.tab.reload()
    ada.holds("#text", "for a new chat")


def test_an_edit_outlives_another_tabs_edit_a_reload_and_a_failed_send(app, ada, open_tab):
    ada.say("one")
    ada.use("[title=Edit]")
    ada.fill(EDITOR, "mine")
    other = open_tab(address=ada.tab.evaluate("location.hash"))
    other.use("[title=Edit]")
    other.enter(EDITOR, "theirs")
    ada.shows(f"{IDLE} {QUESTIONS}", ["theirs"])
    ada.tab.type(" too")
    ada.tab.reload()
    ada.holds(EDITOR, "mine too")

    app.stop()
    ada.use(".question .primary")
    ada.is_told(NO_ANSWER, beside=".question .primary")
    app.start()
    ada.use(".question .primary")
    ada.shows(f"{IDLE} {QUESTIONS}", ["mine too"])
    assert ada.texts(f"{EDITOR}, .problem") == []


def test_a_title_that_is_not_saved_is_explained_and_kept(app, ada):
    ada.say("Hello")
    ada.use_on_chat("Rename")
    ada.enter(TITLE, "t" * 201)
    ada.is_told("it has 201 characters, and the limit is 200", beside=TITLE)
    ada.tab.reload()
    ada.open_menu()
    ada.holds(TITLE, "t" * 201)
    ada.enter(TITLE, " ")
    ada.is_told("That is empty.", beside=TITLE)

    app.stop()
    ada.enter(TITLE, "Greetings")
    ada.is_told(NO_ANSWER, beside=TITLE)
    app.start()
    ada.shows("#offline", [""])
    ada.use(".chat .primary")
    ada.shows("#chats a:focus, h1", ["Greetings", "Greetings"])


def test_with_the_server_stopped_each_control_says_so_beside_itself(app, ada):
    ada.say("Hello")
    ada.fill("#text", "Again")
    app.stop()
    for control in ("#send", "[title=Regenerate]", "[title='Good answer']", ".saw", "#open-memory"):
        ada.use(control)
        ada.tab.settle()
        ada.is_told(NO_ANSWER, beside=control)
    for title in ("Archive", "Delete"):
        ada.use_on_chat(title)
        ada.tab.settle()
        ada.is_told(NO_ANSWER, beside=".chat")
    ada.search("hello")
    ada.is_told(NO_ANSWER, beside="#search")
    ada.holds("#text", "Again")


def test_a_chat_that_grows_while_the_question_is_open_is_not_deleted(app, ada):
    ada.say("Hello")
    ada.use_on_chat("Delete")
    ada.shows("#confirm[open]")
    app.only_chat().append("From another tab")
    ada.use("#confirm-yes")
    ada.is_told("so it was not deleted", beside=".chat")
    assert app.only_chat().info().message_count == 3


def test_typing_in_an_edit_goes_on_from_its_end(ada):
    ada.say("Hello")
    ada.use("[title=Edit]")
    ada.holds(".editor textarea", "Hello")
    ada.tab.type(" there")
    ada.holds(".editor textarea", "Hello there")
