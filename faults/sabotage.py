"""Ways to take one safeguard out of the library, to show that the checker notices."""


def remove_lock():
    from django_statekit.rows import batches, locked_row

    lock_rows = locked_row.lock_rows

    def read_rows(db, bound, model, keys, lock):
        return lock_rows(db, bound, model, keys, "none")

    locked_row.lock_rows = batches.lock_rows = read_rows


def remove_sweep():
    from django_statekit.jobs import worker

    worker.sweep = lambda db: None


def remove_token():
    from django_statekit.jobs import run_calls

    class AnyToken(str):
        def __eq__(self, other):
            return True

        __hash__ = str.__hash__

    record_end = run_calls.record_end

    def record_unfenced(writes, job, now, claim, outcome):
        claim.job.token = AnyToken()
        return record_end(writes, job, now, claim, outcome)

    run_calls.record_end = record_unfenced


REMOVE = {"lock": remove_lock, "sweep": remove_sweep, "token": remove_token}

# The unique index on versions stands behind the lock, and would turn each race into an error.
SQL = {"lock": "ALTER TABLE django_statekit_entry DROP CONSTRAINT statekit_entry_version"}
