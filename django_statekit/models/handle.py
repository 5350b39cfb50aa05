"""`order.state_machine`: one machine on one row."""

from collections.abc import Sequence
from datetime import date, timedelta
from functools import partial
from typing import Any, Generic, TypeAlias, TypedDict, Unpack

from asgiref.sync import sync_to_async
from django.db import connections
from django.db.models import Model, QuerySet
from typing_extensions import TypeVar

from django_statekit.charts.errors import EventRefused, Stranded
from django_statekit.charts.names import plain
from django_statekit.charts.snapshot import Snapshot, known_path
from django_statekit.db import clock
from django_statekit.db.querysets import write_database
from django_statekit.machine import Machine
from django_statekit.retry import as_timedelta
from django_statekit.rows import access, async_waiting, state_data, waiting
from django_statekit.rows.assignments import Answers
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.rows.deferred_events import WaitingEvent, waiting_events
from django_statekit.rows.force import force
from django_statekit.rows.locked_row import run_or_queue
from django_statekit.rows.send import SendRequest, send
from django_statekit.tables import Entry, Job

from .history import as_moment, state_at

T = TypeVar("T", Entry, Job)
EventT = TypeVar("EventT", bound=str, contravariant=True, default=str)
StateT = TypeVar("StateT", bound=str, contravariant=True, default=str)

# Only a send from inside the row's own step gives None, so other callers need not check for it.
EntryUnlessQueued: TypeAlias = Entry | Any


class AdviceOptions(TypedDict, total=False):
    actor: Any
    external: bool


class SendOptions(AdviceOptions, total=False):
    key: object
    reason: str
    version: int | None


class Handle(Generic[EventT, StateT]):
    """`external=True` applies the rules of admin and REST, for a view of your own: private events
    are unknown, and an event that declares no permission needs the model's change permission."""

    def __init__(self, bound: BoundMachine, instance: Model) -> None:
        self.bound = bound
        self.instance = instance

    @property
    def machine(self) -> Machine:
        return self.bound.machine

    def send(
        self,
        event: EventT,
        payload: Any = None,
        *,
        actor: Any = None,
        key: object = None,
        reason: str = "",
        version: int | None = None,
        external: bool = False,
    ) -> EntryUnlessQueued:
        """Apply an event under the row's lock, or raise `EventRefused`.

        Returns the history entry. Inside one of this row's own steps, the event is queued instead
        and None is returned.
        """
        send_request = SendRequest(
            self.bound, event, payload, actor, key, reason, version, external
        )
        return send(self.instance, send_request)

    async def asend(
        self, event: EventT, payload: Any = None, **options: Unpack[SendOptions]
    ) -> EntryUnlessQueued:
        return await sync_to_async(self.send)(event, payload, **options)

    def force(self, state: StateT, *, actor: Any, reason: str) -> EntryUnlessQueued:
        """Put the row in a state with no guard or action, and say so in its history."""
        if not reason:
            raise ValueError("force() needs a reason, which goes in the row's history.")
        bound, db = self.bound, write_database(self.instance)
        work = partial(force, bound=bound, state=state, actor=actor, reason=reason)
        return run_or_queue(db, bound, self.instance, work)

    send.alters_data = asend.alters_data = force.alters_data = True  # type: ignore[attr-defined]

    def wait_for(self, *paths: StateT, timeout: timedelta | float) -> str | None:
        """The first of these states that the row is in, or has been in since it was read.

        The instance is refreshed. None means that the timeout came first, which cancels nothing.
        """
        watch, timeout = self._watch("wait_for", paths), as_timedelta(timeout)
        waiting.wait_for(watch, timeout)
        return watch.finish(self.instance)

    async def await_for(self, *paths: StateT, timeout: timedelta | float) -> str | None:
        """Like `wait_for`, but it holds no thread or connection meanwhile."""
        timeout = as_timedelta(timeout)

        def let_go() -> waiting.Watch | None:
            watch = self._watch("await_for", paths)
            # In a test, only this connection can see the row.
            if clock.virtual or connections[watch.db].in_atomic_block:
                return None
            connections[watch.db].close()
            return watch

        if watch := await sync_to_async(let_go)():
            await async_waiting.await_for(watch, timeout)
            return watch.finish(self.instance)
        return await sync_to_async(self.wait_for)(*paths, timeout=timeout)

    def _watch(self, method: str, paths: Sequence[str]) -> waiting.Watch:
        if not paths:
            raise TypeError(f'{method}() needs a state, as in {method}("paid", timeout=5).')
        waiting.refuse_transaction(write_database(self.instance), method)
        return waiting.Watch(self.bound, self.instance, paths)

    def refusal(
        self, event: EventT, payload: Any = None, *, actor: Any = None, external: bool = False
    ) -> EventRefused | None:
        """Why `send` would refuse, going by this instance as it is. It takes no lock."""
        try:
            snapshot = self.snapshot
        except Stranded as stranded:
            return stranded
        return self._refusal(snapshot, event, payload, actor, external, {})

    def _refusal(
        self,
        snapshot: Snapshot,
        event: str,
        payload: Any,
        actor: Any,
        external: bool,
        answers: Answers,
    ) -> EventRefused | None:
        machine, instance = self.machine, self.instance
        try:
            event = access.known_event(machine, event, external)
        except EventRefused as refusal:
            return refusal
        if not access.may_send(machine, event, actor, instance, external, answers):
            return access.not_permitted(machine, event, actor, instance)
        now = clock.estimate(instance._state.db or "default")
        return machine.refusal(snapshot, event, payload, instance=instance, actor=actor, now=now)

    def can(
        self, event: EventT, payload: Any = None, *, actor: Any = None, external: bool = False
    ) -> bool:
        return self.refusal(event, payload, actor=actor, external=external) is None

    def offers(
        self, *, actor: Any = None, external: bool = False
    ) -> dict[str, EventRefused | None]:
        """Each event that the active states handle, with why it would be refused, if it would."""
        try:
            snapshot = self.snapshot
        except Stranded:
            return {}
        names = access.public_events(self.machine) if external else self.machine.events
        handled = filter(snapshot.configuration.choices_for, names)
        answers: Answers = {}
        return {
            name: self._refusal(snapshot, name, None, actor, external, answers) for name in handled
        }

    def available_events(self, *, actor: Any = None, external: bool = False) -> list[str]:
        offers = self.offers(actor=actor, external=external)
        return [event for event, refusal in offers.items() if refusal is None]

    async def arefusal(
        self, event: EventT, payload: Any = None, *, actor: Any = None, external: bool = False
    ) -> EventRefused | None:
        return await sync_to_async(self.refusal)(event, payload, actor=actor, external=external)

    async def acan(
        self, event: EventT, payload: Any = None, *, actor: Any = None, external: bool = False
    ) -> bool:
        return await sync_to_async(self.can)(event, payload, actor=actor, external=external)

    async def aoffers(
        self, *, actor: Any = None, external: bool = False
    ) -> dict[str, EventRefused | None]:
        return await sync_to_async(self.offers)(actor=actor, external=external)

    async def aavailable_events(self, *, actor: Any = None, external: bool = False) -> list[str]:
        return await sync_to_async(self.available_events)(actor=actor, external=external)

    @property
    def value(self) -> str:
        return str(plain(getattr(self.instance, self.bound.field.attname)) or "")

    def matches(self, path: StateT) -> bool:
        configuration = self.machine.configurations.parse(self.value)
        known = known_path(self.machine.chart, path)
        return configuration is not None and known in configuration.paths

    @property
    def snapshot(self) -> Snapshot:
        """Raises `Stranded` if the row's state has left the chart."""
        return state_data.read(self.bound, self.instance).snapshot

    @property
    def version(self) -> int:
        """0 for a row that has not started."""
        return int(state_data.own_data(self.bound, self.instance).get("version", 0))

    def history(self) -> QuerySet[Entry]:
        """Oldest first."""
        return self._own(Entry).order_by("version")

    def state_at(self, moment: date) -> str | None:
        """The value at a moment, under today's names. None before the row's history begins."""
        return next(iter(state_at(self._own(Entry), as_moment(moment))), None)

    def deferred(self) -> list[WaitingEvent]:
        """The events that wait for a state that can take them, oldest first."""
        return waiting_events(self.snapshot)

    def jobs(self) -> QuerySet[Job]:
        """Work that has not finished, failed work included."""
        return self._own(Job).exclude(status__in=Job.FINISHED).order_by("due_at", "id")

    def _own(self, table: type[T]) -> QuerySet[T]:
        rows = table.objects.using(write_database(self.instance))
        if self.bound.key_of(self.instance) is None:
            return rows.none()
        run = state_data.own_data(self.bound, self.instance).get("run", "")
        return rows.filter(object_id=self.bound.object_id(self.instance), run=run)
