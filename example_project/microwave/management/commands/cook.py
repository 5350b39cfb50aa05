from typing import Any

from django.core.management.base import BaseCommand

from django_statekit import Executor, Snapshot, VirtualClock
from microwave.chart import microwave_machine


class Command(BaseCommand):
    help = "Runs the microwave's chart in memory, on a virtual clock."

    def handle(self, **options: Any) -> None:
        clock = VirtualClock()
        began = clock.now()

        def show(event: str, old: Snapshot, new: Snapshot) -> None:
            if new.value != old.value:
                self.stdout.write(f"{(clock.now() - began).seconds:>3} s  {new.value}")

        with Executor(microwave_machine, clock=clock, on_update=show) as microwave:
            microwave.send("start", {"seconds": 30})
            clock.advance(12)
            microwave.send("open_door")
            clock.advance(60)
            microwave.send("close_door")
            microwave.send("resume")
            clock.advance(18)
