import pytest
from django.db import connection

from django_statekit import Machine, State, To
from tests.app.models import Order

from .plugin import exporter


@pytest.mark.skipif(connection.vendor != "postgresql", reason="psycopg is what is instrumented")
def test_a_guards_query_is_under_its_step_and_the_librarys_are_seen(mount):
    go = To("b", guard=lambda step: not Order.objects.exists())
    states = {"a": State(on={"go": go}), "b": State()}
    row = mount(Machine("m", initial="a", states=states)).objects.create()
    exporter.clear()
    row.send("go")

    spans = exporter.get_finished_spans()
    [step] = [span for span in spans if span.name == "m go"]
    queries = {span.attributes.get("db.statement", ""): span for span in spans}
    [guard] = [span for sql, span in queries.items() if "app_order" in sql]
    assert guard.parent.span_id == step.context.span_id
    for part in ("FOR NO KEY UPDATE", 'UPDATE "app_thing"', 'INSERT INTO "django_statekit_entry"'):
        assert any(part in sql for sql in queries)
