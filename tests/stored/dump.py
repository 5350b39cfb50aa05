"""Writes the dump for a new format: `pytest tests/stored/dump.py`."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import pytest
from django.core.management import call_command

from django_statekit.charts.storage import FORMAT
from django_statekit.models import Job
from django_statekit.testing import virtual_time
from tests.rows.helpers import call_without_applying

from . import models
from .models import Purchase

START = datetime(2027, 1, 1, tzinfo=UTC)


def paying(name):
    row = Purchase.objects.create(name=name)
    row.send("pay", {"amount": "12.50"}, key="first try", actor="ada")
    return row


def attempt(row):
    call_without_applying(row.state_machine.jobs().get())


def test_write_a_dump(db):
    path = Path(__file__).with_name(f"format_{FORMAT}.json")
    assert not path.exists(), "A released dump is never written again."
    with virtual_time(START) as clock:
        held = paying("held")
        clock.advance(0)
        held.send("seal")
        held.send("hold")
        Purchase.objects.create(name="timer")
        Purchase.objects.create(name="deadline", due_at=START + timedelta(hours=1))
        paying("not called")
        attempt(paying("result stored"))
        attempt(cancelled := paying("to refund"))
        cancelled.send("cancel")
        with patch.object(models, "calls", None):
            attempt(paying("backing off"))
        with (
            patch("django_statekit.lifecycle.functions.run_attempt", side_effect=SystemExit),
            pytest.raises(SystemExit),
        ):
            attempt(paying("worker died"))
        parent = Purchase.objects.create(name="parent")
        Purchase.objects.create(name="child", parent=parent).send("announce")
        rented = Purchase.objects.create(name="rented", due_at=START + timedelta(days=2))
        rented.send("rent")
        rented.send("cancel", {"fee": Decimal("1.50")}, actor="ada", reason="Moving house.")
        Purchase.objects.create(name="adopted", state="on_hold")
        Purchase.objects.filter(name="adopted").update(state_data=None)
    Job.objects.exclude(last_error="").update(last_error="AttributeError")  # no local paths
    call_command("dumpdata", "stored", "django_statekit", indent=1, output=str(path))
