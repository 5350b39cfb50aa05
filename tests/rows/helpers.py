from django_statekit.db import clock
from django_statekit.jobs.run_calls import Calls


def call_without_applying(job):
    calls = Calls("default", clock.read("default"))
    _, claim = calls.claim_first([job.id])
    calls.call(claim)
    calls.store()
