"""The chat app follows its chat: in other tabs, through failed answers and a server's death."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from cookbook.chat.scripted_model import ANSWERS
from integration_tests import browser
from integration_tests.chat_app import (  # noqa: F401
    DRAFT,
    IDLE,
    QUESTIONS,
    REPLIES,
    ada_fixture,
    app_fixture,
    chromium_fixture,
    open_tab_fixture,
)

FIRST_REGENERATE = ".answer:nth-child(2) [title=Regenerate]"
# The page's requests for changes get no answer from now on, as on a slow network.
FALL_BEHIND = """{
    const real = fetch;
    window.fetch = (url, options) => url.includes("/changes?")
        ? new Promise(() => (window.isBehind = true)) : real(url, options);
}"""


def three_words(person):
    return person.until(lambda: [t for t in person.texts(DRAFT) if len(t.split()) == 3])


def test_two_tabs_follow_the_chat_and_a_stale_send_keeps_its_text(app, ada, open_tab):
    ada.say("one")
    first = open_tab(address=ada.tab.evaluate("location.hash"))
    first.shows(QUESTIONS, ["one"])
    app.pace.hold_after(3)
    first.send("two")
    assert three_words(ada) == three_words(first)
    app.pace.release()
    ada.shows(f"{IDLE} {QUESTIONS}", ["one", "two"])
    app.only_chat().rename("Counting")
    ada.shows("h1", ["Counting"])

    ada.tab.evaluate(FALL_BEHIND)
    ada.until(lambda: ada.tab.evaluate("window.isBehind"))
    first.shows(IDLE)
    first.say("three")
    ada.enter("#text", "four")
    ada.is_told("This chat has moved on.", beside="#send")
    assert ada.texts(QUESTIONS) == ["one", "two", "three"]
    ada.sees(REPLIES)
    ada.holds("#text", "four")
    ada.use("#send")
    first.shows(f"{IDLE} {QUESTIONS}", ["one", "two", "three", "four"])


def test_many_open_tabs_leave_a_connection_for_a_send(app, open_tab, monkeypatch):
    monkeypatch.setattr("cookbook.chat.server.WAIT_SECONDS", 3600)
    # No request ends by itself, so six that waited would starve all others for good.
    patient = "AbortSignal.timeout = () => new AbortController().signal;"
    monkeypatch.setattr(browser, "_COUNT_REQUESTS", browser._COUNT_REQUESTS + patient)
    for name in "12345678":
        app.memory.session(name, "ada").append(name)
        last = open_tab(address=f"#{name}")
        last.shows(QUESTIONS, [name])
    last.say("Hello")
    assert last.texts(REPLIES)[0] in ANSWERS


def test_a_chat_that_is_deleted_elsewhere_leaves_its_typed_text(app, ada):
    ada.say("one")
    ada.fill("#text", "two")
    app.only_chat().delete()
    ada.is_told("That chat was deleted", beside="#send")
    assert ada.texts(QUESTIONS) == []
    ada.holds("#text", "two")


@pytest.mark.parametrize("end", ["error", "error in mid-answer", "stop"])
def test_a_regeneration_that_gives_no_answer_leaves_the_chat_as_it_was(app, ada, end):
    ada.say("one", "two", "three")
    before = ada.texts(f"{QUESTIONS}, {REPLIES}")
    app.pace.hold_after(3 if end == "error in mid-answer" else 0)
    ada.use(FIRST_REGENERATE)
    ada.shows(QUESTIONS, ["one"])
    if end == "stop":
        ada.use("#stop")
    else:
        if end != "error":
            three_words(ada)
        app.pace.error = TimeoutError("a secret key")
        app.pace.release()
        ada.sees(".answer:nth-child(2) .failure")
    failures = [] if end == "stop" else ["The assistant could not answer. Try again in a moment."]
    for look in (lambda: ada.sees(FIRST_REGENERATE), ada.tab.reload):
        ada.shows(f"{IDLE} :is({QUESTIONS}, {REPLIES})", before)
        look()
        ada.shows(f"{IDLE} :is({QUESTIONS}, {REPLIES})", before)
        assert ada.texts(".problem, .unfinished") == failures

    app.pace.error = None
    app.pace.release()
    ada.say("four")
    assert ada.texts(".problem") == []


def test_the_words_before_a_failure_can_be_shown(app, open_tab):
    ada = open_tab()
    app.pace.hold_after(3)
    ada.send("one")
    start = three_words(ada)
    app.pace.error = TimeoutError()
    app.pace.release()
    ada.sees(".failure")
    ada.use(".unfinished button:nth-of-type(2)")
    ada.shows(REPLIES, start)
    assert ada.texts(".problem") == []


def test_the_page_outlives_a_server_that_is_killed_in_mid_answer(app, ada):
    ada.say("one", "two")
    before = ada.texts(f"{QUESTIONS}, {REPLIES}")
    app.stop()
    ada.shows("#offline", ["The server is out of reach. Reconnecting…"])
    command = [sys.executable, "-m", "integration_tests.chat_app", app.database, str(app.port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as server:
        try:
            assert server.stdout.readline()
            ada.shows("#offline", [""])
            ada.use(FIRST_REGENERATE)
            three_words(ada)
        finally:
            server.kill()
    ada.sees("#offline:not(:empty)")
    ada.fill("#text", "three")

    app.start()
    ada.shows("#offline", [""])
    assert "free again within half a minute" in ada.shows(".waiting")[0]
    ada.tab.reload()
    ada.use("#stop")
    ada.until(lambda: "".join(ada.texts(".waiting")).startswith("Stopping. Waiting for the server"))
    with closing(sqlite3.connect(app.database, timeout=60)) as database, database:
        database.execute("UPDATE sm_sessions SET lease_until = 1")

    ada.use(".unfinished button:nth-of-type(2)")
    ada.shows(f"{IDLE} :is({QUESTIONS}, {REPLIES})", before)
    ada.use("#send")
    ada.shows(f"{IDLE} {QUESTIONS}", ["one", "two", "three"])
    assert ada.texts(".problem, .waiting") == []


def test_a_change_of_the_chat_that_is_being_left_does_not_bring_it_back(app, open_tab):
    ada = open_tab()
    app.pace.hold_after(3)
    ada.send("Hello")
    ada.shows(DRAFT)
    # Stop changes the chat at once, before the browser tells the page of its new address.
    leave = 'location.hash = ""; document.getElementById("stop").click(); location.hash'
    assert ada.tab.evaluate(leave) == ""
    ada.shows("#title", ["New chat"])
