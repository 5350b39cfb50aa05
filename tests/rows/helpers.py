from django_statekit.jobs.claims import Claimed, Claimer
from django_statekit.jobs.outcomes import Ended, store_outcomes
from django_statekit.lifecycle.phases import move
from django_statekit.rows import job_changes


def call_without_applying(job):
    Claimer("default")._claim_alone(job.id, 1, claimed := Claimed())
    (claim,) = claimed.calls
    store_outcomes("default", [Ended(claim, claim.function.run(claim.call))], "wait")
    with job_changes.locked_jobs("default", [job.id], "wait") as (writes, (job,), now):
        if job.ready_at:
            job_changes.store(writes, job, move(job.state, "put off", due_at=now))
