"""The cookbook's chat app, used through Chromium with the mouse and the keyboard."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from cookbook.chat.scripted_model import ANSWERS
from integration_tests.chat_app import (  # noqa: F401
    DRAFT,
    IDLE,
    QUESTIONS,
    REPLIES,
    app_fixture,
    chromium_fixture,
    open_tab_fixture,
)
from integration_tests.scripted import agent_of
from langchain_session_memory import SessionMemory

HOSTILE = '<img src="x" onerror="window.hit = 1"></textarea><b>&amp; 😀'


@pytest.fixture
def browser(open_tab):
    return open_tab().tab


def send(browser, text):
    browser.click("#text")
    browser.type(text)
    browser.press("Enter")
    browser.until(lambda: text in browser.texts(QUESTIONS))


def say(browser, text):
    send(browser, text)
    browser.shows(IDLE)


def retype(browser, text):
    browser.evaluate("document.activeElement.select()")
    browser.type(text)


def tab_to(browser, selector, shift=False):
    for _ in range(40):
        browser.press("Tab", shift=shift)
        if browser.texts(f"{selector}:focus"):
            return
    raise AssertionError(f"The Tab key does not reach {selector}")


def test_an_answer_streams_and_goes_on_after_a_reload(app, browser):
    app.pace.hold_after(3)
    send(browser, "Hello")
    (start,) = browser.until(lambda: [t for t in browser.texts(DRAFT) if len(t.split()) == 3])

    browser.reload()
    browser.shows(DRAFT, [start])
    app.pace.release()

    browser.shows(IDLE)
    (reply,) = browser.texts(REPLIES)
    assert reply.startswith(start) and reply in ANSWERS
    assert [message.text for message in app.only_chat().transcript()] == ["Hello", reply]
    browser.shows("#chats a[aria-current], h1", ["Hello", "Hello"])


def test_stop_keeps_the_words_so_far_and_the_next_turn_works(app, browser):
    app.pace.hold_after(3)
    send(browser, "Hello")
    (start,) = browser.until(lambda: [t for t in browser.texts(DRAFT) if len(t.split()) == 3])
    browser.click("#stop")

    browser.shows(".part .tag", ["Stopped"])
    (reply,) = browser.texts(REPLIES)
    assert reply == start
    app.pace.release()
    browser.shows(IDLE)
    say(browser, "Go on")
    assert browser.texts(REPLIES)[1] in ANSWERS


def test_a_turn_that_another_server_runs_is_waited_for(app, browser):
    say(browser, "Hello")
    with SessionMemory(app.database) as other:
        with other.session(app.only_chat().id, "ada").run() as run:
            browser.type("Too soon")
            browser.press("Enter")
            browser.shows(
                "#notice", ["An answer was still under way. Try again once it has ended."]
            )
            browser.shows("#stop:not([hidden])")
            agent_of(other, middleware=[]).invoke({"messages": "Elsewhere"}, run.config)
        browser.shows(f"{IDLE} {QUESTIONS}", ["Hello", "Elsewhere"])
    assert browser.evaluate("text.value") == "Too soon"


def test_regenerate_edit_and_the_arrows_work_by_keyboard_alone(app, browser):
    browser.evaluate("document.activeElement.blur()")
    tab_to(browser, "#text")
    browser.type("First")
    browser.press("Enter")
    browser.shows(f"{IDLE} .answer")
    first = browser.texts(REPLIES)

    tab_to(browser, "[title=Regenerate]", shift=True)
    browser.press("Enter")
    browser.shows(f"{IDLE} .answer .arrows", ["2/2"])
    second = browser.texts(REPLIES)
    assert second != first

    tab_to(browser, "[title=Edit]", shift=True)
    browser.press("Enter")
    retype(browser, "Second")
    browser.press("Enter")
    browser.shows(f"{IDLE} .question .arrows", ["2/2"])
    assert browser.texts(QUESTIONS) == ["Second"]

    tab_to(browser, ".question [title='Previous version']", shift=True)
    browser.press("Enter")
    browser.shows(".arrows", ["1/2", "2/2"])
    assert (browser.texts(QUESTIONS), browser.texts(REPLIES)) == (["First"], second)
    assert browser.texts("[title='Previous version']:focus")

    tab_to(browser, ".answer [title='Previous version']")
    browser.press("Enter")
    browser.shows(REPLIES, first)
    tab_to(browser, "[title='Good answer']")
    browser.press("Enter")
    browser.shows("[title='Good answer'][aria-pressed=true]:focus")
    assert app.only_chat().nodes()[-1].metadata == {"liked": True}


def test_an_approval_waits_across_a_reload_and_a_visit_to_another_branch(app, browser):
    say(browser, "Email sam@example.com that I am late")
    browser.reload()
    browser.shows(".approval dd", ["sam@example.com", "A quick note", "I am late"])

    browser.click("[title=Edit]")
    retype(browser, "Email kim@example.com that I am early")
    browser.press("Enter")
    browser.shows(".approval dd", ["kim@example.com", "A quick note", "I am early"])
    browser.click("[name=reject]")
    browser.shows(f"{IDLE} {REPLIES}")
    assert app.only_chat().transcript()[2].status == "error"

    browser.click("[title='Previous version']")
    browser.shows(".approval dd", ["sam@example.com", "A quick note", "I am late"])
    browser.click("[name=approve]")
    (reply,) = browser.shows(f"{IDLE} {REPLIES}")
    assert reply.startswith("Approved for sam@example.com")


def test_a_failed_answer_is_reported_and_can_be_tried_again(app, browser):
    app.pace.error = TimeoutError("a secret key")
    say(browser, "Hello")
    browser.shows(".failure", ["The assistant could not answer. Try again in a moment."])
    app.pace.error = None
    browser.click(".unfinished button")
    assert browser.shows(f"{IDLE} {REPLIES}")[0] in ANSWERS


def test_chats_are_renamed_archived_and_deleted_and_each_user_has_their_own(app, browser):
    app.memory.session("b", "ben").append("Ben's chat")
    say(browser, "Hello")
    browser.shows("#chats a", ["Hello"])
    address = browser.evaluate("location.hash")

    def use(button):
        browser.click("#chats a")
        browser.click(f"[title={button}]")

    use("Rename")
    browser.type("Greetings")
    browser.press("Enter")
    browser.shows("#chats a, h1", ["Greetings", "Greetings"])
    use("Archive")
    browser.shows("#chats a", [])
    browser.click("#show-archived")
    browser.shows("#chats a", ["Greetings"])
    use("Delete")
    browser.click("#confirm-no")
    use("Unarchive")
    browser.shows("#chats a", [])

    def choose(user):
        browser.leave_by(f"user.value = '{user}'; user.dispatchEvent(new Event('change'))")

    choose("ben")
    browser.shows("#chats a", ["Ben's chat"])
    browser.evaluate(f"location.hash = '{address}'")
    browser.shows("#notice", ["That chat was deleted, or is not yours."])
    assert browser.texts(QUESTIONS) == []

    choose("ada")
    browser.shows("#chats a", ["Greetings"])
    use("Delete")
    browser.click("#confirm-yes")
    browser.shows("#chats li, h1", ["No chats yet.", "New chat"])
    assert [info.id for info in app.memory.sessions()] == ["b"]


@pytest.mark.parametrize(("button", "opens"), [("Delete", "#confirm[open]"), ("Edit", ".editor")])
def test_a_click_counts_though_an_answer_ends_while_the_button_is_down(app, browser, button, opens):
    def end_the_answer():
        app.pace.release()
        browser.shows(IDLE)
        browser.settle()

    app.pace.hold_after(1)
    send(browser, "Hello")
    browser.click("#chats a")
    browser.click(f"[title={button}]", while_pressed=end_the_answer)
    browser.shows(opens)


def test_an_earlier_answer_shows_that_it_was_liked(app, browser):
    say(browser, "One")
    say(browser, "Two")
    browser.click(".answer:nth-child(2) [title='Good answer']")
    browser.shows(".answer:nth-child(2) [aria-pressed=true]")


def test_older_messages_come_on_scroll_and_search_jumps_to_any_branch(app, browser):
    session = app.memory.session("long", "ada")
    said = [m for n in range(90) for m in (HumanMessage(f"q{n}"), AIMessage(f"a{n}", id=f"a{n}"))]
    session.append(said)
    session.append("Where is the Volvo?", parent="a2")
    session.checkout("a89")
    browser.evaluate("location.hash = 'long'")
    browser.shows(QUESTIONS, [f"q{n}" for n in range(65, 90)])

    top = "[...document.querySelectorAll('.bubble')].at(-25).getBoundingClientRect().top"
    before = browser.evaluate(f"scroller.scrollTop = 0; {top}")
    browser.shows(QUESTIONS, [f"q{n}" for n in range(40, 90)])
    assert browser.evaluate(top) == pytest.approx(before, abs=2)

    for query, text in [("q7", "q7"), ("volvo", "Where is the Volvo?")]:
        browser.press("k", control=True)
        browser.type(query)
        browser.press("Enter")
        browser.until(lambda text=text: text in "".join(browser.texts(".hit:focus")))
        browser.press("Enter")
        browser.shows(".found:focus", [text])
        assert 0 < browser.evaluate("document.activeElement.getBoundingClientRect().top") < 800
    assert browser.texts(QUESTIONS) == ["q0", "q1", "q2", "Where is the Volvo?"]


def test_memory_is_read_corrected_and_erased_and_the_view_shows_what_was_sent(app, browser):
    user = app.memory.user("ada")
    say(browser, "Remember that I live in Oslo")
    browser.click("#open-memory")
    browser.shows(".memory")
    say(browser, "Note car: a blue Volvo")
    browser.shows(".notes h4", ["car"])
    browser.click(".memory textarea")
    assert browser.evaluate("document.activeElement.value") == "I live in Oslo"
    retype(browser, "I live in Bergen")
    user.write_block("memory", "I sail", action="append")
    browser.click(".memory .primary")
    browser.click(".memory .both")
    browser.shows("#notice", ["Saved."])
    assert user.read_block("memory") == "I live in Bergen\nI sail"

    browser.click("#new-chat")
    browser.shows(QUESTIONS, [])
    say(browser, "Hello")
    browser.click(".saw")
    prompt, question = browser.shows(".sent > .text")
    assert "I live in Bergen" in prompt and question == "Hello"
    (call,) = app.memory.session(app.memory.sessions()[0].id).calls()
    assert browser.texts(".figures b")[0] == f"{call.usage['input_tokens']:,}"

    browser.click("#open-memory")
    for label in ("notes", "memory"):
        browser.click(f".{label} .erase")
        browser.click("#confirm-yes")
        browser.shows(".notes", [])
    browser.until(lambda: browser.evaluate("document.querySelector('.memory textarea').value"), "")
    assert (user.read_block("memory"), user.entries("notes")) == ("", [])
    browser.click(".saw")
    assert "Bergen" not in browser.shows(".sent > .text")[0]


def test_on_a_phone_markup_stays_text_and_nothing_is_wider_than_the_screen(app, browser):
    def assert_plain():
        assert (
            browser.texts("#messages :is(img, b), #chats :is(img, b b, span b), #panel img, h1 *")
            == []
        )
        wide = "[...document.querySelectorAll('body *')].filter(e => e.getBoundingClientRect()"
        assert browser.evaluate(f"{wide}.right > innerWidth + 1).map(e => e.outerHTML)") == []

    browser.resize(360, 720)
    text = HOSTILE + "w" * 200
    say(browser, f"Remember {text}")
    say(browser, f"Email a@b.c that {text}")
    browser.click("[name=approve]")
    browser.click(f"{IDLE} .answer:last-child .saw")
    assert f"Remember {text}" in browser.shows(".sent > .text")
    assert_plain()
    browser.press("Escape")
    assert browser.texts(".saw:focus")

    browser.click("#open-memory")
    browser.click(".memory textarea")
    assert browser.evaluate("document.activeElement.value") == text
    assert_plain()
    browser.click("#close-panel")
    browser.click("#menu")
    browser.click("#search")
    browser.type("onerror")
    assert "<img" in browser.shows(".hit span")[0]
    assert_plain()
    assert browser.evaluate("window.hit") is None


@pytest.mark.parametrize("width", [1280, 390])
def test_memory_lists_a_fact_that_leads_to_its_message_and_can_be_forgotten(app, browser, width):
    browser.resize(width, 800)
    app.memory.session("old", "ada").append(["I live in Oslo", AIMessage("Nice."), "Bye"])
    browser.click("#open-memory")
    browser.shows(".fact .text", ["Lives in Oslo."])
    assert browser.texts(".fact a")[0].startswith("Said on ")

    browser.click(".fact a")
    browser.shows(".found .text", ["I live in Oslo"])
    browser.click("#open-memory")
    tab_to(browser, ".forget")
    browser.press("Enter")
    browser.click("#confirm-yes")
    browser.shows("#notice", ["Forgotten."])
    assert browser.texts(".fact") == []

    browser.open(app.url)
    say(browser, "What did I say about where I live")
    assert "No messages match" in browser.texts(REPLIES)[-1]


def test_a_chat_can_be_private_from_its_start(app, browser):
    browser.click("#private")
    browser.click("#confirm-yes")
    browser.shows("#private", ["Private"])
    say(browser, "I like tea")
    browser.reload()
    browser.shows("#private[aria-disabled=true]", ["Private"])
    assert (app.memory.learn(), app.only_chat().info().private) == (0, True)
