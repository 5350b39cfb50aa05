import re
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from celery import Celery
from django.apps import apps
from django.core import checks
from django.db import connection, models
from django.test.utils import isolate_apps
from kombu import Exchange, Queue

import django_statekit
from django_statekit import At, Event, Final, Invoke, Machine, Parallel, State
from django_statekit.checks import services
from django_statekit.checks.charts import check_charts
from django_statekit.checks.models import check_models
from django_statekit.checks.stored import check_stored
from django_statekit.jobs import wakeups
from django_statekit.middleware import Unique
from django_statekit.models import Job, StateField, StateMachineMixin, StateQuerySet
from tests.app.models import Order

from .models import Lamp, switch

OWN = [apps.get_app_config("maintenance")]


def ids(messages):
    return [message.id.removeprefix("statekit.") for message in messages]


def test_a_sound_model_and_chart_get_no_warning():
    assert check_models(OWN) + check_charts(OWN) == []


def test_every_id_has_its_place_in_the_manual():
    package = Path(django_statekit.__file__).parent
    source = "".join(path.read_text() for path in package.glob("checks/*.py"))
    manual = (Path(__file__).parents[2] / "docs/checks.md").read_text()
    described = re.findall(r"^### ([EW]\d+)$", manual, re.MULTILINE)
    assert set(re.findall(r'"([EW]\d{3})"', source)) == set(described)


@pytest.fixture
def define():
    """Checks a model with these bases and attributes."""
    with isolate_apps("tests.maintenance") as registry:

        def define(*bases, **attributes):
            type(f"M{len(registry.get_models())}", bases, {"__module__": __name__, **attributes})
            return ids(check_models([registry.get_app_config("maintenance")]))

        define.registry = registry
        yield define


class Plain(models.Manager):
    pass


class ByHand(models.Manager):
    def get_queryset(self):
        return StateQuerySet(self.model)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"pk": models.CompositePrimaryKey("a", "state"), "a": models.IntegerField()}, ["E001"]),
        ({"other": StateField()}, ["E003"]),
        ({"state_data": models.JSONField()}, ["E004"]),
        ({"state_data": property(str)}, ["E004"]),
        ({"state_machine": models.TextField()}, ["E004"]),
        ({"state_machine": lambda self: 1}, ["E004"]),
        ({"objects": Plain()}, []),
        ({"live": Plain()}, []),
        ({"objects": Plain.from_queryset(StateQuerySet)()}, []),
        ({"objects": ByHand()}, []),
    ],
)
def test_models(define, attributes, expected):
    assert define(StateMachineMixin, state=StateField(switch), **attributes) == expected


def test_a_model_without_the_mixin(define):
    assert define(models.Model, state=StateField(switch)) == ["E002"]


def test_an_audit_apps_model_may_have_a_field_that_is_rebuilt_without_its_machine(define):
    assert define(models.Model, state=StateField(switch).clone()) == []


def test_a_child_model_that_hides_the_handle(define):
    define(StateMachineMixin, state=StateField(switch))
    (parent,) = define.registry.get_models()
    assert define(parent) == []
    assert define(parent, state_machine=1) == ["E004"]


def chart(events=None, **state):
    states = {"a": State(on={"go": "b"}, **state), "b": Final()}
    return Machine("m", initial="a", events=events, states=states)


def regions(length):
    names = "a" * 100, "b" * 100, "c" * (length - 208)
    state = Parallel(states={name: Final() for name in names})
    return Machine("m", initial="p", states={"p": state})


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (chart(after={At("missing"): "b"}), ["E005"]),
        (chart(after={At("code"): "b"}), ["E005"]),
        (regions(255), []),
        (regions(256), ["E006"]),
        (chart({"go": Event(permission="app.ship_ordr")}), ["W002"]),
        (chart({"go": Event(permission="app.ship_order")}), []),
        (chart({"go": Event(permission="app.change_order")}), []),
        (Machine("m", initial="a", states={"a": Final(), "b": Final()}), ["W101"]),
        (Machine("m", initial="a", states={"a": State(on={"x": "b"}), "b": State()}), ["W102"]),
    ],
)
def test_charts(mount, machine, expected):
    mount(machine, Lamp)
    assert ids(check_charts(OWN)) == expected


def test_middleware_that_is_only_wrong_together(mount, settings):
    mount(chart(invoke=Invoke(print, middleware=[Unique(str)])), Lamp)
    assert check_charts(OWN) == []
    for project in ([Unique(str)], ["nowhere.middleware"]):
        settings.STATEKIT = {"MIDDLEWARE": project}
        assert ids(check_charts(OWN)) == ["E007"]


AMQP, REDIS = "amqp://127.0.0.1:5672//", "redis://127.0.0.1:6379/0"
QUORUM = {"x-queue-type": "quorum"}
TOPIC = Queue("celery", Exchange("celery", "topic"), queue_arguments=QUORUM)


@pytest.mark.parametrize(
    ("conf", "horizon", "expected"),
    [
        ({}, 60, ["W003"]),
        ({"task_always_eager": True}, 60, []),
        ({"broker_url": REDIS}, 60, []),
        ({"broker_url": REDIS}, 3600, ["W004"]),
        (
            {"broker_url": REDIS, "broker_transport_options": {"visibility_timeout": 30}},
            60,
            ["W004"],
        ),
        ({"broker_url": [AMQP, AMQP]}, 1800, ["W004"]),
        ({"broker_url": AMQP}, 60, []),
        ({"broker_url": AMQP, "task_default_queue_type": "quorum"}, 60, ["W005"]),
        ({"broker_url": AMQP, "task_default_queue_type": "quorum"}, 0, []),
        ({"broker_url": AMQP, "task_queues": [TOPIC]}, 60, []),
    ],
)
def test_celery(mount, monkeypatch, settings, conf, horizon, expected):
    mount(chart(after={timedelta(hours=1): "b"}), Lamp)
    monkeypatch.delenv("CELERY_BROKER_URL", raising=False)
    app = Celery(set_as_current=False, fixups=[], changes=conf)
    monkeypatch.setattr("kombu.Connection.__init__", lambda *a, **k: pytest.fail("Connected."))
    for module in (services, wakeups):
        monkeypatch.setattr(module, "current_app", app)
    settings.STATEKIT = {"HORIZON": horizon}
    assert ids(services.check_celery(OWN)) == expected


@pytest.mark.parametrize(
    ("vendor", "options", "expected"),
    [
        ("sqlite", {}, ["W006"]),
        ("sqlite", {"transaction_mode": "immediate"}, []),
        ("mysql", {}, []),
        ("mysql", {"isolation_level": "READ COMMITTED"}, []),
        ("mysql", {"isolation_level": None}, ["W007"]),
        ("mysql", {"isolation_level": "repeatable read"}, ["W007"]),
        ("postgresql", {"isolation_level": 2}, []),
        ("postgresql", {"isolation_level": 4}, ["W007"]),
    ],
)
def test_transactions(monkeypatch, settings, vendor, options, expected):
    settings.STATEKIT = {"DATABASES": ["default"]}
    configured = SimpleNamespace(vendor=vendor, settings_dict={"OPTIONS": options})
    monkeypatch.setattr(services, "connections", {"default": configured})
    assert ids(services.check_databases(OWN)) == expected


@pytest.mark.parametrize("level", ["read committed", "repeatable read", "serializable"])
def test_the_isolation_level_of_the_server(db, level):
    is_postgresql = connection.vendor == "postgresql"
    if is_postgresql:
        connection.cursor().execute(f"SET LOCAL default_transaction_isolation = '{level}'")
    found = checks.run_checks(OWN, tags=[checks.Tags.database], databases=["default"])
    assert ("W007" in ids(found)) == (is_postgresql and level != "read committed")


def test_a_router_that_splits_the_tables(settings):
    def route(homes):
        router = SimpleNamespace(allow_migrate=lambda db, app, **hints: db in homes[app])
        settings.DATABASE_ROUTERS = [router]
        settings.STATEKIT = {"DATABASES": ["default", "other"]}
        return [found for found in ids(services.check_databases(OWN)) if found != "W006"]

    assert route({"maintenance": ["other"], "django_statekit": ["default"]}) == ["E008"] * 2
    assert route({"maintenance": ["other"], "django_statekit": ["default", "other"]}) == []


def test_stored_states_are_counted_exactly(db):
    for code, value in enumerate(["on", "On", "On", "gone.a", "gone.b", "off|on", ""]):
        Lamp.objects.create(code=code)
        models.QuerySet(Lamp).filter(code=code).update(power=value)
    found = checks.run_checks(OWN, tags=["database"], databases=[connection.alias])
    assert sorted(message.msg for message in found if message.id == "statekit.E009") == [
        "1 lamp is in the states 'off|on', which cannot be active together.",
        "2 lamps are in state 'On', which no longer exists.",
        "2 lamps are in state 'gone', which no longer exists.",
    ]
    assert any("RenameState('lamp', 'gone', '<new state>', field='power')" in m.hint for m in found)


def test_jobs_of_a_machine_that_is_gone(db):
    Order.objects.create(state="awaiting_payment")
    assert check_stored(databases=["default"]) == []
    Job.objects.update(machine="shop.order.state")
    assert ids(check_stored(databases=["default"])) == ["W009"]
