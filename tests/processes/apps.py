import os
from datetime import timedelta

from django.apps import AppConfig


class ProcessesConfig(AppConfig):
    name = "tests.processes"

    def ready(self):
        if lease := os.environ.get("STATEKIT_TEST_LEASE"):
            from django_statekit.jobs import claims
            from django_statekit.lifecycle import rules

            claims.LEASE = timedelta(seconds=float(lease))
            rules.STEP_LEASE = claims.LEASE / 2
        if path := os.environ.get("STATEKIT_TEST_SPANS"):
            write_spans_to(path)


def write_spans_to(path):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    out = open(path, "a")  # noqa: SIM115, as it stays open until the process ends
    exporter = ConsoleSpanExporter(out=out, formatter=lambda span: span.to_json(None) + "\n")
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
