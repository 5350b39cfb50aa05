"""The cases on database rows, reloaded at every step, so that storage can lose nothing."""

import pytest

from tests.app.models import Thing

from .cases import load_cases, run_case

SAMPLE = 250
CASES = load_cases()


class OnRow:
    def __init__(self, mount, clock):
        self.mount = mount
        self.advance = clock.advance

    def start(self, machine):
        self.mount(machine).objects.create()

    def send(self, event):
        Thing.objects.get().send(event)

    def observe(self):
        handle = Thing.objects.get().state_machine
        assert not handle.jobs().exclude(last_error="").exists()
        return handle.snapshot


@pytest.mark.usefixtures("write_path")
@pytest.mark.parametrize("case", CASES[:: len(CASES) // SAMPLE or 3], ids=lambda case: case["name"])
def test_case(case, mount, clock):
    run_case(case, OnRow(mount, clock))
