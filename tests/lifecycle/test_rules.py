"""Random walks through the lifecycle's rules, checked against its table and its diagram."""

import random
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest

from django_statekit.lifecycle import phases, rules
from django_statekit.lifecycle.phases import (
    CALLABLE,
    FAILED,
    FINISHED,
    IDLE,
    STEPPABLE,
    TRANSITIONS,
    Effect,
    Kind,
    Phase,
    move,
    new_state,
)
from django_statekit.middleware import Failed, Postponed, Retrying, Succeeded
from django_statekit.models import Job
from django_statekit.retry import Permanent, Retry

NOW, SECOND = datetime(2030, 1, 1, tzinfo=UTC), timedelta(seconds=1)
SECRET = {"$secret": "hunter2"}
OUTCOMES = [
    Succeeded(SECRET),
    Postponed(SECOND),
    Retrying(OSError("hunter2"), SECOND, uncertain=True),
    Failed(OSError("hunter2"), uncertain=True),
    Failed(Permanent()),
]


def possible(job, claims, luck):
    """What a driver might do next."""
    phase, is_call = job.phase, job.kind not in (Kind.TIMER, Kind.JOIN)
    found = []

    def begin():
        begun = rules.begin_attempt(job, NOW, Retry(2), SECOND, str(luck.random()))
        claims.extend([begun] if begun.token else [])
        return begun

    def end(claimed):
        claims.remove(claimed)
        return rules.end_attempt(job, NOW, claimed, luck.choice(OUTCOMES))

    found += [partial(end, claimed) for claimed in claims]
    if phase is Phase.RUNNING:
        found.append(partial(rules.expire_lease, job, NOW))
    if phase in CALLABLE:
        found += [begin] * 6
    if phase in CALLABLE and job.kind == Kind.OUTPUT:
        found.append(
            partial(move, job, "release" if phase is Phase.WAITING else "wait", due_at=NOW)
        )
    if phase in CALLABLE:
        name, due = ("release", NOW) if phase is Phase.LIMITED else ("limit", None)
        found.append(partial(move, job, name, due_at=due))
    if phase in STEPPABLE:
        found += [partial(rules.take_step, job, NOW), partial(rules.hand_back_step, job, NOW)]
    if phase in CALLABLE | STEPPABLE:
        found.append(partial(move, job, "park", due_at=NOW))
        found.append(partial(rules.step_raised, job, NOW, luck.choice([OSError(), Permanent()])))
    if phase in STEPPABLE and job.kind == Kind.INVOCATION:
        taken = luck.random() < 0.7
        found += [partial(rules.outcome_offered, job, NOW, taken=taken, chart_undoes=False)] * 3
    if phase in STEPPABLE and job.kind == Kind.COMPENSATION:
        found += [partial(rules.compensation_recorded, job, NOW)] * 3
    if phase in STEPPABLE and job.kind == Kind.JOIN:
        found.append(partial(rules.wait_for_children, job, NOW))
    if phase in IDLE:
        found += [partial(rules.retry, job, NOW), partial(rules.discard, job, NOW)]
    if is_call and phase not in FINISHED:
        found.append(partial(rules.abandon, job, NOW))
    return found


@pytest.fixture(scope="module")
def steps():
    luck, steps = random.Random(1), []
    for _ in range(2000):
        kind = luck.choice([Kind.TIMER, Kind.JOIN, Kind.OUTPUT, Kind.INVOCATION, Kind.INVOCATION])
        job, claims = new_state(kind, NOW, {"compensates": True, "payload": SECRET}), []
        while job.phase is not Phase.DELETED and (choices := possible(job, claims, luck)):
            steps.append((job, job := luck.choice(choices)()))
    return steps


def test_the_columns_of_a_job_always_agree(steps):
    for _, job in steps:
        assert bool(job.token) == (job.phase is Phase.RUNNING)
        assert (job.due_at is None) == (job.phase in FAILED | FINISHED | {Phase.LIMITED})
        assert job.abandoned or job.kind != Kind.COMPENSATION
        if job.kind == Kind.INVOCATION and job.abandoned:
            assert job.phase in (Phase.RUNNING, Phase.ABANDONED)


def test_what_may_have_happened_is_applied_or_compensated(steps):
    ranks = list(Effect)
    for before, job in steps:
        assert ranks.index(job.effect) >= ranks.index(before.effect)
        if job.kind == Kind.INVOCATION and job.phase in FINISHED and job.effect:
            assert (job.phase, job.effect) == (Phase.APPLIED, Effect.DONE)


def test_secrets_are_there_for_every_call_and_gone_once_a_job_has_finished(steps):
    for _, job in steps:
        assert "hunter2" not in job.last_error
        if job.phase in (Phase.APPLIED, Phase.ABANDONED):
            assert "hunter2" not in repr(job)
        elif job.phase is Phase.RUNNING:
            assert job.data["payload"] == SECRET


def test_the_rules_reach_every_phase_and_only_by_the_table(steps):
    allowed = {(source, to) for _, sources, to in TRANSITIONS for source in sources}
    taken = {(before.phase, job.phase) for before, job in steps if before.phase is not job.phase}
    assert taken <= allowed
    assert {to for _, to in taken} == set(Phase)


def test_a_move_that_is_not_in_the_table_is_refused():
    with pytest.raises(RuntimeError, match='STEP_DUE cannot "claim"'):
        move(new_state(Kind.TIMER, NOW, {}), "claim")


def test_the_manuals_diagram_shows_only_moves_of_the_table():
    page = (Path(__file__).parents[2] / "docs/durable-work.md").read_text()
    drawn = re.findall(r"^ +(\w+) --> (\w+) :", page, re.MULTILINE)
    allowed = {(source.name, to.name) for _, sources, to in TRANSITIONS for source in sources}
    assert len(drawn) > 10
    assert set(drawn) <= allowed


def test_the_job_table_has_a_choice_for_each_value():
    stored = [phase.value for phase in Phase if phase is not Phase.DELETED]
    assert {status for status, _ in stored} == set(Job.Status.values)
    assert {lane for _, lane in stored} == {"", *Job.Lane.values}
    assert (list(phases.Kind), list(phases.Effect)) == (Job.Kind.values, Job.Effect.values)
