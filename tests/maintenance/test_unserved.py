from types import SimpleNamespace

import pytest
from django.apps import apps
from django.core.management import CommandError
from django.db import connection, connections

from django_statekit.checks.services import check_databases
from django_statekit.checks.stored import check_stored
from django_statekit.models import Job
from tests.app.models import Order

pytestmark = pytest.mark.django_db(databases=["default", "other"])


def router(*allowed, written_to=None):
    """Routes the app "maintenance". With no database, it is django-tenants' on `public`."""
    return SimpleNamespace(
        allow_migrate=lambda db, app, **hints: db in allowed if app == "maintenance" else None,
        db_for_write=lambda model, **hints: (
            written_to if model._meta.app_label == "maintenance" else None
        ),
    )


def errors(found):
    return [message.msg for message in found if message.id == "statekit.E010"]


def unserved():
    return errors(check_databases([apps.get_app_config("maintenance")]))


ONLY_DEFAULT = {"DATABASES": ["default"]}
TYPES = {"public": {"APPS": ["tests.app"]}, "shop": {"APPS": ["tests.maintenance"]}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"DATABASE_ROUTERS": [router()]}, "allow Lamp on no database"),
        ({"DATABASE_ROUTERS": [router()], "STATEKIT": ONLY_DEFAULT}, "allow Lamp on no database"),
        ({"STATEKIT": {"DATABASES": []}}, '"default" is not in STATEKIT'),
        ({"STATEKIT": {"DATABASES": ["other"]}}, '"default" is not in STATEKIT'),
        ({"DATABASE_ROUTERS": [router("other")], "STATEKIT": ONLY_DEFAULT}, '"other" is not in'),
        ({"TENANT_APPS": ["tests.maintenance"]}, '"maintenance" has tables in tenants'),
        ({"TENANT_APPS": ["django_statekit.apps.StatekitConfig"]}, '"django_statekit" has tables'),
        ({"TENANT_TYPES": TYPES}, '"maintenance" has tables in tenants'),
    ],
)
def test_a_machine_that_no_worker_would_serve(settings, statekit, changes, cause):
    for name, value in changes.items():
        setattr(settings, name, value)
    power, _ = unserved()
    assert "maintenance.lamp.power" in power
    assert cause in power
    for options in ([], ["--jobs-only"]):
        with pytest.raises(CommandError, match="Problems found"):
            statekit("doctor", *options)
        assert power in statekit.output


def test_a_machine_that_is_written_to_a_mirror(settings, monkeypatch):
    settings.DATABASE_ROUTERS = [router("default", "other", written_to="other")]
    assert unserved() == []
    monkeypatch.setitem(connections["other"].settings_dict["TEST"], "MIRROR", "default")
    assert '"other" is a test mirror' in unserved()[0]


def test_shards_and_shared_apps_are_served(settings):
    settings.DATABASE_ROUTERS = [router("other")]
    settings.STATEKIT = {"DATABASES": ["other"]}
    settings.TENANT_APPS = ["tests.app"]
    assert unserved() == []


def test_jobs_in_a_schema_that_has_never_had_a_worker(statekit):
    Order.objects.create(state="awaiting_payment")
    assert errors(check_stored(databases=["default"])) == []
    if connection.vendor != "postgresql":
        return  # The others have no schemas within a database.
    jobs, beats = Job._meta.db_table, "django_statekit_heartbeat"
    with connection.cursor() as cursor:
        cursor.execute('CREATE SCHEMA "Shop %s"')
        for table in (jobs, beats):
            cursor.execute(f'CREATE TABLE "Shop %s".{table} AS SELECT * FROM {table}')
        [error] = errors(check_stored(databases=["default"]))
        assert '"Shop %s" has jobs' in error
        with pytest.raises(CommandError, match="Problems found: 1"):
            statekit("doctor", "--jobs-only")
        cursor.execute(f'INSERT INTO "Shop %s".{beats} VALUES (1, now())')
    assert statekit("doctor") == "No problems found.\n"
