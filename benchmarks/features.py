"""The features that have no peer, each at two sizes."""

import json
from functools import partial
from io import StringIO
from statistics import median

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db.models import QuerySet
from django.test import Client

from django_statekit import Machine
from django_statekit.changes.states import MoveState
from django_statekit.maintenance.rewriting import StoredMachine

from .app.models import Order
from .harness import analyze, empty_tables, require, scaled, timed


def show(work, unit, sizes, measure):
    figures = (f"{measure(size):8.3f} s for {size:,} {unit}" for size in sizes)
    print(f"{work:24}", *figures, sep="   ", flush=True)


def config(states):
    """Groups of ten states in a ring, each with a timer and a way out."""

    def group(n):
        inner = {f"s{i}": {"on": {"next": f"s{(i + 1) % 9}"}} for i in range(9)}
        onward = f"g{(n + 1) % (states // 10)}"
        return {"initial": "s0", "states": inner, "on": {"skip": onward}, "after": {"500": onward}}

    return json.dumps(
        {"id": "m", "initial": "g0", "states": {f"g{n}": group(n) for n in range(states // 10)}}
    )


def repeated(work):
    return median(timed(work) for _ in range(7))


def charts():
    sizes = (1000, 10_000)
    show(
        "from_xstate", "states", sizes, lambda n: repeated(partial(Machine.from_xstate, config(n)))
    )
    for method in ("lint", "to_xstate", "to_mermaid"):
        show(
            method,
            "states",
            sizes,
            lambda n, method=method: repeated(getattr(Machine.from_xstate(config(n)), method)),
        )
    # Once, since drawings are cached.
    show("to_svg", "states", (20, 200), lambda n: timed(Machine.from_xstate(config(n)).to_svg))


def tables():
    client = Client()
    client.force_login(User.objects.create_superuser("ada"))

    def command(*arguments):
        call_command("statekit", *arguments, stdout=StringIO(), stderr=StringIO())

    def overview():
        response = client.get("/admin/app/order/overview/state/")
        require(response.status_code == 200, "The overview did not load.")

    def forget():
        QuerySet(Order).update(state_data=None)
        return timed(command, "doctor", "--fix")

    rename = StoredMachine("default", Order._meta.get_field("state")).apply
    ways = {
        "bulk_create": lambda n: timed(Order.objects.bulk_create, [Order() for _ in range(n)]),
        "admin overview": lambda n: timed(overview),
        "statekit doctor": lambda n: timed(command, "doctor"),
        "statekit doctor --fix": lambda n: forget(),
        "RenameState": lambda n: timed(rename, MoveState("a", "b")),
        "statekit prune": lambda n: timed(command, "prune", "--older-than", "0"),
    }
    sizes, found = (scaled(10_000), scaled(100_000)), {}
    for size in sizes:
        empty_tables()
        for name, measure in ways.items():
            found[name, size] = measure(size)
            analyze()
    for name in ways:
        show(name, "rows", sizes, lambda size, name=name: found[name, size])


def everything():
    charts()
    tables()
