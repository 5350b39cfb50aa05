"""Ways to take one safeguard out of the library, to show that the checker notices."""


def remove_lock():
    from django_statekit.rows import batches, locked_row

    lock_rows = locked_row.lock_rows

    def read_rows(db, bound, model, keys, lock):
        return lock_rows(db, bound, model, keys, "none")

    locked_row.lock_rows = batches.lock_rows = read_rows


def remove_sweep():
    from django_statekit.jobs import sweeps

    sweeps.sweep = lambda db: True


def remove_token():
    from django_statekit.lifecycle import rules

    end_attempt = rules.end_attempt

    def end_as_if_in_time(job, now, claimed, outcome):
        running = job._replace(status=claimed.status, lane=claimed.lane, token=claimed.token)
        return end_attempt(running, now, claimed, outcome)

    rules.end_attempt = end_as_if_in_time


def remove_limit():
    from django_statekit.jobs import limits

    limits.Buckets.admit = lambda *args: True


REMOVE = {"limit": remove_limit, "lock": remove_lock, "sweep": remove_sweep, "token": remove_token}

# The unique index on versions stands behind the lock, and would turn each race into an error.
SQL = {"lock": "ALTER TABLE django_statekit_entry DROP CONSTRAINT statekit_entry_version"}
