"""A deploy changes the chart under rows that are already stored."""

from dataclasses import dataclass, field
from datetime import timedelta

import pytest
from django.db import connection

from django_statekit import History, Invoke, Machine, Parallel, State, Stranded, To
from django_statekit.jobs.inline_worker import run_due
from django_statekit.models import Job
from tests.app.models import Thing
from tests.helpers import events, fresh

pytestmark = pytest.mark.usefixtures("write_path")

HOUR = timedelta(hours=1)
PING = {"ping": To()}


def chart(a, context=None, **others):
    return Machine("m", initial="a", context=context, on=PING, states={"a": a, **others})


def never(step):
    raise AssertionError("An action ran for a state that the row did not enter.")


def steps(first, second, **options):
    return State(initial=first, states={first: State(**options), second: State()})


def test_new_states_and_transitions(mount, clock):
    row = mount(chart(State(after={HOUR: "b"}), b=State())).objects.create()
    mount(chart(State(after={HOUR: "b"}), b=State(on={"on": "c"}), c=State()))
    clock.advance(HOUR)
    row.send("on")
    assert (row.state, events(row)) == ("c", ["create", "after", "on"])


def test_a_state_that_gains_children_is_in_the_first(mount, clock):
    row = mount(chart(State())).objects.create()
    mount(chart(steps("x", "y", entry=never, after={HOUR: "y"})))
    assert fresh(row).state_machine.matches("a.x")
    assert Thing.objects.in_state("a.x").send("ping").applied == 1
    assert fresh(row).state == "a.x"
    clock.advance(HOUR)
    assert fresh(row).state == "a.y"


def test_a_new_region_starts_at_its_first_state_and_spares_the_others(mount, clock):
    old = {"old": steps("x", "y", after={2 * HOUR: "y"})}
    row = mount(chart(Parallel(states=old | {"other": State()}))).objects.create()
    clock.advance(HOUR)
    new = {"other": State(), "new": steps("p", "q", entry=never, after={2 * HOUR: "q"})}
    mount(chart(Parallel(states=old | new)))
    assert Thing.objects.in_state("a.new.p").get() == row
    clock.advance(HOUR)
    assert fresh(row).state == "a.new.p|a.old.y|a.other"
    clock.advance(2 * HOUR)
    assert fresh(row).state == "a.new.q|a.old.y|a.other"


def test_a_new_timer_counts_from_when_the_state_was_entered(mount, clock):
    row = mount(chart(State(after={9 * HOUR: "b"}), b=State())).objects.create()
    start = clock.now()
    clock.advance(HOUR)
    mount(chart(State(after={2 * HOUR: "c", 9 * HOUR: "b"}), b=State(), c=State()))
    row.send("ping")
    assert [job.due_at - start for job in row.state_machine.jobs()] == [2 * HOUR, 9 * HOUR]
    clock.advance(HOUR)
    assert fresh(row).state == "c"


def test_an_unknown_timer_waits_for_code_that_knows_it(mount, clock):
    row = mount(chart(State(after={HOUR: "b"}), b=State())).objects.create()
    mount(chart(State(), b=State()))
    clock.advance(3 * HOUR)
    run_due("default")
    row.send("ping")
    assert (row.state, Job.objects.get().status) == ("a", "parked")
    mount(chart(State(after={HOUR: "b"}), b=State()))
    clock.advance(HOUR)
    run_due("default")
    assert fresh(row).state == "b"


@dataclass
class Before:
    n: int = 0


@dataclass
class After(Before):
    tags: list[str] = field(default_factory=list)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (Before, After, After(0, [])),
        (None, After, After(0, [])),
        ({"n": 1}, {"n": 2, "tags": []}, {"n": 1, "tags": []}),
        (None, {"tags": []}, {"tags": []}),
    ],
)
def test_new_context_fields_take_their_defaults(mount, before, after, expected):
    row = mount(chart(State(), before)).objects.create()
    mount(chart(State(), after))
    assert row.state_machine.snapshot.context == expected
    row.send("ping")
    assert fresh(row).state_machine.snapshot.context == expected


def test_history_memory_of_a_removed_state_falls_back_to_the_default(mount):
    def with_children(**children):
        states = {"x": State(), "h": History()} | children
        a = State(initial="x", on={"out": "b"}, states=states)
        return chart(a, b=State(on={"back": "a.h"}))

    row = mount(with_children(y=State())).objects.create(state="a.y")
    row.send("out")
    mount(with_children())
    assert row.send("back").target == "a.x"


@pytest.fixture
def stranded(mount, clock):
    """A row in "old", with a timer that fell due while the chart had no such state."""
    with_old = chart(State(), old=State(after={HOUR: "a"}))
    row = mount(with_old).objects.create(state="old")
    mount(chart(State()))
    clock.advance(2 * HOUR)
    return fresh(row), with_old


def test_a_stranded_row_loads_shows_saves_and_says_what_to_do(stranded):
    row, _ = stranded
    row.note = "edited"
    row.full_clean(exclude=["extra"])
    row.save()
    assert (row.get_state_display(), row.state_machine.available_events()) == ("old", [])
    assert (row.can("ping"), row.state_machine.matches("a")) == (False, False)
    with pytest.raises(Stranded, match=r'"old", which no longer exists.*RenameState.*force'):
        row.send("ping")
    healthy = Thing.objects.create()
    result = Thing.objects.all().send("ping")
    assert (list(result.refused), events(healthy)) == ([row.pk], ["create", "ping"])


def test_a_stranded_rows_job_is_parked_and_runs_once_the_state_is_back(stranded, mount, clock):
    row, with_old = stranded
    assert row.state_machine.jobs().get().status == "parked"
    mount(with_old)
    run_due("default")
    assert events(row) == ["create", "after"]


def test_forcing_a_stranded_row_ends_its_parked_job(stranded):
    row, _ = stranded
    entry = row.state_machine.force("a", actor=None, reason="The state is gone.")
    assert (entry.source, fresh(row).state, Job.objects.count()) == ("old", "a", 0)


def test_a_stranded_rows_call_is_parked_and_not_made(mount, clock):
    calls = []
    with_old = chart(State(), old=State(invoke=Invoke(calls.append, on_done="a")))
    row = mount(with_old).objects.create()
    row.state_machine.force("old", actor=None, reason="test")
    mount(chart(State()))
    clock.advance(HOUR)
    assert (calls, Job.objects.get().status) == ([], "parked")
    mount(with_old)
    run_due("default")
    assert (len(calls), fresh(row).state) == (1, "a")


@pytest.mark.parametrize("state", ["", "a"])
def test_a_row_written_by_sql_is_completed_by_its_next_step(mount, clock, state):
    mount(chart(State(entry=never, after={HOUR: "b"}), {"n": 1}, b=State()))
    connection.cursor().execute(
        "INSERT INTO app_thing (state, count, note, extra) VALUES (%s, 0, '', '{}')", [state]
    )
    row = Thing.objects.in_state("a").get()
    assert (row.state_machine.version, row.state_machine.snapshot.context) == (0, {"n": 1})
    assert (events(row), row.can("ping"), row.get_state_display()) == ([], True, "A")
    row.save()
    clock.advance(5 * HOUR)
    row.send("ping")
    clock.advance(HOUR)
    assert events(row) == ["adopt", "ping", "after"]
