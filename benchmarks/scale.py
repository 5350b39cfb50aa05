"""How each way in slows down as the tables grow. The two sizes run in turn, in one database."""

import random
from datetime import timedelta
from functools import partial
from io import StringIO
from statistics import median

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.db.models import QuerySet
from django.test import Client
from django.utils import timezone

from django_statekit import tasks
from django_statekit.models import Entry, Job

from .app.models import Order
from .harness import analyze, empty_tables, require, scaled, timed


def clone(model, template, count, **expressions):
    """Copy a row in SQL, which takes seconds where the ORM would take minutes."""
    columns = [field.column for field in model._meta.concrete_fields]
    values = ", ".join(expressions.get(column, f'"{column}"') for column in columns)
    table = model._meta.db_table
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} ({', '.join(columns)}) SELECT {values} "
            f"FROM {table}, generate_series(2, %s) AS n WHERE id = %s",
            [count, template.pk],
        )


def fill(rows):
    """Each row waits on a timer, and has a job and an entry. The first has a long history."""
    empty_tables()
    first = Order.objects.create(pk=1, state="waiting", due_at=timezone.now() + timedelta(days=30))
    job_id = "lpad(to_hex(n), 32, '0')"
    [timer] = first.state_data["jobs"]
    data = f"jsonb_build_object('row', n::text, 'jobs', jsonb_build_object('{timer}', {job_id}))"
    clone(Order, first, rows, id="n", state_data=f"state_data || {data}")
    of_row = {"id": f"{job_id}::uuid", "object_id": "n::text"}
    clone(Job, Job.objects.get(), rows, **of_row, due_at="due_at + n * interval '1 second'")
    entry = Entry.objects.get()
    clone(Entry, entry, rows, **of_row)
    clone(Entry, entry, rows // 10, id="gen_random_uuid()", version="n")
    QuerySet(Order).filter(pk=1).update(state_data=first.state_data | {"version": rows // 10})
    analyze()


def measure(rows, client):
    fill(rows)
    seeded = random.Random(1)

    def some_key():
        return seeded.randint(2, rows)

    def sweep(key):
        near = Job.objects.filter(object_id__in=map(str, range(2, 102)))
        near.update(due_at=timezone.now() + timedelta(seconds=5))
        return timed(tasks.sweep)

    def press(key):
        version = Order.objects.get(pk=key).state_machine.version
        form = {"customer": "Ada", "total": 1, "due_at_0": "2099-01-01", "due_at_1": "00:00"}
        form |= {"_statekit": "state:poke:", "state:version": version}
        seconds = timed(client.post, f"/admin/app/order/{key}/change/", form)
        require(Order.objects.get(pk=key).state_machine.version > version, "Nothing was sent.")
        return seconds

    def send_to_100(key):
        body = {"ids": [some_key() for _ in range(100)]}
        return fetch(
            partial(client.post, data=body, content_type="application/json"), "/orders/events/poke/"
        )(key)

    def fetch(method, path):
        def request(key):
            response = method(path.format(key))
            require(response.status_code == 200, f"{path} gave {response.status_code}.")

        return partial(timed, request)

    def command(*arguments):
        run = partial(call_command, "statekit", stdout=StringIO())
        return lambda key: timed(run, *(argument.format(key) for argument in arguments))

    history = f"/orders/1/history/?after={rows // 20}"
    require(len(client.get(history).json()["results"]) == 100, "The history page is not full.")
    ways = {
        "send": (300, partial(timed, lambda key: Order.objects.get(pk=key).send("poke"))),
        "REST history page": (100, fetch(client.get, history)),
        "admin list": (15, fetch(client.get, "/admin/app/order/")),
        "admin list, by state": (15, fetch(client.get, "/admin/app/order/?state__matches=waiting")),
        "REST list, by state": (30, fetch(client.get, "/orders/?state=waiting")),
        "REST state": (100, fetch(client.get, "/orders/{}/state/")),
        "REST event": (100, fetch(client.post, "/orders/{}/events/poke/")),
        "REST event to 100 rows": (15, send_to_100),
        "admin button": (30, press),
        "admin row page": (30, fetch(client.get, "/admin/app/order/{}/change/")),
        "admin jobs": (15, fetch(client.get, "/admin/django_statekit/job/")),
        "statekit run": (30, command("run")),
        "statekit doctor --jobs-only": (15, command("doctor", "--jobs-only")),
        "statekit send": (30, command("send", "app.Order", "{}", "poke")),
        "statekit diagram --row": (30, command("diagram", "app.Order", "--row", "{}")),
        "sweep, with 100 timers near": (30, sweep),
    }
    return {
        name: median(work(some_key()) for _ in range(times)) * 1000
        for name, (times, work) in ways.items()
    }


def growth():
    client = Client()
    client.force_login(User.objects.create_superuser("ada"))
    small, large = 10_000, scaled(1_000_000)
    before, after = measure(small, client), measure(large, client)
    for name in before:
        ratio = after[name] / before[name]
        print(
            f"{name:30} {before[name]:8.2f} ms at {small:,} rows {after[name]:8.2f} ms "
            f"at {large:,} {ratio:6.2f}x",
            flush=True,
        )
