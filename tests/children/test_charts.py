import json

import pytest

from django_statekit import ChartError, Children, Executor, Machine
from django_statekit.checks.charts import check_charts
from tests.children.models import truck_chart

JOIN = Children("parcels", until=["held"], on_done="done", on_exit="cancel", field="state")


def test_an_executor_says_that_it_has_no_children():
    with pytest.raises(ChartError, match=r'state "shipping" waits for Children\("parcels"\)'):
        Executor(truck_chart())


def test_diagrams_show_it():
    for drawn in (truck_chart(JOIN).to_mermaid(), truck_chart(JOIN).to_dot()):
        assert "wait for parcels until held" in drawn
        assert "cancel open parcels" in drawn
        assert "parcels done" in drawn


def test_it_survives_xstate():
    machine = truck_chart(JOIN)
    config = json.loads(json.dumps(machine.to_xstate()))
    again = Machine.from_xstate(config, **machine.xstate_options())
    join = again.chart.joins["shipping|parcels"]
    assert (join.until, join.on_exit, join.definition.field) == (("held",), "cancel", "state")
    assert again.to_xstate() == config
    assert again.lint() == []


@pytest.mark.parametrize(
    ("join", "problem"),
    [
        (Children(None), "the relation of Children"),
        (Children("parcels", until=[3]), "a state in `until`"),
        (Children("parcels", on_exit=print), "the event in `on_exit`"),
        (Children("parcels", on_done="don"), 'Did you mean "done"'),
        ([Children("parcels"), Children("parcels")], r"Children\(name=...\)"),
    ],
)
def test_a_chart_that_cannot_run_is_refused(join, problem):
    with pytest.raises(ChartError, match=problem):
        truck_chart(join)


@pytest.mark.parametrize(
    ("join", "problem"),
    [
        (Children("parcel"), 'Did you mean "parcels"?'),
        (Children("parcels", until="hold"), 'Did you mean "held"?'),
        (Children("parcels", on_exit="cancl"), 'Did you mean "cancel"?'),
        (Children("parcels", field="note"), 'no StateField named "note"'),
    ],
)
def test_a_check_finds_what_the_models_lack(deploy, join, problem):
    deploy(join)
    [found] = [each for each in check_charts() if each.id == "statekit.E020"]
    assert problem in found.msg
