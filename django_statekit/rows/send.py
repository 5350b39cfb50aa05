"""Sending an event to a row."""

import json
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeVar

from django.db import connections
from django.db.models import Model

from django_statekit import metrics
from django_statekit.charts.errors import EventRefused
from django_statekit.charts.values import encode, scrub
from django_statekit.columns import digest
from django_statekit.db import select_sql
from django_statekit.db.querysets import write_database
from django_statekit.db.transaction import Transaction
from django_statekit.tables import Entry

from . import access
from .bound_machine import BoundMachine
from .locked_row import LockedRow, lock_row, require_saved, row_in_step
from .timers_and_results import fire_overdue
from .write_step import Cause, fit_to_chart, write_step

T = TypeVar("T")

REASON_LENGTH = 10_000


def checked_reason(event: str, reason: object) -> str:
    text = scrub(str(reason or ""))
    if len(text) > REASON_LENGTH:
        problem = f"The reason is longer than the limit of {REASON_LENGTH:,} characters."
        errors = {"reason": [problem]}
        raise EventRefused(f'"{event}" was not sent. {problem}', "invalid_payload", errors=errors)
    return text


@dataclass(slots=True)
class SendRequest:
    """An event on its way to one row or many. `external` applies the rules for outside callers."""

    bound: BoundMachine
    event: str
    payload: Any = None
    actor: Any = None
    key: object = None
    reason: str = ""
    version: int | None = None
    external: bool = False

    def __post_init__(self) -> None:
        self.event = access.known_event(self.bound.machine, self.event, self.external)
        self.reason = checked_reason(self.event, self.reason)

    def deliver(self, row: LockedRow) -> Entry | Exception:
        """Apply the event. An error is returned, not raised, if timers before it must stay."""
        bound, machine = self.bound, self.bound.machine
        if not access.may_send(machine, self.event, self.actor, row.instance, self.external):
            raise access.not_permitted(machine, self.event, self.actor, row.instance)
        payload, stored = machine.parse(self.event, self.payload)
        cause = Cause(self.event, access.identify(self.actor), stored, self.reason)
        if self.key is not None and self.key != "" and (earlier := self._replay(row, cause)):
            return earlier
        found_at = row.record(bound).version
        fit_to_chart(row, bound)
        if not (row.record(bound).snapshot.timers and fire_overdue(row, bound)):
            # Starting or adopting a row is no news to a caller who saw it just before.
            return self._apply(row, payload, cause, found_at)
        try:
            with row.savepoint():
                return self._apply(row, payload, cause, None)
        except Exception as error:
            if row.is_lost():
                raise
            return error

    def deliver_or_raise(self, row: LockedRow) -> None:
        if isinstance(outcome := self.deliver(row), Exception):
            raise outcome

    def _replay(self, row: LockedRow, cause: Cause) -> Entry | None:
        record = row.record(self.bound)
        cause.key_hash = digest(record.object_id, record.run, str(self.key))
        # A repeat matches as it was given or as it was parsed: parsing drops fields that the type
        # ignores, and adds defaults that can differ each time.
        given = encode(self.payload, "The payload", sys.maxsize, repr)
        as_given, as_parsed = (
            digest(self.event, json.dumps(payload, sort_keys=True), *cause.actor[:2])[:32]
            for payload in (given, cause.stored_payload)
        )
        cause.request_hash = as_given + as_parsed
        row.writes.flush()
        key_field: Any = Entry._meta.get_field("key_hash")
        found, _ = select_sql.select(row.db, Entry, key_field, [cause.key_hash], "none")
        if not found:
            return None
        if found[0].request_hash[:32] != as_given and found[0].request_hash[32:] != as_parsed:
            raise EventRefused(
                f"This key was already used on {row} with another event, payload or actor. "
                "Use a new key for a new request.",
                "key_reused",
            )
        found[0].replayed = True
        return found[0]

    def _apply(self, row: LockedRow, payload: Any, cause: Cause, also: int | None) -> Entry:
        row.reload_if_stale()
        record = row.record(self.bound)
        if self.version is not None and self.version not in (record.version, also):
            raise EventRefused(
                f'{row} has changed: it is at version {record.version}, in "{record.value}", not '
                f"at version {self.version}. Reload it and decide again.",
                "version_conflict",
            )
        result = self.bound.machine.apply(
            record.snapshot,
            self.event,
            payload,
            cause.stored_payload,
            row.instance,
            self.actor,
            row.now,
        )
        return write_step(row, self.bound, result, cause)


def send(instance: Model, send_request: SendRequest) -> Entry | None:
    bound, db = send_request.bound, write_database(instance)
    try:
        if row := row_in_step(db, bound, instance):
            send_request.payload = deepcopy(send_request.payload)
            row.queue(send_request.deliver_or_raise)
            return None
        outcome = under_lock(db, bound, instance, send_request.deliver)
        if isinstance(outcome, Exception):
            raise outcome
    except EventRefused as refusal:
        metrics.refusal(bound.machine.name, refusal.code)
        raise
    return outcome


def under_lock(db: str, bound: BoundMachine, caller: Model, work: Callable[[LockedRow], T]) -> T:
    """Do `work` on the caller's row, freshly read, then bring the caller's instance up to date."""
    key = require_saved(bound, caller)
    connection = connections[db]
    with (transaction := Transaction(connection)):
        row = lock_row(db, bound, type(caller), key)
        if transaction.is_outermost:
            # Ahead of the project's own callbacks, which may read the instance or raise.
            connection.on_commit(lambda: row.copy_to(caller))
        with row:
            outcome = work(row)
        row.writes.flush(last=True)
    if not transaction.is_outermost:
        row.copy_to(caller)
    return outcome
