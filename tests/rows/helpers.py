from django_statekit.jobs.claims import claim_job
from django_statekit.jobs.run_calls import store_outcome


def call_without_applying(job):
    claim = claim_job("default", job.id)
    store_outcome("default", claim, claim.function.run(claim.call))
