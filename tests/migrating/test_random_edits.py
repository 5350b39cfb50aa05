"""Random edits under live rows, with old code running on after each migration."""

import json
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from random import Random

import pytest

EXTRA = """
def report(kind, number):
    def function(given):
        row = given.instance
        print(kind, number, row.pk, given.context["visits"])
    function.__name__ = kind + str(number)
    return function
def step_on(name):
    def function(step):
        step.context["visits"] += 1
        step.context[name] += 1
    return function
"""
PLAY = """
import random
chance = random.Random({seed})
Order.objects.bulk_create(Order() for _ in range(3))
for _ in range(3):
    for order in Order.objects.order_by("pk"):
        try:
            if chance.random() < 0.3:
                order.send(chance.choice(sorted(machine.events)))
        except Stranded:
            assert {is_old}
    if not {is_old}:
        clock.advance(DAY * chance.choice([0.1, 1]))
Order.objects.create().send(chance.choice(sorted(machine.events)))
"""
INSPECT = """
from django_statekit.jobs.sweeps import sweep
sweep("default")
for order in Order.objects.order_by("pk"):
    snapshot, data = order.state_machine.snapshot, order.state_data
    jobs = {job.name: job for job in Job.objects.filter(object_id=order.pk).exclude(lane="")}
    assert order.state == snapshot.value == data["value"], data
    assert data["context"] == snapshot.context and len(set(data["context"].values())) == 1, data
    assert machine.declared_context.keys() == data["context"].keys(), data
    awaited = {name for _, name in snapshot.pending_timers()} | set(snapshot.invocations)
    assert jobs.keys() == awaited, (jobs, data)
    assert {name: job.id.hex for name, job in jobs.items()} == data.get("jobs", {}), data
    assert set(snapshot.invocations) <= machine.chart.invocations.keys(), data
    assert {name for _, name in snapshot.pending_timers()} <= machine.chart.timers.keys(), data
    for timer in snapshot.configuration.timers:
        due, fired = snapshot.timers[timer.name][:2]
        waited = due.timestamp() - data["entered"]["#" + timer.node.path]
        assert fired or abs(waited - timer.delay.total_seconds()) < 0.001, data
        assert fired or jobs[timer.name].due_at == due
"""


@dataclass
class Place:
    timers: dict = field(default_factory=dict)  # days, by the timer's number
    call: tuple | None = None  # its number and name


class Chart:
    """Each edit returns the answers that makemigrations then needs."""

    def __init__(self, chance):
        self.chance, self.numbers, self.counter = chance, count(), "count"
        self.states = {self.name(): Place() for _ in range(3)}
        for _ in range(3):
            self.add_timer()
        self.add_invocation()

    def name(self):
        return f"n{next(self.numbers)}"

    def pick(self, test=bool):
        found = [name for name, place in self.states.items() if test(place)]
        return self.chance.choice(found) if found else None

    def free_days(self, place):
        return self.chance.choice(
            [n / 2 for n in range(1, 12) if n / 2 not in place.timers.values()]
        )

    def add_timer(self):
        place = self.states[self.pick()]
        place.timers[next(self.numbers)] = self.free_days(place)

    def change_timer(self):
        if name := self.pick(lambda place: place.timers):
            place = self.states[name]
            place.timers[self.chance.choice(list(place.timers))] = self.free_days(place)

    def remove_timer(self):
        if name := self.pick(lambda place: place.timers):
            self.states[name].timers.popitem()

    def add_state(self):
        self.states[self.name()] = Place()

    def rename_state(self):
        self.states[self.name()] = self.states.pop(self.pick())
        return "y\n"

    def merge_state(self):
        if len(self.states) > 2:
            del self.states[self.pick()]
            return f"{self.pick()}\ny\ny\n"

    def add_invocation(self):
        if name := self.pick(lambda place: not place.call):
            self.states[name].call = next(self.numbers), self.name()
            return "y\n"

    def rename_invocation(self):
        if name := self.pick(lambda place: place.call):
            self.states[name].call = self.states[name].call[0], self.name()
            return "y\n"

    def rename_context_field(self):
        self.counter = self.name()
        return "y\n"

    def __str__(self):
        def state(place):
            after = (f'{d} * DAY: To(do=report("timer", {n}))' for n, d in place.timers.items())
            invoke = (
                'Invoke(report("call", {}), name="{}")'.format(*place.call) if place.call else ()
            )
            return f"State(after={{{', '.join(after)}}}, invoke={invoke})"

        states = ", ".join(f'"{name}": {state(place)}' for name, place in self.states.items())
        move = f'do=step_on("{self.counter}")'
        on = ", ".join(f'"to_{name}": To(".{name}", {move})' for name in self.states)
        context = json.dumps({"visits": 0, self.counter: 0})
        return f'context={context}, initial="{min(self.states)}", on={{{on}}}, states={{{states}}}'


EDITS = [
    Chart.add_timer,
    Chart.change_timer,
    Chart.change_timer,
    Chart.remove_timer,
    Chart.add_state,
    Chart.rename_state,
    Chart.merge_state,
    Chart.add_invocation,
    Chart.rename_invocation,
    Chart.rename_context_field,
]


@pytest.mark.parametrize("seed", [0, 8])
def test_no_row_is_stranded_doubled_or_without_its_timers(shop, seed):
    chance = Random(seed)
    chart, happened = Chart(chance), []
    shop.deploy(chart, EXTRA)
    for turn, edit in enumerate(chance.sample(EDITS, len(EDITS))):
        days, play_seed = 4 * turn, seed * 100 + turn
        happened += shop.run(PLAY.format(seed=play_seed, is_old=False), days)
        old, answers = shop.old(), edit(chart) or ""
        shop.deploy(chart, EXTRA, answers=answers)
        old.run(PLAY.format(seed=-play_seed, is_old=True), days + 3.5)
        shop.run(INSPECT)
    shop.manage("makemigrations", "--check")
    assert {line.split()[0] for line in happened} == {"timer", "call"}
    assert [line for line, times in Counter(happened).items() if times > 1] == []
