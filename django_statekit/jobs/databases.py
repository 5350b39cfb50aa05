"""Which databases workers serve."""

from collections.abc import Callable

from django.db import Error, connections, router

from django_statekit.conf import options
from django_statekit.db.transaction import reset_if_broken
from django_statekit.logs import log_error
from django_statekit.rows.bound_machine import all_machines
from django_statekit.tables import Job

_READ_ONLY_SQL = {
    "postgresql": "SELECT current_setting('transaction_read_only') = 'on'",
    "mysql": "SELECT @@read_only",
}


def own_databases() -> list[str]:
    """Every database that is set up and mirrors no other."""
    return [
        db
        for db in connections
        if connections[db].vendor != "unknown"
        and not connections[db].settings_dict["TEST"].get("MIRROR")
    ]


def candidate_databases() -> list[str]:
    """Every database that may hold rows with a machine, found without a query."""
    if (listed := options().DATABASES) is not None:
        return list(listed)
    models = [bound.model for bound in all_machines()]
    return [
        db
        for db in own_databases()
        if any(router.allow_migrate_model(db, model) for model in models)
    ]


def is_served(db: str) -> bool:
    """False for a replica, or a database that the project does not migrate."""
    if any(router.db_for_write(bound.model) == db for bound in all_machines()):
        return True
    connection = connections[db]
    if Job._meta.db_table not in connection.introspection.table_names():
        return False
    with connection.cursor() as cursor:
        cursor.execute(_READ_ONLY_SQL.get(connection.vendor, "SELECT 0"))
        return not cursor.fetchone()[0]


def on_every_database(function: Callable[[str], object]) -> bool:
    """One database that is down does not stop work on the others. Says whether all went well."""
    all_well = True
    for db in candidate_databases():
        reset_if_broken(db)
        try:
            if is_served(db):
                function(db)
        except Error as error:
            all_well = False
            log_error(f'Could not work on the database "{db}"', error)
    return all_well
