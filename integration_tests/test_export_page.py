"""The HTML export, in a real browser."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from integration_tests.browser import Browser
from integration_tests.command import SETTINGS, run, talk, trip
from integration_tests.conftest import running
from integration_tests.scripted import Scripted, agent_of, thread
from langchain_session_memory import Block, SessionMemory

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


def test_the_chart_stacks_each_calls_tokens_and_opens_its_view(url, open_memory, browser, show):
    session, requests = talk(open_memory(**SETTINGS))
    calls = session.calls()
    show(url, "talk")

    bars = browser.evaluate(
        "[...chart.children].map(bar => Object.fromEntries([...bar.children].map("
        "part => [part.dataset.part, part.getBoundingClientRect().height / bar.clientHeight])))"
    )
    assert [bool(bar.pop("change", 0)) for bar in bars] == [False] * 4 + [True]
    most = max(sum(call.tokens.values()) for call in calls)
    for bar, call in zip(bars, calls, strict=True):
        cached = call.usage["input_token_details"]["cache_read"] if call.usage else 0
        shares = {part: n / most for part, n in (call.tokens | {"cached": cached}).items() if n}
        assert bar == pytest.approx(shares, abs=0.005)

    browser.click("#chart button")
    assert browser.texts("#view .text") == [message.text for message in requests[-1]]
    assert "the prefix changed: compaction" in browser.texts("#call")[0]
    for call in calls[-2::-1]:
        browser.press("ArrowLeft")
        assert browser.texts("#view .text") == [message.text for message in session.view(call)]
    assert browser.texts("#view .text b") == []


def test_the_page_grows_with_the_calls_and_not_with_calls_times_messages(tmp_path):
    turns, sizes = iter(range(1000)), []
    clock = Block("turn", provider=lambda session: f"Turn {next(turns)}")
    with SessionMemory(tmp_path / "m.db", blocks=[clock]) as memory:
        agent = agent_of(memory, Scripted(), middleware=[memory.middleware(refresh="turn")])
        for number in range(60):
            agent.invoke({"messages": f"{number:50} the question, in full"}, thread())
            if number % 20 == 19:
                page = run("export", "t", "--db", tmp_path / "m.db", "--format", "html").ok
                sizes.append(len(page))
    assert page.count("the question, in full") <= 61  # Once each, and perhaps in the title.
    assert sizes[2] - sizes[1] < 1.1 * (sizes[1] - sizes[0])
