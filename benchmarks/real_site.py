"""Sends on a project that also has what real sites have. Both sides get the same."""

import multiprocessing
import os
import select
import socket
import time

from django.db import connection

from .harness import report, scaled
from .many_rows import FLIPS, beside_a_loop
from .sends import FSM, OURS, compare, receiving_saves

DELAY = 0.0005


def measure(set_up, rows=10_000):
    times = compare({"ours": OURS, "fsm": FSM}, per_round=40)
    report(f"One send, {set_up}", times["ours"], "fsm", times["fsm"])
    report(f"Bulk, {set_up}, per row", *beside_a_loop(scaled(rows), *FLIPS, 3, looped=500))


def sentry():
    import sentry_sdk

    class Nowhere(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            pass

    sentry_sdk.init("http://key@127.0.0.1/1", transport=Nowhere)
    measure("with sentry-sdk")


def receiver():
    with receiving_saves():
        measure("with a post_save receiver")


def opentelemetry():
    from opentelemetry import trace
    from opentelemetry.instrumentation.django import DjangoInstrumentor
    from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
    from opentelemetry.sdk.trace import TracerProvider

    trace.set_tracer_provider(TracerProvider())
    DjangoInstrumentor().instrument()
    PsycopgInstrumentor().instrument(skip_dep_check=True)
    connection.close()
    measure("with OpenTelemetry")


def simple_history():
    """`app/models.py` registers the models, since their tables must exist."""
    measure("with simple-history", rows=2000)


def network():
    """Through a relay that holds back each request to the database."""
    settings = connection.settings_dict
    server = (settings["HOST"], settings["PORT"] or 5432)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = multiprocessing.get_context("fork").Process(target=_relay, args=(listener, server))
        connection.close()
        relay.start()
        settings["HOST"], settings["PORT"] = listener.getsockname()
    try:
        measure(f"{DELAY * 1000} ms away")
    finally:
        connection.close()
        settings["HOST"], settings["PORT"] = server
        relay.terminate()


def _relay(listener, server):
    client, database = listener.accept()[0], socket.create_connection(server)
    for end in (client, database):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        for source in select.select([client, database], [], [])[0]:
            if not (data := source.recv(1 << 20)):
                os._exit(0)
            if source is client:
                time.sleep(DELAY)
            (database if source is client else client).sendall(data)
