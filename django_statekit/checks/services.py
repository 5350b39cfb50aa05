"""How Celery and the databases are configured."""

from collections.abc import Iterator, Sequence
from typing import Any

from celery import current_app
from django.core.checks import CheckMessage
from django.db import connections, router

from django_statekit.conf import options
from django_statekit.db.select_sql import begins_immediately
from django_statekit.jobs.databases import candidate_databases
from django_statekit.jobs.wakeups import has_broker
from django_statekit.maintenance.unserved import unserved_machine
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.tables import Entry, Job

from .messages import Apps, machines_in, message

_AMQP = ("amqp", "amqps", "pyamqp")
_VISIBILITY_TIMEOUTS = {"redis": 3600, "rediss": 3600, "sentinel": 3600, "sqs": 1800}
_CONSUMER_TIMEOUT = 1800
_READ_COMMITTED = 2  # psycopg's IsolationLevel; PostgreSQL treats the one below it alike


def check_celery(app_configs: Apps = None, **kwargs: Any) -> list[CheckMessage]:
    conf, machines = current_app.conf, machines_in(app_configs)
    if conf.task_always_eager or not machines:
        return []
    if not has_broker():
        return list(_no_broker(machines))
    url = conf.broker_write_url
    scheme = conf.broker_transport or (url if isinstance(url, str) else url[0]).partition("://")[0]
    transport = scheme.partition("+")[0]
    return [*_horizon(transport), *(_quorum_queues(machines) if transport in _AMQP else ())]


def _no_broker(machines: list[BoundMachine]) -> Iterator[CheckMessage]:
    charts = (bound.machine for bound in machines)
    if any(m.chart.timers or m.chart.invocations or m.chart.joins or m.listeners for m in charts):
        yield message(
            "W003",
            "Celery has no broker, so no worker will run timers, invocations or outputs.",
            "Set CELERY_BROKER_URL and import your Celery app in the project's __init__.py. If "
            "`manage.py statekit run --watch` runs them, add this id to SILENCED_SYSTEM_CHECKS.",
        )


def _horizon(transport: str) -> Iterator[CheckMessage]:
    horizon, given = options().HORIZON, current_app.conf.broker_transport_options or {}
    if transport in _AMQP:
        name, limit = "default consumer_timeout", _CONSUMER_TIMEOUT
    else:
        name = "visibility_timeout"
        limit = given.get(name, _VISIBILITY_TIMEOUTS.get(transport, 0))
    if limit and horizon >= float(limit):
        yield message(
            "W004",
            f'STATEKIT["HORIZON"] is {horizon} seconds, which reaches the broker\'s {name} of '
            f"{limit}, so the broker would take back wake-ups that workers are holding.",
            "Lower the horizon. The sweep publishes later timers as they near.",
        )


def _quorum_queues(machines: list[BoundMachine]) -> Iterator[CheckMessage]:
    conf = current_app.conf
    # Made afresh: the app's own list is cached, and its configuration may not be complete yet.
    queues: Any = current_app.amqp.Queues(conf.task_queues)
    names = {options().QUEUE or conf.task_default_queue, *(queues if conf.task_routes else ())}
    for bound in machines:
        calls = bound.machine.chart.invocations.values()
        names.update(call.definition.queue for call in calls if call.definition.queue)
    for name in sorted(names) if options().HORIZON else ():
        if name not in queues:
            continue
        queue = queues[name]
        is_quorum = (queue.queue_arguments or {}).get("x-queue-type") == "quorum"
        if is_quorum and queue.exchange.type == "direct":
            yield message(
                "W005",
                f'The quorum queue "{name}" has a direct exchange, so a wake-up that is waiting '
                "for its time blocks the worker.",
                'Give it a topic exchange, or set STATEKIT["HORIZON"] to 0.',
            )


def check_databases(app_configs: Apps = None, **kwargs: Any) -> list[CheckMessage]:
    found: list[CheckMessage] = []
    used, candidates = set(), candidate_databases()
    for bound in machines_in(app_configs):
        found += (message("E010", *problem, bound.field) for problem in unserved_machine(bound))
        homes = [db for db in candidates if router.allow_migrate_model(db, bound.model)]
        used.update(homes)
        found += (
            message(
                "E008",
                f'A router allows {bound.model.__name__} on the database "{db}", but not the '
                "tables of django_statekit, which are written in the same transaction.",
                f'Make allow_migrate("{db}", "django_statekit") true, and migrate that database.',
                bound.field,
            )
            for db in homes
            if not all(router.allow_migrate_model(db, table) for table in (Entry, Job))
        )
    return found + [warning for db in sorted(used) for warning in _transactions(db)]


def _transactions(db: str) -> Iterator[CheckMessage]:
    connection = connections[db]
    given = connection.settings_dict["OPTIONS"]
    if connection.vendor == "sqlite" and not begins_immediately(connection):
        yield message(
            "W006",
            f'On the SQLite database "{db}", a send inside a transaction that has already read '
            'can fail at once with "database is locked".',
            f'Add "transaction_mode": "IMMEDIATE" to DATABASES["{db}"]["OPTIONS"].',
        )
    if connection.vendor == "mysql":
        # None leaves it to the server, whose default is REPEATABLE READ.
        level = given.get("isolation_level", "read committed")
        differs = str(level).lower() != "read committed"
    else:
        level = given.get("isolation_level") or 0
        differs = connection.vendor == "postgresql" and level > _READ_COMMITTED
    if differs:
        yield _wrong_isolation(db, f'Remove "isolation_level" from DATABASES["{db}"]["OPTIONS"].')


def check_server_isolation(
    databases: Sequence[str] | None = None, **kwargs: Any
) -> list[CheckMessage]:
    """Unless OPTIONS name a level, Django leaves it to the PostgreSQL server."""
    found = []
    for db in set(databases or ()).intersection(candidate_databases()):
        connection = connections[db]
        given = connection.settings_dict["OPTIONS"]
        if connection.vendor != "postgresql" or given.get("isolation_level"):
            continue
        with connection.cursor() as cursor:
            cursor.execute("SHOW default_transaction_isolation")
            [level] = cursor.fetchone()
        if level in ("repeatable read", "serializable"):
            hint = 'Set default_transaction_isolation to "read committed" for its role or server.'
            found.append(_wrong_isolation(db, hint))
    return found


def _wrong_isolation(db: str, hint: str) -> CheckMessage:
    return message(
        "W007",
        f'The database "{db}" is not set to READ COMMITTED, so sends that race can fail with '
        "deadlocks or serialization errors instead of taking turns.",
        hint,
    )
