"""What holds for every chart and every run."""

import json
import random
from copy import deepcopy
from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st

from django_statekit import EventRefused
from django_statekit.charts import limits
from django_statekit.charts.values import decode, encode
from tests.conformance.cases import build
from tests.conformance.random_charts import EVENTS, random_chart

NOW = datetime(2030, 1, 1, tzinfo=UTC)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
runs = given(st.integers(0, 2**32), st.lists(st.sampled_from([*EVENTS, "timer"]), min_size=10))


def make(seed, trace):
    machine = build(random_chart(random.Random(seed), corners=True), trace, version=4 + seed % 2)
    return machine, machine.start(now=NOW).snapshot


def move(machine, snapshot, event):
    if event == "timer" and (pending := snapshot.pending_timers()):
        return machine.fire(snapshot, pending[0][1], now=pending[0][0]).snapshot
    try:
        return machine.transition(snapshot, event, now=NOW).snapshot
    except EventRefused:
        return snapshot


@seeded
@runs
def test_the_configuration_is_legal_and_owns_the_timers(seed, events):
    machine, snapshot = make(seed, [])
    for event in events:
        snapshot = move(machine, snapshot, event)
        active = set(snapshot.configuration.nodes)
        assert machine.chart.root in active
        for node in active:
            assert node.kind != "history"
            assert node.parent is None or node.parent in active
            wanted = 1 if node.kind == "compound" else len(node.children)
            assert len(active.intersection(node.children.values())) == wanted
        timers = {timer.name for node in active for timer in node.timers}
        assert set(snapshot.timers) == (set() if snapshot.done else timers)


@seeded
@runs
def test_entries_and_exits_pair_up(seed, events):
    trace, entered = [], set()
    machine, snapshot = make(seed, trace)
    for event in events:
        snapshot = move(machine, snapshot, event)
        for line in trace:
            if line[0] in "+-":
                assert (line[1:] in entered) == (line[0] == "-")
                entered ^= {line[1:]}
        trace.clear()
        active = {path or "root" for path in snapshot.configuration.paths}
        assert entered == (set() if snapshot.done else active)


@seeded
@runs
def test_a_snapshot_survives_its_stored_form(seed, events):
    machine, kept = make(seed, [])
    other, reloaded = make(seed, [])
    for event in events:
        reloaded = other.load(json.loads(json.dumps(other.dump(reloaded), sort_keys=True)))
        kept, reloaded = move(machine, kept, event), move(other, reloaded, event)
        assert (reloaded, reloaded.timers) == (kept, kept.timers)


@seeded
@runs
def test_a_step_leaves_its_input_alone_and_can_be_repeated(seed, events):
    machine, snapshot = make(seed, [])
    for event in events:
        before = deepcopy(machine.dump(snapshot))
        first, second = move(machine, snapshot, event), move(machine, snapshot, event)
        assert machine.dump(snapshot) == before
        assert machine.dump(first) == machine.dump(second)
        snapshot = first


text = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    text,
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.sampled_from([None, UTC])),
    st.timedeltas(),
)
keys = st.one_of(text, st.integers(), st.sampled_from(["$decimal", "$dict", "$secret"]))


@seeded
@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner)))
def test_a_value_comes_back_with_its_types(value):
    stored = json.dumps(encode(value, "It", limits.PAYLOAD_SIZE), allow_nan=False)
    back = decode(json.loads(stored))
    assert back == value
    assert type(back) is type(value)
