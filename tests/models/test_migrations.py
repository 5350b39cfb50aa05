"""Real `makemigrations` and `migrate`, in a project of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from django.apps import apps
from django.db.migrations.state import ModelState, ProjectState

from django_statekit.models import StateField
from tests.helpers import events, fresh

from .models import HOUR, Ticket

SETTINGS = """
INSTALLED_APPS = ["django_statekit", "desk"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
"""
MODELS = """
from django.db import models
from django_statekit import Machine, State
from django_statekit.models import StateField, StateMachineMixin

class Base(StateMachineMixin, models.Model):
    state = StateField(Machine("secret_name", initial="a", states={%s}))
    class Meta:
        abstract = True

class Ticket(Base):
    pass

class Child(Ticket):
    pass
"""


def test_an_inherited_machine_has_one_outline(tmp_path):
    def manage(*arguments):
        path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
        env = os.environ | {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": path}
        command = [sys.executable, "-B", "-m", "django", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    (app := tmp_path / "desk").mkdir()
    (app / "__init__.py").touch()
    (tmp_path / "settings.py").write_text(SETTINGS)
    (app / "models.py").write_text(MODELS % '"a": State()')
    manage("makemigrations", "desk")
    manage("migrate")
    migration = (app / "migrations" / "0001_initial.py").read_text()
    assert "django_statekit.models.StateField(" in migration
    assert "secret_name" not in migration
    assert migration.count("AlterChart(") == 1
    (app / "models.py").write_text(MODELS % '"a": State(on={"again": "a"})')
    manage("makemigrations", "--check")


@pytest.mark.parametrize(
    "options", [{"max_length": None}, {"db_index": False}, {"blank": False}, {"null": True}]
)
def test_a_migration_keeps_the_fields_options(options):
    clone = StateField(**options).clone()
    assert {name: getattr(clone, name) for name in options} == options


@pytest.fixture
def historical(db):
    """The class that `RunPython` is given."""
    state = ProjectState()
    state.add_model(ModelState.from_model(apps.get_model("models.Ticket")))
    return state.apps.get_model("models.Ticket")


def test_a_historical_model_saves_without_moving_the_row(historical):
    row = Ticket.objects.create()
    old = historical.objects.get()
    row.send("open")
    old.note = "migrated"
    old.save()
    assert (fresh(row).note, fresh(row).state_data) == ("migrated", row.state_data)


def test_a_historical_model_never_drops_an_edit_silently(historical):
    Ticket.objects.create()
    old = historical.objects.get()
    old.state_data["context"]["worked"] = 7
    with pytest.raises(ValueError, match=r"update\(state_data="):
        old.save()


def test_a_historical_model_points_to_update_for_a_state(historical):
    Ticket.objects.create()
    old = historical.objects.get()
    old.state = "open"
    with pytest.raises(ValueError, match=r"RenameState or update\(\)"):
        old.save()


def test_rows_written_by_a_migration_carry_on(historical, clock):
    historical.objects.create()
    row = Ticket.objects.in_state("new").get()
    row.send("open")
    assert events(row) == ["adopt", "open"]
    historical.objects.update(state="new")
    row.send("open")
    clock.advance(HOUR)
    assert events(row)[2:] == ["adopt", "open", "after"]
