import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import pytest

from faults.processes import wait_until

from .cluster import Cluster, committed
from .models import QUEUE, Errand, Invoice

trace = pytest.importorskip("opentelemetry.trace")
sdk = pytest.importorskip("opentelemetry.sdk.trace")


@committed
def test_a_workers_attempts_and_step_join_the_senders_trace(tmp_path, monkeypatch):
    (path := tmp_path / "spans").touch()
    monkeypatch.setenv("STATEKIT_TEST_SPANS", str(path))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider := sdk.TracerProvider())
    invoice = Invoice(Decimal(5), datetime.now(UTC), uuid4())

    with Cluster("filesystem", tmp_path) as cluster:
        cluster.start_workers(processes=1, a=QUEUE)
        errand = Errand.objects.create()
        with provider.get_tracer("shop").start_as_current_span("request") as request:
            errand.send("echo", invoice)
        wait_until(lambda: path.read_text().count("\n") == 3, "the worker's spans")

    spans = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(span["name"], span["attributes"]["statekit.outcome"]) for span in spans] == [
        ("errand invocation echo_on_retry", "retrying"),
        ("errand invocation echo_on_retry", "succeeded"),
        ("errand statekit.result.echo.echo_on_retry", "applied"),
    ]
    assert {int(span["context"]["trace_id"], 16) for span in spans} == {request.context.trace_id}
    assert str(invoice.id) not in path.read_text()
