"""Finding machines whose jobs no worker would ever run."""

from collections.abc import Iterator

from django.conf import settings
from django.db import connections, router
from django.db.models import Model

from django_statekit.conf import options
from django_statekit.jobs.databases import candidate_databases
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.tables import Heartbeat, Job

from .stranded import Diagnosis

_ONE_SCHEMA = (
    "Workers read only the connection's default schema. Keep the model and django_statekit there "
    "alone (with django-tenants, in SHARED_APPS only), or give each tenant a database."
)
_OTHER_SCHEMAS_SQL = """
    SELECT relnamespace::regnamespace::text FROM pg_class
    WHERE relname IN (%s, %s) AND relkind IN ('r', 'p') AND NOT pg_table_is_visible(oid)
    AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT')
    GROUP BY 1 HAVING count(*) = 2 ORDER BY 1
"""


def unserved_machine(bound: BoundMachine) -> Iterator[Diagnosis]:
    """Going by settings and routers alone, with no query."""
    model, start = bound.model, f"No worker would run the jobs of {bound.label}"
    if in_tenants := [each._meta.app_label for each in (model, Job) if _is_per_tenant(each)]:
        yield Diagnosis(f'{start}: "{in_tenants[0]}" has tables in tenants\' schemas.', _ONE_SCHEMA)
        return
    configured = [db for db in connections if connections[db].vendor != "unknown"]
    allowed = [db for db in configured if router.allow_migrate_model(db, model)]
    if configured and not allowed:
        yield Diagnosis(
            f"{start}: the routers allow {model.__name__} on no database.",
            "Make allow_migrate() true for the database that holds its table. If Django must not "
            "migrate that table, set Meta.managed = False.",
        )
        return
    # A router that shards by row may name a database that holds none when it is given no row.
    written_to = router.db_for_write(model)
    homes = [written_to] if written_to in allowed else allowed
    if homes and set(homes).isdisjoint(candidate_databases()):
        is_listed = options().DATABASES is not None
        cause = 'is not in STATEKIT["DATABASES"]' if is_listed else "is a test mirror of another"
        yield Diagnosis(
            f'{start}: its database "{homes[0]}" {cause}.',
            'List every database that holds rows with a machine in STATEKIT["DATABASES"].',
        )


def _is_per_tenant(model: type[Model]) -> bool:
    """django-tenants' router does not show this for an app that is in the public schema too."""
    names = list(getattr(settings, "TENANT_APPS", ()))
    for schema, tenant_type in getattr(settings, "TENANT_TYPES", {}).items():
        if schema != getattr(settings, "PUBLIC_SCHEMA_NAME", "public"):
            names += tenant_type["APPS"]
    config = model._meta.app_config
    return config.name in names or f"{config.__module__}.{type(config).__name__}" in names


def unserved_schemas(db: str) -> Iterator[Diagnosis]:
    """The first other PostgreSQL schema that holds jobs and has never had a worker of its own."""
    connection, jobs, beats = connections[db], Job._meta.db_table, Heartbeat._meta.db_table
    if connection.vendor != "postgresql":
        return
    with connection.cursor() as cursor:
        cursor.execute(_OTHER_SCHEMAS_SQL, [jobs, beats])
        for (schema,) in cursor.fetchall():  # The server has quoted each name.
            cursor.execute(
                f"SELECT NOT EXISTS (SELECT FROM {schema}.{beats}) "
                f"AND EXISTS (SELECT FROM {schema}.{jobs} WHERE due_at IS NOT NULL)"
            )
            if cursor.fetchone()[0]:
                message = f"The schema {schema} has jobs, and no worker has ever looked there."
                yield Diagnosis(message, _ONE_SCHEMA)
                return
