"""Turns the libraries on for every test: pytest --ds tests.site.settings -p tests.site.plugin."""

import os
from uuid import uuid4

import pytest
import sentry_sdk
from opentelemetry import trace
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sentry_sdk.transport import Transport

DSN = "http://key@127.0.0.1/1"  # never reached

exporter = InMemorySpanExporter()
envelopes = []


class Collecting(Transport):
    def capture_envelope(self, envelope):
        envelopes.append(envelope)


def cache_prefix(query):
    return os.environ["STATEKIT_CACHE_PREFIX"]


def start_with_empty_caches():
    """Without emptying Redis, which other runs share."""
    os.environ["STATEKIT_CACHE_PREFIX"] = uuid4().hex


start_with_empty_caches()
sentry_sdk.init(dsn=DSN, transport=Collecting)
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
PsycopgInstrumentor().instrument()


@pytest.fixture(scope="session", autouse=True)
def audited_rows():
    """So that the tests of rows run on audited models."""
    from auditlog.registry import auditlog

    from tests.app.models import Order, Thing

    auditlog.register(Order)
    auditlog.register(Thing)


@pytest.fixture(autouse=True)
def nothing_collected():
    from django.core.cache import cache

    start_with_empty_caches()
    cache.clear()
    exporter.clear()
    envelopes.clear()
    with sentry_sdk.isolation_scope():
        yield
