"""Delivering what `step.send_to` sent. The job's id is the idempotency key, so it applies once."""

from datetime import timedelta

from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.errors import EventRefused, Stranded
from django_statekit.lifecycle.functions import JobFunction, Missing
from django_statekit.lifecycle.rules import STEP_RETRY, Undeliverable
from django_statekit.middleware import Call
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label, no_such_machine
from django_statekit.rows.locked_row import locked
from django_statekit.rows.send import SendRequest
from django_statekit.rows.state_data import own_data
from django_statekit.tables import Job

_LEASE = timedelta(minutes=1)


def message_function(sender: BoundMachine, job: Job) -> JobFunction:
    address = job.data
    target = machine_by_label(address["machine"])
    if target is None:
        raise Missing(no_such_machine(address["machine"]))
    db, model = address["database"], target.subclass(address["model"])

    def deliver(call: Call) -> None:
        request = SendRequest(target, address["event"], call.payload, SYSTEM, call.key)
        key = target.key_from(address["row"])
        with locked(db, target, model, key, missing=Undeliverable) as row:
            if address["run"] not in (None, own_data(target, row.instance).get("run")):
                raise Undeliverable(f"{row} was deleted, and its key is now another row's.")
            request.deliver(row)

    def deliver_or_give_up(call: Call) -> None:
        try:
            deliver(call)
        except Stranded:
            raise  # A migration or the rest of a deploy may yet repair the row.
        except EventRefused as refusal:
            raise Undeliverable(str(refusal)) from None

    return JobFunction(sender.machine, job.kind, "send_to", deliver_or_give_up, STEP_RETRY, _LEASE)
