from django_statekit.jobs.claims import Claimer
from django_statekit.jobs.outcomes import Ended, store_outcomes
from django_statekit.lifecycle.phases import move
from django_statekit.rows import job_changes


def call_without_applying(job):
    claim = Claimer("default").claim_one(job.id)
    store_outcomes("default", [Ended(claim, claim.function.run(claim.call))], "wait")
    with job_changes.locked_jobs("default", [job.id], "wait") as (writes, (job,), now):
        if job.ready_at:
            job_changes.store(writes, job, move(job.state, "put off", due_at=now))
