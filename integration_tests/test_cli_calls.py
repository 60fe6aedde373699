"""`session-memory calls` and `show --call`."""

from langchain_core.messages import messages_from_dict

from integration_tests.command import SETTINGS, run, talk


def test_calls_lists_what_each_call_cost_and_what_changed(url, open_memory):
    session, _ = talk(open_memory(**SETTINGS))
    calls = session.calls()

    heading, *rows = (line.split() for line in run("calls", "talk", "--db", url).ok.splitlines())
    assert [row[0] for row in rows] == [call.id for call in calls]
    counted = f"{sum(calls[1].tokens.values()):,}"
    assert rows[1][3:] == ["answer", "m-1", counted, "400", "200", "7", f"{calls[1].seconds:.2f}"]
    assert rows[3][3] == "summary" and rows[3][-4:-1] == ["-", "-", "-"]
    assert (heading[-1], rows[4][-1]) == ("Changed", "compaction")

    (listed,) = run("calls", "talk", "--db", url, "--json", "-n", 1, "--before", calls[2].id).json
    assert listed == vars(calls[1]) | {"created_at": calls[1].created_at.isoformat()}


def test_show_prints_what_a_call_was_sent(url, open_memory):
    session, requests = talk(open_memory(**SETTINGS))
    last = session.calls()[-1]

    def show(name, *options):
        return run("show", "talk", "--db", url, "--call", name, *options)

    for name in (last.id, last.message_id, session.nodes()[-1].id):
        shown = messages_from_dict([item["message"] for item in show(name, "--json").json])
        assert [(m.type, m.text) for m in shown] == [(m.type, m.text) for m in requests[-1]]
    assert show(last.id, "-n", 1).ok.startswith("human\n  <b>\\x1b[2J3 about trains")
    assert "no record of a call for 'call:99'" in show("call:99").error
    assert show(last.id, "--history").status == 2


def test_a_session_with_no_calls_says_so(url, memory):
    memory.session("t").append("Hello")
    assert run("calls", "t", "--db", url, "--json").json == []
    assert "No call is on record" in run("calls", "t", "--db", url).err
    assert "no session 'u'" in run("calls", "u", "--db", url).error
