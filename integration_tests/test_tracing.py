"""OpenTelemetry: our own spans, and our queries under the stock psycopg instrumentor."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from integration_tests.command import sql
from integration_tests.compacting import exchanges, on_demand
from integration_tests.learning import about
from integration_tests.scripted import Scripted, agent_of, calling, texts, thread
from integration_tests.writing import one_database
from langchain_session_memory import CompactionError, SessionMemory, tracing
from langchain_session_memory.runs import lease


@pytest.fixture
def traced(monkeypatch):
    """A tracer and its finished spans. A global provider could be set only once in a process."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "_tracer", tracer := provider.get_tracer("test"))
    PsycopgInstrumentor().instrument(tracer_provider=provider, skip_dep_check=True)
    yield tracer, exporter
    PsycopgInstrumentor().uninstrument()


def dumped(exporter):
    return "".join(span.to_json() for span in exporter.get_finished_spans())


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_turns_queries_are_below_our_spans_in_the_callers_trace(traced, postgres_url, is_async):
    tracer, exporter = traced
    with SessionMemory(postgres_url) as memory:
        agent, given = agent_of(memory), ({"messages": "100% aardvark"}, thread())
        agent.invoke(*given)
        exporter.clear()
        with tracer.start_as_current_span("turn") as turn:
            asyncio.run(agent.ainvoke(*given)) if is_async else agent.invoke(*given)
        spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
        assert "aardvark" not in dumped(exporter)
        assert texts(memory.session("t").transcript()) == ["100% aardvark", "re: 100% aardvark"] * 2

    assert {span.context.trace_id for span in spans.values()} == {turn.context.trace_id}
    under = {(spans[span.parent.span_id].name, span.name) for span in spans.values() if span.parent}
    assert {("turn", "save_writes"), ("turn", "save_checkpoint")} <= under
    assert {("load_checkpoint", "SELECT"), ("save_checkpoint", "INSERT")} <= under


def test_two_traced_workers_take_turns_and_their_polling_makes_no_trace(traced, postgres_url):
    with SessionMemory(postgres_url) as one, SessionMemory(postgres_url) as other:
        for memory in (one, other, one):  # Each finds its cached row stale, which is an error.
            agent_of(memory).invoke({"messages": "Hello"}, thread())
        assert len(other.session("t").transcript()) == 6

        with one.session("t").run() as run:
            traced[1].clear()
            lease._keeper._round(one._trees.database, [run._lease])
            assert traced[1].get_finished_spans() == ()


def test_indexing_in_the_background_makes_no_trace(traced, postgres_url):
    tracer, exporter = traced
    with SessionMemory(postgres_url, embeddings=DeterministicFakeEmbedding(size=8)) as memory:
        memory.sessions()
        exporter.clear()
        with tracer.start_as_current_span("turn") as turn:
            agent_of(memory).invoke({"messages": "Hello there"}, thread())

    traces = {span.context.trace_id for span in exporter.get_finished_spans()}
    assert traces == {turn.context.trace_id}
    assert sql(postgres_url, "SELECT 1 FROM sm_message_vectors")


@one_database
def test_side_work_has_spans_with_no_text(traced, open_memory):
    summariser = Scripted(replies=[OSError("aardvark"), "A aardvark summary."])
    memory = open_memory(**on_demand(summariser) | about())
    session, exporter = memory.session("t", "ann"), traced[1]
    session.append([*exchanges(6), "I keep a aardvark."])
    searching = Scripted(replies=[calling("search_context", block="about", query="aardvark")])

    def spans_of(name, work):
        exporter.clear()
        with suppress(CompactionError):
            work()
        assert "aardvark" not in dumped(exporter)
        return [dict(s.attributes) for s in exporter.get_finished_spans() if s.name == name]

    own, search = {"gen_ai.conversation.id": "t"}, {"gen_ai.operation.name": "search_memory"}
    assert spans_of("summarize", session.compact) == [own | {"error.type": "OSError"}]
    assert spans_of("summarize", session.compact) == [own]
    assert spans_of("extract_facts", memory.learn) == [own]
    assert spans_of("load_messages", session.history) == [own]
    assert spans_of("save_messages", lambda: session.append("Another aardvark")) == [own]
    for work in (
        lambda: memory.search("aardvark"),
        lambda: memory.store([]).search((), query="aardvark"),
    ):
        assert spans_of("search_memory", work) == [search]
    (history,) = (tool for tool in session.tools() if tool.name == "search_history")
    for work in (session.search, history.invoke):
        assert spans_of("search_memory", partial(work, "aardvark")) == [own | search]
    turn = ({"messages": "Look"}, thread())
    assert spans_of("search_memory", lambda: agent_of(memory, searching).invoke(*turn)) == [
        own | search
    ]
