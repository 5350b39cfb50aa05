from datetime import timedelta
from io import StringIO

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.db.models import F
from django.utils import timezone

from django_statekit import Invoke, Machine, State
from django_statekit.maintenance.pruning import Pruning
from django_statekit.models import Entry, Job
from tests.app.models import Order, Thing, order_machine

from .models import Lamp

DAY = timedelta(days=1)
pytestmark = pytest.mark.django_db(databases=["default", "other"])


def versions(lamp):
    return [entry.version for entry in lamp.power_machine.history()]


def flipped(code, times):
    lamp = Lamp.objects.create(code=code)
    for _ in range(times):
        lamp.send("flip")
    return lamp


def calling(mount):
    states = {"a": State(invoke=Invoke(lambda call: 1, on_done="b")), "b": State()}
    return mount(Machine("m", initial="a", states=states))


def test_run_serves_every_database_or_the_one_named(mount):
    for db in ("default", "other"):
        calling(mount).objects.using(db).create()
    out = StringIO()
    call_command("statekit", "run", "--database", "other", "-v", "0", "--no-color", stdout=out)
    assert [Thing.objects.using(db).get().state for db in ("default", "other")] == ["a", "b"]
    call_command("statekit", "-v", "0", "run", stdout=out)
    assert (Thing.objects.get().state, out.getvalue()) == ("b", "")


def test_send(statekit):
    order = Order.objects.create(state="fulfilment")
    args = "app.order", order.pk, "ship", "--payload", '{"tracking": "1Z"}', "--key", "k"
    assert 'to "fulfilment.shipped"' in statekit("send", *args, "--reason", "by hand")
    assert "nothing changed" in statekit("send", *args)
    entry = order.state_machine.history().last()
    assert (entry.version, entry.reason, entry.actor.kind) == (2, "by hand", "system")
    assert Order.objects.get().tracking == "1Z"


def test_send_to_a_second_machine_on_another_database(statekit):
    Lamp.objects.using("other").create(code="a")
    statekit("send", "maintenance.Lamp", "a", "flip", "--field", "dimmer", database="other")
    assert Lamp.objects.using("other").values_list("power", "dimmer").get() == ("off", "on")


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("send app.Ordr 7 ship", 'Did you mean "app.Order"'),
        ("send auth.User 7 ship", "not a model with a StateField"),
        ("send app.Order seven ship", "not a primary key"),
        ("send app.Order 8 ship", "no Order 8"),
        ("send app.Order 7 pay", 'cannot "pay"'),
        ("send app.Order 7 ship", "ship"),
        ("send app.Order 7 ship --payload {", "must be JSON"),
        ("send app.Order 7 ship --user ann", "do not have permission"),
        ("send app.Order 7 ship --user bob", 'no user "bob"'),
        ("send app.Order 7 ship --field status", "It has: state"),
        ("send app.Order 7 ship --user \udcff", "--user is not valid text"),
        ("send app.Order 7 ship --user a\0", "--user is not valid text.*position 2"),
        ("send app.Order 7 hold --reason \udcff", "--reason is not valid text"),
        ("send app.Order 7 hold --key \0", "--key is not valid text"),
        ("send app.Order 7 hold --field \udcff", "--field is not valid text"),
        ('send app.Order 7 hold --payload "\udcff"', "--payload is not valid text"),
        ("send app.Order 7 \udcff", "event's name is not valid text"),
        ("send maintenance.Lamp \udcff flip", "key is not valid text"),
        ("diagram maintenance.Lamp --row \0", "key is not valid text"),
        ("diagram \udcff", "model's name is not valid text"),
        ("prune maintenance.Lamp --row \udcff", "key is not valid text"),
        ("prune", "Say what to remove"),
        ("prune --row 7", "need a model"),
        ("prune --older-than=-1", "not a number of days"),
        ("prune --older-than nan", "not a number of days"),
        ("doctor --fix --jobs-only", "not allowed with"),
        ("run --database nowhere", "invalid choice"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(statekit, line, error):
    User.objects.create(username="ann")
    Order.objects.create(pk=7, state="fulfilment")
    with pytest.raises(CommandError, match=error):
        statekit(*line.split())
    assert Entry.objects.count() == 1


def test_diagram(statekit):
    order = Order.objects.create(state="on_hold")
    assert statekit("diagram", "app.Order").strip() == order_machine.to_mermaid().strip()
    drawn = statekit("diagram", "app.Order", "--format", "dot", "--row", order.pk).strip()
    assert drawn == order_machine.to_dot("on_hold").strip() != order_machine.to_dot().strip()


def test_svg_diagram(statekit):
    pytest.importorskip("pygraphviz")
    assert statekit("diagram", "app.Order", "--format", "svg").startswith("<svg")


def test_prune_stops_at_the_first_entry_that_is_new_enough(statekit):
    lamps = [flipped(code, 7) for code in "ab"]
    # As after a jump of the clock.
    Entry.objects.exclude(object_id="a", version=3).update(created_at=F("created_at") - 9 * DAY)
    assert "Would remove" in statekit("prune", "--older-than", 5, "--dry-run")
    assert Entry.objects.count() == 18
    said = statekit("prune", "--older-than", 5)
    assert "history entries 8" in said
    assert "forgets its idempotency key" in said
    assert [versions(lamp) for lamp in lamps] == [[2, 3, 4, 5, 6, 7, 8], [8]]
    assert lamps[1].send("flip").version == 9


def test_an_interrupted_prune_leaves_no_gap():
    lamp = flipped("a", 7)
    for _ in Pruning("default", timezone.now() + DAY).entries():
        left = versions(lamp)
        assert left == list(range(9 - len(left), 9))
    assert left == [8]


def test_prune_with_naive_times(statekit, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "America/Los_Angeles"
    lamp = flipped("a", 3)
    Entry.objects.filter(version__lte=2).update(created_at=F("created_at") - DAY / 12)
    statekit("prune", older_than=1 / 24)
    assert versions(lamp) == [2, 3, 4]


def test_prune_removes_only_finished_jobs(statekit, mount):
    for status in Job.Status.values:
        calling(mount).objects.create().state_machine.jobs().update(status=status)
    statekit("prune", "--older-than", 1)
    assert Job.objects.count() == 8
    Job.objects.update(created_at=timezone.now() - 2 * DAY)
    statekit("prune", "--older-than", 1)
    left = set(Job.objects.values_list("status", flat=True))
    assert left == {"pending", "running", "waiting", "limited", "parked", "failed"}


def test_erasing_a_row_touches_nothing_else():
    flipped("1", 4).delete()
    other = flipped("A", 1)
    Order.objects.create(pk=1)
    Lamp.objects.using("other").create(code="1")
    for key in ("1", "a"):
        call_command("statekit", "prune", "maintenance.Lamp", "--row", key, verbosity=0)
    assert [entry.machine for entry in Entry.objects.filter(object_id="1")] == ["app.order.state"]
    assert (versions(other), Entry.objects.using("other").count()) == ([1, 2], 2)
