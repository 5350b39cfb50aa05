from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from io import StringIO

import pytest
from django.core.management import CommandError
from django.db.models import QuerySet
from django.utils import timezone

from django_statekit import At, Final, Invoke, Machine, State, To
from django_statekit.db import clock as database_clock
from django_statekit.jobs import sweeps
from django_statekit.maintenance import doctor
from django_statekit.management import subcommands
from django_statekit.models import Job, discard_job
from tests.app.models import Order, Thing

HOUR = timedelta(hours=1)
pytestmark = pytest.mark.django_db


@pytest.fixture
def complaint(statekit):
    def complaint(*args):
        with pytest.raises(CommandError, match="Problems found"):
            statekit("doctor", *args)
        return statekit.output

    return complaint


def chart(context=None, **options):
    return Machine("m", initial="a", context=context, states={"a": State(**options), "b": Final()})


def waiting_orders(count):
    return [Order.objects.create(state="awaiting_payment") for _ in range(count)]


def test_healthy_rows_pass(statekit):
    waiting_orders(4)[0].send("pay")
    assert statekit("doctor") == "No problems found.\n"


def test_overdue_jobs_point_at_the_sweep(statekit, complaint):
    waiting_orders(2)
    Job.objects.update(due_at=database_clock.read("default") - HOUR)
    assert "2 jobs are overdue, the oldest by 1:00:0" in complaint("--jobs-only")
    assert "sweep is not running" in statekit.output
    assert "No problems" in statekit("doctor", "--overdue", 7200)


@pytest.fixture
def broker(monkeypatch):
    monkeypatch.setattr(doctor, "has_broker", lambda: True)


def test_a_sweep_that_stops_shows_before_any_job_is_late(broker, clock, statekit, complaint):
    sweeps.sweep("default")
    clock.advance(timedelta(seconds=59))
    assert "No problems" in statekit("doctor")
    clock.advance(timedelta(seconds=2))
    assert "The sweep is not running: it last ran 0:01:01 ago." in complaint("--jobs-only")
    sweeps.sweep("default")
    clock.advance(timedelta(seconds=5))
    assert "No problems" in statekit("doctor", "--overdue", 0)


def test_a_sweep_that_never_ran_shows_once_a_job_has_waited(broker, clock, statekit, complaint):
    waiting_orders(1)
    assert "No problems" in statekit("doctor")
    clock.advance(timedelta(minutes=2))
    assert "it has never run" in complaint()
    statekit("run")
    assert "No problems" in statekit("doctor")


def test_no_sweep_is_expected_without_a_broker(clock, statekit, monkeypatch):
    monkeypatch.setattr(doctor, "has_broker", lambda: False)
    sweeps.record_heartbeat("default", clock.now() - HOUR)
    assert "No problems" in statekit("doctor")


def test_a_sweep_that_is_disabled_in_the_database_scheduler(project):
    pytest.importorskip("django_celery_beat")
    with (project.folder / "project_settings.py").open("a") as settings:
        settings.write('INSTALLED_APPS += ["django_celery_beat"]')
    project.models("")
    project.manage("migrate")
    project.python("""
        from django.core.management import call_command
        from django_celery_beat.models import IntervalSchedule, PeriodicTask
        from django_statekit.tasks import sweep
        often = IntervalSchedule.objects.create(every=5, period="seconds")
        PeriodicTask.objects.create(name="sweep", task=sweep.name, interval=often)
        call_command("statekit", "doctor")
        PeriodicTask.objects.update(enabled=False)
    """)
    assert "is disabled" in project.manage("statekit", "doctor", status=1)


@pytest.mark.parametrize(
    ("args", "line", "counts"),
    [
        (["doctor"], 'app.order.state on "default": {} rows so far', [3, 4]),
        (["prune", "--older-than", 0], 'History entries on "default": {} so far', [0, 0]),
    ],
)
def test_long_commands_show_progress_on_stderr(clock, statekit, monkeypatch, args, line, counts):
    waiting_orders(4)
    clock.advance(timedelta(seconds=1))
    monkeypatch.setattr(subcommands, "_PROGRESS_SECONDS", 0)
    assert "so far" not in statekit(*args, stderr=(errors := StringIO()))
    assert errors.getvalue().splitlines() == list(map(line.format, counts))
    waiting_orders(1)
    statekit(*args, verbosity=0, stderr=(errors := StringIO()))
    assert not errors.getvalue()


@pytest.mark.parametrize("status", ["failed", "parked"])
def test_stuck_jobs(complaint, status):
    waiting_orders(1)
    due_at = timezone.now() + timedelta(minutes=1) if status == "parked" else None
    Job.objects.update(status=status, due_at=due_at, last_error="secret")
    said = complaint("--fix")
    assert f"1 job is {status} on app.order.state" in said
    assert "secret" not in said


def test_stranded_rows_are_reported_and_left_alone(complaint):
    waiting_orders(4)
    QuerySet(Order).update(state="review")
    assert "4 orders are in state 'review', which no longer exists" in complaint("--fix")
    assert Order.objects.filter(state="review").count() == 4


def test_a_context_that_no_longer_fits(mount, complaint):
    @dataclass
    class Counted:
        n: int = 0

    mount(chart({"n": "many"})).objects.create()
    mount(chart(Counted))
    assert "1 thing has a context that no longer fits" in complaint("--fix")


def test_adopted_rows_are_started_without_actions(mount, clock, statekit, complaint):
    for _ in range(7):
        Thing.objects.create()
    QuerySet(Thing).update(state="", state_data=None)
    entered = []
    mount(chart(after={HOUR: "b"}, entry=entered.append))
    assert "7 things have not been started" in complaint()
    assert not Job.objects.exists()
    assert "fixed: 7" in statekit("doctor", "--fix")
    assert statekit("doctor") == "No problems found.\n"
    clock.advance(HOUR)
    assert (Thing.objects.filter(state="b").count(), entered) == (7, [])


def test_a_new_timer_counts_from_when_the_state_was_entered(mount, clock, statekit, complaint):
    mount(chart()).objects.create()
    clock.advance(HOUR / 2)
    mount(chart(after={HOUR: "b"}))
    assert "1 thing has a timer that is missing" in complaint()
    statekit("doctor", "--fix")
    clock.advance(HOUR / 2)
    assert Thing.objects.get().state == "b"


def test_a_deadline_moved_by_sql(mount, statekit, complaint):
    mount(chart(after={At("due_at"): "b"})).objects.create()
    QuerySet(Thing).update(due_at=(due := datetime(2100, 1, 1, tzinfo=UTC)))
    assert "out of date" in complaint()
    statekit("doctor", "--fix")
    assert Job.objects.get().due_at == due
    assert statekit("doctor") == "No problems found.\n"


def test_lost_timer_jobs_come_back_as_they_were(statekit, complaint):
    orders = waiting_orders(5)
    jobs = Job.objects.order_by("id").values_list("id", "name", "due_at", "run", "lane")
    before = list(jobs)
    Job.objects.exclude(object_id=orders[0].pk).delete()
    assert "4 orders have a timer whose job is missing" in complaint()
    statekit("doctor", "--fix")
    assert list(jobs.all()) == before


def test_a_lost_invocation_is_never_started_again(mount, complaint):
    thing = mount(chart(invoke=Invoke(print, on_done="b"))).objects.create()
    Job.objects.all().delete()
    said = complaint("--fix")
    assert f"an invocation whose job is missing (app.thing.state {thing.pk})" in said
    assert not Job.objects.exists()


@pytest.mark.parametrize("status", Job.FINISHED)
def test_a_row_that_waits_for_a_finished_job(mount, complaint, status):
    thing = mount(chart(invoke=Invoke(print, on_done="b"))).objects.create()
    Job.objects.update(status=status, lane="", due_at=None)
    said = complaint("--fix")
    assert f"invocation whose job has finished (app.thing.state {thing.pk})" in said
    assert Job.objects.get().status == status


def test_work_that_ends_without_leaving_its_state_is_no_problem(mount, clock, statekit):
    model = mount(chart(invoke=Invoke(lambda call: 1), after={HOUR: To()}))
    for job in model.objects.create().state_machine.jobs():
        discard_job(job)
    model.objects.create()
    clock.advance(HOUR)
    assert Job.objects.filter(status__in=Job.FINISHED).exists()
    assert statekit("doctor") == "No problems found.\n"


def test_a_row_that_moves_during_the_scan_is_not_blamed(statekit, monkeypatch):
    (order,) = waiting_orders(1)
    look = doctor.RowScan._without_jobs

    def pay_first(self, stored):
        order.send("pay")
        return look(self, stored)

    monkeypatch.setattr(doctor.RowScan, "_without_jobs", pay_first)
    assert statekit("doctor") == "No problems found.\n"


def test_one_row_that_raises_does_not_stop_the_fix(mount, complaint):
    def delay(step):
        return HOUR / step.instance.count

    for count in (1, 0, 1):
        Thing.objects.create(count=count)
    mount(chart(after={delay: "b"}))
    assert "1 thing has raised an error" in complaint("--fix")
    assert Job.objects.count() == 2


def test_jobs_only_finds_the_job_of_a_removed_machine_once_it_is_due(clock, statekit, complaint):
    waiting_orders(1)
    Job.objects.update(machine="app.gone.state")
    assert "No problems" in statekit("doctor", "--jobs-only")
    assert "'app.gone.state', which no longer exists" in complaint()
    clock.advance(HOUR)
    assert "1 job is parked on app.gone.state" in complaint("--jobs-only")
