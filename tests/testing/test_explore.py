import random
import re
from dataclasses import dataclass
from datetime import timedelta

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from django_statekit import Event, Every, Final, Invoke, Machine, Parallel, Refuse, State, To
from django_statekit.middleware import Limit
from django_statekit.models import Entry, Job
from django_statekit.recipes import saga
from django_statekit.signals import post_transition
from django_statekit.testing import explore, virtual_time
from tests.app.models import Thing
from tests.children.models import Parcel as Child
from tests.children.models import Truck

charged, refunded = set(), set()


def reset():
    charged.clear()
    refunded.clear()


def charge(call):
    charged.add(call.key)


def refund(call):
    refunded.update(charged & {call.key})


def books_balance(row):
    kept = len(charged - refunded)
    assert kept == (row.state == "paid"), f"{row.state} with {kept} charges kept"


def payment(on=(), compensate=refund, **charging):
    invoke = Invoke(charge, on_done="paid", on_error="cart", compensate=compensate)
    states = {
        "cart": State(on={"pay": "charging", "cancel": "cancelled"}),
        "charging": State(invoke=invoke, on=dict(on), **charging),
        "paid": Final(),
        "cancelled": Final(),
    }
    return Machine("payment", initial="cart", states=states)


def flat(events=None, context=None, **states):
    return Machine("m", initial=next(iter(states)), states=states, events=events, context=context)


@pytest.fixture
def run(mount):
    def run(machine, check=None, runs=20, **options):
        options.setdefault("reset", reset)
        return explore(mount(machine).objects.create, check, runs=runs, **options)

    return run


@pytest.fixture
def story(run):
    def story(*args, **options):
        with pytest.raises(AssertionError) as caught:
            run(*args, **options)
        text = str(caught.value).partition("\nassert ")[0]
        return [re.sub(r"^ *\d+\. ", "", line) for line in text.splitlines()]

    return story


def was_charged(step):
    return any(job.id.hex in charged for job in Job.objects.filter(abandoned=False))


def test_a_confirmation_that_overtakes_its_charge(story, run):
    assert story(payment({"confirmed": To("paid", guard=was_charged)}), books_balance) == [
        "The check failed after this:",
        'Thing starts in "cart"',
        '"pay" is sent -> "charging"',
        "charge takes effect, but loses its answer",
        '"confirmed" is sent -> "paid"',
        "The compensation of charge succeeds",
        "AssertionError: paid with 0 charges kept",
    ]
    mended = payment({"confirmed": To("paid", guard=was_charged, compensate=False)})
    assert run(mended, books_balance) == ([], [])


@pytest.mark.parametrize("way_out", [{"on": {"cancel": "cancelled"}}, {"after": {600: "cart"}}, {}])
def test_a_missing_compensation(story, run, way_out):
    lines = story(payment(compensate=None, **way_out), books_balance)
    assert re.search("(cancelled|cart) with 1 charges kept", lines[-1])
    assert len(lines) <= 12
    assert run(payment(**way_out), books_balance).states == []


def test_an_action_that_raises_on_a_second_visit(story, run):
    def review(forget):
        return flat(
            draft=State(on={"submit": "review", "delete": "gone"}),
            review=State(entry=forget, on={"reject": "draft", "accept": "gone"}),
            gone=Final(),
        )

    def open_case(step):
        Thing.objects.create(pk=10**6, state="gone")

    lines = story(review(open_case))
    assert lines[5].startswith("IntegrityError")
    assert lines[:5] == [
        "A step raised after this:",
        'Thing starts in "draft"',
        '"submit" is sent -> Thing 2 "gone" -> "review"',
        '"reject" is sent -> "draft"',
        '"submit" is sent',
    ]
    assert run(review(lambda step: Thing.objects.get_or_create(pk=10**6, state="gone"))) == ([], [])


def test_a_call_that_is_not_idempotent(story):
    calls = {charge: lambda call: charged.add(call.attempt)}
    lines = story(payment(), lambda row: len(charged) < 2, calls=calls)
    assert lines[-1] == "AssertionError: check returned False"
    assert sum(line.startswith("charge") for line in lines) == 2


def test_a_refund_that_is_not_idempotent(story):
    def refund_again(call):
        assert call.key not in refunded, "refunded twice"
        refunded.add(call.key)

    lines = story(payment({"cancel": "cancelled"}), calls={refund: refund_again})
    assert (lines[0], lines[-1]) == (
        "A job raised after this:",
        "AssertionError: refunded twice",
    )


def test_an_event_that_overtakes_an_answer(story):
    def is_under_way(step):
        return charged and Job.objects.filter(status="running", attempts=1).exists()

    machine = payment({"cancel": To("cancelled", guard=is_under_way)})
    assert story(machine, lambda row: not refunded)[3:6] == [
        "charge succeeds, but its answer is slow",
        '"cancel" is sent -> "cancelled"',
        "The answer of charge arrives",
    ]


def test_calls_in_parallel_take_effect_in_either_order(story):
    order = []

    def region(name):
        invoke = Invoke(lambda call: order.append(name), name=name, on_done="done")
        return State(initial="busy", states={"busy": State(invoke=invoke), "done": Final()})

    machine = flat(both=Parallel(states={"x": region("x"), "y": region("y")}))
    assert story(machine, lambda row: order[:2] != ["x", "y"], reset=order.clear)[2].startswith(
        "x succeeds"
    )
    assert story(machine, lambda row: order[:2] != ["y", "x"], reset=order.clear)[2:4] == [
        "x starts, and is held up on its way",
        'y succeeds -> "both.x.busy|both.y.done"',
    ]


@pytest.mark.parametrize(
    "first",
    [
        {"after": {60: To("b", do=lambda step: 1 / 0)}},
        {"on": {"go": To("b", guard=lambda step: 1 / 0)}},
        {"invoke": Invoke(id, on_error=To("b", do=lambda step: 1 / 0))},
        {"invoke": Invoke(lambda c: c.instance.send("go")), "on": {"go": To(do=lambda s: 1 / 0)}},
        {"entry": lambda s: s.send_to(s.instance, "go"), "on": {"go": To(do=lambda step: 1 / 0)}},
    ],
)
def test_any_step_that_raises_is_reported_with_its_cause(run, first):
    with pytest.raises(AssertionError, match="ZeroDivisionError") as caught:
        run(flat(a=State(**first), b=State()))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_bug_in_a_call_is_reported_and_a_services_error_is_not(story, run):
    assert "AttributeError" in story(payment(), calls={charge: lambda call: call.totl})[-1]

    def down(call):
        raise OSError

    assert run(payment(), calls={charge: down}, runs=3).states == ["paid"]


@pytest.mark.parametrize(
    ("bug", "name"),
    [
        (lambda call: 1 / 0, "ZeroDivisionError"),
        (lambda call: __import__("no_such_module"), "ModuleNotFoundError"),
        (lambda call: Group.objects.get(), "DoesNotExist"),
        (lambda call: Group.objects.filter(nmae=""), "FieldError"),
        (lambda call: [Group.objects.create(name="twice") for _ in "12"], "IntegrityError"),
    ],
)
def test_a_calls_own_mistake_is_not_taken_for_its_services(story, bug, name):
    lines = story(payment(), calls={charge: bug})
    assert lines[0] == "A job raised after this:"
    assert any(line.startswith(f"{name}: ") for line in lines)


def test_an_async_check_is_no_pass(story):
    async def never_holds(row):
        return False

    assert "check= is async" in story(payment(), never_holds)[-1]


@pytest.mark.django_db(databases=["default", "other"])
def test_a_database_with_no_machine_is_rolled_back_too(run, settings):
    settings.STATEKIT = {"DATABASES": ["default"]}
    groups, made = Group.objects.using("other"), []

    def note(step):
        made.append(groups.create(name=str(len(made))))

    run(flat(a=State(on={"go": To("b", do=note)}), b=Final()), runs=2)
    assert made
    assert not groups.exists()


def test_a_failed_query_in_the_check_is_reported(story):
    lines = story(payment(), lambda row: connection.cursor().execute("SELECT * FROM nowhere"))
    assert "nowhere" in "".join(lines)


def test_it_reaches_the_end_of_a_long_chart_with_ways_out(run):
    exits = dict.fromkeys("abc", "s0") | {"cancel": "gone"}
    states = {
        f"s{n}": State(on=exits | {onward: f"s{n + 1}"}) for n, onward in enumerate("acbbacabccab")
    }
    assert run(flat(**states, s12=Final(), gone=Final()), runs=50) == ([], [])


@dataclass
class Parcel:
    weight: int


def test_it_returns_what_was_never_reached(run):
    heavy = To("freight", guard=lambda step: step.payload.weight > 30)
    machine = flat(
        events={"ship": Event(payload=Parcel)},
        new=State(on={"ship": [heavy, "sorting"]}),
        sorting=State(always="post"),
        freight=State(),
        post=State(),
    )
    assert run(machine, runs=3).transitions[1] == "new: ship -> sorting (needs a payload)"
    light = {"ship": [{"weight": 1}]}
    assert run(machine, runs=3, payloads=light) == (["freight"], ["new: ship [guard] -> freight"])
    both = {"ship": [Parcel(1), lambda row: {"weight": 31 + row.count}]}
    assert run(machine, runs=3, payloads=both) == ([], [])


def test_an_event_that_only_a_wildcard_takes_is_sent_if_it_has_payloads(run):
    machine = flat(a=State(on={"bank.*": "b"}), b=State())
    assert run(machine, runs=2).states == ["b"]
    assert run(machine, runs=2, payloads={"bank.paid": [None]}).states == []


def test_each_actor_sends(run, story):
    vote = To("b", guard=lambda step: step.actor == "ann" or Refuse("no"))
    machine = flat(a=State(on={"vote": vote}), b=State())
    assert run(machine, runs=3, actors=["bob"]).states == ["b"]
    lines = story(machine, lambda row: row.state == "a", actors=["bob", "ann"])
    assert lines[2:-1] == ['"vote" is sent by ann -> "b"']


def test_a_far_deadline_is_reached_past_many_ticks(run):
    after = {Every(1): To(do=id), timedelta(days=30): "b"}
    assert run(flat(a=State(after=after), b=Final()), runs=3, steps=3) == ([], [])


def test_a_saga_undoes_its_steps(run):
    def balanced(row):
        if row.state != "compensation_failed":
            assert bool(charged - refunded) == (row.state == "completed")

    assert run(saga([("pay", charge, refund), ("book", id)]), balanced).states == []
    with pytest.raises(AssertionError, match='-> "failed"'):
        run(saga([("pay", charge, refund), ("book", id)]), balanced, calls={refund: id})


def test_nothing_is_left_behind_and_receivers_hear_each_step(run):
    heard, state = [], random.getstate()

    def receiver(event, **details):
        heard.append(event)

    post_transition.connect(receiver)
    try:
        run(payment(), runs=5)
    finally:
        post_transition.disconnect(receiver)
    assert {"pay", "statekit.result.charging.charge"} <= set(heard)
    assert [model.objects.count() for model in (Thing, Entry, Job)] == [0, 0, 0]
    assert random.getstate() == state


def test_a_seed_gives_the_same_runs(run):
    def states_seen(seed):
        seen = []
        machine = payment({"cancel": "cart"}, after={1.5: "cart"})
        run(machine, lambda row: seen.append((row.state, len(refunded))), runs=8, seed=seed)
        return seen

    assert states_seen(1) == states_seen(1) != states_seen(2)


def test_it_takes_the_fakes_of_the_block_around_it(mount):
    mount(payment())
    with virtual_time(strict=True, calls={charge: id}):
        explore(Thing.objects.create, lambda row: not charged, reset=reset, runs=5)


def test_a_forgotten_reset_is_named(run):
    reset()
    with pytest.raises(AssertionError, match="pass reset="):
        run(payment(), books_balance, reset=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"payloads": {"shpi": [1]}}, 'Did you mean "ship"'),
        ({"payloads": {"ship": {"weight": 1}}}, "takes a list of payloads"),
        ({"payloads": {"ship": [{"weight": "x"}]}}, "cannot send .*weight"),
        ({"calls": {refund: id}}, "cannot replace refund"),
        ({"actors": []}, "one or more"),
        ({"actors": "ann"}, "one or more"),
        ({"runs": 0}, "from 1 up"),
        ({"make_row": Thing}, "needs a stored row"),
        ({"make_row": lambda: None}, "make_row returned None"),
        ({"make_row": Thing()}, "a new row for each run"),
    ],
)
def test_bad_options_are_refused(mount, options, message):
    mount(flat(events={"ship": Event(payload=Parcel)}, a=State(on={"ship": "a"})))
    with pytest.raises((TypeError, ValueError), match=message):
        explore(**{"make_row": Thing.objects.create, **options})


def confirmed_later(do):
    return flat(
        charging=State(defer=["confirmed"], invoke=Invoke(charge, on_done="awaiting")),
        awaiting=State(on={"confirmed": To("paid", do=do)}),
        paid=Final(),
    )


def test_a_deferred_event_is_sent_early_and_its_error_is_reported(run, story):
    def only_when_asked(step):
        assert not step.instance.state_machine.history().filter(deferred=True), "too early"

    assert story(confirmed_later(only_when_asked))[:4] == [
        "A step raised after this:",
        'Thing starts in "charging"',
        '"confirmed" is sent, and deferred',
        "charge succeeds",
    ]
    assert run(confirmed_later(id), runs=10) == ([], [])


@pytest.mark.parametrize("count", [1, 4])
def test_children_get_events_too_and_end_their_parents_wait(db, count):
    def load():
        truck = Truck.objects.create()
        Child.objects.bulk_create(Child(truck=truck) for _ in range(count))
        return truck

    with pytest.raises(AssertionError, match='"done"\n') as caught:
        explore(load, lambda truck: truck.counts is None or "cancelled" in truck.counts)
    assert not re.search(r'Parcel.*(?<!Truck) "done"', str(caught.value))
    assert str(caught.value).count("is sent to Parcel.state") == count


@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"rate": (1, 60)}])
def test_calls_that_wait_for_a_limit_are_in_hand_and_get_their_turn(run, limit):
    shared, finished = [Limit("gateway", **limit)], []

    def region(name):
        invoke = Invoke(charge, name=name, on_done="done", on_error="done", middleware=shared)
        return State(initial="busy", states={"busy": State(invoke=invoke), "done": Final()})

    machine = flat(
        both=Parallel(states={"x": region("x"), "y": region("y")}, on_done="end"), end=Final()
    )
    assert run(machine, lambda row: finished.append(row.state), runs=12) == ([], [])
    assert finished == ["end"] * len(finished)
    assert len(finished) >= 12


def test_a_check_that_never_ran_is_no_pass(run):
    again = To("polling", reenter=True)
    machine = flat(polling=State(invoke=Invoke(id, on_done=again, on_error=again)))
    with pytest.raises(AssertionError, match="never ran the check"):
        run(machine, lambda row: False, runs=1)
