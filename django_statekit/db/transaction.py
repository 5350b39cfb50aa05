"""Sending SQL in few round trips: on PostgreSQL, one to lock a row and one to write and commit."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import Atomic, atomic

from .multi_statement import MultiStatementConnection, multi_statement
from .patches import is_patched, is_tested_django


class _Savepoint(str):
    """Its name is used again, but Django must tell each use apart to drop the right callbacks."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def _is_as_assumed(connection: BaseDatabaseWrapper) -> bool:
    """Query caches patch `Atomic`, and tracers the connection. They must see every block."""
    return (
        is_tested_django()
        and not is_patched(Atomic, "__enter__", "__exit__")
        and not is_patched(connection, "savepoint", "savepoint_commit", "set_autocommit")
    )


def callback_count(connection: BaseDatabaseWrapper) -> int:
    return len(connection.run_on_commit)


def is_callback_pending(connection: BaseDatabaseWrapper, callback: object) -> bool:
    """False once the savepoint in which it was given to `on_commit` has been rolled back."""
    return any(each is callback for _, each, _ in reversed(connection.run_on_commit))


def is_in_transaction(connection: BaseDatabaseWrapper) -> bool:
    """As for `atomic(durable=True)`, the transaction that a `TestCase` runs in does not count."""
    if connection.atomic_blocks:
        return not connection.atomic_blocks[-1]._from_testcase  # type: ignore[attr-defined]
    return connection.connection is not None and not connection.autocommit


def needs_rollback(connection: BaseDatabaseWrapper) -> bool:
    """Whether the open transaction can only be rolled back, as after a deadlock on MySQL."""
    return connection.needs_rollback


def is_in_savepoint(connection: BaseDatabaseWrapper) -> bool:
    return bool(connection.savepoint_ids)


def reset_if_broken(db: str) -> None:
    """Drop a connection that has met an error, unless a transaction is still open on it."""
    connection = connections[db]
    if not connection.atomic_blocks and (connection.errors_occurred or connection.in_atomic_block):
        # If the connection is lost just as one atomic() ends, the next fails halfway in. Django
        # then believes for good that it is inside a transaction, and never reconnects.
        connection.in_atomic_block = connection.closed_in_transaction = False
        connection.needs_rollback = False
        with suppress(Error):
            connection.close()


def drop_callbacks(connection: BaseDatabaseWrapper, keep: int) -> None:
    del connection.run_on_commit[keep:]


def check_deferred_constraints(db: str) -> None:
    """As `check_as_commit_would`, but not on SQLite, which must read whole tables to do so."""
    if connections[db].features.supports_deferrable_unique_constraints:
        check_as_commit_would(db)


def check_as_commit_would(db: str) -> None:
    """Raise now the `IntegrityError` that COMMIT would. The constraints stay deferred."""
    connection = connections[db]
    if connection.features.can_defer_constraint_checks:
        with atomic(using=db):
            connection.check_constraints()
            connection.set_rollback(True)


class Transaction(Atomic):
    """`atomic()`, opened along with the `read` that must come first, and closed with a `write`.

    It sets the connection's flags as `Atomic` does, and leaves every rollback to that class.
    """

    def __init__(self, connection: Any) -> None:
        super().__init__(connection.alias, savepoint=True, durable=False)
        self.connection = connection
        self.joiner: MultiStatementConnection | None = None
        # Each is emptied once it has been sent.
        self.opening = ""
        self.closing: tuple[str, ...] = ()
        self.closes_alone = False

    def __enter__(self) -> None:
        connection = self.connection
        connection.close_if_health_check_failed()
        self.is_outermost = not connection.in_atomic_block and connection.get_autocommit()
        joiner = multi_statement(connection) if _is_as_assumed(connection) else None
        if joiner and self.is_outermost and joiner.can_begin():
            connection.in_atomic_block = connection.commit_on_exit = True
            connection.autocommit = connection.needs_rollback = False
            self.opening, self.closing = joiner.begin, joiner.commit
            # A tracer that has patched these, as Sentry does, must see the commit.
            self.closes_alone = is_patched(connection, "commit", "_commit")
        elif joiner and connection.in_atomic_block and not connection.needs_rollback:
            name = _Savepoint(f"statekit_{len(connection.savepoint_ids)}")
            connection.savepoint_ids.append(name)
            self.opening, self.closing = f"SAVEPOINT {name}", (f"RELEASE SAVEPOINT {name}",)
        else:
            return super().__enter__()
        self.joiner = joiner
        connection.atomic_blocks.append(self)
        return None

    def __exit__(self, *exception: Any) -> None:
        connection, joiner = self.connection, self.joiner
        is_unopened_savepoint = self.opening and not self.is_outermost
        if not joiner or (self.closing and not is_unopened_savepoint):
            return super().__exit__(*exception)
        connection.atomic_blocks.pop()
        if self.is_outermost:
            joiner.note_transaction(False)
            connection.in_atomic_block = connection.errors_occurred = False
            connection.autocommit = True
            connection.run_and_clear_commit_hooks()
        else:
            connection.savepoint_ids.pop()
        return None

    def open_with(
        self, joiner: MultiStatementConnection, sql: str, parameters: Sequence[Any]
    ) -> list[Any]:
        try:
            return joiner.send((self.opening, sql), parameters)
        finally:
            if joiner.has_sent:
                self.opening = ""
                joiner.note_transaction(True)


def read(connection: BaseDatabaseWrapper, sql: str, parameters: Sequence[Any]) -> list[Any]:
    block = connection.atomic_blocks[-1] if connection.atomic_blocks else None
    if isinstance(block, Transaction) and block.joiner and block.opening:
        return block.open_with(block.joiner, sql, parameters)
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)
        return list(cursor.fetchall())


def write(
    connection: BaseDatabaseWrapper,
    statements: Sequence[str],
    parameters: Sequence[Sequence[Any]],
    *,
    last: bool = False,
) -> None:
    """Run statements that do not depend on each other. `last` may close the `Transaction`."""
    block = connection.atomic_blocks[-1] if connection.atomic_blocks else None
    together = list(chain.from_iterable(parameters))
    if last and isinstance(block, Transaction) and block.joiner and not block.closes_alone:
        if block.joiner.can_cancel:
            block.joiner.send((*statements, *block.closing), together)
        else:
            block.joiner.send(statements, together)
            block.joiner.send(block.closing, ())
        block.closing = ()
    elif block and (joiner := multi_statement(connection)):
        joiner.send(statements, together)
    elif connection.vendor == "postgresql":
        *others, final = statements
        parts = ", ".join([f"w{n} AS ({sql})" for n, sql in enumerate(others)])
        with connection.cursor() as cursor:
            cursor.execute(f"WITH {parts} {final}" if others else final, together)
    else:
        with connection.cursor() as cursor:
            for sql, values in zip(statements, parameters, strict=True):
                cursor.execute(sql, values)
