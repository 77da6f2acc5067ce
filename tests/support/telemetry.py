"""A tracer provider of the real SDK for one test."""

import pytest

from tests.support import need_module

CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@pytest.fixture(name="ended")
def ended_fixture(monkeypatch):
    """Gives the finished spans whose names begin in some way."""
    need_module("opentelemetry.sdk")
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # the public setter works once in a process
    monkeypatch.delenv(CONTENT, raising=False)
    return lambda name="": [span for span in exporter.get_finished_spans() if span.name.startswith(name)]
