import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from django.db import connections

_shared = {}


def _run(number):
    _shared["barrier"].wait(60)
    try:
        return _shared["work"](number)
    finally:
        connections.close_all()


def in_processes(count, work):
    """What `work(number)` returns in each of `count` processes, which all start it together."""
    connections.close_all()
    context = multiprocessing.get_context("fork")
    _shared.update(work=work, barrier=context.Barrier(count))
    with ProcessPoolExecutor(count, context) as pool:
        return list(pool.map(_run, range(count)))
