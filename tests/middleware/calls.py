from datetime import UTC, datetime, timedelta

from django_statekit.middleware import Call, MemoryCircuitStore
from django_statekit.retry import Retry

START = datetime(2030, 1, 1, tzinfo=UTC)


class Clock:
    now = START

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += timedelta(seconds=seconds)


def make_call(**changes):
    defaults = {
        "machine": "order",
        "name": "charge",
        "instance": "secret",
        "context": "secret",
        "payload": "secret",
        "input": "secret",
        "result": "secret",
        "attempt": 1,
        "key": "k1",
        "deadline": START + timedelta(seconds=300),
        "retry": Retry(),
        "started_at": START,
        "clock": Clock(),
        "is_cancelled": lambda: False,
        "circuits": MemoryCircuitStore(),
    }
    return Call(**defaults | changes)


def raises(error):
    def fn(call):
        raise error

    return fn


def succeeds(call):
    return "ok"
