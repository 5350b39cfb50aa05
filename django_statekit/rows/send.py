"""Sending an event to a row."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db.models import Model

from django_statekit import metrics
from django_statekit.charts.errors import EventRefused, Stranded
from django_statekit.charts.values import encode, scrub
from django_statekit.columns import digest
from django_statekit.db import select_sql
from django_statekit.db.querysets import write_database
from django_statekit.tables import Entry

from . import access
from .assignments import is_assigned_under_lock
from .baseline import changed_fields
from .bound_machine import BoundMachine
from .history_entries import Cause
from .locked_row import LastStepUndone, LockedRow, is_in_step, run_or_queue
from .step_spans import step_span
from .timers_and_results import catch_up
from .write_step import write_step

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
    allows: Callable[[Model], bool] | None = None  # a further permission, checked under the lock

    def __post_init__(self) -> None:
        self.event = access.known_event(self.bound.machine, self.event, self.external)
        self.reason = checked_reason(self.event, self.reason)
        if self.version is not None and type(self.version) is not int:
            raise TypeError(
                f'"{self.event}" was not sent: version= takes a whole number, as a handle\'s '
                f"`version` is, not a {type(self.version).__name__}."
            )

    def deliver(self, row: LockedRow) -> Entry:
        with step_span(row, self.bound, self.event) as span:
            entry = self._deliver(row)
            if span and entry.replayed:
                span.outcome = "replayed"
            return entry

    def _deliver(self, row: LockedRow) -> Entry:
        bound, machine = self.bound, self.bound.machine
        if not self._is_permitted(row):
            return self._replay_or_refuse(row)
        payload, stored = machine.parse(self.event, self.payload)
        cause = Cause(self.event, access.identify(self.actor), stored, self.reason)
        if earlier := self._replay(row, cause):
            return earlier
        version_before_adoption = row.state(bound).version
        if not catch_up(row, bound):
            return self._apply(row, payload, cause, version_before_adoption)
        try:
            with row.savepoint():
                # The steps that came first may have given the row to someone else.
                row.reload_if_stale()
                if not self._is_permitted(row):
                    raise self._not_permitted(row)
                return self._apply(row, payload, cause, None)
        except Exception as error:
            if row.is_lost():
                raise
            raise LastStepUndone(error) from None

    def _not_permitted(self, row: LockedRow) -> EventRefused:
        return access.not_permitted(self.bound.machine, self.event, self.actor, row.instance)

    def _is_permitted(self, row: LockedRow) -> bool:
        machine, instance = self.bound.machine, row.instance
        return (
            access.holds_permission(machine, self.event, self.actor, instance, self.external)
            and (self.allows is None or self.allows(instance))
            and is_assigned_under_lock(row, machine, self.event, self.actor)
        )

    def _replay_or_refuse(self, row: LockedRow) -> Entry:
        """An event often ends its sender's right to it, and their repeat must be harmless."""
        with suppress(EventRefused):
            stored = self.bound.machine.parse(self.event, self.payload)[1]
            cause = Cause(self.event, access.identify(self.actor), stored, self.reason)
            if earlier := self._replay(row, cause):
                return earlier
        raise self._not_permitted(row)

    def _replay(self, row: LockedRow, cause: Cause) -> Entry | None:
        if self.key is None or self.key == "":
            return None
        state = row.state(self.bound)
        cause.key_hash = digest(state.object_id, state.run, str(self.key))
        # A repeat matches as it was given or as it was parsed: parsing drops fields that the type
        # ignores, and adds defaults that can differ each time.
        given = encode(self.payload, "The payload", sys.maxsize, repr)
        as_given, as_parsed = (
            digest(self.event, json.dumps(payload, sort_keys=True), *cause.actor[:2])[:32]
            for payload in (given, cause.stored_payload)
        )
        cause.request_hash = as_given + as_parsed
        key_field: Any = Entry._meta.get_field("key_hash")
        with row.writes.own_queries():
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

    def _apply(
        self, row: LockedRow, payload: Any, cause: Cause, version_before_adoption: int | None
    ) -> Entry:
        row.reload_if_stale()
        state = row.state(self.bound)
        # Adoption raises the version, so also accept the one that the caller read before it.
        if self.version not in (None, state.version, version_before_adoption):
            raise EventRefused(
                f'{row} has changed: it is at version {state.version}, in "{state.value}", not '
                f"at version {self.version}. Reload it and decide again.",
                "version_conflict",
            )
        result = self.bound.machine.apply(
            state.snapshot,
            self.event,
            payload,
            cause.stored_payload,
            row.instance,
            self.actor,
            row.now,
        )
        if result.deferred and changed_fields(row.instance):
            row.reload()  # A guard that refuses leaves no edit behind.
        return write_step(row, self.bound, result, cause)


def send(instance: Model, request: SendRequest) -> Entry | None:
    if is_in_step():
        request.payload = deepcopy(request.payload)  # It may be queued, and the caller goes on.
    try:
        return run_or_queue(write_database(instance), request.bound, instance, request.deliver)
    except EventRefused as refusal:
        metrics.refusal(request.bound.machine.name, refusal.code)
        if refusal.code == "guard_failed" and (edits := changed_fields(instance)):
            names = ", ".join(field.name for field in edits)
            advice = f"Guards see the stored row, and this instance has unsaved edits: {names}."
            refusal.args = (f"{refusal} {advice} Save it first.",)
        raise


def fire_overdue_timers(bound: BoundMachine, instance: Model) -> bool:
    """Take the steps that `send` would take first, and say whether there were any."""
    work = partial(catch_up, bound=bound)
    with suppress(Stranded):
        return bool(run_or_queue(write_database(instance), bound, instance, work))
    return False
