"""OpenTelemetry spans. They hold ids, and never the text of a message or of an error."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from opentelemetry import trace

SEARCH = "search_memory"
"""The one operation of ours that OpenTelemetry's conventions for generative AI have a name for."""

_tracer = trace.get_tracer("langchain_session_memory")
_UNSAMPLED = trace.NonRecordingSpan(trace.SpanContext(trace_id=1, span_id=1, is_remote=False))


@contextmanager
def span(name: str, session_id: str | None = None) -> Iterator[None]:
    if (current := _tracer.start_span(name)) is trace.INVALID_SPAN:  # Tracing is not set up.
        yield
        return
    if name == SEARCH:
        current.set_attribute("gen_ai.operation.name", name)
    if session_id:
        current.set_attribute("gen_ai.conversation.id", session_id)
    with trace.use_span(current, True, record_exception=False, set_status_on_exception=False):
        try:
            yield
        except Exception as error:
            current.set_attribute("error.type", type(error).__qualname__)
            current.set_status(trace.StatusCode.ERROR)
            raise


def untraced() -> AbstractContextManager[object]:
    """For the background, where each query would be its own trace. Samplers follow the parent."""
    return trace.use_span(_UNSAMPLED, record_exception=False, set_status_on_exception=False)
