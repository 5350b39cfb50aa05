"""Runs statekit and its peers side by side: `python -m benchmarks [name ...]`."""

import argparse
import os
import runpy
import subprocess
import sys

import django
from django.utils.module_loading import import_string

# Each runs in a process and a database of its own.
BENCHMARKS = {
    "send": ("sends.one_send", "postgresql"),
    "send-variants": ("sends.send_variants", "postgresql"),
    "send-harder": ("sends.harder_sends", "postgresql"),
    "send-mariadb": ("sends.one_send", "mariadb"),
    "send-sqlite": ("sends.one_send", "sqlite"),
    "processes": ("sends.many_processes", "postgresql"),
    "bulk": ("many_rows.bulk", "postgresql"),
    "bulk-mariadb": ("many_rows.bulk_elsewhere", "mariadb"),
    "bulk-sqlite": ("many_rows.bulk_elsewhere", "sqlite"),
    "bulk-create": ("many_rows.bulk_create", "postgresql"),
    "sentry": ("real_site.sentry", "postgresql"),
    "receiver": ("real_site.receiver", "postgresql"),
    "opentelemetry": ("real_site.opentelemetry", "postgresql"),
    "simple-history": ("real_site.simple_history", "postgresql"),
    "network": ("real_site.network", "postgresql"),
    "bulk-harder": ("many_rows.harder_bulk", "postgresql"),
    "timers": ("workers.timers", "postgresql"),
    "lateness": ("workers.lateness", "postgresql"),
    "invocations": ("workers.invocations", "postgresql"),
    "latency": ("workers.latency", "postgresql"),
    "calls-async": ("concurrency.async_calls", "postgresql"),
    "calls-many": ("concurrency.many_async_calls", "postgresql"),
    "calls-sync": ("concurrency.sync_calls", "postgresql"),
    "calls-no-op": ("concurrency.no_op_calls", "postgresql"),
    "calls-lateness": ("concurrency.lateness_when_full", "postgresql"),
    "calls-memory": ("concurrency.backlog_memory", "postgresql"),
    "loading": ("many_rows.loading", "postgresql"),
    "saving": ("many_rows.saving", "postgresql"),
    "saving-sqlite": ("many_rows.saving", "sqlite"),
    "join": ("waiting.join", "postgresql"),
    "join-growth": ("waiting.join_growth", "postgresql"),
    "wait-for": ("waiting.wait_for", "postgresql"),
    "state-at": ("waiting.state_at", "postgresql"),
    "state-at-mariadb": ("waiting.state_at", "mariadb"),
    "state-at-sqlite": ("waiting.state_at", "sqlite"),
    "scale": ("scale.growth", "postgresql"),
    "migrate": ("migrating.edits", "postgresql"),
    "migrate-million": ("migrating.edits_to_a_million", "postgresql"),
    "features": ("features.everything", "postgresql"),
    "memory": None,
}


def run(name):
    if BENCHMARKS[name] is None:
        runpy.run_module("benchmarks.in_memory", run_name="__main__")
        return
    function, os.environ["BENCH_DATABASE"] = BENCHMARKS[name]
    os.environ["BENCH_NAME"] = name
    os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.settings"
    from django.conf import settings
    from django.db import connection
    from redis import Redis

    import_string("benchmarks.app.fsm.app")
    django.setup()
    original = connection.settings_dict["NAME"]
    connection.creation.create_test_db(verbosity=0, autoclobber=True)
    try:
        import_string(f"benchmarks.{function}")()
    finally:
        if connection.vendor == "postgresql":
            with connection.cursor() as cursor:  # Threads that DBOS has left hold connections.
                cursor.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                    "WHERE datname = current_database() AND pid <> pg_backend_pid() "
                    "AND backend_type = 'client backend'"
                )
        connection.creation.destroy_test_db(original, verbosity=0)
        redis = Redis.from_url(settings.CELERY_BROKER_URL)
        for key in redis.scan_iter(f"{settings.RUN}:*"):
            redis.delete(key)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    if len(names) == 1:
        run(names[0])
    else:
        codes = [subprocess.call([sys.executable, "-m", "benchmarks", name]) for name in names]
        sys.exit(max(codes))
