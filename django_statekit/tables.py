"""The library's tables. They live on the database of the rows that they describe."""

from collections.abc import Iterable
from datetime import datetime
from operator import attrgetter
from typing import Any, ClassVar, Self, TypeVar

from django.db import models
from django.db.models.base import ModelState
from django.utils.translation import gettext_lazy as _

from .charts.actors import Actor as Actor
from .columns import LiveIndex, UTCField, ValueField, new_id
from .lifecycle.phases import JobState
from .lifecycle.rules import STEP_STRIKES
from .query_caches import uncached

M = TypeVar("M", bound=models.Model)

_state_columns = attrgetter(*JobState._fields)


class _UncachedManager(models.Manager[M]):
    def get_queryset(self) -> models.QuerySet[M]:
        return uncached(super().get_queryset())


class Table(models.Model):
    """Never read from a query cache: workers act on what they read, and write by compiled SQL."""

    objects: ClassVar[models.Manager[Self]] = _UncachedManager()

    class Meta:
        abstract = True

    def refresh_from_db(
        self,
        using: str | None = None,
        fields: Iterable[str] | None = None,
        from_queryset: models.QuerySet[Any] | None = None,
    ) -> None:
        if from_queryset is None:
            from_queryset = type(self).objects.db_manager(using, hints={"instance": self}).all()
        super().refresh_from_db(using, fields, from_queryset)


class OfRow(Table):
    """Belongs to one machine on one row. A key that is used again starts a new run."""

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    machine = models.CharField(_("machine"), max_length=255)  # "shop.order.state"
    object_id = models.CharField(_("row"), max_length=255)
    run = models.CharField(max_length=16)

    class Meta:
        abstract = True

    @classmethod
    def build(cls, db: str, values: dict[str, Any]) -> Self:
        """An instance that is about to be inserted. The constructor takes ten times as long.

        `values` has every field, and becomes the instance's own.
        """
        instance = cls.__new__(cls)
        state = values["_state"] = ModelState()
        state.adding, state.db = False, db
        instance.__dict__ = values
        return instance


class Entry(OfRow):
    """One step in a row's history."""

    version = models.PositiveBigIntegerField(_("version"))
    event = models.TextField(_("event"))
    source = models.TextField(_("from"), blank=True)
    target = models.TextField(_("to"), blank=True)
    payload = ValueField(_("payload"), null=True, blank=True)
    outputs = ValueField(_("outputs"), null=True, blank=True)  # [name, payload] pairs
    actor_kind = models.CharField(max_length=255, blank=True)
    actor_key = models.CharField(max_length=255, blank=True)
    actor_label = models.CharField(max_length=255, blank=True)
    reason = models.TextField(_("reason"), blank=True)
    key_hash = models.CharField(max_length=64, null=True, blank=True)
    request_hash = models.CharField(max_length=64, blank=True)
    stayed = models.FloatField(null=True, blank=True)  # seconds in `source`, if this step left it
    # For a call's result, error or compensation. A positive type would add a table-scanning CHECK.
    attempts = models.IntegerField(_("attempts"), null=True, blank=True)
    # The event was stored for later. With NULL and a Value, SQLite adds it without a table copy.
    deferred = models.BooleanField(
        _("deferred"), null=True, default=False, db_default=models.Value(False)
    )
    created_at = models.DateTimeField(_("time"))

    replayed = False

    class Meta:
        verbose_name = _("history entry")
        verbose_name_plural = _("history entries")
        default_permissions = ("view",)
        constraints = (
            models.UniqueConstraint(
                fields=["object_id", "run", "version"], name="statekit_entry_version"
            ),
            # Not `unique=True`, for which PostgreSQL gets a second index to keep up.
            models.UniqueConstraint(fields=["key_hash"], name="statekit_entry_key"),
        )
        indexes = (models.Index(fields=["machine", "created_at"], name="statekit_entry_period"),)

    def __str__(self) -> str:
        return f"{self.machine} {self.object_id} v{self.version}: {self.event}"

    @property
    def actor(self) -> Actor | None:
        return Actor(self.actor_kind, self.actor_key, self.actor_label) if self.actor_kind else None

    @property
    def outcome(self) -> str | None:
        """How a compensation or an abandoned call ended: "succeeded", "failed" or "unknown"."""
        has_outcome = self.event.startswith(("statekit.compensate.", "statekit.abandon."))
        return self.payload["outcome"] if has_outcome and self.payload else None


class RenamedState(Table):
    """What a value in history, up to a time, is called today. `RenameState` adds these."""

    id = models.AutoField(primary_key=True)
    machine = models.CharField(max_length=255)
    stored = models.TextField()
    until = models.DateTimeField()
    today = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.machine}: {self.stored} is now {self.today}"


class Job(OfRow):
    """Something that a step left to do. It can run from `due_at`, and never while that is NULL.

    `lifecycle.phases` says what the statuses, lanes and effects mean, and how they change.
    """

    class Kind(models.TextChoices):
        TIMER = "timer", _("timer")
        INVOCATION = "invocation", _("invocation")
        COMPENSATION = "compensation", _("compensation")
        OUTPUT = "output", _("output")
        MESSAGE = "message", _("message")
        JOIN = "join", _("join")
        NOTICE = "notice", _("notice")
        EVENT = "event", _("deferred event")

    class Status(models.TextChoices):
        PENDING = "pending", _("pending")
        RUNNING = "running", _("running")
        WAITING = "waiting", _("waiting its turn")
        LIMITED = "limited", _("waiting on a limit")
        PARKED = "parked", _("parked")
        FAILED = "failed", _("failed")
        APPLIED = "applied", _("applied")
        ABANDONED = "abandoned", _("abandoned")

    class Lane(models.TextChoices):
        STEPS = "steps"
        CALLS = "calls"

    class Effect(models.TextChoices):
        NONE = ""
        UNKNOWN = "unknown"
        LATE = "late"
        DONE = "done"
        REFUSED = "refused"

    FINISHED = (Status.APPLIED, Status.ABANDONED)

    model = models.CharField(max_length=255, blank=True)  # the row's class, if a subclass
    kind = models.CharField(_("kind"), max_length=16, choices=Kind)
    name = models.TextField(_("name"))
    position = models.PositiveBigIntegerField(default=0)  # orders outputs and messages
    status = models.CharField(_("status"), max_length=16, choices=Status, default="pending")
    lane = models.CharField(max_length=8, choices=Lane, blank=True)  # none once it has finished
    queue = models.CharField(_("queue"), max_length=255, blank=True)
    due_at = UTCField(_("due"), null=True, blank=True)
    attempts = models.PositiveIntegerField(_("attempts"), default=0)
    step_failures = models.PositiveIntegerField(default=0)
    token = models.CharField(max_length=16, blank=True)  # names the attempt that holds the lease
    effect = models.CharField(max_length=8, choices=Effect, blank=True)
    abandoned = models.BooleanField(default=False)
    unique_key = models.CharField(max_length=64, null=True, blank=True)
    data = models.JSONField(default=dict, blank=True)
    result = models.JSONField(default=dict, blank=True)
    last_error = models.TextField(_("last error"), blank=True)
    created_at = UTCField(_("created"))
    started_at = UTCField(null=True, blank=True)
    ready_at = UTCField(null=True, blank=True)
    strikes = models.IntegerField(null=True, blank=True)
    limit_key = models.CharField(max_length=64, null=True, blank=True)

    class Meta:
        verbose_name = _("job")
        verbose_name_plural = _("jobs")
        default_permissions = ("view", "change")
        permissions = (("force_state", _("Can force a row into a state")),)
        constraints = (models.UniqueConstraint(fields=["unique_key"], name="statekit_job_unique"),)
        indexes = (
            models.Index(fields=["lane", "due_at", "id"], name="statekit_job_due"),
            models.Index(fields=["object_id", "run", "position"], name="statekit_job_row"),
            LiveIndex(
                fields=["lane", "queue", "machine", "due_at", "created_at", "id"],
                name="statekit_job_share",
                # Every job has a machine. A query that names none must not be able to use this,
                # since stale statistics would have it read a whole lane here and sort it.
                where=models.Q(due_at__isnull=False, machine__gt=""),
            ),
            LiveIndex(
                fields=["limit_key", "id"],
                name="statekit_job_limit",
                where=models.Q(limit_key__isnull=False),
            ),
        )

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}" of {self.machine} {self.object_id}'

    @property
    def state(self) -> JobState:
        return JobState(*_state_columns(self))

    @property
    def limits(self) -> list[str]:
        """The names of the limits that the job's calls come under."""
        return list(self.data.get("limits", ()))

    @property
    def due_since(self) -> datetime | None:
        """A step stays due while a worker has it under a lease."""
        is_taken = self.ready_at and self.due_at and self.lane == Job.Lane.STEPS
        since: datetime | None = self.ready_at if is_taken else self.due_at
        return since

    def is_due(self, lane: str, now: datetime) -> bool:
        return self.lane == lane and (since := self.due_since) is not None and since <= now

    @property
    def is_dangerous(self) -> bool:
        """Whether a worker has died running this step alone, so that a sender must not run it."""
        return (self.strikes or 0) >= STEP_STRIKES

    def is_set_aside(self, now: datetime) -> bool:
        is_backing_off = self.step_failures and not self.is_due(Job.Lane.STEPS, now)
        return bool(is_backing_off) or self.is_dangerous


class LimitBucket(Table):
    """What one key of a `Limit` has in use. `jobs.limits` says how it works."""

    key_hash = models.CharField(max_length=64, primary_key=True)
    name = models.CharField(max_length=100)
    concurrency = models.IntegerField(null=True, blank=True)
    rate = models.JSONField(null=True, blank=True)
    holders = models.JSONField(default=dict, blank=True)  # the token of each running job
    starts = models.JSONField(default=list, blank=True)
    release_at = UTCField(null=True, blank=True, db_index=True)
    checked_at = UTCField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class PausedLimit(Table):
    name_hash = models.CharField(max_length=64, primary_key=True)
    name = models.CharField(max_length=100)
    since = UTCField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class Circuit(Table):
    """The failure count that `ThrottleErrors` shares between workers."""

    key_hash = models.CharField(max_length=64, primary_key=True)
    failures = models.PositiveIntegerField(default=0)
    open_until = UTCField(null=True, blank=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.key_hash


class FittedChart(Table):
    """The chart that `migrate` last fitted one machine's rows to."""

    machine = models.CharField(max_length=255, primary_key=True)
    details = models.JSONField(default=dict)  # its states and timers, with their durations
    listeners = models.JSONField(default=list)
    retired = models.JSONField(default=list)  # the names of the timers that it has lost
    # For a while, the sweep looks for rows that old code has moved into these states.
    watched = models.JSONField(default=list)
    watch_from = UTCField(null=True, blank=True)
    watch_until = UTCField(null=True, blank=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.machine


class SelectionChunk(Table):
    """Some of the rows that were selected for an action in the admin, with what became of them."""

    id = models.UUIDField(primary_key=True, default=new_id)
    selection = models.CharField(max_length=64)
    number = models.PositiveIntegerField()
    action = models.TextField()
    click = models.CharField(max_length=64, blank=True)  # on the first: the request that confirmed
    outcomes = models.JSONField()  # lists of a kind, a cause and keys
    created_at = UTCField(db_index=True)
    updated_at = UTCField()

    class Meta:
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(fields=["selection", "number"], name="statekit_selection"),
        )

    def __str__(self) -> str:
        return f"{self.action}, part {self.number + 1}"


class Heartbeat(Table):
    """One row: when this database's jobs were last looked through."""

    id = models.PositiveSmallIntegerField(primary_key=True)
    at = UTCField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.at)
