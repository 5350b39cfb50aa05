"""Claiming, running and ending jobs, and waking workers.

What is done to the job table, by any driver:

    due             finds the queues and machines that have due jobs
    claims          starts attempts at calls, within `ordering` and `limits`
    outcomes        renews their leases, and stores how they ended
    run_steps       takes timers and results, and applies them to their rows
    sweeps          makes up for lost wake-ups

The two drivers:

    inline_worker   runs jobs one by one on the caller's thread, for tests and eager Celery
    worker_process  runs them on threads, for `command_worker` and `celery_worker`
"""
