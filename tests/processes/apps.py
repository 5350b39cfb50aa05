import os
from datetime import timedelta

from django.apps import AppConfig


class ProcessesConfig(AppConfig):
    name = "tests.processes"

    def ready(self):
        if lease := os.environ.get("STATEKIT_TEST_LEASE"):
            from django_statekit.jobs import claims
            from django_statekit.lifecycle import rules

            claims.LEASE = timedelta(seconds=float(lease))
            rules.STEP_LEASE = claims.LEASE / 2
