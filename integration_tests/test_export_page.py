"""The HTML export, in a real browser."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from integration_tests.browser import Browser
from integration_tests.command import SETTINGS, run, trip
from integration_tests.conftest import running
from langchain_session_memory import SessionMemory

HOSTILE = '</script><!--<script><img src="x.png" onerror="window.hit = 1"> $data &amp; \x1b[2J \x00'


@pytest.fixture(scope="module")
def browser():
    yield from running(Browser())


@pytest.fixture
def show(browser, tmp_path):
    """Opens a session's page, which must log no error and request nothing but itself."""
    path = tmp_path / "page.html"

    def open_page(db, session_id):
        assert not run("export", session_id, "--db", db, "-o", path).ok
        browser.open(path.as_uri())

    yield open_page
    assert not browser.seen("Runtime.exceptionThrown") + browser.seen("Log.entryAdded")
    requests = browser.seen("Network.requestWillBeSent")
    assert [request["request"]["url"] for request in requests] == [path.as_uri()]


def test_the_page_switches_branches_and_opens_summaries(url, open_memory, browser, show):
    session = trip(open_memory(**SETTINGS))
    said = [message.text for message in session.transcript()]
    show(url, "trip")

    assert browser.texts("main .text") == [said[0], "They talked about trains.", *said[-2:]]
    browser.evaluate(
        "new Promise(done => { const details = document.querySelector('main details');"
        "details.addEventListener('toggle', done); details.firstChild.click(); })"
    )
    assert browser.texts("main details .text") == said[1:-2]
    browser.click("[title='Next branch']")
    assert browser.texts("main .text")[-2:] == [said[-2], "go by boat"]
    browser.click("[title='Previous branch']")
    assert browser.texts("main .text")[-1] == "take the night train"
    assert {"Window seat", "Lives in Oslo", "Ask for dates"} <= {*browser.texts("#blocks .text")}


def test_markup_stays_text(tmp_path, browser, show):
    with SessionMemory(tmp_path / "m.db", **SETTINGS) as memory:
        session = memory.session("<i>t</i>")
        image = {"type": "image_url", "image_url": {"url": "x.png"}}
        session.append([HumanMessage(HOSTILE, name="<u>"), HumanMessage([image, "look"])])
        session.write_block("notes", HOSTILE)
        session.rename(HOSTILE)
    show(tmp_path / "m.db", session.id)

    assert browser.texts("h1, .text") == [HOSTILE, HOSTILE, "[image_url]\nlook", HOSTILE]
    assert browser.texts("img, i, u") == []


def test_a_chain_deeper_than_the_stack_is_paged_and_folded(tmp_path, browser, show):
    with SessionMemory(tmp_path / "m.db") as memory:
        memory.session("t").append([AIMessage(f"m{number}") for number in range(3000)])
    show(tmp_path / "m.db", "t")

    browser.click(".earlier")
    assert browser.texts("main .text") == [f"m{number}" for number in range(2000, 3000)]
    assert "┊ 2,998 messages" in run("tree", "t", "--db", tmp_path / "m.db").ok
