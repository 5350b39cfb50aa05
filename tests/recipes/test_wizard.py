from dataclasses import dataclass

import pytest
from pydantic import BaseModel, SecretStr

from django_statekit import EventRefused, Refuse
from django_statekit.recipes import wizard
from tests.recipes.helpers import heard, refused


@dataclass
class Person:
    name: str
    age: int


def has_email(data):
    return "@" in data["email"] or Refuse("That is no address.")


STEPS = {"person": Person, "contact": has_email, "review": None}
ANSWERS = {"person": {"name": "Ada", "age": 36}, "contact": {"email": "a@example.com"}}


def fill(machine, steps=2):
    for answer in list(ANSWERS.values())[:steps]:
        machine.send("next", answer)
    return machine


def test_each_step_validates_and_a_corrected_one_proceeds(run):
    machine = run(wizard(steps=STEPS))
    assert refused(machine, "next", {"name": "Ada"}).reason == "age: Field required"
    refused(machine, "next")
    assert machine.send("next", {"name": "Ada", "age": "36"}) == "form.contact"
    assert refused(machine, "next", {"email": "a"}).reason == "That is no address."
    for shapeless in (None, {}, [1], "text", {"email": 1}):
        assert refused(machine, "next", shapeless).code == "guard_failed"
    assert machine.send("next", ANSWERS["contact"]) == "form.review"
    assert machine.context.data == ANSWERS


def test_going_back_keeps_the_data_and_a_bad_edit_does_not_replace_it(run):
    machine = fill(run(wizard(steps=STEPS)))
    assert [machine.send("back") for _ in range(2)] == ["form.contact", "form.person"]
    refused(machine, "back")
    refused(machine, "submit")
    refused(machine, "next", {"name": "Bo"})
    machine.send("next", {"name": "Bo", "age": 1})
    assert machine.send("next") == "form.review"
    assert machine.context.data == ANSWERS | {"person": {"name": "Bo", "age": 1}}


def test_an_error_returns_to_the_last_step(run):
    chart = wizard(steps=STEPS)
    submitted, machine = heard(chart, "submit"), fill(run(chart))
    assert machine.send("submit", "agreed") == "submitting"
    assert (machine.send("error", "taken"), machine.context.error) == ("form.review", "taken")
    machine.send("submit")
    assert (machine.send("success", 7), machine.wait(0)) == ("complete", "complete")
    assert (machine.context.result, machine.context.error) == (7, None)
    assert submitted == [ANSWERS | {"review": "agreed"}] * 2


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_cancel_works_from_every_step(run, steps):
    assert fill(run(wizard(steps=list(STEPS))), steps).send("cancel") == "cancelled"


def test_the_last_step_is_validated_too(run):
    machine = run(wizard(steps=[("only", lambda data: data.get("agreed"))]))
    refused(machine, "submit")
    refused(machine, "next", {"other": 1})
    assert machine.send("next", {"agreed": True}) == "form.only"
    assert machine.send("submit") == "submitting"


def test_a_secret_in_a_step_stays_out_of_history(on_row):
    class Account(BaseModel):
        password: SecretStr

    machine = on_row(wizard(steps={"account": Account, "review": None}))
    machine.send("next", {"password": "hunter2"})
    assert machine.send("submit") == "submitting"
    assert machine.context.data["account"]["password"].get_secret_value() == "hunter2"
    assert "hunter2" not in repr(list(machine.driver.row.state_machine.history().values()))


def test_errors_come_by_field(run):
    def has_email(data):
        return Refuse("Check the form.", {"email": "Enter an address."})

    cases = [
        (dict[str, int], {"age": ["Input should be a valid integer"]}),
        (has_email, {"email": ["Enter an address."]}),
        (lambda data: Refuse("Closed."), {"": ["Closed."]}),
    ]
    for rule, errors in cases:
        with pytest.raises(EventRefused) as caught:
            run(wizard({"first": rule, "last": None})).send("next", {"age": None})
        assert (caught.value.code, caught.value.errors) == ("guard_failed", errors)
