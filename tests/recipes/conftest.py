import pytest

from django_statekit import Executor, VirtualClock


class InMemory:
    def __init__(self, machine, clock):
        self.executor = Executor(machine, clock=clock)
        self.send = self.executor.send
        self.clock = clock

    @property
    def snapshot(self):
        return self.executor.snapshot


class OnRow:
    """Reads the row afresh each time, so that everything has been through the database."""

    def __init__(self, model, clock):
        self.row = model.objects.create()
        self.send = self.row.send
        self.clock = clock

    @property
    def snapshot(self):
        self.row.refresh_from_db()
        return self.row.state_machine.snapshot


class Run:
    def __init__(self, driver):
        self.driver = driver
        self.clock = driver.clock
        self.started = self.clock.now()

    def send(self, event, payload=None):
        self.driver.send(event, payload)
        return self.state

    def wait(self, seconds):
        self.clock.advance(seconds)
        return self.state

    @property
    def state(self):
        return self.driver.snapshot.value

    @property
    def context(self):
        return self.driver.snapshot.context

    @property
    def elapsed(self):
        return (self.clock.now() - self.started).total_seconds()


@pytest.fixture
def on_row(mount, clock):
    return lambda machine: Run(OnRow(mount(machine), clock))


@pytest.fixture(params=["memory", pytest.param("row", marks=pytest.mark.django_db)])
def run(request):
    """Starts a machine on each driver in turn, under virtual time."""
    if request.param == "row":
        return request.getfixturevalue("on_row")
    return lambda machine: Run(InMemory(machine, VirtualClock()))
