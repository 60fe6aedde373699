"""What each release stored still reads back and carries on. See `released/*/write.py`."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import psycopg
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.types import Command

from integration_tests.command import run
from integration_tests.released.v1 import application as app
from integration_tests.released.v2 import application as v2
from integration_tests.scripted import Scripted, assert_whole_pairs, texts, thread
from langchain_session_memory import SessionMemory
from langchain_session_memory.view.model_rules.content import assistants_turn

pytestmark = pytest.mark.unmigrated

RELEASES = {"v1": app, "v2": v2}
V2 = ["v2-plain", "v2-encrypted", "v2-postgres"]
NOTE = "\n\n[A note from the application"


class Copy(NamedTuple):
    """A database that holds one fixture, and what the release read back from that fixture."""

    database: str
    recorded: dict
    encrypted: bool = False
    schema: str | None = None

    @property
    def is_first_release(self):
        return "calls" not in self.recorded

    def open(self, **options):
        return app.open_memory(
            self.database, encrypted=self.encrypted, schema=self.schema, **options
        )

    def command(self, *arguments):
        schema = ["--schema", self.schema] if self.schema else []
        key = {"LANGGRAPH_AES_KEY": app.KEY} if self.encrypted else {}
        return run(*arguments, "--db", self.database, *schema, **key)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app.write_files()


@pytest.fixture(params=["v1-plain", "v1-encrypted", "v1-postgres", "v1-postgres-schema", *V2])
def released(request, tmp_path):
    version, name = request.param.split("-", 1)
    release = RELEASES[version]
    if not name.startswith("postgres"):
        path = tmp_path / "copy.db"
        path.write_bytes(release.fixture(f"{name}.sqlite"))
        return Copy(str(path), release.recorded(name), encrypted=name == "encrypted")
    url = request.getfixturevalue("postgres_url")
    schema = "Tenant-B" if name == "postgres-schema" else None
    with psycopg.connect(url) as connection:
        if schema:
            connection.execute(f'CREATE SCHEMA "{schema}"; SET search_path = "{schema}"')
        connection.execute(release.fixture("postgres.sql"))
    return Copy(url, release.recorded("postgres"), schema=schema)


@pytest.fixture(params=RELEASES)
def imported(request, url):
    release = RELEASES[request.param]
    Path("export.jsonl").write_bytes(release.fixture("export.jsonl"))
    copy = Copy(url, release.recorded("export"))
    assert copy.command("import", "export.jsonl").status == 0
    return copy


def found(value):
    """The value without the scores and snippets of its hits, which are computed and not stored."""
    if isinstance(value, dict):
        computed = ("score", "snippet") if "snippet" in value else ()
        return {name: found(inner) for name, inner in value.items() if name not in computed}
    return list(map(found, value)) if isinstance(value, list) else value


def without_raw_ids(states):
    """A deep agent's raw input had no id in the release's states, and now has the transcript's."""
    return json.loads(re.sub(r'"id": "raw-[^"]+"', '"id": null', json.dumps(states)))


def assert_reads_as_recorded(copy):
    with copy.open() as memory:
        read = v2.read_back(memory, copy.recorded)
    for part, expected in copy.recorded.items():
        form = without_raw_ids if part == "state_histories" else found
        assert form(read[part]) == form(expected), part


def assert_sound(copy):
    assert copy.command("check", "--json").json == []


def said(messages):
    """Recorded messages without their ids, which a deep agent may not have given yet."""
    return [
        [message[name] for name in ("class", "content", "tool_calls", "tool_call_id")]
        for message in messages
    ]


def assert_takes_a_turn(copy, memory, session_id):
    model = Scripted(replies=["Go on."])
    question = HumanMessage("What next?", id="next")
    state = app.graph_of(session_id, memory, model).invoke(
        {"messages": [question]}, thread(session_id)
    )

    (request,) = model.requests
    seen = app.plain([m for m in request if m.type != "system" and m != assistants_turn()])
    for message in seen:
        if isinstance(message["content"], str):
            message["content"] = message["content"].partition(NOTE)[0]
    assert said(seen[:-1]) == said(copy.recorded["histories"][session_id]), session_id
    # Blocks were written after some prompts were frozen. A note may tell of that and nothing else.
    asked, *notes = request[-1].text.split(NOTE)
    assert asked == "What next?"
    for note in notes:
        _, header, text, _ = map(str.strip, note.split("═" * 46))
        assert text == memory.session(session_id).read_block(header.split()[0].lower()).strip()
        # The program wrote this one back after the model had changed it.
        restored = (session_id, text) == ("blocks", app.Profile.text) and not copy.is_first_release
        assert restored or text not in request[0].text
    transcript = memory.session(session_id).transcript()
    assert app.plain(transcript[:-2]) == copy.recorded["transcripts"][session_id], session_id
    assert texts(transcript[-2:]) == ["What next?", "Go on."]
    return state


def test_everything_reads_back_as_the_release_read_it(released):
    assert_reads_as_recorded(released)


def test_the_command_migrates_it_and_finds_no_damage(released):
    assert released.command("migrate").status == 0
    assert_sound(released)
    assert_reads_as_recorded(released)


def test_the_frozen_prompt_is_rendered_again_only_when_it_must_be(released):
    frozen, written_since = released.recorded["prompt"], "Lives in Bergen."
    assert written_since not in frozen
    model = Scripted()
    with released.open() as memory:
        assert memory.session("blocks").freeze_system_prompt() == frozen
        app.graph_of("blocks", memory, model).invoke({"messages": "Hello"}, thread("blocks"))
        system, *_, last = model.requests[0]
        if released.is_first_release:  # Its prompts do not record which revisions they show.
            assert written_since in system.text
        else:
            assert system.text == frozen
            assert written_since in last.text

    with released.open(blocks=app.blocks()[1:]) as memory:
        app.graph_of("blocks", memory, model).invoke({"messages": "Hello"}, thread("blocks"))
        assert written_since in model.requests[1][0].text


def test_erased_text_stays_gone(released):
    with released.open() as memory:
        assert texts(memory.session("erased").transcript()) == ["[erased]", "Noted."]
        read = v2.read_back(memory, released.recorded.keys() - {"searches"})
        if not released.encrypted:
            memory.reindex()
            assert memory.search(app.ERASED_WORD) == []

    assert app.ERASED_WORD not in json.dumps(read)
    assert app.ERASED_WORD not in released.command("export", "erased").ok


def test_a_paused_run_resumes_and_runs_only_its_waiting_tool_once(released):
    model, ran = Scripted(replies=["Done."]), []
    with released.open() as memory:
        agent = app.booking_agent(memory, model, ran)
        (waiting,) = agent.get_state(thread("paused")).interrupts
        assert waiting.value == {"confirm": "Rome"}
        agent.invoke(Command(resume={waiting.id: "yes"}), thread("paused"))
        agent.invoke({"messages": "Thanks."}, thread("paused"))
        transcript = memory.session("paused").transcript()

    assert ran == ["book"]
    earlier = ["Book Rome.", "", "Rome costs 90.", "Booked Rome: yes", "Done.", "Thanks."]
    assert texts(model.requests[-1][1:]) == texts(transcript[:-1]) == earlier
    assert_whole_pairs(transcript)
    assert_sound(released)


def test_each_session_takes_another_turn_with_its_whole_conversation(released):
    with released.open() as memory:
        states = {
            session_id: assert_takes_a_turn(released, memory, session_id)
            for session_id in sorted(released.recorded["transcripts"].keys() - {"paused"})
        }

    for session_id, channel in [("deep", "files"), ("deep-pruned", "files"), ("ledger", "rows")]:
        newest = released.recorded["state_histories"][session_id][0]
        assert app.plain(states[session_id][channel]) == newest["values"][channel]
    assert_sound(released)


def test_a_message_is_found_by_its_long_id(released):
    with released.open() as memory:
        assert memory.session("odd").transcript(app.LONG_ID + "-twin")[-1].text == "In Tokyo."


def test_long_message_ids_that_start_alike_are_told_apart(released):
    with released.open() as memory:
        assert memory.session("odd").transcript(app.LONG_ID)[-1].text == "Where is this café?"


def test_new_sessions_and_blocks_do_not_collide_with_stored_ones(released):
    with released.open() as memory:
        session = memory.session("new", "cy")
        (node,) = session.append("Hello")
        session.write_block("notes", "Aisle seat.")
        assert [revision.content for revision in session.block_history("notes")] == ["Aisle seat."]

    assert node.id not in {n["id"] for nodes in released.recorded["nodes"].values() for n in nodes}
    assert_sound(released)


def test_the_whole_database_exports(released):
    assert released.command("migrate").status == 0
    lines = map(json.loads, released.command("export").ok.splitlines())
    exported = {line["id"] for line in lines if line["type"] == "session"}
    assert exported == released.recorded["transcripts"].keys()


def test_an_export_imports_as_the_release_imported_it(imported):
    assert_reads_as_recorded(imported)
    assert_sound(imported)


def test_imported_sessions_take_another_turn(imported):
    with imported.open() as memory:
        for session_id in sorted(imported.recorded["transcripts"].keys() - {"paused"}):
            assert_takes_a_turn(imported, memory, session_id)


@pytest.mark.parametrize("source", ["views.sqlite", "views.jsonl"])
def test_recorded_calls_show_the_very_messages_that_the_release_sent(source):
    """A failure means that a change in `view/` has rewritten what old calls were sent."""
    Path(source).write_bytes(v2.fixture(source))
    if source.endswith("jsonl"):
        assert run("import", source, "--db", "views.sqlite").status == 0
    with SessionMemory("views.sqlite") as memory:
        read = v2.read_back(memory, ["calls", "views"])

    recorded = v2.recorded("views")
    assert read["calls"] == recorded["calls"]
    for session_id, views in recorded["views"].items():
        for call, view in views.items():
            assert read["views"][session_id][call] == view, (session_id, call)


def everything(copy, memory):
    """All that can be read of the sessions, as one text."""
    return json.dumps(v2.read_back(memory, copy.recorded.keys() - {"searches"}))


@pytest.mark.parametrize("released", V2, indirect=True)
def test_what_was_erased_before_the_upgrade_stays_erased_when_it_is_sent_again(released):
    call = {"name": "quote", "args": {"city": v2.ERASED_ARGUMENT}, "id": "fare"}
    history = [
        {"role": "user", "content": f"My door code is {app.ERASED_WORD}.", "id": "door"},
        AIMessage("", id="asks", tool_calls=[call]),
        HumanMessage("Still there?"),
    ]
    model = Scripted()
    with released.open() as memory:
        app.graph_of("resent", memory, model).invoke({"messages": history}, thread("resent"))
        assert texts(memory.session("resent").transcript())[:3] == ["[erased]"] * 3
        read = everything(released, memory) + str(model.requests)

    for word in (app.ERASED_WORD, v2.ERASED_ARGUMENT, v2.ERASED_ENTRY_WORD):
        assert word not in read


@pytest.mark.parametrize("released", V2, indirect=True)
@pytest.mark.parametrize("how", ["erase", "clear", "delete"])
def test_quotes_that_were_made_before_the_upgrade_go_with_their_source(released, how):
    assert v2.QUOTED_WORD in str(released.recorded["transcripts"]["reading"])
    with released.open() as memory:
        getattr(memory.session("source"), how)(*(["locker"] if how == "erase" else []))

        assert v2.QUOTED_WORD not in everything(released, memory)
        assert memory.session("reading").summaries() == []
        trip = app.plain(memory.session("trip").transcript())
    assert trip == released.recorded["transcripts"]["trip"]
    assert_sound(released)


@pytest.mark.parametrize("released", V2, indirect=True)
def test_a_block_is_erased_from_the_prompts_and_notes_of_old_calls(released):
    assert "Line 1 of person." in str(released.recorded["views"]["noted"])
    with released.open() as memory:
        memory.user("cy").erase_block("person")
        read = everything(released, memory)

    assert "of person." not in read
    assert "Line 1 of notes." in read


@pytest.mark.parametrize("released", V2, indirect=True)
def test_appends_go_on_from_the_stored_text_in_each_scope(released):
    with released.open() as memory:
        session = memory.session("noted")
        for label in ("notes", "person", "news"):
            session.write_block(label, "One more.", action="append")
            before = released.recorded["block_texts"]["noted"][label]
            assert session.read_block(label) == f"{before}\nOne more."


@pytest.mark.parametrize("released", V2, indirect=True)
def test_the_lease_of_a_worker_that_died_is_taken_over(released):
    with released.open() as memory:
        session = memory.session("leased", "cy")
        assert session.info().status == "idle"
        with session.run() as held:
            app.graph_of("leased", memory, Scripted()).invoke({"messages": "More"}, held.config)
        assert texts(session.transcript()[-2:]) == ["More", "re: More"]


@pytest.mark.parametrize("released", ["v2-plain", "v2-postgres"], indirect=True)
def test_stored_vectors_are_searched_and_not_paid_for_again(released):
    model = v2.Topics()
    with released.open(embeddings=model) as memory:
        hits = memory.session("trip").search("vessel")
        memory.search("railway")

    assert hits[0].message.text == "Go by boat."
    assert len(set(model.embedded)) == 1  # The sentence that tells one model from another.


@pytest.mark.parametrize("imported", ["v2"], indirect=True)
def test_quotes_in_an_old_export_go_with_their_source(imported):
    with imported.open() as memory:
        memory.session("source").erase("locker")

        assert v2.QUOTED_WORD not in everything(imported, memory)


@pytest.mark.parametrize("released", V2, indirect=True)
def test_old_usage_counts_once_and_outlives_sessions_that_were_never_read(released):
    def total(reports):
        return sum(report["total_tokens"] for report in reports)

    with released.open() as memory:
        infos = [info for info in memory.sessions(limit=1000) if info.user_id]
        spent = dict.fromkeys((info.user_id for info in infos), 0)
        for number, info in enumerate(infos):
            session = memory.session(info.id)
            spent[info.user_id] += total(call.usage for call in session.calls() if call.usage)
            if number % 2:
                session.delete()

        assert any(spent.values())
        for _ in range(2):
            assert {user: total(memory.user(user).usage().values()) for user in spent} == spent
