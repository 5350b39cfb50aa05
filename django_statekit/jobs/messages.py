"""Delivering what `step.send_to` sent. The job's id is the idempotency key, so it applies once."""

from datetime import timedelta

from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.errors import EventRefused, Stranded
from django_statekit.charts.values import decode
from django_statekit.lifecycle.functions import JobFunction, Missing
from django_statekit.lifecycle.rules import STEP_RETRY, Undeliverable
from django_statekit.middleware import Call
from django_statekit.middleware.errors import CircuitOpen
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label, no_such_machine
from django_statekit.rows.child_relations import relation_of
from django_statekit.rows.job_changes import RECHECK
from django_statekit.rows.locked_row import LockedRow, locked
from django_statekit.rows.new_jobs import is_valid
from django_statekit.rows.send import SendRequest
from django_statekit.rows.state_data import own_data
from django_statekit.tables import Job

_LEASE = timedelta(minutes=1)


def message_function(sender: BoundMachine, job: Job) -> JobFunction:
    address = job.data
    target = machine_by_label(address["machine"])
    if target is None:
        raise Missing(no_such_machine(address["machine"]))
    # What the sender's code understood and this code does not, a newer worker may.
    event, payload = address["event"], decode(address["payload"])
    if address.get("is_valid") and not is_valid(target, event, payload):
        raise Missing(f'The chart of {target.label} cannot take "{event}" as it was sent.')
    if address.get("reads_all") and not target.machine.reads_all(event, payload):
        raise Missing(
            f'The chart of {target.label} would drop a field of "{event}". Finish the deploy, or '
            "add RenamePayloadField or RemovePayloadField to a migration."
        )
    db, model = address["database"], target.subclass(address["model"])
    is_on_exit = "child_in" in address

    def deliver(call: Call) -> None:
        request = SendRequest(target, event, call.payload, SYSTEM, call.key)
        key = target.key_from(address["row"])
        with locked(db, target, model, key, missing=Undeliverable) as row:
            if address["run"] not in (None, own_data(target, row.instance).get("run")):
                raise Undeliverable(f"{row} was deleted, and its key is now another row's.")
            if not is_on_exit or _is_open_child(sender, job, row):
                request.deliver(row)

    def deliver_or_give_up(call: Call) -> None:
        try:
            deliver(call)
        except Stranded:
            # A migration or the rest of a deploy may yet repair the row, so no attempt is spent.
            raise CircuitOpen(RECHECK) from None
        except (EventRefused, Undeliverable) as refusal:
            if not is_on_exit:
                raise Undeliverable(str(refusal)) from None

    return JobFunction(sender.machine, job.kind, "send_to", deliver_or_give_up, STEP_RETRY, _LEASE)


def _is_open_child(parent: BoundMachine, job: Job, row: LockedRow) -> bool:
    """Since a join's state was left, a child may have finished or moved to another parent."""
    wanted = (job.data["child_in"], job.data["event"])
    joins = parent.machine.chart.joins.values()
    senders = [join for join in joins if (join.definition.relation, join.on_exit) == wanted]
    return not senders or any(
        relation_of(parent, join).is_open_child(row.db, row.instance, job.object_id)
        for join in senders
    )
